"""A copy of a Parquet file's needed columns, in chunks that can each be read with nothing held in memory.

A Parquet file with groups this small would have a footer of many megabytes. Here each chunk is a TFRecord frame
around a compressed Arrow stream, and the file ends with an index of fixed width: each chunk's offset and first row.
A long chunk is followed by empty ones, so that chunks count bytes as blocks do in the other formats.
"""

import array
import itertools
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from headrace import storage
from headrace.cache import Cache, verifying_reader
from headrace.errors import DataError
from headrace.formats.compression import copy_entry
from headrace.formats.frames import frame, unframe
from headrace.formats.interface import Columns, Damage, Integers, Layout, UnreadableShardError
from headrace.formats.parquet_columns import plain_batches
from headrace.formats.parquet_files import DECODING_ERRORS, STREAMING_BYTES, give_memory_back, group_bytes, open_parquet
from headrace.limits import TOO_INFLATED, inflates_too_far
from headrace.meter import note_share
from headrace.schema import Stored
from headrace.storage import File, read_twice

_SMALLEST_CHUNK, _LARGEST_CHUNK, _CHUNKS_WANTED = 8 << 10, 128 << 10, 256
_BYTES_PER_ID = 3  # about what an id takes in a TFRecord, and a token in text
_ENTRY_BYTES = 16
_UNREADABLE = b"!"  # starts a chunk that only says why its rows could not be copied
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


def _serialized(batch: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=_COMPRESSED) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def _row_bytes(column: pa.Array) -> Integers:
    if pa.types.is_large_list(column.type):
        return np.asarray(_BYTES_PER_ID * column.value_lengths().to_numpy())
    return np.asarray(pc.binary_length(column))


class _ChunkWriter:
    def __init__(self, file: File, metadata: pq.FileMetaData, columns: Columns, out: IO[bytes]) -> None:
        self._file, self._columns, self._out = file, columns, out
        self._source = open_parquet(file, metadata=metadata, buffer_size=STREAMING_BYTES)
        self._sizes = group_bytes(metadata, list(columns.names))
        self._target = min(max(sum(self._sizes) // _CHUNKS_WANTED, _SMALLEST_CHUNK), _LARGEST_CHUNK)
        self.index, self.data_bytes = array.array("q", [0, 0]), 0

    def _add(self, payload: bytes, rows: int, size: int) -> None:
        give_memory_back(size)
        self._out.write(frame(payload))
        self.index.extend([self._out.tell(), self.index[-1] + rows] * max(size // self._target, 1))
        self.data_bytes += size
        if inflates_too_far(self.data_bytes, self._file.size):  # the footer's sizes leave out a dictionary's repeats
            raise UnreadableShardError(self._file.path, Damage("too_inflated", None, self._file.size, TOO_INFLATED))

    def _copy_rows(self, group: int, rows: int, entries: int, data_bytes: int) -> None:
        """First goes back to so many entries and bytes, since it may be a second try."""
        del self.index[entries:]
        self.data_bytes = data_bytes
        self._out.truncate(self._out.seek(self.index[-2]))
        for batch in plain_batches(self._source, group, self._sizes[group], self._columns):
            give_memory_back(batch.nbytes)
            sizes = np.sum([*map(_row_bytes, batch.columns)], axis=0) + 1
            cuts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // self._target)) + 1
            for start, stop in itertools.pairwise([0, *cuts.tolist(), len(batch)]):
                self._add(_serialized(batch[start:stop]), stop - start, int(sizes[start:stop].sum()))
            rows -= len(batch)
            note_share(self.index[-1] / max(self._source.metadata.num_rows, 1))
        if rows:
            raise pa.ArrowInvalid("it has fewer rows than the footer says")

    def copy_group(self, group: int) -> None:
        rows = self._source.metadata.row_group(group).num_rows
        first = self.index[-1]
        try:
            read_twice(*DECODING_ERRORS)(self._copy_rows, group, rows, len(self.index), self.data_bytes)
        except DECODING_ERRORS as error:
            if isinstance(error, OSError) and error.errno:  # such as a full disk, which is no fault of the data
                raise
            lost = max(first + rows - self.index[-1], 0)
            message = f"row group {group} cannot be read ({str(error).splitlines()[0]})"
            self._add(_UNREADABLE + message.encode(), lost, self._sizes[group] * lost // max(rows, 1))


class _Copy(Stored):
    layout: Layout


def chunked_copy(file: File, metadata: pq.FileMetaData, columns: Columns, cache: Cache) -> Layout:
    entry = copy_entry(file, cache, columns)
    copy = entry.load(_Copy)
    if copy and copy.layout.file == storage.stat(copy.layout.file.path):
        return copy.layout
    path = entry.unused_path("shard", "chunks")
    with storage.writing(path) as scratch, open(scratch, "wb") as out:
        writer = _ChunkWriter(file, metadata, columns, out)
        for group in range(metadata.num_row_groups):
            writer.copy_group(group)
        out.write(np.array(writer.index, "<i8").tobytes())
    give_memory_back(writer.data_bytes)
    copied = storage.stat(path)
    assert copied is not None
    chunks = len(writer.index) // 2 - 1
    layout = Layout(file=copied, extent=writer.index[-1], data_bytes=writer.data_bytes, row_groups=chunks, chunked=True)
    entry.save(_Copy(layout=layout))
    return layout


class Chunks:
    def __init__(self, layout: Layout) -> None:
        self._read, self._count = verifying_reader(layout.file), layout.row_groups
        self._path = layout.file.path
        self._index_at = layout.file.size - _ENTRY_BYTES * (layout.row_groups + 1)

    def _entries(self, chunks: range) -> Integers:
        content = self._read(self._index_at + _ENTRY_BYTES * chunks.start, _ENTRY_BYTES * (len(chunks) + 1))
        return np.frombuffer(content, "<i8").reshape(-1, 2)

    def starts(self) -> list[int]:
        return list(self._entries(range(self._count))[:, 1].tolist())

    def _table(self, content: bytes, rows: int) -> pa.Table | str:
        payload = unframe(content)
        if payload is not None and payload.startswith(_UNREADABLE):
            return payload[1:].decode()
        table = None if payload is None else pa.ipc.open_stream(payload).read_all()
        if table is None or len(table) != rows:
            raise pa.ArrowInvalid("the copy in the cache is damaged; remove it, and it is made again")
        return table

    def _tables(self, chunks: range) -> list[tuple[range, pa.Table | str]]:
        entries = self._entries(chunks).tolist()
        base = entries[0][0]
        if not 0 <= base <= entries[-1][0] <= self._index_at:
            raise pa.ArrowInvalid("the copy in the cache is damaged; remove it, and it is made again")
        content = self._read(base, entries[-1][0] - base)
        return [
            (range(first, after), self._table(content[start - base : stop - base], after - first))
            for (start, first), (stop, after) in itertools.pairwise(entries)
            if stop != start or after != first
        ]

    def tables(self, chunks: range, columns: Columns) -> Iterator[tuple[range, pa.Table | str]]:
        """Each chunk's rows, and its table or else what is wrong with it."""
        try:
            return iter(read_twice(pa.ArrowInvalid)(self._tables, chunks) if chunks else [])
        except pa.ArrowInvalid as error:
            raise DataError(f"{self._path}: {error}.") from error
