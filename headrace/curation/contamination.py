"""The step that removes what the evaluation sets share with the training data, unless that is boilerplate."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from headrace import storage
from headrace.cache import CacheEntry
from headrace.curation.eval_index import GRAM_WORDS, EvalIndex, IndexedSets, IndexPart, Prefilter
from headrace.curation.passed import Remainder, RemainderJob, after
from headrace.curation.removals import Removals, removal_rows
from headrace.curation.scratch import (
    USUAL_ROWS_A_SECOND,
    Ints,
    Rows,
    Workers,
    are_intact,
    new_file,
    read_rows,
    scratch_database,
    written,
)
from headrace.datasets.shard_mapper import ShardMapper
from headrace.errors import counted
from headrace.formats.conversations import spoken
from headrace.meter import Meter, metered
from headrace.parallel import IO_THREADS, map_in_threads
from headrace.schema import Stored, fingerprint
from headrace.storage import File

# A document that is a copy of an evaluation document has one row, however many grams it shares. `voter` is the least
# hash among a document's other grams, which its near copies are likely to have too, and other documents are not.
MATCH = np.dtype([("record", "<i8"), ("voter", "<i8"), ("gram", "<i4"), ("is_copy", "?")])

# A copy holds most of the original, lacks no whole passage of it, and is not mostly something else.
_LEAST_HELD, _LONGEST_GAP, _LEAST_SHARE_OF_COPY = 0.8, 20, 1 / 3
_MOST_SHARING = 10  # different training documents; GPT-3's number
_BYTES_A_SECOND = 80e6


class Matches(Stored):
    file: File


class Matcher:
    """Finds the grams that documents share with a part of the evaluation sets."""

    def __init__(self, index: EvalIndex) -> None:
        self.index = index
        self._new_grams = np.bincount(index.first_documents, minlength=len(index.sets))
        self._prefilter = Prefilter(index.hashes, slots_a_hash=8)

    def _is_copy(self, grams: Ints, words: int, original: int) -> bool:
        index = self.index
        its_grams = index.in_order[index.starts[original] : index.starts[original + 1]]
        held = np.flatnonzero(np.isin(its_grams, grams))
        gap = np.diff(held, prepend=-1, append=len(its_grams)).max() - 1
        is_whole = len(held) >= _LEAST_HELD * len(its_grams) and gap <= _LONGEST_GAP
        return bool(is_whole and len(its_grams) + GRAM_WORDS - 1 >= _LEAST_SHARE_OF_COPY * words)

    def _gram_of_copy(self, grams: Ints, words: int) -> int | None:
        """One of the grams of the evaluation document that this is a copy of."""
        originals, firsts, counts = np.unique(self.index.first_documents[grams], return_index=True, return_counts=True)
        likely = np.flatnonzero(2 * counts >= self._new_grams[originals])
        return next((int(grams[firsts[at]]) for at in likely if self._is_copy(grams, words, originals[at])), None)

    def matches(self, rows: Rows, texts: list[bytes]) -> Iterator[Rows]:
        from headrace.curation.shingles import runs_of

        hashes = self.index.hashes
        for runs, ends, lengths, owners in runs_of(texts, GRAM_WORDS, numbers_alike=False):
            places = np.flatnonzero(self._prefilter.may_match(runs))
            numbers = np.minimum(np.searchsorted(hashes, runs[places]), len(hashes) - 1)
            is_hit = hashes[numbers] == runs[places]
            pieces, firsts = np.unique(np.searchsorted(ends, places[is_hit], "right") - 1, return_index=True)
            runs[places[is_hit]] = np.iinfo(np.int64).max
            for piece, shared in zip(pieces.tolist(), np.split(numbers[is_hit], firsts[1:]), strict=False):
                grams = np.unique(shared)
                copied = self._gram_of_copy(grams, lengths[piece])
                found = np.empty(len(grams) if copied is None else 1, MATCH)
                found["record"] = rows[owners[piece]]["record"]
                found["voter"] = runs[ends[piece] : ends[piece + 1]].min()
                found["gram"] = grams if copied is None else copied
                found["is_copy"] = copied is not None
                yield found


@functools.lru_cache(1)
def matcher_for(file: File) -> Matcher:
    return Matcher(EvalIndex.load(file))


def match_shard(job: RemainderJob, index: File) -> Matches:
    matcher = matcher_for(index)
    path = job.entry.unused_path("matches", "rows")
    with new_file(path) as out:
        for rows, texts in job.remainder.passed.texts_without(job.remainder.removed):
            out.writelines(found.tobytes() for found in matcher.matches(rows, [*map(spoken, texts)]))
    matches = Matches(file=written(path))
    job.entry.save(matches)
    return matches


def cached_matches(job: RemainderJob) -> Matches | None:
    found = job.entry.load(Matches)
    return found if found and are_intact(found.file) else None


class _Excused(Stored):
    documents: int  # of the evaluation sets, of which most is boilerplate


def reasons_of(sets: IndexedSets) -> dict[str, str]:
    return {f"contaminated:{name}": f"it shares {GRAM_WORDS} words in a row with the set {name}" for name in sets.names}


def _votes(matches: Sequence[Matches]) -> Iterator[dict[str, Ints]]:
    """Copies of an evaluation document do not make it boilerplate, however many there are."""
    meter = Meter("loading matches", sum(each.file.size for each in matches))
    for each in matches:
        for rows in read_rows(each.file, MATCH):
            meter.add(rows.nbytes)
            yield {name: rows[name][~rows["is_copy"]] for name in ("gram", "voter")}


def _boilerplate(index: EvalIndex, matches: Sequence[Matches]) -> npt.NDArray[np.bool_]:
    """For each gram, whether it is no evidence."""
    common = np.zeros(len(index.hashes), bool)
    count = sum(each.file.size for each in matches) // MATCH.itemsize
    with scratch_database(count) as database:
        if database.load("votes", _votes(matches)):
            query = f"SELECT gram FROM (SELECT DISTINCT * FROM votes) GROUP BY gram HAVING count(*) > {_MOST_SHARING}"
            with metered("finding boilerplate", count, "matches", USUAL_ROWS_A_SECOND):
                common[np.fromiter((gram for (gram,) in database.rows(query)), np.int64)] = True
    # The end of a licence and the next few words are rare, and still no evidence.
    places = np.flatnonzero(common[index.in_order])
    nearly = common.copy()
    documents = np.searchsorted(index.starts, places, "right")
    first, last = index.starts[documents - 1], index.starts[documents] - 1
    for distance in range(-(GRAM_WORDS // 2), GRAM_WORDS // 2 + 1):
        nearly[index.in_order[np.clip(places + distance, first, last)]] = True
    return nearly


def _contaminated(
    remainder: Remainder, matches: Matches, index: EvalIndex, boilerplate: npt.NDArray[np.bool_]
) -> Iterator[Rows]:
    parts = (rows[rows["is_copy"] | ~boilerplate[rows["gram"]]] for rows in read_rows(matches.file, MATCH))
    evidence = np.concatenate([np.empty(0, MATCH), *(rows[np.unique(rows["record"], True)[1]] for rows in parts)])
    for rows in remainder.passed.rows_without(remainder.removed) if len(evidence) else ():
        rows = rows[np.isin(rows["record"], evidence["record"])]
        grams = evidence["gram"][np.searchsorted(evidence["record"], rows["record"])]
        yield removal_rows(rows, index.sets[index.first_documents[grams]])


def _removals(
    remainders: Sequence[Remainder], part: IndexPart, reasons: list[str], workers: Workers
) -> tuple[list[Removals], _Excused]:
    cache = workers.cache
    whole = fingerprint(part.digest, [each.identity for each in remainders])
    threads = storage.threads_for(cache.folder, IO_THREADS // 2)
    entries = [cache.entry("curation/contaminated", 1, whole, each.identity) for each in remainders]
    of_all = cache.entry("curation/contaminated", 1, whole)
    if excused := of_all.load(_Excused):
        cached = map_in_threads(Removals.cached, entries, threads)
        if all(cached):
            return [*filter(None, cached)], excused
    jobs = [RemainderJob(each, cache.entry("curation/matches", 1, part.digest, each.identity)) for each in remainders]
    mapper = ShardMapper(cached_matches, functools.partial(match_shard, index=part.file), _BYTES_A_SECOND)
    matches = workers.map("contamination", mapper, jobs)
    index = matcher_for(part.file).index
    matcher_for.cache_clear()
    boilerplate = _boilerplate(index, matches)
    common = np.add.reduceat(boilerplate[index.in_order], index.starts[:-1], dtype=np.int64)
    excused = _Excused(documents=int(np.count_nonzero(2 * common > np.diff(index.starts))))
    of_all.save(excused)

    def decide(work: tuple[Remainder, Matches, CacheEntry]) -> Removals:
        remainder, its_matches, entry = work
        rows = _contaminated(remainder, its_matches, index, boilerplate)
        removals = Removals.write(entry, rows, reasons, remainder.passed.excerpt_of)
        entry.save(removals)
        return removals

    meter = Meter("judging matches", len(remainders), "shards")
    return map_in_threads(meter.counting(decide), [*zip(remainders, matches, entries, strict=True)], threads), excused


def without_contamination(
    remainders: Sequence[Remainder], sets: IndexedSets, workers: Workers
) -> tuple[list[Remainder], list[str]]:
    """And warnings of what may be left."""
    excused = 0
    warnings = []
    for part in sets.parts:
        removed, of_part = _removals(remainders, part, [*reasons_of(sets)], workers)
        remainders = after(remainders, removed)
        excused += of_part.documents
    if sets.short_documents:
        short = counted(sets.short_documents, "evaluation document")
        warnings.append(f"Under {GRAM_WORDS} words, only a whole copy is found. That is so for {short}.")
    if excused:
        warnings.append(
            f"Most of the text of {counted(excused, 'evaluation document')} stays in training, as boilerplate: "
            f"over {_MOST_SHARING} different documents hold it."
        )
    return list(remainders), warnings
