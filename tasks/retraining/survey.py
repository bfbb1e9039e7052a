"""Reads a shard once, and notes of each document its hash, its length, and whether it gives the gate away."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import storage
from headrace.cache import CacheEntry, verified
from headrace.curation.filtering import numbered_documents
from headrace.curation.gate_copies import HELD_WORD, GateSets, are_gate_copies, compare_with_gates, piece_index_of
from headrace.curation.scratch import Workers, are_intact, written
from headrace.datasets.manifest import Shard, Split
from headrace.datasets.shard_mapper import ShardJob, ShardMapper, shard_jobs
from headrace.datasets.shard_reading import Reading, describe_damage
from headrace.errors import DataError
from headrace.formats.hashing import document_hashes
from headrace.formats.interface import Documents
from headrace.schema import Added, Stored, fingerprint
from headrace.storage import File
from tasks.retraining.hashes import HASH, Hashes, joined

SURVEY_STEP = "survey"
_ROW = np.dtype([("hash", "<u8"), ("length", "<i4"), ("is_gate_copy", "?")])
Rows = NDArray[np.void]  # one `_ROW` for each document
_BYTES_A_SECOND = 30e6


class Survey(Stored):
    file: File
    documents: int
    gate_copies: tuple[int, ...]  # their hashes, one for each
    held_words: Annotated[File | None, Added(None)] = None  # of the gate's, by its documents that are pieces of those

    def rows(self) -> Rows:
        return np.frombuffer(storage.read(verified(self.file.path)), _ROW)


def content_id(shard: Shard, reading: Reading) -> str:
    """After full validation it survives a copy or a `touch`."""
    return shard.digest or fingerprint(shard.version, reading.cache_key)


def content_ids(split: Split) -> list[str]:
    return [content_id(shard, Reading.of(source, split)) for source in split.sources for shard in source.shards]


def lengths_of(documents: Documents) -> NDArray[np.int64]:
    lengths = (np.fromiter(map(len, column), np.int64, len(documents)) for column in documents.columns)
    return sum(lengths, np.zeros(len(documents), np.int64))


def sound_documents(job: ShardJob, skip_damage: bool) -> Iterator[Documents]:
    for _, documents in numbered_documents(job.shard, job.reading):
        if documents.damage and not skip_damage:
            raise DataError(describe_damage(documents.damage[0], job.shard, job.reading.format))
        yield documents


def _survey(job: ShardJob, gates: GateSets, skip_damage: bool) -> Survey:
    parts, kinships = [], []
    words = [np.empty(0, HELD_WORD)]
    for documents in sound_documents(job, skip_damage):
        part = np.zeros(len(documents), _ROW)
        part["hash"] = document_hashes(documents, job.reading.columns.token_ids)
        part["length"] = lengths_of(documents)
        parts.append(part)
        of_part, held = compare_with_gates(gates, documents, part["hash"], job.reading.kind)
        kinships.append(of_part)
        words.append(held)
    rows, held = np.concatenate(parts), np.concatenate(words)
    rows["is_gate_copy"] = are_gate_copies(np.concatenate(kinships), rows["hash"])

    def saved(name: str, array: NDArray[np.void]) -> File:
        path = job.entry.unused_path(name, "rows")
        storage.write(path, array.tobytes())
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


def _held_words(surveys: Sequence[Survey]) -> NDArray[np.void]:
    parts = (storage.read(verified(each.held_words.path)) for each in surveys if each.held_words)
    return np.frombuffer(b"".join(parts), HELD_WORD)


class Surveyor(NamedTuple):
    """How tonight's shards are read, and which gate sets they are compared with."""

    gates: GateSets
    skip_damage: bool
    workers: Workers

    def survey(self, split: Split) -> list[Survey]:
        """One for each shard."""
        of_gates = self.gates.digest

        def entry(shard: Shard, reading: Reading) -> CacheEntry:
            return self.workers.cache.entry("surveys", 2, content_id(shard, reading), of_gates, self.skip_damage)

        compute = functools.partial(_survey, gates=self.gates, skip_damage=self.skip_damage)
        return self.workers.map(SURVEY_STEP, ShardMapper(_cached, compute, _BYTES_A_SECOND), shard_jobs(split, entry))

    def gate_runs_in(self, surveys: Sequence[Survey]) -> Hashes:
        """The gate's runs of words that these shards hold in pieces, for later nights to add to."""
        held = _held_words(surveys)
        return piece_index_of(self.gates).runs_in(held) if len(held) else joined([])

    def hashes_to_withhold(
        self, surveys: Sequence[Survey], split: Split, earlier_runs: Iterable[Hashes] = ()
    ) -> Hashes:
        """The documents that give a gate document away, alone or together, and those that `split` withholds already."""
        parts = [np.array(hashes, HASH) for hashes in (split.withheld, *(each.gate_copies for each in surveys))]
        held = _held_words(surveys)
        if len(held):
            parts.append(piece_index_of(self.gates).telling_pieces(held, joined(earlier_runs)))
        return np.unique(joined(parts))
