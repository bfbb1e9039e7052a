"""Splits English into words and marks much as spaCy does, with which the rules' thresholds were chosen."""

import numpy as np
import numpy.typing as npt

from headrace.curation.quality.characters import (
    CLOSES_WORD,
    CODE,
    CURRENCY,
    DIGIT,
    ENDS_SENTENCE,
    HYPHEN,
    LETTER,
    LINE_BREAK,
    LOWER,
    MIXER,
    NOT_LETTER,
    NOT_PUNCTUATION,
    OPENS_WORD,
    PICTURE,
    QUOTE,
    SPACE,
    UPPER,
    Ints,
    Text,
)
from headrace.formats.intrinsics import compiled, compiled_without_arrays

# The columns of an array of words. KINDS are those of all its characters, and LINE_BREAK if it starts a line.
LENGTH, HASH, KINDS = range(3)


def word_hashes(words: str) -> Ints:
    hashes = []
    for word in words.split():
        value = 0
        for character in word:
            value = (value ^ ord(character)) * MIXER % (1 << 64)
        hashes.append(value)
    return np.array(hashes, np.uint64).view(np.int64)


_DOT, _COMMA, _SLASH, _PLUS, _MINUS, _N, _T = map(ord, ".,/+-nt")
_SPACE_BIT = SPACE.bit_length() - 1
_APOSTROPHES = (ord("'"), 0x2019)
_BETWEEN_WORDS, _BETWEEN_NUMBERS = tuple(map(ord, ":<>=/")), tuple(map(ord, "+-*^"))
_ABBREVIATIONS = word_hashes(
    "Mr Mrs Ms Dr Prof St Mt Jr Rev Gen Gov Rep Sen Inc Ltd Co co Corp Bros vs e.g i.e a.m p.m Ph.D "
    "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"
)
_CONTRACTIONS = word_hashes("s S m d ll ve re")


@compiled_without_arrays
def _is_among(text: Text, start: int, stop: int, hashes: Ints) -> bool:
    value = 0
    for at in range(start, stop):
        value = (value ^ text[at] & CODE) * MIXER
    found = False
    for at in range(len(hashes)):
        found |= hashes[at] == value
    return found


@compiled_without_arrays
def _length_of_opening(text: Text, start: int, stop: int) -> int:
    dots = 0
    while start + dots < stop and text[start + dots] & CODE == _DOT:
        dots += 1
    if dots > 1:
        return dots
    return 1 if text[start] & OPENS_WORD or (text[start] & CODE == _PLUS and not text[start + 1] & DIGIT) else 0


@compiled_without_arrays
def _length_of_closing(text: Text, start: int, stop: int) -> int:
    last, before = text[stop - 1], text[stop - 2]
    if last & CLOSES_WORD or (last & CURRENCY and before & DIGIT):
        return 1
    if last & CODE == _DOT:
        dots = 1
        while dots < stop - start and text[stop - dots - 1] & CODE == _DOT:
            dots += 1
        if dots > 1:
            return dots
        if before & LETTER and stop - start <= 5:  # noqa: SIM102
            if stop - start == 2 or _is_among(text, start, stop - 1, _ABBREVIATIONS):
                return 0
        return 0 if before & UPPER and not text[stop - 3] & UPPER else 1
    for size in range(2, min(4, stop - start)):
        if text[stop - size] & CODE in _APOSTROPHES:
            if _is_among(text, stop - size + 1, stop, _CONTRACTIONS):
                return size
            if size == 2 and last & CODE == _T and text[stop - 3] & CODE == _N and stop - start > 3:
                return 3
    return 0


@compiled_without_arrays
def _is_address(text: Text, start: int, stop: int) -> bool:
    """Whether it ends in, or has a path after, what could be a top-level domain."""
    letters = -1
    for at in range(start + 1, stop):
        code = text[at] & CODE
        if code == _SLASH and letters > 1:
            return True
        letters = 0 if code == _DOT else letters + 1 if letters >= 0 and text[at] & LOWER else -1
    return letters > 1


