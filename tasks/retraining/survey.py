"""Reads a shard once, and notes of each document its hash, its length, and whether it gives the gate away."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from headrace import storage
from headrace.cache import CacheEntry, verified
from headrace.curation.gate_copies import HELD_WORD, UNRELATED, GateSets, are_gate_copies, index_of, piece_index_of
from headrace.curation.passed import numbered_documents
from headrace.curation.scratch import Workers, are_intact, new_file, written
from headrace.datasets.manifest import Shard, Split
from headrace.datasets.shard_mapper import ShardJob, ShardMapper, shard_jobs
from headrace.datasets.shard_reading import Reading, describe_damage
from headrace.errors import DataError
from headrace.formats.hashing import document_hashes
from headrace.formats.interface import Documents
from headrace.meter import note_share
from headrace.parallel import IO_THREADS, map_in_threads
from headrace.registry import HashRange
from headrace.schema import Added, Stored, fingerprint
from headrace.storage import File

# The registry's files of document hashes: eight bytes a document, and read a bounded part at a time.


HASH = np.dtype("<u8")
Hashes = NDArray[np.uint64]
_PART_DOCUMENTS = 1 << 17

# A night's file under its own name holds the new documents that it trained on. Its others have these endings.
WITHHELD = ".withheld"  # the new documents that would have given an evaluation set away
GATE_RUNS = ".runs"  # no documents, but the runs of the gate's words that its data held in pieces
QUEUE = ".queue"  # all that it could have trained on, the newest first
BY_SHARD = ".shards"  # the same, for putting a shard's documents into quarantine


def joined(parts: Iterable[Any]) -> Hashes:
    return np.concatenate([np.empty(0, HASH), *parts])


def are_among(hashes: Any, ordered: Any) -> Any:
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return ordered[np.minimum(np.searchsorted(ordered, hashes), len(ordered) - 1)] == hashes


def found_in(ordered: Any, parts: Iterable[Any]) -> Any:
    """For each of these distinct, sorted hashes, whether any part holds it."""
    found = np.zeros(len(ordered), bool)
    for part in parts if len(ordered) else ():
        found[np.searchsorted(ordered, part[are_among(part, ordered)])] = True
    return found


def first_places(ordered: Hashes, parts: Iterable[Hashes]) -> NDArray[np.int64]:
    """For each of these distinct, sorted hashes, where it first stands in the parts, or -1."""
    places, start = np.full(len(ordered), -1), 0
    for part in parts if len(ordered) else ():
        hits = np.flatnonzero(are_among(part, ordered))
        which, first = np.unique(np.searchsorted(ordered, part[hits]), return_index=True)
        is_first = places[which] < 0
        places[which[is_first]] = start + hits[first[is_first]]
        start += len(part)
    return places


class HashFiles:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files = {file.name.removesuffix(".u64"): file for file in storage.list_folder(folder).files}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def whole(self, names: Iterable[str]) -> list[HashRange]:
        return [HashRange(name, 0, self._files[name].size // HASH.itemsize) for name in names if name in self]

    def _read(self, part: HashRange) -> Any:
        read = storage.range_reader(self._files[part.name])
        return np.frombuffer(read(part.start * HASH.itemsize, part.documents * HASH.itemsize), HASH)

    def read(self, ranges: Iterable[HashRange]) -> Iterator[Any]:
        parts = [
            HashRange(name, start + done, min(_PART_DOCUMENTS, documents - done))
            for name, start, documents in ranges
            for done in range(0, documents if name in self else 0, _PART_DOCUMENTS)
        ]
        threads = IO_THREADS if storage.in_bucket(self._folder) else 1
        for at in range(0, len(parts), IO_THREADS):
            note_share(at / len(parts))
            yield joined(map_in_threads(self._read, parts[at : at + IO_THREADS], threads))

    def write(self, name: str, parts: Iterable[Any]) -> None:
        with new_file(path := f"{self._folder}/{name}.u64") as out:
            out.writelines(np.ascontiguousarray(part, HASH).tobytes() for part in parts)
        self._files[name] = written(path)


SURVEY_STEP = "survey"
_ROW = np.dtype([("hash", "<u8"), ("length", "<i4"), ("is_gate_copy", "?")])
_BYTES_A_SECOND = 30e6


class Survey(Stored):
    file: File
    documents: int
    gate_copies: tuple[int, ...]  # their hashes, one for each
    held_words: Annotated[File | None, Added(None)] = None  # of the gate's, by its documents that are pieces of those

    def rows(self) -> Any:
        return np.frombuffer(storage.read(verified(self.file.path)), _ROW)


def content_id(shard: Shard, reading: Reading) -> str:
    """After full validation it survives a copy or a `touch`."""
    return shard.digest or fingerprint(shard.version, reading.cache_key)


def content_ids(split: Split) -> list[str]:
    return [content_id(shard, Reading.of(source, split)) for source in split.sources for shard in source.shards]


def lengths_of(documents: Documents) -> Any:
    return sum(np.fromiter(map(len, column), np.int64, len(documents)) for column in documents.columns)


def sound_documents(job: ShardJob, skip_damage: bool) -> Iterator[Documents]:
    for _, documents in numbered_documents(job.shard, job.reading):
        if documents.damage and not skip_damage:
            raise DataError(describe_damage(documents.damage[0], job.shard, job.reading.format))
        yield documents


def _survey(job: ShardJob, gates: GateSets, skip_damage: bool) -> Survey:
    parts, kinships, words = [], [], [np.empty(0, HELD_WORD)]
    for documents in sound_documents(job, skip_damage):
        parts.append(part := np.zeros(len(documents), _ROW))
        part["hash"], part["length"] = document_hashes(documents, job.reading.columns.token_ids), lengths_of(documents)
        if gates.splits:
            kinships.append(index_of(gates).kinships(documents.columns[0]))
            words.append(piece_index_of(gates).held_words(documents.columns[0], part["hash"]))
        else:
            kinships.append(np.full(len(documents), UNRELATED))
    rows, held = np.concatenate(parts), np.concatenate(words)
    rows["is_gate_copy"] = are_gate_copies(np.concatenate(kinships), rows["hash"])

    def saved(name: str, array: Any) -> File:
        storage.write(path := job.entry.unused_path(name, "rows"), array.tobytes())
        return written(path)

    survey = Survey(
        file=saved("documents", rows),
        documents=len(rows),
        gate_copies=tuple(rows["hash"][rows["is_gate_copy"]].tolist()),
        held_words=saved("words", held) if len(held) else None,
    )
    job.entry.save(survey)
    return survey


def _cached(job: ShardJob) -> Survey | None:
    found = job.entry.load(Survey)
    return found if found and are_intact(found.file, found.held_words) else None


def _held_words(surveys: Sequence[Survey]) -> Any:
    parts = (storage.read(verified(each.held_words.path)) for each in surveys if each.held_words)
    return np.frombuffer(b"".join(parts), HELD_WORD)


def gate_runs_in(surveys: Sequence[Survey], gates: GateSets) -> Hashes:
    """The gate's runs of words that these shards hold in pieces, for later nights to add to."""
    held = _held_words(surveys)
    return piece_index_of(gates).runs_in(held) if len(held) else joined([])


def hashes_to_withhold(
    surveys: Sequence[Survey], gates: GateSets, split: Split, earlier_runs: Iterable[Hashes] = ()
) -> Hashes:
    """The documents that give a gate document away, alone or together, and those that `split` withholds already."""
    parts = [np.array(hashes, HASH) for hashes in (split.withheld, *(each.gate_copies for each in surveys))]
    if len(held := _held_words(surveys)):
        parts.append(piece_index_of(gates).telling_pieces(held, joined(earlier_runs)))
    return np.unique(joined(parts))


def survey(split: Split, gates: GateSets, skip_damage: bool, workers: Workers) -> list[Survey]:
    """One for each shard."""
    of_gates = gates.digest

    def entry(shard: Shard, reading: Reading) -> CacheEntry:
        return workers.cache.entry("surveys", 2, content_id(shard, reading), of_gates, skip_damage)

    mapper = ShardMapper(_cached, functools.partial(_survey, gates=gates, skip_damage=skip_damage), _BYTES_A_SECOND)
    return workers.map(SURVEY_STEP, mapper, shard_jobs(split, entry))
