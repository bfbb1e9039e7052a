"""Checks one shard, in memory that does not grow with its size but for 8 bytes a record."""

import codecs
import collections
import contextlib
import itertools
import types
from collections.abc import Iterable
from typing import IO, Annotated, Any

import numpy as np
import xxhash

from headrace import storage
from headrace.cache import Cache
from headrace.datasets.manifest import Shard
from headrace.datasets.shard_mapper import ShardJob
from headrace.datasets.shard_reading import OpenShard, lay_out
from headrace.formats import format_for
from headrace.formats.conversations import readable
from headrace.formats.examples import serialize
from headrace.formats.frames import CHUNK_BYTES, frame
from headrace.formats.hashing import are_held_out, document_hashes
from headrace.formats.interface import Damage, Documents, Integers, Layout, Packed, UnreadableShardError
from headrace.meter import part_of_piece
from headrace.privacy.redaction import places_in
from headrace.schema import Added, Stored

_LISTED_DAMAGE = 20
_SAMPLED_BYTES = 128 << 10  # of each shard, for private values
_COPYING_SHARE = 0.5  # of the time that a full check takes, where the shard needs a seekable copy
HASHES_FILE = "hashes.u64"


class HoldoutWriter:
    """Copies held-out documents, so that evaluating need not read all data. The copy appears when `stack` closes."""

    def __init__(self, job: ShardJob, stack: contextlib.ExitStack) -> None:
        self._reading, self._stack, self._path = job.reading, stack, job.entry.unused_path("held-out", "tfrecord")
        self._out: IO[bytes] | None = None
        self._records = 0

    def take_from(self, documents: Documents) -> Documents:
        """Returns what is left for training."""
        columns, fraction = self._reading.columns, self._reading.holdout_fraction
        if not fraction:
            return documents
        held_out = are_held_out(document_hashes(documents, columns.token_ids), fraction)
        for record in zip(*documents.only(held_out).columns, strict=True):
            if not self._out:
                scratch = self._stack.enter_context(storage.writing(self._path))
                self._out = self._stack.enter_context(open(scratch, "wb"))  # noqa: SIM115
            values = [ids.tolist() for ids in record] if columns.token_ids else record
            self._out.write(frame(serialize(dict(zip(columns.names, values, strict=True)))))
            self._records += 1
        return documents.only(~held_out)

    def shard(self) -> Shard | None:
        file = storage.stat(self._path) if self._records else None
        return file and Shard(file=file, records=self._records)


class ShardResult(Stored):
    layout: Layout | None = None  # None: the file cannot be opened
    column_types: dict[str, str] = {}
    documents: int = 0
    counted: int | None = None  # all its records, where quick validation had reason to count them
    total_length: int = 0
    shortest: int = 0
    longest: int = 0
    lengths: dict[int, int] = {}  # documents by length, rounded down to its five leading bits
    not_utf8: int = 0
    first_not_utf8: int | None = None
    id_range: tuple[int, int] | None = None
    damage: tuple[Damage, ...] = ()  # the first few
    damage_kinds: dict[str, int] = {}  # all of it: how many places of each kind
    bad_records: int = 0
    bad_bytes: int = 0
    ends_digest: str | None = None
    digest: str | None = None
    lines: Annotated[dict[int, int], Added({})] = {}  # of the positions above, if the format has lines
    held_out: Annotated[Shard | None, Added(None)] = None  # a copy of the documents that the figures above leave out
    forgotten: Annotated[int, Added(0)] = 0
    redacted: Annotated[dict[str, int], Added({})] = {}
    sampled_bytes: Annotated[int, Added(0)] = 0
    private_values: Annotated[dict[str, int], Added({})] = {}  # that the sample still holds

    @property
    def held_out_documents(self) -> int:
        return (self.held_out.records or 0) if self.held_out else 0

    @property
    def all_documents(self) -> int:
        return self.documents + self.held_out_documents + self.forgotten


def _is_utf8(text: bytes) -> bool:
    try:
        if len(text) <= CHUNK_BYTES:
            text.decode()
        else:  # as a string it could take four times its size
            pieces = (text[start : start + CHUNK_BYTES] for start in range(0, len(text), CHUNK_BYTES))
            collections.deque(codecs.iterdecode(pieces, "utf-8"), maxlen=0)
    except UnicodeDecodeError:
        return False
    return True


def _not_utf8(texts: list[bytes] | Packed) -> Iterable[int]:
    if isinstance(texts, Packed):
        from headrace.formats.compiled_records import not_utf8

        return not_utf8(texts)
    return (index for index, text in enumerate(texts) if not text.isascii() and not _is_utf8(text))


def _lengths(column: list[Any] | Packed) -> Integers:
    return column.lengths if isinstance(column, Packed) else np.fromiter(map(len, column), int)


def _all_ids(column: list[Any] | Packed) -> Integers:
    if isinstance(column, Packed) and column.lengths.sum() == column.bounds[-1, 1] - column.bounds[0, 0]:
        return column.values[column.bounds[0, 0] : column.bounds[-1, 1]]
    return np.concatenate([*column])


