"""What the rules of Gopher (Rae et al., 2021) and of FineWeb (Penedo et al., 2024) measure, as datatrove reads them."""

import numpy as np
import numpy.typing as npt

from headrace.curation.quality import rules
from headrace.curation.quality.characters import (
    CODE,
    ENDS_SENTENCE,
    LETTER,
    MIXER,
    NEWLINE,
    NOT_PUNCTUATION,
    RETURN,
    Ints,
    Text,
    all_lines,
    code_points,
    count_repeats,
    holds_at,
    parts_between,
    slots_for,
    stripped,
)
from headrace.curation.quality.words import HASH, KINDS, LENGTH, word_hashes
from headrace.formats.intrinsics import compiled, compiled_without_arrays

_Places = npt.NDArray[np.uint32]

_SHORT_LINE = 30
_STOP_WORDS = word_hashes("the be to of and that have with")
_BULLETS, _THREE_DOTS = (ord("•"), ord("-")), code_points("...")
_DOT, _ELLIPSIS, _HASH = map(ord, ".…#")


@compiled
def _first_places(grams: Ints, places: _Places, firsts: _Places, counts: Ints) -> None:
    """Notes where the n-gram at each of these places first stood, and there how often it stands."""
    table = np.zeros(slots_for(4 * len(places)), np.uint32)  # places, counted from 1
    mask = np.uint64(len(table) - 1)
    for at in places:
        slot = np.uint64(grams[at] >> 36) & mask
        first = table[slot] - np.uint32(1) if table[slot] else at
        while grams[first] != grams[at]:
            slot = slot + np.uint64(1) & mask
            first = table[slot] - np.uint32(1) if table[slot] else at
        counts[at] = 0
        table[slot], firsts[at] = first + 1, first
        counts[first] += 1


@compiled_without_arrays
def _characters_repeated(places: _Places, firsts: _Places, offsets: Ints, n: int, seen: Ints) -> int:
    """An n-gram that starts inside a repeated one is passed over."""
    repeated = covered_to = 0
    for at in places:
        if at >= covered_to and seen[firsts[at]] == n:
            repeated, covered_to = repeated + offsets[at + n] - offsets[at], at + n
        elif at >= covered_to:
            seen[firsts[at]] = n
    return repeated


@compiled_without_arrays
def _keep_repeated(places: _Places, firsts: _Places, counts: Ints) -> tuple[int, int, int]:
    """Moves them to the front. Returns their number, where the commonest first stands, and how often it stands."""
    left, commonest, most = 0, 0, 1
    for at in places:
        count = counts[firsts[at]]
        places[left] = at
        left += count > 1
        if count > most:
            commonest, most = at, count
    return left, commonest, most


@compiled
def _measure_grams(words: Ints, characters: int, out: rules.Measures) -> None:
    offsets, grams = np.zeros(len(words) + 1, np.int64), np.empty(len(words), np.int64)
    for at in range(len(words)):
        offsets[at + 1], grams[at] = offsets[at] + words[at, LENGTH], words[at, HASH]
    firsts, counts, seen = np.empty(len(words), np.uint32), np.empty_like(grams), np.zeros_like(grams)
    # An n-gram can only repeat where a shorter one does, so the places left to look at soon become few.
    places, left = np.arange(len(words)).astype(np.uint32), len(words)
    for n in range(2, min(rules.LONGEST_GRAM, len(words)) + 1):
        fitting = places[: left - (left > 0 and places[left - 1] + n > len(words))]
        for at in fitting:
            grams[at] = ((grams[at] ^ grams[at] >> 29) * MIXER + words[at + n - 1, HASH]) * MIXER
        _first_places(grams, fitting, firsts, counts)
        left, commonest, most = _keep_repeated(fitting, firsts, counts)
        if n < rules.FIRST_REPEATED_GRAM:
            out[rules.GRAMS + n] = most * (offsets[commonest + n] - offsets[commonest] + n - 1) / characters
        else:
            out[rules.GRAMS + n] = _characters_repeated(places[:left], firsts, offsets, n, seen) / characters


