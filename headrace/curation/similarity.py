"""Whether one text is a near copy of another, by their shingles themselves and not by an estimate."""

from typing import Any, NamedTuple

import numpy as np

from headrace.curation.shingles import SHINGLE_WORDS, runs_of
from headrace.formats.machine import compiled, compiled_without_arrays

LEAST_SIMILARITY = 0.8
# Two texts that each have a short passage of their own are different ones around the same licence or template.
# A long passage is worth keeping even if the other text is nothing but that licence.
_SHORT_PASSAGE_WORDS, _LONG_PASSAGE_WORDS = 50, 200
_BYTES_COMPARED_IN_FULL = 4 << 20


class Shingles(NamedTuple):
    in_order: Any
    distinct: Any  # sorted
    sampling: int  # of a long text, only those that this divides

    @classmethod
    def of(cls, text: bytes) -> "Shingles":
        sampling = 1 << (len(text) // _BYTES_COMPARED_IN_FULL).bit_length()
        parts = (
            [runs for runs, *_ in runs_of([text], SHINGLE_WORDS, True)] if sampling == 1 else _sampled(text, sampling)
        )
        in_order = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return cls(in_order, _distinct(np.sort(in_order)), sampling)

    @property
    def nbytes(self) -> int:
        return int(self.in_order.nbytes + self.distinct.nbytes) + 500

    def sampled(self, sampling: int) -> "Shingles":
        if sampling <= self.sampling:
            return self
        in_order, distinct = (each[each % sampling == 0] for each in (self.in_order, self.distinct))
        return Shingles(in_order, distinct, sampling)


def _sampled(text: bytes, sampling: int) -> list[Any]:
    return [runs[runs % sampling == 0] for runs, *_ in runs_of([text], SHINGLE_WORDS, True)]


@compiled
def _distinct(ordered: Any) -> Any:
    count = 0
    for value in ordered:
        if not count or value != ordered[count - 1]:
            ordered[count] = value
            count += 1
    return ordered[:count]


@compiled_without_arrays
def _jaccard(first: Any, second: Any) -> float:
    shared = mine = theirs = 0
    while mine < len(first) and theirs < len(second):
        one, other = first[mine], second[theirs]
        shared, mine, theirs = shared + (one == other), mine + (one <= other), theirs + (one >= other)
    return shared / max(len(first) + len(second) - shared, 1)


@compiled
def _longest_own_passage(in_order: Any, others: Any) -> int:
    longest = length = 0
    for shingle in in_order:
        at = np.searchsorted(others, shingle)
        length = 0 if at < len(others) and others[at] == shingle else length + 1
        longest = max(longest, length)
    return longest


def _own_words(text: Shingles, other: Shingles) -> int:
    """In a row. In a sample, the few shingles that one changed word makes new must not look like a passage."""
    return (
        max(_longest_own_passage(text.in_order, other.distinct) - (SHINGLE_WORDS if text.sampling > 1 else 0), 0)
        * text.sampling
    )


def is_near_copy(text: Shingles, original: Shingles) -> bool:
    text, original = text.sampled(original.sampling), original.sampled(text.sampling)
    if _jaccard(text.distinct, original.distinct) < LEAST_SIMILARITY:
        return False
    if (own := _own_words(text, original)) < _SHORT_PASSAGE_WORDS:
        return True
    return own < _LONG_PASSAGE_WORDS and _own_words(original, text) < _SHORT_PASSAGE_WORDS
