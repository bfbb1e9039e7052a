"""ArrayRecord shards. A block is a range of record numbers; the library verifies its own checksums.

Where the library cannot open a shard, the cache gets a copy that can be read in ranges: each record as a TFRecord
frame, and then where each frame starts and the last one ends, and the count. A damaged record has no bytes there.
"""

import contextlib
import itertools
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import cachetools
from array_record.python.array_record_module import ArrayRecordReader as NativeReader

from headrace import storage
from headrace.cache import Cache, verifying_reader
from headrace.errors import TransientError
from headrace.formats import examples
from headrace.formats.compression import seekable_copy
from headrace.formats.frames import CHUNK_BYTES, frame, unframe
from headrace.formats.interface import (
    Columns,
    Damage,
    Documents,
    Fields,
    Layout,
    RecordFormat,
    ShardReader,
    Span,
    UnreadableShardError,
)
from headrace.limits import MAX_RECORD_BYTES, record_too_large
from headrace.storage import File, read_twice
from headrace.storage.backend import pieces, require_unchanged
from headrace.storage.scratch import temporary_folder

# Each open shard holds a file descriptor and its whole index, at up to 16 bytes a record.
_OPEN_SHARDS, _INDEXED_RECORDS = 128, 16 << 20
_END_RECORDS = 8
_ENTRY_BYTES = 8  # of a copy's index
_STORAGE_FAULTS = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "Retry policy exhausted")


def _raise_if_transient(file: File, error: RuntimeError) -> None:
    if any(fault in str(error) for fault in _STORAGE_FAULTS):
        raise TransientError(f"Storage keeps failing for {file.path}: {error}") from error


def _open_once(file: File) -> Any:
    try:
        # Without read-ahead, the library makes a request for each record.
        reader = NativeReader(file.path, "readahead_buffer_size:256K,max_parallelism:1")
        if reader.ok():
            return reader
        reader.close()  # raises the reason
    except RuntimeError as error:
        _raise_if_transient(file, error)
    message = "not an ArrayRecord file, or cut off or damaged at its end"
    raise UnreadableShardError(file.path, Damage("unreadable", None, file.size, message))


def _open(file: File) -> Any:
    require_unchanged(file, storage.stat(file.path))
    return read_twice(UnreadableShardError)(_open_once, file)


