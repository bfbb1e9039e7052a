"""Text as compiled loops see it: one number for each character, with its code point and the kinds it is of.

Lines and paragraphs of such text are arrays of [line, (start, stop)]. Each recipe cuts them its own way.
"""

import itertools
import unicodedata

import numpy as np
import numpy.typing as npt
import regex

from headrace.formats.intrinsics import compiled, compiled_without_arrays, load_8, load_64

Bytes = npt.NDArray[np.uint8]
Ints = npt.NDArray[np.int64]
Text = Ints  # decoded

CODE = (1 << 21) - 1
(
    KNOWN,
    SPACE,
    LINE_BREAK,
    LETTER,
    UPPER,
    LOWER,
    DIGIT,
    NOT_PUNCTUATION,
    NOT_LETTER,
    ENDS_SENTENCE,
    OPENS_WORD,  # it is a word of its own at the start of another
    CLOSES_WORD,  # and at the end
    QUOTE,
    PICTURE,
    CURRENCY,
    HYPHEN,
    OTHER_SCRIPT,
    UNSPACED,  # of a script that leaves no spaces between words
    OF_CODE,
    UNSPACED_ALPHABET,  # of such a script, whose characters are only letters
    ACCENT,  # a mark that writers of its script often leave out
    MARK,  # any other, such as a vowel sign
    SYMBOL,  # such as an operator
) = (1 << bit for bit in range(21, 44))

NEWLINE, RETURN = 10, 13
MIXER = 0x2545F4914F6CDD1D
_ESCAPED_BYTE = 0xDC00  # plus a byte that is not UTF-8, as in Python's surrogateescape
_PEELED = r",:;!?¿¡؟()\[\]{}<>_#*&…·—\u2013\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f"
_QUOTES = r"'\"`\u00b4\p{Pi}\p{Pf}\u201a\u201e\u3008-\u3011\uff08\uff09"
_ACCENTS = r"[\u0300-\u036f\u0483-\u0487\u0591-\u05c7\u0610-\u074a]"  # Latin, Greek, Cyrillic, Hebrew, Arabic, Syriac
_KINDS = {
    LINE_BREAK: r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]",
    DIGIT: r"\p{Nd}",
    NOT_PUNCTUATION: r"[^[:punct:]\p{Cc}]",
    ENDS_SENTENCE: r"\p{Sentence_Terminal}",
    OPENS_WORD: rf"[{_PEELED}{_QUOTES}\p{{So}}\p{{Sc}}§%=]",
    CLOSES_WORD: rf"[{_PEELED}{_QUOTES}\p{{So}}]",
    QUOTE: rf"[{_QUOTES}]",
    PICTURE: r"[\p{So}…]",
    CURRENCY: r"[\p{Sc}%+]",
    HYPHEN: r"[-~—\u2013]",
    OTHER_SCRIPT: r"[^\P{L}\p{Latin}\p{Common}]",
    UNSPACED: r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]",
    OF_CODE: r"[{}()\[\];=_<>#]",
    UNSPACED_ALPHABET: r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]",
    ACCENT: rf"(?=\p{{Mn}}){_ACCENTS}",
    MARK: rf"(?!{_ACCENTS}|\p{{Variation_Selector}})\p{{Mn}}",
    SYMBOL: r"[\p{Sm}\p{Sc}\p{So}*/%!&^-]",
}
_PATTERNS = {kind: regex.compile(pattern) for kind, pattern in _KINDS.items()}

# Row 0 holds each character's number. Row 1 holds up to three code points that stand for it when case and accents
# are ignored: 0 if it parts words, and -1 if it is passed over. Filling all of it would take many seconds.
_TABLE = np.zeros((2, 0x110000), np.int64)


def _number(character: str) -> int:
    kinds = KNOWN | sum(kind for kind, pattern in _PATTERNS.items() if pattern.match(character))
    if character.isalpha():
        kinds |= LETTER | (UPPER if character.isupper() else LOWER)
    else:
        kinds |= NOT_LETTER | (SPACE if character.isspace() else 0)
    return ord(character) | kinds | (NOT_PUNCTUATION if kinds & PICTURE and character != "…" else 0)


