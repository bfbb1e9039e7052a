"""C4's cleaning of lines (Raffel et al., 2020), as FineWeb uses it: a line need not end in punctuation."""

import numpy as np

from headrace.curation.quality import rules
from headrace.curation.quality.characters import (
    CODE,
    DIGIT,
    MIXER,
    NEWLINE,
    SPACE,
    Ints,
    Text,
    all_lines,
    code_points,
    holds_at,
    stripped,
)
from headrace.formats.intrinsics import compiled, compiled_without_arrays

_FEWEST_WORDS, _LONGEST_WORD = 3, 1000
_OPENING, _CLOSING, _CURLY = map(ord, "[]{")
_EDIT, _CITATION_NEEDED = code_points("[edit]"), code_points("[citation needed]")

_LOREM_IPSUM, _JAVASCRIPT, _POLICY, _CURLY_BRACKET = 1, 2, 4, 8
_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_PHRASES = {"lorem ipsum": _LOREM_IPSUM, "javascript": _JAVASCRIPT} | dict.fromkeys(_POLICIES, _POLICY)
# Each phrase as two numbers, of its last eight bytes and of those before, with a mask for the latter and its kind.
_SOUGHT = np.array(
    [
        (int.from_bytes(text[-8:].encode()), int.from_bytes(text[:-8].encode()), (1 << 8 * len(text[:-8])) - 1, kind)
        for text, kind in _PHRASES.items()
    ]
)
_MAY_END_PHRASE = np.zeros(1 << 12, np.bool_)
_MAY_END_PHRASE[_SOUGHT[:, 0] * MIXER >> 52 & 0xFFF] = True
# Each phrase holds one of these, which are rare elsewhere. Five bits tell the letters apart, in either case.
_SIGNS_OF_PHRASES = (
    np.array([list(each) for each in (b"psu", b"vas", b"rms", b"icy", b"oki")]) % 32 @ [1 << 10, 1 << 5, 1]
)
_LOWERED = np.array([*bytes(range(0x80)).lower(), 0x80])


@compiled_without_arrays
def _has_enough_words(line: Text) -> bool:
    """And none that is too long."""
    words = length = 0
    for character in line:
        length = 0 if character & SPACE else length + 1
        words += length == 1
        if length > _LONGEST_WORD:
            return False
        if words == _FEWEST_WORDS and len(line) <= _LONGEST_WORD:
            break
    return words >= _FEWEST_WORDS


@compiled_without_arrays
def _length_of_citation(line: Text, at: int) -> int:
    end = at + 1
    while end < len(line) and line[end] & DIGIT:
        end += 1
    if end < len(line) and line[end] & CODE == _CLOSING:
        return end + 1 - at
    if holds_at(line, at, _EDIT):
        return len(_EDIT)
    return len(_CITATION_NEEDED) if holds_at(line, at, _CITATION_NEEDED) else 0


@compiled_without_arrays
def _is_plain(line: Text) -> bool:
    """Whether it surely holds no bracket and no phrase. The processor tests many places at once."""
    suspect = False
    for at in range(len(line)):
        suspect |= line[at] & CODE | 0x20 == _CURLY  # or a square bracket
    for at in range(len(line) - 2):
        letters = (line[at] & 0x1F) << 10 | (line[at + 1] & 0x1F) << 5 | line[at + 2] & 0x1F
        for sign in range(len(_SIGNS_OF_PHRASES)):
            suspect |= letters == _SIGNS_OF_PHRASES[sign]
    return not suspect


@compiled_without_arrays
def _copy_line(line: Text, out: Text, end: int) -> tuple[int, int]:
    """Without its citations. Returns where the copy ends, and the kinds of things that it holds."""
    if _is_plain(line):
        copy = out[end:]
        for place in range(len(line)):
            copy[place] = line[place]
        return end + len(line), 0
    at = found = last = earlier = 0
    while at < len(line):
        code = line[at] & CODE
        size = _length_of_citation(line, at) if code == _OPENING else 0
        if size:
            at += size
            continue
        out[end] = line[at]
        at, end = at + 1, end + 1
        earlier, last = earlier << 8 | last >> 56 & 0xFF, last << 8 | _LOWERED[min(code, 0x80)]
        if code == _CURLY:
            found |= _CURLY_BRACKET
        if _MAY_END_PHRASE[last * MIXER >> 52 & 0xFFF]:
            for phrase in range(len(_SOUGHT)):
                if last == _SOUGHT[phrase, 0] and earlier & _SOUGHT[phrase, 2] == _SOUGHT[phrase, 1]:
                    found |= _SOUGHT[phrase, 3]
    return end, found


@compiled
def cleaned(text: Text, breaks: Ints, table: Ints, out: rules.Measures) -> Text:
    """The lines that stay. It notes in `out` how many hold what condemns a whole page."""
    lines, kept, end = all_lines(text, breaks), np.empty(len(text) + 1, np.int64), 0
    for number in range(len(lines)):
        start, stop = stripped(text, lines[number, 0], lines[number, 1])
        if not _has_enough_words(text[start:stop]):
            continue
        line_end, found = _copy_line(text[start:stop], kept, end)
        out[rules.LOREM_IPSUM_LINES] += found & _LOREM_IPSUM != 0
        out[rules.CURLY_BRACKET_LINES] += found & (_CURLY_BRACKET | _JAVASCRIPT) == _CURLY_BRACKET
        if not found & (_JAVASCRIPT | _POLICY):
            kept[line_end], end = table[0, NEWLINE], line_end + 1
    start, stop = stripped(kept, 0, end)
    return kept[start:stop]
