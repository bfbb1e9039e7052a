"""Hashes of runs of words, with case, accents, punctuation and spacing ignored; and what they tell of two texts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from headrace.curation.quality.characters import CODE, DIGIT, MIXER, UNSPACED, Bytes, Ints, next_character, packed
from headrace.formats.intrinsics import compiled, compiled_without_arrays, load_8

SHINGLE_WORDS, BANDS, _ROWS = 5, 14, 8  # FineWeb's

_PIECE_BYTES, _OVERLAP_BYTES = 1 << 20, 1 << 10
_ZERO, _DECIMAL_MARKS = ord("0"), (ord("."), ord(","))
_ASCII_LETTERS = np.array(
    [ord(each.lower()) if each.isalpha() else -each.isdigit() for each in map(chr, range(0x80))] + [-1] * 0x80
)
_OTHER_MIXER = -0x61C8864680B583EB

_Halves = npt.NDArray[np.uint32]


class Runs(NamedTuple):
    hashes: Ints
    ends: Ints  # where each piece of text starts among them, and the last one ends
    lengths: Ints  # each piece's words
    owners: Ints  # which text each piece is from


@compiled
def mixed(value: int) -> int:
    value = (value ^ value >> 32 & 0xFFFFFFFF) * _OTHER_MIXER
    return value ^ value >> 32 & 0xFFFFFFFF


# Each of MinHash's permutations multiplies by an odd number and adds another.
_FACTORS, _TERMS = np.random.RandomState(1).randint(0, 1 << 32, (2, BANDS * _ROWS), np.uint32) | np.uint32(1)


@compiled_without_arrays
def _take_ascii_letters(values: Bytes, at: int, stop: int, words: Ints, count: int, value: int) -> tuple[int, int, int]:
    """The fast path, up to the next digit or other character. No branch depends on where a word ends."""
    while at < stop:
        plain = _ASCII_LETTERS[np.uint8(load_8(values, at))]
        if plain < 0:
            break
        words[np.uint64(count)] = value
        inside = -plain >> 63  # all bits, or none
        count += (value != 0) & ~inside
        at, value = at + 1, (value ^ plain) * MIXER & inside
    return at, count, value


@compiled
def _plain_words(values: Bytes, at: int, stop: int, table: Ints, numbers_alike: bool, signs: int) -> Ints:
    """Characters of the kinds in `signs` become part of the word that they stand in or follow."""
    words, count, value, in_number = np.empty(stop - at + 1, np.int64), 0, 0, False
    while at < stop:
        if not in_number and not signs:
            at, count, value = _take_ascii_letters(values, at, stop, words, count, value)
            if at == stop:
                break
        code, at = next_character(values, at, stop)
        kinds, plain = table[0, code], table[1, code]
        if numbers_alike and kinds & DIGIT:
            value, in_number = value if in_number else (value ^ _ZERO) * MIXER, True
        if kinds & signs and value:
            value = (value ^ code) * MIXER
        elif kinds & signs and count:
            words[count - 1] = (words[count - 1] ^ code) * MIXER
        if numbers_alike and kinds & DIGIT:
            continue
        if in_number and code in _DECIMAL_MARKS and at < stop and _ZERO <= load_8(values, at) <= _ZERO + 9:
            continue
        in_number = False
        if plain == 0 or (plain > 0 and kinds & UNSPACED):
            words[count] = value
            count, value = count + (value != 0), 0
        while plain > 0:
            value, plain = (value ^ plain & CODE) * MIXER, plain >> 21
        if kinds & UNSPACED:
            words[count] = value
            count, value = count + (value != 0), 0
    words[count] = value
    return words[: count + (value != 0)]


@compiled
def _runs(words: Ints, n: int) -> Ints:
    """One for each n words in a row. Fewer words make one run."""
    n = min(n, len(words))
    runs, value, weight = np.empty(len(words) - n + 1 if n else 0, np.int64), 0, 1
    for at in range(len(words)):
        words[at] = mixed(words[at])
        value = value * MIXER + words[at]
        if at < n:
            weight *= MIXER
        else:
            value -= weight * words[at - n]
        if at >= n - 1:
            runs[at - n + 1] = mixed(value)
    return runs


@compiled
def _all_runs(values: Bytes, bounds: Ints, table: Ints, n: int, numbers_alike: bool) -> tuple[Ints, Ints, Ints]:
    runs, ends, lengths = np.empty(len(values), np.int64), np.zeros_like(bounds), np.empty(len(bounds) - 1, np.int64)
    for text in range(len(lengths)):
        words = _plain_words(values, bounds[text], bounds[text + 1], table, numbers_alike, 0)
        own, end = _runs(words, n), ends[text]
        for at in range(len(own)):
            runs[end + at] = own[at]
        lengths[text], ends[text + 1] = len(words), end + len(own)
    return runs[: ends[-1]], ends, lengths


def runs_of(texts: list[bytes], n: int, numbers_alike: bool) -> Iterator[Runs]:
    """For a bounded number of bytes at a time. Only a long text is cut into several pieces."""
    pieces: list[bytes] = []
    owners: list[int] = []
    size = 0
    for owner, text in enumerate(texts):
        for start in range(0, max(len(text) - _OVERLAP_BYTES, 1), _PIECE_BYTES):
            pieces.append(text[start : start + _PIECE_BYTES + _OVERLAP_BYTES])
            owners.append(owner)
            size += len(pieces[-1])
            if size >= _PIECE_BYTES:
                yield Runs(*_all_runs(*packed(pieces), n, numbers_alike), np.array(owners))
                pieces, owners, size = [], [], 0
    if pieces:
        yield Runs(*_all_runs(*packed(pieces), n, numbers_alike), np.array(owners))


def runs_with_signs(text: bytes, n: int, kinds: int) -> Ints:
    """Of one text, with numbers alike. Characters of these kinds count, and the runs are in the same places for any."""
    values, _, table = packed([text])
    return _runs(_plain_words(values, 0, len(values), table, True, kinds), n)


@compiled_without_arrays
def _lower_minima(runs: Ints, ends: Ints, owners: Ints, factors: _Halves, terms: _Halves, minima: _Halves) -> None:
    for piece in range(len(owners)):
        least = minima[owners[piece]]
        for at in range(ends[piece], ends[piece + 1]):
            run = np.uint32(runs[at])
            for row in range(BANDS * _ROWS):  # in 32 bits, so that the processor does many at once
                least[row] = min(least[row], np.uint32(factors[row] * run + terms[row]))


@compiled
def _band_keys(minima: _Halves) -> Ints:
    keys = np.empty((len(minima), BANDS), np.int64)
    for text in range(len(minima)):
        for band in range(BANDS):
            key = band + 1
            for row in range(band * _ROWS, (band + 1) * _ROWS):
                key = mixed(key * MIXER + minima[text, row])
            keys[text, band] = key | 1
    return keys


def band_keys(texts: list[bytes]) -> Ints:
    """[text, band]. Similar texts are likely to agree in some band. A text without a whole shingle has zeros."""
    minima, words = np.full((len(texts), BANDS * _ROWS), 0xFFFFFFFF, np.uint32), np.zeros(len(texts), np.int64)
    for runs, ends, lengths, owners in runs_of(texts, SHINGLE_WORDS, numbers_alike=True):
        _lower_minima(runs, ends, owners, _FACTORS, _TERMS, minima)
        np.add.at(words, owners, lengths)
    return _band_keys(minima) * (words >= SHINGLE_WORDS)[:, None]