class _Handle:
    """The native reader is not thread-safe, and stays broken after an error."""

    def __init__(self, file: File, records: int) -> None:
        self._file, self._lock = file, threading.Lock()
        self.weight = min(max(records, _INDEXED_RECORDS // _OPEN_SHARDS), _INDEXED_RECORDS)
        self._reader: Any = None

    def read(self, start: int, stop: int) -> list[bytes] | None:
        with self._lock:
            self._reader = self._reader or _open(self._file)
            try:
                return list(self._reader.read(start, stop))
            except RuntimeError as error:
                self._reader = None
                _raise_if_transient(self._file, error)
                return None


class _CopyHandle:
    def __init__(self, file: File, records: int) -> None:
        self.weight = _INDEXED_RECORDS // _OPEN_SHARDS
        self._read, self._index_at = verifying_reader(file), file.size - _ENTRY_BYTES * (records + 2)

    def read(self, start: int, stop: int) -> list[bytes] | None:
        index = self._read(self._index_at + _ENTRY_BYTES * start, _ENTRY_BYTES * (stop - start + 1))
        first, *ends = (offset for (offset,) in struct.iter_unpack("<Q", index))
        content = self._read(first, max(ends[-1] - first, 0))
        records = (unframe(content[at - first : end - first]) for at, end in itertools.pairwise([first, *ends]))
        sound = [each for each in records if each is not None]
        return sound if len(sound) == stop - start else None


_handle = cachetools.cached(cachetools.LRUCache(_INDEXED_RECORDS, lambda handle: handle.weight), lock=threading.Lock())(
    lambda layout: (_CopyHandle if layout.indexed else _Handle)(layout.file, layout.extent)
)


def _records_per_block(layout: Layout, block_bytes: int) -> int:
    return max(1, block_bytes * layout.extent // max(layout.data_bytes, 1))


def _gather(
    handle: _Handle | _CopyHandle, layout: Layout, numbers: range, payloads: dict[int, bytes], damage: list[Damage]
) -> None:
    """Halves a range that fails, so that only the damaged records are lost."""
    records = handle.read(numbers.start, numbers.stop)
    if records is None and len(numbers) == 1:
        records = handle.read(numbers.start, numbers.stop)  # storage may have sent bad bytes once
    if records is not None:
        payloads.update(zip(numbers, records, strict=True))
    elif len(numbers) == 1:
        message = f"record {numbers.start} does not match its checksum"
        damage.append(Damage("corrupt_record", numbers.start, layout.data_bytes // layout.extent, message))
    else:
        for half in (numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]):
            _gather(handle, layout, half, payloads, damage)


@contextlib.contextmanager
def _downloaded(file: File, tail_bytes: int) -> Iterator[Layout]:
    """Its start and so much of its end, with a hole between them."""
    read, tail = storage.range_reader(file), max(file.size - tail_bytes, 0)
    with temporary_folder() as scratch:
        with storage.named_if_full(scratch), open(f"{scratch}/shard", "wb") as out:
            out.write(read(0, min(tail, CHUNK_BYTES)))
            out.seek(tail)
            out.writelines(pieces(lambda offset, size: read(tail + offset, size), file.size - tail))
        (local,) = storage.list_folder(scratch).files
        try:
            yield Layout(file=local, extent=int(_open(local).num_records()), data_bytes=file.size)
        except UnreadableShardError as error:
            raise UnreadableShardError(file.path, error.damage) from None


def _count_by_its_end(file: File, tail_bytes: int = 4 * CHUNK_BYTES) -> int:
    """The library needs only the index, which is at the end, but does not tell how long that is."""
    try:
        with _downloaded(file, tail_bytes) as layout:
            return layout.extent
    except UnreadableShardError:
        if tail_bytes >= 8 * max(file.size, 4 * CHUNK_BYTES):  # it has been read whole twice
            raise
    return _count_by_its_end(file, 8 * tail_bytes)


def _copy_once(file: File, to: str) -> list[Damage]:
    damage: list[Damage] = []
    with _downloaded(file, file.size) as layout, open(to, "wb") as out:
        handle, step, ends = _Handle(layout.file, layout.extent), _records_per_block(layout, 4 * CHUNK_BYTES), [0]
        for start in range(0, layout.extent, step):
            numbers, payloads = range(start, min(start + step, layout.extent)), dict[int, bytes]()
            _gather(handle, layout, numbers, payloads, damage)
            for number in numbers:
                ends.append(ends[-1] + out.write(frame(payloads[number]) if number in payloads else b""))
        out.write(struct.pack(f"<{len(ends) + 1}Q", *ends, layout.extent))
    return damage


def _copy_with_an_index(file: File, to: str) -> None:
    """Storage may have sent bad bytes once, and the cache would keep that damage for good."""
    with contextlib.suppress(UnreadableShardError):
        if not _copy_once(file, to):
            return
    _copy_once(file, to)


class ArrayRecordReader(ShardReader):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def _read(self, columns: Columns, *ranges: tuple[int, int]) -> Documents:
        payloads: dict[int, bytes] = {}
        damage: list[Damage] = []
        for start, stop in ranges:
            if start < stop:
                _gather(_handle(self._layout), self._layout, range(start, stop), payloads, damage)
        for number in [number for number, payload in payloads.items() if len(payload) > MAX_RECORD_BYTES]:
            size = len(payloads.pop(number))
            damage.append(Damage("record_too_large", number, min(size, self._layout.file.size), record_too_large(size)))
        if storage.is_local(self._layout.file.path):  # in a bucket, checked when the shard is opened
            require_unchanged(self._layout.file, storage.stat(self._layout.file.path))
        return examples.extract(list(payloads.values()), list(payloads), damage, columns)

    def read_blocks(self, span: Span, blocks: range, block_bytes: int, columns: Columns) -> Documents:
        step = _records_per_block(self._layout, block_bytes)
        return self._read(columns, (span.start + blocks.start * step, min(span.start + blocks.stop * step, span.stop)))

    def read_all(self, span: Span, columns: Columns) -> Iterator[Documents]:
        step = _records_per_block(self._layout, 4 * CHUNK_BYTES)
        for start in range(span.start, span.stop, step):
            yield self._read(columns, (start, min(start + step, span.stop)))

    def read_fields(self, span: Span, names: Sequence[str]) -> Iterator[Fields]:
        step = _records_per_block(self._layout, 4 * CHUNK_BYTES)
        for start in range(span.start, span.stop, step):
            payloads: dict[int, bytes] = {}
            _gather(_handle(self._layout), self._layout, range(start, min(start + step, span.stop)), payloads, [])
            yield from examples.fields_of(payloads.values(), payloads, names)

    def read_ends(self, span: Span, columns: Columns) -> Documents:
        head = min(span.start + _END_RECORDS, span.stop)
        return self._read(columns, (span.start, head), (max(head, span.stop - _END_RECORDS), span.stop))

    def column_types(self, span: Span) -> dict[str, str]:
        records = _handle(self._layout).read(span.start, span.start + 1) if span.stop > span.start else None
        return examples.column_types(records[0]) if records else {}


class Format(RecordFormat):
    open = ArrayRecordReader

    def lay_out(self, file: File, cache: Cache, columns: Columns | None = None) -> Layout:
        if storage.is_native(file.path):
            return Layout(file=file, extent=self.count_records(file), data_bytes=file.size)
        copy, _ = seekable_copy(file, cache, "records", _copy_with_an_index)
        count = int.from_bytes(verifying_reader(copy)(copy.size - _ENTRY_BYTES, _ENTRY_BYTES), "little")
        return Layout(file=copy, extent=count, data_bytes=file.size, indexed=True)

    def read_fields(self, file: File, layout: Layout, span: Span, names: Sequence[str]) -> Iterator[Fields]:
        return ArrayRecordReader(layout).read_fields(span, names)

    def count_records(self, file: File) -> int:
        return int(_open(file).num_records()) if storage.is_native(file.path) else _count_by_its_end(file)

    def count_blocks(self, layout: Layout, span: Span, block_bytes: int) -> int:
        return -(-(span.stop - span.start) // _records_per_block(layout, block_bytes))