def _folded(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Cf") and character != "\u200b":
        return -1
    if unicodedata.category(character)[0] not in "LNM":
        return 0
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    plain = [part for part in parts if unicodedata.category(part) != "Mn"][:3]
    return sum(ord(part) << 21 * at for at, part in enumerate(plain)) or -1


@compiled_without_arrays
def next_character(values: Bytes, at: int, stop: int) -> tuple[int, int]:
    """The code point at this offset, and the offset after it."""
    first = load_8(values, at)
    if first < 0x80:
        return first, at + 1
    size = 2 if first < 0xE0 else 3 if first < 0xF0 else 4
    if first < 0xC2 or at + size > stop:
        return _ESCAPED_BYTE + first, at + 1
    code = first & (0xFF >> size + 1)
    for place in range(at + 1, at + size):
        if load_8(values, place) & 0xC0 != 0x80:
            return _ESCAPED_BYTE + first, at + 1
        code = code << 6 | load_8(values, place) & 0x3F
    if first > 0xF4 or code > 0x10FFFF or 0xD800 <= code < 0xE000 or code < (0, 0, 0x80, 0x800, 0x10000)[size]:
        return _ESCAPED_BYTE + first, at + 1
    return code, at + size


@compiled
def _unknown_characters(values: Bytes, bounds: Ints, table: Ints) -> Ints:
    found = {0}
    for document in range(len(bounds) - 1):
        at, stop = bounds[document], bounds[document + 1]
        while at < stop:
            if at + 8 <= stop and not load_64(values, at) & -0x7F7F7F7F7F7F7F80:
                at += 8
                continue
            code, at = next_character(values, at, stop)
            if not table[0, code]:
                found.add(code)
    return np.array(list(found))


def packed(texts: list[bytes]) -> tuple[Bytes, Ints, Ints]:
    """What the loops take: the bytes, where each text starts and the last one ends, and a table of their characters."""
    values = np.frombuffer(b"".join(texts), np.uint8)
    bounds = np.array([0, *itertools.accumulate(map(len, texts))], np.int64)
    ascii_codes = () if _TABLE[0, 0x7F] else range(0x80)
    for code in (*ascii_codes, *filter(None, _unknown_characters(values, bounds, _TABLE).tolist())):
        _TABLE[1, code] = _folded(chr(code))
        _TABLE[0, code] = _number(chr(code))  # last, as it tells other threads that the character is known
    return values, bounds, _TABLE


@compiled
def decoded(values: Bytes, at: int, stop: int, table: Ints) -> Text:
    text, count, numbers = np.empty(stop - at, np.int64), 0, table[0]
    while at < stop:
        if at + 8 <= stop and not load_64(values, at) & -0x7F7F7F7F7F7F7F80:
            for place in range(8):  # without a sign, numba does not test whether an index counts from the end
                text[np.uint64(count + place)] = numbers[np.uint64(load_8(values, at + place))]
            at, count = at + 8, count + 8
        else:
            code, at = next_character(values, at, stop)
            text[count] = numbers[code]
            count += 1
    return text[:count]


@compiled_without_arrays
def encode(text: Text, out: Bytes, at: int) -> int:
    """Writes the bytes that `text` was decoded from, and returns where they end."""
    for character in text:
        code = character & CODE
        if code < 0x80 or _ESCAPED_BYTE <= code < _ESCAPED_BYTE + 0x100:
            out[at] = code & 0xFF
            at += 1
            continue
        size = 2 if code < 0x800 else 3 if code < 0x10000 else 4
        out[at] = 0xF00 >> size & 0xFF | code >> 6 * (size - 1)
        for place in range(1, size):
            out[at + place] = 0x80 | code >> 6 * (size - 1 - place) & 0x3F
        at += size
    return at


def code_points(text: str) -> Ints:
    return np.array([*map(ord, text)], np.int64)


@compiled_without_arrays
def holds_at(text: Text, at: int, wanted: Ints) -> bool:
    """Whether these code points stand there."""
    if at < 0 or at + len(wanted) > len(text):
        return False
    for place in range(len(wanted)):  # noqa: SIM110 (numba compiles no generators)
        if text[at + place] & CODE != wanted[place]:
            return False
    return True


@compiled
def find_breaks(text: Text) -> Ints:
    """The places of line breaks of every kind."""
    places, count = np.empty(len(text) + 1, np.int64), 0
    for start in range(0, len(text), 32):
        block, kinds = text[start : start + 32], 0
        for at in range(len(block)):  # the processor does many of these at once
            kinds |= block[at]
        for at in range(len(block) if kinds & LINE_BREAK else 0):
            places[count] = start + at
            count += block[at] & LINE_BREAK != 0
    return places[:count]


@compiled
def all_lines(text: Text, breaks: Ints) -> Ints:
    """As `str.splitlines` gives them."""
    lines, count, start = np.empty((len(breaks) + 1, 2), np.int64), 0, 0
    for at in breaks:
        if not (at and text[at] & CODE == NEWLINE and text[at - 1] & CODE == RETURN):
            lines[count, 0], lines[count, 1] = start, at
            count += 1
        start = at + 1
    lines[count, 0], lines[count, 1] = start, len(text)
    return lines[: count + (start < len(text))]


@compiled
def parts_between(text: Text, breaks: Ints, start: int, stop: int, newlines: int) -> Ints:
    """What lies between runs of at least so many newlines."""
    parts, count, run_end = np.empty((len(breaks) + 1, 2), np.int64), 0, start
    for at in breaks:
        if at < run_end or at >= stop:
            continue
        run_end = at
        while run_end < stop and text[run_end] & CODE == NEWLINE:
            run_end += 1
        if run_end - at >= newlines:
            parts[count, 0], parts[count, 1] = start, at
            count, start = count + 1, run_end
    parts[count, 0], parts[count, 1] = start, stop
    return parts[: count + 1]


@compiled_without_arrays
def stripped(text: Text, start: int, stop: int) -> tuple[int, int]:
    while start < stop and text[start] & SPACE:
        start += 1
    while start < stop and text[stop - 1] & SPACE:
        stop -= 1
    return start, stop


@compiled
def slots_for(count: int) -> int:
    """The size of a hash table that stays under half full."""
    size = 16
    while size < 2 * count:
        size *= 2
    return size


@compiled
def count_repeats(text: Text, parts: Ints) -> tuple[int, int]:
    """How many parts are the same as an earlier one, and their characters."""
    if len(parts) < 2:
        return 0, 0
    table = np.full(slots_for(len(parts)), -1, np.int64)
    repeats = characters = 0
    for part in range(len(parts)):
        content = text[parts[part, 0] : parts[part, 1]]
        total = weighted = 0
        for character in content:
            total += character
            weighted += total
        slot = (total * MIXER ^ weighted) * MIXER >> 36 & len(table) - 1
        while table[slot] >= 0 and differ(content, text[parts[table[slot], 0] : parts[table[slot], 1]]):
            slot = slot + 1 & len(table) - 1
        if table[slot] >= 0:
            repeats, characters = repeats + 1, characters + len(content)
        else:
            table[slot] = part
    return repeats, characters


@compiled_without_arrays
def differ(first: Text, second: Text) -> bool:
    if len(first) != len(second):
        return True
    different = 0
    for at in range(len(first)):
        different |= first[at] ^ second[at]
    return different != 0
