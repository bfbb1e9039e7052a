"""Writes a night's documents as shards of their own, so that its job reads nothing else."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from headrace.cache import Cache, CacheEntry
from headrace.curation.filtering import payloads_of
from headrace.curation.gate_copies import GateSets, are_gate_copies, index_of, piece_index_of
from headrace.curation.passed import as_shard, with_lengths
from headrace.curation.scratch import Workers, are_intact, new_file, written
from headrace.datasets.blocks import BlockSource
from headrace.datasets.manifest import Lengths, Shard, Source, Split
from headrace.datasets.shard_mapper import ShardJob, ShardMapper
from headrace.datasets.shard_reading import Reading
from headrace.formats.frames import frame
from headrace.formats.hashing import document_hashes
from headrace.formats.interface import Columns, Documents
from headrace.meter import Meter
from headrace.permutation import permute
from headrace.schema import Stored
from tasks.retraining.survey import are_among, content_id, lengths_of, sound_documents

# Documents from all over a source, in a seeded order, at a cost that does not depend on its size.


_BLOCKS_AT_ONCE = 32


def drawn(source: Source, split: Split, is_wanted: Callable[[Any], Any], *seed: int) -> Iterator[Documents]:
    """A block at a time. `is_wanted` takes hashes. Damage is passed over: validation has reported it."""
    blocks = BlockSource(source, split, skip_damage=True)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        chosen = permute(range(start, min(start + _BLOCKS_AT_ONCE, len(blocks))), len(blocks), *seed)
        for documents in blocks.read_each(chosen.tolist()):
            yield documents.only(is_wanted(document_hashes(documents, split.columns.token_ids)))


_BYTES_A_SECOND = 100e6
_MOST_READ = 20  # times the replay's size, where few documents are of use


class _Copy(Stored):
    shard: Shard


class Choice(NamedTuple):
    """Some of a shard's documents."""

    shard: Shard
    reading: Reading
    hashes: Any  # sorted
    are_wanted: bool  # or else all others are


class _CopyJob(NamedTuple):
    choice: Choice
    entry: CacheEntry

    @property
    def shard(self) -> Shard:
        return self.choice.shard


def _cached(entry: CacheEntry) -> _Copy | None:
    found = entry.load(_Copy)
    return found if found and are_intact(found.shard.file) else None


def _write(entry: CacheEntry, parts: Iterable[Documents], columns: Columns) -> _Copy:
    lengths, digest, records = Lengths(0, 0, 0), xxhash.xxh3_128(), 0
    with new_file(path := entry.unused_path("documents", "tfrecord")) as out:
        for documents in filter(None, parts):
            out.write(content := b"".join(map(frame, payloads_of(documents, columns))))
            digest.update(content)
            lengths, records = with_lengths(lengths, lengths_of(documents)), records + len(documents)
    entry.save(copy := _Copy(shard=as_shard(written(path), records, digest.hexdigest(), lengths)))
    return copy


def _copy(job: _CopyJob, skip_damage: bool) -> _Copy:
    shard, reading, hashes, are_wanted = job.choice
    parts = (
        each.only(are_among(document_hashes(each, reading.columns.token_ids), hashes) == are_wanted)
        for each in sound_documents(ShardJob(shard, reading, job.entry), skip_damage)
    )
    return _write(job.entry, parts, reading.columns)


def _digest(hashes: Any) -> str:
    return xxhash.xxh3_128_hexdigest(hashes.tobytes())


def copy_choices(choices: list[Choice], folder: str, skip_damage: bool, workers: Workers) -> list[Shard]:
    def entry(each: Choice) -> CacheEntry:
        return Cache(folder).entry("chosen", 1, content_id(*each[:2]), _digest(each.hashes), each.are_wanted)

    copy = functools.partial(_copy, skip_damage=skip_damage)
    mapper = ShardMapper[_CopyJob, _Copy](lambda job: _cached(job.entry), copy, _BYTES_A_SECOND)
    copies = workers.map("copying", mapper, [_CopyJob(each, entry(each)) for each in choices])
    return [
        copy.shard.replace(origin=each.shard.origin or each.shard.file.path)
        for copy, each in zip(copies, choices, strict=True)
    ]


def _cut(document: Any, size: int) -> Any:
    return document[:size].decode(errors="ignore").encode() if isinstance(document, bytes) else document[:size]


def _up_to(parts: Iterator[Documents], size: int, gates: GateSets) -> Iterator[Documents]:
    left, may_read, meter = size, _MOST_READ * size, Meter("drawing the replay", size)
    for documents in filter(None, parts):
        lengths = lengths_of(documents)
        is_taken, may_read = lengths > 0, may_read - int(lengths.sum())
        if gates.splits:
            texts, hashes = documents.columns[0], document_hashes(documents, False)
            is_taken &= ~are_gate_copies(index_of(gates).kinships(texts), hashes)
            is_taken &= ~np.isin(hashes, piece_index_of(gates).held_words(texts, hashes)["hash"])
        if len(documents.columns) == 1 and lengths.max() > size:  # a book must not be many times the replay
            documents.columns[0] = [_cut(each, size) if len(each) > size else each for each in documents.columns[0]]
        taken = lengths_of(documents) * is_taken
        yield documents.only(is_taken & (np.cumsum(taken) - taken / 2 <= left))
        left -= int(taken.sum())
        meter.reach(size - left)
        if left <= 0 or may_read <= 0:
            return


def copy_replay(source: Source, split: Split, size: int, unseen: Any, gates: GateSets, folder: str, seed: int) -> Shard:
    """About `size` bytes or ids of the source's documents, less those whose hashes are among `unseen`."""
    inputs = split.replace(sources=(source,)).content_fingerprint, size, _digest(unseen), gates.digest, seed
    entry = Cache(folder).entry("replay", 1, *inputs)
    parts = drawn(source, split, lambda hashes: ~are_among(hashes, unseen), seed)
    return (_cached(entry) or _write(entry, _up_to(parts, size, gates), split.columns)).shard
