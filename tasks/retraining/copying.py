"""Writes a night's documents as shards of their own, so that its job reads nothing else."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.cache import Cache, CacheEntry
from headrace.curation.filtering import payloads_of
from headrace.curation.gate_copies import GateSets, are_gate_copies, compare_with_gates
from headrace.curation.passed import as_shard, with_lengths
from headrace.curation.scratch import are_intact, new_file, written
from headrace.datasets.blocks import BlockSource
from headrace.datasets.manifest import Lengths, Shard, Source, Split
from headrace.datasets.shard_mapper import ShardJob, ShardMapper, shard_jobs
from headrace.datasets.shard_reading import Reading
from headrace.formats.frames import frame
from headrace.formats.hashing import are_among, document_hashes
from headrace.formats.interface import Columns, Documents
from headrace.meter import Meter
from headrace.permutation import permute
from headrace.schema import Stored
from tasks.retraining.hashes import Hashes, Mask
from tasks.retraining.quarantine import source_path
from tasks.retraining.survey import Surveyor, content_id, lengths_of, sound_documents

_BLOCKS_AT_ONCE = 32
_BYTES_A_SECOND = 100e6
_MOST_READ = 20  # times the replay's size, where few documents are of use


def drawn(source: Source, split: Split, is_wanted: Callable[[Hashes], Mask], *seed: int) -> Iterator[Documents]:
    """Documents from all over a source, in a seeded order, at a cost that does not depend on its size.
    Damage is passed over: validation has reported it."""
    blocks = BlockSource(source, split, skip_damage=True)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        chosen = permute(range(start, min(start + _BLOCKS_AT_ONCE, len(blocks))), len(blocks), *seed)
        for documents in blocks.read_each(chosen.tolist()):
            yield documents.only(is_wanted(document_hashes(documents, split.columns.token_ids)))


class _Copy(Stored):
    shard: Shard


class _CopyJob(NamedTuple):
    shard: Shard
    reading: Reading
    entry: CacheEntry
    hashes: Hashes  # sorted


def _cached(entry: CacheEntry) -> _Copy | None:
    found = entry.load(_Copy)
    return found if found and are_intact(found.shard.file) else None


def _write(entry: CacheEntry, parts: Iterable[Documents], columns: Columns) -> _Copy:
    path = entry.unused_path("documents", "tfrecord")
    lengths = Lengths(0, 0, 0)
    digest = xxhash.xxh3_128()
    records = 0
    with new_file(path) as out:
        for documents in filter(None, parts):
            content = b"".join(map(frame, payloads_of(documents, columns)))
            out.write(content)
            digest.update(content)
            lengths = with_lengths(lengths, lengths_of(documents))
            records += len(documents)
    copy = _Copy(shard=as_shard(written(path), records, digest.hexdigest(), lengths))
    entry.save(copy)
    return copy


def _copy(job: _CopyJob, are_wanted: bool, skip_damage: bool) -> _Copy:
    parts = (
        each.only(are_among(document_hashes(each, job.reading.columns.token_ids), job.hashes) == are_wanted)
        for each in sound_documents(ShardJob(job.shard, job.reading, job.entry), skip_damage)
    )
    return _write(job.entry, parts, job.reading.columns)


def _digest(hashes: Hashes) -> str:
    return xxhash.xxh3_128_hexdigest(hashes.tobytes())


def copy_documents(
    split: Split, hashes: Mapping[Shard, Hashes], folder: str, surveyor: Surveyor, are_wanted: bool
) -> list[list[Shard]]:
    """For each source, the copies of these shards that are not empty. A copy has the documents with those sorted
    hashes if they `are_wanted`, and else all the others."""

    def entry(shard: Shard, reading: Reading) -> CacheEntry:
        return Cache(folder).entry("chosen", 1, content_id(shard, reading), _digest(hashes[shard]), are_wanted)

    jobs = [_CopyJob(*job, hashes[job.shard]) for job in shard_jobs(split.only(hashes.__contains__), entry)]
    compute = functools.partial(_copy, are_wanted=are_wanted, skip_damage=surveyor.skip_damage)
    mapper = ShardMapper[_CopyJob, _Copy](lambda job: _cached(job.entry), compute, _BYTES_A_SECOND)
    copies = {
        job.shard: copy.shard.replace(origin=source_path(job.shard))
        for job, copy in zip(jobs, surveyor.workers.map("copying", mapper, jobs), strict=True)
        if copy.shard.records
    }
    return [[copies[shard] for shard in source.shards if shard in copies] for source in split.sources]


def _cut(document: bytes | NDArray[np.int32], size: int) -> bytes | NDArray[np.int32]:
    return document[:size].decode(errors="ignore").encode() if isinstance(document, bytes) else document[:size]


def _up_to(parts: Iterator[Documents], size: int, gates: GateSets, reading: Reading) -> Iterator[Documents]:
    left = size
    may_read = _MOST_READ * size
    meter = Meter("drawing the replay", size)
    for documents in filter(None, parts):
        lengths = lengths_of(documents)
        may_read -= int(lengths.sum())
        hashes = document_hashes(documents, reading.columns.token_ids)
        kinships, held = compare_with_gates(gates, documents, hashes, reading.kind)
        is_taken = (lengths > 0) & ~are_gate_copies(kinships, hashes) & ~np.isin(hashes, held["hash"])
        may_be_cut = len(documents.columns) == 1 and reading.kind != "conversations"
        if may_be_cut and lengths.max() > size:  # a book must not be many times the replay
            documents.columns[0] = [_cut(each, size) if len(each) > size else each for each in documents.columns[0]]
        taken = lengths_of(documents) * is_taken
        yield documents.only(is_taken & (np.cumsum(taken) - taken / 2 <= left))
        left -= int(taken.sum())
        meter.reach(size - left)
        if left <= 0 or may_read <= 0:
            return


def copy_replay(
    source: Source, split: Split, size: int, unseen: Hashes, gates: GateSets, folder: str, seed: int
) -> Shard:
    """About `size` bytes or ids of the source's documents, less those whose hashes are among `unseen`."""
    inputs = split.replace(sources=(source,)).content_fingerprint, size, _digest(unseen), gates.digest, seed
    entry = Cache(folder).entry("replay", 1, *inputs)
    parts = drawn(source, split, lambda hashes: ~are_among(hashes, unseen), seed)
    reading = Reading.of(source, split)
    return (_cached(entry) or _write(entry, _up_to(parts, size, gates, reading), reading.columns)).shard
