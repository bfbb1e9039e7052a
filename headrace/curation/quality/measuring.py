"""Measures a batch of documents for the quality filters, in one compiled call."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from headrace.curation.options import QUALITY_FILTERS
from headrace.curation.quality import c4, gopher, rules
from headrace.curation.quality.characters import (
    CODE,
    LETTER,
    OF_CODE,
    OTHER_SCRIPT,
    SPACE,
    Bytes,
    Ints,
    Text,
    all_lines,
    decoded,
    differ,
    encode,
    find_breaks,
    packed,
    stripped,
)
from headrace.curation.quality.words import count_sentences, split_words
from headrace.formats.intrinsics import compiled

JUDGED_BYTES = 1 << 20  # of a longer document; measuring takes some 50 times as much memory
_SAMPLED_BYTES = 1 << 14
_ENDS_OF_STATEMENTS = tuple(map(ord, ";{})>:,"))


class Measured(NamedTuple):
    values: rules.Measures
    texts: list[bytes]  # as C4 leaves them


@compiled
def _measure_cleaned(text: Text, breaks: Ints, words: Ints, of_c4: bool, of_fineweb: bool, out: rules.Measures) -> None:
    if of_c4:
        out[rules.SENTENCES] = count_sentences(words)
    if of_fineweb:
        gopher.measure_fineweb(text, breaks, words, out)


@compiled
def _measure(values: Bytes, bounds: Ints, table: Ints, wanted: tuple[bool, ...]) -> tuple[rules.Measures, Bytes, Ints]:
    """The measures; the documents that C4 shortens, each at its old offset; and where they end, or else -1."""
    of_repetition, of_quality, of_c4, of_fineweb = wanted
    measured = np.zeros((len(bounds) - 1, rules.COUNT))
    changed, ends = np.empty(len(values), np.uint8), np.full(len(measured), -1, np.int64)
    for document in range(len(measured)):
        text, out = decoded(values, bounds[document], bounds[document + 1], table), measured[document]
        breaks, words = find_breaks(text), split_words(text)
        out[rules.CHARACTERS] = len(text)
        if of_repetition:
            gopher.measure_repetition(text, breaks, words, out)
        if of_quality:
            gopher.measure_quality(text, breaks, words, out)
        clean = c4.cleaned(text, breaks, table, out) if of_c4 else text
        if of_c4 and differ(text, clean):
            ends[document] = encode(clean, changed, bounds[document])
            _measure_cleaned(clean, find_breaks(clean), split_words(clean), of_c4, of_fineweb, out)
        else:
            _measure_cleaned(text, breaks, words, of_c4, of_fineweb, out)
    return measured, changed, ends


def measure(texts: list[bytes], filters: Collection[str]) -> Measured:
    """A document over `JUDGED_BYTES` is measured by its start, and left as it is."""
    wanted = tuple(name in filters for name in QUALITY_FILTERS)
    values, bounds, table = packed([text[:JUDGED_BYTES] for text in texts])
    measured, changed, ends = _measure(values, bounds, table, wanted)
    cleaned = list(texts)
    for at in np.flatnonzero(ends >= 0).tolist():
        if len(texts[at]) <= JUDGED_BYTES:
            cleaned[at] = changed[bounds[at] : ends[at]].tobytes()
    return Measured(measured, cleaned)


def as_c4_leaves_them(texts: list[bytes]) -> list[bytes]:
    return measure(texts, ["c4"]).texts


@compiled
def _count_unlike_english(values: Bytes, bounds: Ints, table: Ints) -> tuple[int, int]:
    scripts = programs = 0
    for document in range(len(bounds) - 1):
        text = decoded(values, bounds[document], bounds[document + 1], table)
        letters = foreign = marks = statements = 0
        for character in text:
            letters, foreign = letters + (character & LETTER != 0), foreign + (character & OTHER_SCRIPT != 0)
            marks += character & OF_CODE != 0
        lines = all_lines(text, find_breaks(text))
        for line in range(len(lines)):
            start, stop = stripped(text, lines[line, 0], lines[line, 1])
            if start < stop:
                statements += text[lines[line, 0]] & SPACE != 0 or text[stop - 1] & CODE in _ENDS_OF_STATEMENTS
        if foreign > 0.3 * letters:
            scripts += 1
        elif marks > 0.02 * len(text) and statements > max(0.3 * len(lines), 1):
            programs += 1
    return scripts, programs


def count_unlike_english(texts: list[bytes]) -> tuple[int, int]:
    """How many are in another script than Latin, and how many look like source code."""
    return _count_unlike_english(*packed([text[:_SAMPLED_BYTES] for text in texts]))