@compiled
def measure_repetition(text: Text, breaks: Ints, words: Ints, out: rules.Measures) -> None:
    characters = max(len(text), 1)
    start, stop = stripped(text, 0, len(text))
    paragraphs, lines = parts_between(text, breaks, start, stop, 2), parts_between(text, breaks, 0, len(text), 1)
    repeats, repeated = count_repeats(text, paragraphs)
    out[rules.REPEATED_PARAGRAPHS] = repeats / len(paragraphs)
    out[rules.CHARACTERS_IN_REPEATED_PARAGRAPHS] = repeated / characters
    repeats, repeated = count_repeats(text, lines)
    out[rules.REPEATED_LINES] = repeats / len(lines)
    out[rules.CHARACTERS_IN_REPEATED_LINES] = repeated / characters
    _measure_grams(words, characters, out)


@compiled_without_arrays
def _measure_words(words: Ints, out: rules.Measures) -> None:
    real = length = with_letters = stop_words = 0
    for at in range(len(words)):
        is_real = words[at, KINDS] & NOT_PUNCTUATION != 0
        real, length = real + is_real, length + is_real * words[at, LENGTH]
        with_letters += words[at, KINDS] & LETTER != 0
        for number in range(len(_STOP_WORDS)):
            stop_words |= (words[at, HASH] == _STOP_WORDS[number]) << number
    out[rules.WORDS], out[rules.MEAN_WORD_LENGTH] = real, length / max(real, 1)
    out[rules.WORDS_WITH_LETTERS] = with_letters / max(len(words), 1)
    for number in range(len(_STOP_WORDS)):
        out[rules.STOP_WORDS] += stop_words >> number & 1


@compiled_without_arrays
def _count_symbols(text: Text) -> tuple[int, int]:
    hashes = ellipses = double_dots = dots = 0
    for at in range(len(text)):
        hashes, ellipses = hashes + (text[at] & CODE == _HASH), ellipses + (text[at] & CODE == _ELLIPSIS)
    for at in range(len(text) - 1):
        double_dots += (text[at] & CODE == _DOT) & (text[at + 1] & CODE == _DOT)
    for at in range(len(text) if double_dots else 0):  # the slow loop, as each step needs the one before
        dots = dots % 3 + 1 if text[at] & CODE == _DOT else 0
        ellipses += dots == 3
    return hashes, ellipses


@compiled
def measure_quality(text: Text, breaks: Ints, words: Ints, out: rules.Measures) -> None:
    _measure_words(words, out)
    hashes, ellipses = _count_symbols(text)
    out[rules.HASHES_A_WORD] = hashes / max(len(words), 1)
    out[rules.ELLIPSES_A_WORD] = ellipses / max(len(words), 1)
    lines, bullets, trailing_off = all_lines(text, breaks), 0, 0
    for line in range(len(lines)):
        start, stop = stripped(text, lines[line, 0], lines[line, 1])
        if start < stop:
            bullets += text[start] & CODE in _BULLETS
            trailing_off += text[stop - 1] & CODE == _ELLIPSIS or holds_at(text, stop - 3, _THREE_DOTS)
    out[rules.BULLET_LINES] = bullets / max(len(lines), 1)
    out[rules.ELLIPSIS_LINES] = trailing_off / max(len(lines), 1)


@compiled
def measure_fineweb(text: Text, breaks: Ints, words: Ints, out: rules.Measures) -> None:
    lines = parts_between(text, breaks, 0, len(text), 1)
    filled = punctuated = short = newlines = 0
    for line in range(len(lines)):
        start, stop = lines[line, 0], lines[line, 1]
        if stripped(text, start, stop)[0] < stop:
            stop -= text[stop - 1] & CODE == RETURN  # else no line that was saved on Windows would end in punctuation
            lines[filled, 0], lines[filled, 1] = start, stop
            filled += 1
            punctuated += text[stop - 1] & ENDS_SENTENCE != 0
            short += stop - start <= _SHORT_LINE
    for at in breaks:
        newlines += text[at] & CODE == NEWLINE
    out[rules.FILLED_LINES] = filled
    out[rules.PUNCTUATED_LINES] = punctuated / max(filled, 1)
    out[rules.SHORT_LINES] = short / max(filled, 1)
    repeated = count_repeats(text, lines[:filled])[1]
    out[rules.CHARACTERS_IN_REPEATED_FILLED_LINES] = repeated / max(len(text) - newlines, 1)
    out[rules.NEWLINES_A_WORD] = newlines / max(len(words), 1)
