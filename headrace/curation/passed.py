"""The documents of a shard that have passed the filters. The later steps read these, and never the source."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import xxhash

from headrace import storage
from headrace.cache import CacheEntry, verified, verifying_reader
from headrace.curation.scratch import DOCUMENT, PLACE_NAMES, REMOVAL, Workers, are_intact, new_file, read_rows, written
from headrace.datasets.manifest import Lengths, Shard
from headrace.datasets.shard_mapper import ShardMapper
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.errors import DataError
from headrace.formats import FORMATS, examples
from headrace.formats.frames import unframe
from headrace.formats.hashing import are_held_out, document_hashes
from headrace.formats.interface import Columns, Documents, Layout, Span
from headrace.meter import note_share
from headrace.parallel import IO_THREADS, map_in_threads
from headrace.schema import Added, Stored
from headrace.storage import File

# What one step of curation has removed from one shard.


EXAMPLES_A_REASON, _EXCERPT_CHARS = 3, 200


def excerpt(document: Any) -> str:
    if not isinstance(document, bytes):
        return " ".join(map(str, document[:40].tolist()))
    text = document[: 8 * _EXCERPT_CHARS].decode(errors="replace")
    return f"{text[:_EXCERPT_CHARS]} …" if len(text) > _EXCERPT_CHARS else text


def removal_rows(documents: Any, reasons: Any, kept: Any = -1) -> Any:
    rows = np.empty(len(documents), REMOVAL)
    rows[PLACE_NAMES], rows["reason"], rows["kept"] = documents[PLACE_NAMES], reasons, kept
    return rows


class Count(NamedTuple):
    number: int  # of the reason, in the rows
    documents: int
    length: int
    examples: tuple[tuple[int, str], ...]  # each one's record and start


class Removals(Stored):
    path: str = ""  # of its rows, in the order of their records
    digest: str = ""
    counts: dict[str, Count] = {}

    @classmethod
    def write(
        cls, entry: CacheEntry, parts: Iterable[Any], reasons: Sequence[str], excerpt_of: Callable[[Any], str]
    ) -> "Removals":
        rows, counts = np.concatenate([np.empty(0, REMOVAL), *parts]), {}
        if not len(rows):
            return cls()
        for number in np.unique(rows["reason"]).tolist():
            own = np.flatnonzero(rows["reason"] == number)
            examples = tuple((int(row["record"]), excerpt_of(row)) for row in rows[own[:EXAMPLES_A_REASON]])
            counts[reasons[number]] = Count(number, len(own), int(rows["length"][own].sum(dtype=np.int64)), examples)
        digest = xxhash.xxh3_128_hexdigest(content := rows.tobytes())
        storage.write(path := entry.path(f"removed-{digest}.rows"), content)
        return cls(path=path, digest=digest, counts=counts)

    @classmethod
    def cached(cls, entry: CacheEntry) -> "Removals | None":
        found = entry.load(cls)
        return found if found and found.is_intact() else None

    @property
    def documents(self) -> int:
        return sum(each.documents for each in self.counts.values())

    def is_intact(self) -> bool:
        file = storage.stat(self.path) if self.path else None
        return (file.size if file else 0) == self.documents * REMOVAL.itemsize

    def rows(self) -> Any:
        return np.frombuffer(storage.read(verified(self.path)) if self.path else b"", REMOVAL)


def rows_of_all(steps: Iterable[Removals]) -> Any:
    return np.sort(np.concatenate([np.empty(0, REMOVAL), *(each.rows() for each in steps)]), order="record")


# A source shard's documents in batches, each with its number in the file.


_SOURCE_BATCH_BYTES, _SOURCE_BATCH_DOCUMENTS = 1 << 19, 1 << 13
_PACKED_FROM_BYTES = 8 << 20


def _batches(shard: Shard, reading: Reading) -> Iterator[Documents]:
    batch, size = Documents.none_of(reading.columns), 0
    for documents in OpenShard(shard, reading._replace(holdout_fraction=0)).read_all(
        shard.data_bytes >= _PACKED_FROM_BYTES
    ):
        start = len(batch)
        batch.extend(documents)
        size += sum(sum(map(len, column[start:])) for column in batch.columns)
        del documents  # a long one would be held while the next is read
        if size >= _SOURCE_BATCH_BYTES or len(batch) >= _SOURCE_BATCH_DOCUMENTS:
            yield batch
            batch, size = Documents.none_of(reading.columns), 0
    yield batch


def _damaged_places(documents: Documents) -> list[int]:
    return sorted(each.offset for each in documents.damage if each.records and each.offset is not None)


def numbered_documents(shard: Shard, reading: Reading) -> Iterator[tuple[Any, Documents]]:
    """Records that are damaged, held out or before a slice keep their numbers."""
    counts_bytes, first = FORMATS[reading.format].positions == "bytes", 0
    if counts_bytes and shard.span.start:
        earlier = _batches(shard.replace(slice=Span(0, shard.span.start)), reading)
        first = sum(len(each) + len(_damaged_places(each)) for each in earlier)
    for documents in _batches(shard, reading):
        numbers = np.array(documents.positions, np.int64)
        if counts_bytes:
            damaged = _damaged_places(documents)
            numbers = first + np.arange(len(numbers)) + np.searchsorted(damaged, numbers)
            first += len(numbers) + len(damaged)
        if reading.holdout_fraction:
            trained_on = ~are_held_out(document_hashes(documents, reading.columns.token_ids), reading.holdout_fraction)
            numbers, documents = numbers[trained_on], documents.only(trained_on)
        yield numbers, documents


_BATCH_BYTES = 1 << 20
_LONG_BYTES = 128 << 10  # as validation counts them


def with_lengths(so_far: Lengths, lengths: Any) -> Lengths:
    squares = sum(length * length for length in lengths[lengths > _LONG_BYTES].tolist())
    longest = int(lengths.max(initial=so_far.longest))
    return Lengths(so_far.total + int(lengths.sum(dtype=np.int64)), longest, so_far.squares + squares)


def as_shard(file: File, records: int, digest: str, lengths: Lengths) -> Shard:
    """As full validation would describe it."""
    layout = Layout(file=file, extent=file.size, data_bytes=file.size)
    return Shard(file=file, records=records, layout=layout, digest=digest, ends_digest=digest, lengths=lengths)


@functools.cache
def row_type(bands: int) -> Any:
    return np.dtype([*DOCUMENT.descr, *((f"band_{band}", "<i8") for band in range(bands))])


class Passed(Stored):
    shard: Shard  # TFRecord
    columns: Columns
    rows: File
    bands: int  # how many keys of MinHash each row has
    digest: str  # of the documents and their rows
    removals: Removals
    figures: dict[str, int]  # as `CurationReport` names them
    absent_columns: Annotated[tuple[str, ...], Added(())] = ()  # of those that `keep_where` names

    def is_intact(self) -> bool:
        return are_intact(self.shard.file, self.rows) and self.removals.is_intact()

    def _parsed(self, frames: list[bytes]) -> list[Any]:
        payloads = [payload for frame in frames if (payload := unframe(frame)) is not None]
        documents = examples.extract(payloads, [0] * len(payloads), [], self.columns)
        if len(documents) != len(frames):
            raise DataError(f"{self.shard.file.path} in the cache is damaged. Remove it, and it is made again.")
        return documents.columns[0]

    def document_at(self, offset: int, size: int) -> Any:
        """Its first column."""
        return self._parsed([verifying_reader(self.shard.file)(offset, size)])[0]

    def excerpt_of(self, row: Any) -> str:
        return excerpt(self.document_at(int(row["offset"]), int(row["size"])))

    def rows_without(self, removed: Iterable[Removals]) -> Iterator[Any]:
        gone = rows_of_all(removed)["record"]
        for rows in filter(len, read_rows(self.rows, row_type(self.bands))):
            first, last = np.searchsorted(gone, [rows["record"][0], rows["record"][-1] + 1])
            yield rows[~np.isin(rows["record"], gone[first:last])] if last > first else rows

    def frames_without(self, removed: Iterable[Removals]) -> Iterator[tuple[Any, list[bytes]]]:
        """Rows and their frames, about a megabyte at a time."""
        read = verifying_reader(self.shard.file)
        batch_bytes = 8 * _BATCH_BYTES if storage.in_bucket(self.shard.file.path) else _BATCH_BYTES
        for rows in filter(len, self.rows_without(removed)):
            for batch in np.split(rows, np.flatnonzero(np.diff(rows["offset"] // batch_bytes)) + 1):
                starts = batch["offset"] - batch["offset"][0]
                stops = starts + batch["size"]
                note_share(int(batch["offset"][0]) / self.shard.file.size)
                content = read(int(batch["offset"][0]), int(stops[-1]))
                yield batch, [content[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def texts_without(self, removed: Iterable[Removals]) -> Iterator[tuple[Any, list[bytes]]]:
        return ((rows, self._parsed(frames)) for rows, frames in self.frames_without(removed))


class Remainder(NamedTuple):
    """What is left of a shard between two steps."""

    passed: Passed
    removed: tuple[Removals, ...] = ()  # since the filters

    @property
    def documents(self) -> int:
        return (self.passed.shard.records or 0) - sum(each.documents for each in self.removed)

    @property
    def identity(self) -> list[str]:
        """For cache keys."""
        return [self.passed.digest, *(each.digest for each in self.removed if each.digest)]


def after(remainders: Sequence[Remainder], removed: Sequence[Removals]) -> list[Remainder]:
    return [Remainder(each.passed, (*each.removed, more)) for each, more in zip(remainders, removed, strict=True)]


class RemainderJob(NamedTuple):
    remainder: Remainder
    entry: CacheEntry

    @property
    def shard(self) -> Shard:
        return self.remainder.passed.shard


# The last step: writes what is left of each shard as the shard that training reads.


_BYTES_A_SECOND = 1e9


class _Kept(Stored):
    shard: Shard


def _cached(job: RemainderJob) -> _Kept | None:
    found = job.entry.load(_Kept)
    return found if found and are_intact(found.shard.file) else None


def _write(job: RemainderJob) -> _Kept:
    lengths, digest = Lengths(0, 0, 0), xxhash.xxh3_128()
    with new_file(path := job.entry.unused_path("kept", "tfrecord")) as out:
        for rows, frames in job.remainder.passed.frames_without(job.remainder.removed):
            out.write(b"".join(frames))
            digest.update(np.stack([rows["hash"], rows["second_hash"]], axis=1).tobytes())
            lengths = with_lengths(lengths, rows["length"])
    job.entry.save(kept := _Kept(shard=as_shard(written(path), job.remainder.documents, digest.hexdigest(), lengths)))
    return kept


def write_kept(remainders: Sequence[Remainder], workers: Workers) -> list[Shard | None]:
    """None for a shard of which nothing is left. One that has lost nothing since the filters is not written again."""

    def job_for(each: Remainder) -> RemainderJob:
        # By which documents go and not by why, since a shard that is put in front changes the ids of kept ones.
        gone = xxhash.xxh3_128_hexdigest(rows_of_all(each.removed)["offset"].tobytes())
        return RemainderJob(each, workers.cache.entry("curation/kept", 1, each.passed.shard.digest, gone))

    shards = [each.passed.shard if each.documents else None for each in remainders]
    changed = [at for at, shard in enumerate(shards) if shard and shard.records != remainders[at].documents]
    jobs = map_in_threads(job_for, [remainders[at] for at in changed], IO_THREADS // 8)
    for at, kept in zip(
        changed, workers.map("writing", ShardMapper(_cached, _write, _BYTES_A_SECOND), jobs), strict=True
    ):
        shards[at] = kept.shard
    return shards
