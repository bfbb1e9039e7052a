"""The step that removes copies. A shard's verdicts depend only on the shards before it, and are cached so."""

import array
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from headrace import storage
from headrace.cache import CacheEntry
from headrace.curation.candidates import Candidate, find_candidates
from headrace.curation.passed import Remainder, after
from headrace.curation.removals import Removals
from headrace.curation.scratch import REMOVAL, Rows, Workers, scratch_database, shard_and_record
from headrace.parallel import map_in_threads

if TYPE_CHECKING:
    from headrace.curation.near_copies import Verifier

REASONS = {
    "exact_duplicate": "an earlier document is the same",
    "near_duplicate": "an earlier document is nearly the same",
}
_EXACT, _NEAR = range(2)
_PREFETCHED = 128


def _entries(remainders: Sequence[Remainder], workers: Workers, signs_count: bool) -> list[CacheEntry]:
    entries = []
    before = "signs" if signs_count else ""
    for each in remainders:
        entries.append(workers.cache.entry("curation/duplicates", 1, before, each.identity))
        before = entries[-1].folder.rpartition("/")[2]
    return entries


def _verdict(candidate: Candidate, verifier: "Verifier | None", is_new: bool) -> tuple[int, int | None]:
    """The reason, and the kept document that it is a copy of, if there is one."""
    if candidate.same_as is None:
        return _NEAR, verifier.original_of(candidate, is_known_kept=not is_new) if verifier else None
    kept = verifier.removed_for(candidate.same_as) if verifier else None
    return (_EXACT, candidate.same_as) if kept is None else (_NEAR, kept)


def _copies(candidates: Iterator[Candidate], verifier: "Verifier | None", first_new: int) -> Iterator[tuple[int, ...]]:
    """Each one's shard, and then its row."""
    while batch := [*itertools.islice(candidates, _PREFETCHED)]:
        if verifier:
            verifier.prefetch([each for each in batch if shard_and_record(each.id)[0] >= first_new])
        for each in batch:
            shard, record = shard_and_record(each.id)
            reason, kept = _verdict(each, verifier, shard >= first_new)
            if kept is not None:
                yield shard, record, each.offset, each.size, each.length, reason, kept


def _rows_by_shard(copies: Iterator[tuple[int, ...]], shards: range) -> Iterator[Rows]:
    copy = next(copies, None)
    for shard in shards:
        numbers = array.array("q")
        while copy and copy[0] == shard:
            numbers.extend(copy[1:])
            copy = next(copies, None)
        yield np.rec.fromarrays(np.array(numbers, np.int64).reshape(-1, len(REMOVAL.descr)).T, REMOVAL)


def find_duplicates(remainders: Sequence[Remainder], workers: Workers, signs_count: bool) -> list[Removals]:
    entries = _entries(remainders, workers, signs_count)
    cached = map_in_threads(Removals.cached, entries, storage.threads_for(workers.cache.folder))
    found = [*filter(None, itertools.takewhile(bool, cached))]
    new = range(len(found), len(remainders))
    if not new:
        return found
    compared = [*after(remainders[: new.start], found), *remainders[new.start :]]
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(scratch_database(sum(each.documents for each in compared)))
        verifier = None
        if remainders[0].passed.bands:
            from headrace.curation.near_copies import Verifier

            verifier = stack.enter_context(contextlib.closing(Verifier(compared, database.folder, signs_count)))
        copies = _copies(find_candidates(database, compared, new.start), verifier, new.start)
        for shard, rows in zip(new, _rows_by_shard(copies, new), strict=True):
            passed = remainders[shard].passed
            found.append(Removals.write(entries[shard], [rows], [*REASONS], passed.excerpt_of))
            entries[shard].save(found[-1])
    workers.computed["duplicates"] += len(new)
    return found
