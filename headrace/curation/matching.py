"""Finds the grams that a shard's documents share with a part of the evaluation sets."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.curation.eval_index import GRAM_WORDS, EvalIndex
from headrace.curation.passed import RemainderJob
from headrace.curation.rows import are_intact, new_file, written
from headrace.schema import Stored
from headrace.storage import File

# A document that is a copy of an evaluation document has one row, however many grams it shares. `voter` is the least
# hash among a document's other grams, which its near copies are likely to have too, and other documents are not.
MATCH = np.dtype([("record", "<i8"), ("voter", "<i8"), ("gram", "<i4"), ("is_copy", "?")])

# A copy holds most of the original, lacks no whole passage of it, and is not mostly something else.
_LEAST_HELD, _LONGEST_GAP, _LEAST_SHARE_OF_COPY = 0.8, 20, 1 / 3


class Matches(Stored):
    file: File


class Matcher:
    def __init__(self, index: EvalIndex) -> None:
        self.index = index
        self._new_grams = np.bincount(index.first_documents, minlength=len(index.sets))
        # Few grams match, and a glance at this table rules out most of the others without a search.
        self._mask = (8 << len(index.hashes).bit_length()) - 1
        self._may_match = np.zeros(self._mask + 1, bool)
        self._may_match[index.hashes & self._mask] = True

    def _is_copy(self, grams: Any, words: int, original: int) -> bool:
        index = self.index
        its_grams = index.in_order[index.starts[original] : index.starts[original + 1]]
        held = np.flatnonzero(np.isin(its_grams, grams))
        gap = np.diff(held, prepend=-1, append=len(its_grams)).max() - 1
        is_whole = len(held) >= _LEAST_HELD * len(its_grams) and gap <= _LONGEST_GAP
        return bool(is_whole and len(its_grams) + GRAM_WORDS - 1 >= _LEAST_SHARE_OF_COPY * words)

    def _gram_of_copy(self, grams: Any, words: int) -> int | None:
        """One of the grams of the evaluation document that this is a copy of."""
        originals, firsts, counts = np.unique(self.index.first_documents[grams], return_index=True, return_counts=True)
        likely = np.flatnonzero(2 * counts >= self._new_grams[originals])
        return next((int(grams[firsts[at]]) for at in likely if self._is_copy(grams, words, originals[at])), None)

    def matches(self, rows: Any, texts: list[bytes]) -> Iterator[Any]:
        from headrace.curation.shingles import runs_of

        hashes = self.index.hashes
        for runs, ends, lengths, owners in runs_of(texts, GRAM_WORDS, numbers_alike=False):
            places = np.flatnonzero(self._may_match[runs & self._mask])
            numbers = np.minimum(np.searchsorted(hashes, runs[places]), len(hashes) - 1)
            is_hit = hashes[numbers] == runs[places]
            pieces, firsts = np.unique(np.searchsorted(ends, places[is_hit], "right") - 1, return_index=True)
            runs[places[is_hit]] = np.iinfo(np.int64).max
            for piece, shared in zip(pieces.tolist(), np.split(numbers[is_hit], firsts[1:]), strict=False):
                copied = self._gram_of_copy(grams := np.unique(shared), lengths[piece])
                found, row = np.empty(len(grams) if copied is None else 1, MATCH), rows[owners[piece]]
                found["record"], found["voter"] = row["record"], runs[ends[piece] : ends[piece + 1]].min()
                found["gram"], found["is_copy"] = grams if copied is None else copied, copied is not None
                yield found


@functools.lru_cache(1)
def matcher_for(file: File) -> Matcher:
    return Matcher(EvalIndex.load(file))


def match_shard(job: RemainderJob, index: File) -> Matches:
    matcher = matcher_for(index)
    with new_file(path := job.entry.unused_path("matches", "rows")) as out:
        for rows, texts in job.remainder.passed.texts_without(job.remainder.removed):
            out.writelines(found.tobytes() for found in matcher.matches(rows, texts))
    job.entry.save(matches := Matches(file=written(path)))
    return matches


def cached_matches(job: RemainderJob) -> Matches | None:
    found = job.entry.load(Matches)
    return found if found and are_intact(found.file) else None