@compiled_without_arrays
def _end_of_inner_mark(text: Text, at: int, stop: int) -> int:
    """`at` if none starts there. It is neither the first nor the last character."""
    before, this, after = text[at - 1], text[at], text[at + 1]
    code, end = this & CODE, at + 1
    if code == _MINUS and before & CODE == _MINUS:  # its run has been looked at
        return at
    while end < stop and code in (_DOT, _MINUS) and text[end] & CODE == code:
        end += 1
    if code == _DOT:
        return end if end > at + 1 or (before & (LOWER | QUOTE) and after & (UPPER | QUOTE)) else at
    if this & PICTURE or (code in _BETWEEN_NUMBERS and before & DIGIT and after & DIGIT):
        return at + 1
    if code == _COMMA:
        return end if before & LETTER and after & LETTER else at
    joins = this & HYPHEN or code in _BETWEEN_WORDS
    return end if joins and before & (LETTER | DIGIT) and end < stop and text[end] & LETTER else at


@compiled_without_arrays
def _after_openings(text: Text, start: int, stop: int, ends: npt.NDArray[np.bool_]) -> int:
    while stop - start > 1:
        size = _length_of_opening(text, start, stop)
        if not size:
            break
        start += size
        ends[start - 1] = True
    return start


@compiled_without_arrays
def _before_closings(text: Text, start: int, stop: int, ends: npt.NDArray[np.bool_]) -> int:
    while stop > start:
        ends[stop - 1] = True
        size = _length_of_closing(text, start, stop) if stop - start > 1 else 0
        if not size:
            break
        stop -= size
    return stop


@compiled_without_arrays
def _mark_ends(text: Text, first: int, last: int, ends: npt.NDArray[np.bool_]) -> None:
    """Marks the last character of each word in a stretch without spaces."""
    start = _after_openings(text, first, last, ends)
    stop = _before_closings(text, start, last, ends)
    at, is_checked = start + 1, False
    while at < stop - 1:
        end = at if text[at] & LETTER else _end_of_inner_mark(text, at, stop)
        if end == at:
            at += 1
        elif not is_checked and _is_address(text, start, stop):
            return
        else:
            ends[at - 1] = ends[end - 1] = is_checked = True
            at = end


@compiled
def _stretches(text: Text) -> Ints:
    """Between spaces: each one's end, hash and kinds, the spaces before it included. No branch depends on the text,
    since the processor could not guess where words end."""
    found, count = np.empty((len(text) // 2 + 2, 3), np.int64), np.uint64(0)
    value, kinds, was_inside = 0, LINE_BREAK, 0
    for at in range(len(text)):
        character = text[at]
        found[count, 0], found[count, 1], found[count, 2] = at, value, kinds
        inside = (character >> _SPACE_BIT & 1) - 1  # all bits, or none
        has_ended = was_inside & ~inside
        count += np.uint64(has_ended & 1)
        value = (value ^ character & CODE) * MIXER & inside
        kinds, was_inside = kinds & ~has_ended | character & (inside | LINE_BREAK), inside
    found[count, 0], found[count, 1], found[count, 2] = len(text), value, kinds
    return found[: np.int64(count) - was_inside]


@compiled
def split_words(text: Text) -> Ints:
    words, ends, stretches = np.empty((len(text), 3), np.int64), np.zeros(len(text), np.bool_), _stretches(text)
    count = start = 0
    for stretch in range(len(stretches)):
        stop, value, kinds = stretches[stretch, 0], stretches[stretch, 1], stretches[stretch, 2]
        while text[start] & SPACE:
            start += 1
        if kinds & NOT_LETTER:
            _mark_ends(text, start, stop, ends)
            length, value, kinds = 0, 0, kinds & LINE_BREAK
            for at in range(start, stop):
                length, value, kinds = length + 1, (value ^ text[at] & CODE) * MIXER, kinds | text[at]
                if ends[at]:
                    words[count, LENGTH], words[count, HASH], words[count, KINDS] = length, value, kinds
                    count, length, value, kinds = count + 1, 0, 0, 0
        else:
            words[count, LENGTH], words[count, HASH], words[count, KINDS] = stop - start, value, kinds
            count += 1
        start = stop + 1
    return words[:count]


@compiled_without_arrays
def count_sentences(words: Ints) -> int:
    """A line starts one, and so does a word after a full stop."""
    count, has_ended = 0, False
    for at in range(len(words)):
        kinds = words[at, KINDS]
        if kinds & LINE_BREAK or (has_ended and kinds & NOT_PUNCTUATION):
            count, has_ended = count + 1, False
        if kinds & ENDS_SENTENCE and words[at, LENGTH] == 1:
            has_ended = True
    return count