class _Statistics:
    def __init__(self, token_ids: bool) -> None:
        self._token_ids = token_ids
        self._digest = xxhash.xxh3_128()
        self.hashes = bytearray()
        self._samples: list[bytes] = []
        self._lengths: collections.Counter[int] = collections.Counter()
        self._pending_lengths: list[Integers] = []
        self._found = types.SimpleNamespace(**ShardResult().model_dump())  # the result's fields, while they change

    def add_damage(self, damage: Damage) -> None:
        found = self._found
        found.damage_kinds[damage.kind] = count = found.damage_kinds.get(damage.kind, 0) + 1
        found.bad_records += damage.records
        found.bad_bytes += damage.size
        if count <= _LISTED_DAMAGE:
            found.damage += (damage,)

    def add(self, documents: Documents) -> None:
        for damage in documents.damage:
            self.add_damage(damage)
        self._found.forgotten += len(documents.forgotten)
        self._found.redacted = dict(documents.redacted + collections.Counter(self._found.redacted))
        if not documents:
            return
        self._sample(documents)
        found, hashes = self._found, document_hashes(documents, self._token_ids)
        self.hashes += hashes.tobytes()
        # Positions decide which block owns a record, so they are part of what a resume depends on.
        self._digest.update((hashes + np.asarray(documents.positions).astype("<u8")).tobytes())
        self._pending_lengths.append(np.sum([*map(_lengths, documents.columns)], axis=0))
        if len(self._pending_lengths) >= 256:
            self._count_lengths()
        if self._token_ids:
            ids = np.concatenate([*map(_all_ids, documents.columns)])
            if len(ids):
                seen = [int(ids.min()), int(ids.max()), *(found.id_range or ())]
                found.id_range = min(seen), max(seen)
        elif broken := {index for column in documents.columns for index in _not_utf8(column)}:
            if not found.not_utf8:
                found.first_not_utf8 = int(documents.positions[min(broken)])
            found.not_utf8 += len(broken)

    def _sample(self, documents: Documents) -> None:
        for text in () if self._token_ids else itertools.chain(*documents.columns):
            if (room := _SAMPLED_BYTES - self._found.sampled_bytes) <= 0:
                return
            self._samples.append(readable(text)[:room])
            self._found.sampled_bytes += len(self._samples[-1])

    def private_values(self) -> dict[str, int]:
        found = (kind for _, _, kind in places_in(b"\n".join(self._samples), ("secret", "email", "ip")))
        return dict(collections.Counter(found))

    def _count_lengths(self) -> None:
        if not self._pending_lengths:
            return
        found = self._found
        lengths = np.concatenate(self._pending_lengths)
        self._pending_lengths = []
        found.shortest = int(lengths.min(initial=found.shortest if found.documents else lengths[0]))
        found.longest = int(lengths.max(initial=found.longest))
        found.documents += len(lengths)
        found.total_length += int(lengths.sum())
        shift = np.maximum(np.frexp(lengths)[1] - 5, 0)
        rounded, counts = np.unique(lengths >> shift << shift, return_counts=True)
        self._lengths.update(dict(zip(rounded.tolist(), counts.tolist(), strict=True)))

    @property
    def places(self) -> list[int]:
        """Those that the result names."""
        places = [self._found.first_not_utf8, *(each.offset for each in self._found.damage)]
        return [each for each in places if each is not None]

    def result(self) -> ShardResult:
        self._count_lengths()
        return ShardResult(**vars(self._found)).replace(lengths=dict(self._lengths), digest=self._digest.hexdigest())


def _read_shard(job: ShardJob, full: bool, packed: bool, cache: Cache, statistics: _Statistics) -> ShardResult:
    reading = job.reading
    try:
        with part_of_piece(0, _COPYING_SHARE if full else 1):
            layout = lay_out(job.shard.file, reading.format, cache, reading.layout_columns)
    except UnreadableShardError as error:
        statistics.add_damage(error.damage)
        return statistics.result()
    shard = job.shard.replace(layout=layout)
    reader = OpenShard(shard, reading._replace(holdout_fraction=0))
    ends = _Statistics(reading.columns.token_ids)
    ends.add(reader.read_ends())
    if not full:
        statistics = ends
    with part_of_piece(0 if layout.file == shard.file else _COPYING_SHARE, 1), contextlib.ExitStack() as stack:
        holdout = HoldoutWriter(job, stack)
        for documents in reader.read_all(packed) if full else ():
            statistics.add(holdout.take_from(documents))
    lines = format_for(reading.format).lines_at(layout, statistics.places)
    ends_digest = f"{shard.span.stop - shard.span.start}:{ends.result().digest}"
    if layout.lost:
        statistics.add_damage(layout.lost)
    result = statistics.result().replace(layout=layout, lines=lines, held_out=holdout.shard(), ends_digest=ends_digest)
    return result.replace(
        private_values=statistics.private_values(),
        column_types={} if result.all_documents else reader.column_types(),
        digest=result.digest if full else None,
    )


def check_shard(job: ShardJob, full: bool, packed: bool, cache: Cache) -> ShardResult:
    statistics = _Statistics(job.reading.columns.token_ids)
    result = _read_shard(job, full, packed, cache, statistics)
    if full:
        storage.write(job.entry.path(HASHES_FILE), bytes(statistics.hashes))
    job.entry.save(result)
    return result


def copy_is_intact(shard: Shard, layout: Layout | None) -> bool:
    return layout is None or layout.file == shard.file or layout.file == storage.stat(layout.file.path)


def cached_result(job: ShardJob, full: bool, trust_damage: bool) -> ShardResult | None:
    """Damage that would refuse the run is looked at again: it may have been mended under the same stamp."""
    result = job.entry.load(ShardResult)
    if not result or (result.damage and not (trust_damage and result.all_documents)):
        return None
    hashes = storage.stat(job.entry.path(HASHES_FILE)) if full else None
    if full and (not hashes or hashes.size != 8 * result.documents):
        return None
    if result.held_out and result.held_out.file != storage.stat(result.held_out.file.path):
        return None
    return result if copy_is_intact(job.shard, result.layout) else None
