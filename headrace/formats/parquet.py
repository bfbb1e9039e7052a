"""Parquet shards. A block is a row group; a file with huge ones is rewritten with small ones."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace import storage
from headrace.cache import Cache
from headrace.formats.interface import Columns, Damage, Documents, Layout, RecordFormat, Span, UnreadableShardError
from headrace.formats.seekable_copy import seekable_copy
from headrace.limits import MAX_RECORD_BYTES, TOO_INFLATED, inflates_too_far, record_too_large
from headrace.storage import File, ReadRange
from headrace.storage.range_file import RangeFile
from headrace.storage.retries import read_twice

HUGE_GROUP_BYTES = 4 << 20
_REWRITTEN_GROUP_BYTES = 256 << 10
_CACHED_FOOTERS = 1024
# What pyarrow raises for bytes that make no sense; it wraps most of them in a plain OSError.
DECODING_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)


def open_parquet(file: File, read: ReadRange | None = None, **options: Any) -> Any:
    source = RangeFile(read or storage.range_reader(file), file.size)
    options |= {"page_checksum_verification": True, "pre_buffer": False}
    try:
        return read_twice(*DECODING_ERRORS)(pq.ParquetFile, source, **options)
    except PermissionError:
        raise
    except DECODING_ERRORS as error:
        message = "not a Parquet file, or cut off or damaged at its end"
        raise UnreadableShardError(file.path, Damage("unreadable", None, file.size, message)) from error


def _require_within_limits(file: File, sizes: list[int], rows: list[int]) -> None:
    """By the sizes that the footer states, so that nothing has to be inflated to find out."""
    if inflates_too_far(sum(sizes), file.size):
        raise UnreadableShardError(file.path, Damage("too_inflated", None, file.size, TOO_INFLATED))
    mean = max((size // (count or 1) for size, count in zip(sizes, rows, strict=True)), default=0)
    if mean > MAX_RECORD_BYTES:
        raise UnreadableShardError(file.path, Damage("record_too_large", None, file.size, record_too_large(mean)))


@functools.lru_cache(_CACHED_FOOTERS)
def _footer(file: File) -> tuple[Any, list[int]]:
    """The file's metadata, and the row at which each group starts."""
    metadata = open_parquet(file).metadata
    rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    _require_within_limits(file, _group_bytes(metadata), rows)
    return metadata, [0, *itertools.accumulate(rows)]


def type_of(kind: Any) -> str:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()):
        return "text"
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return "token ids" if is_list and pa.types.is_integer(kind.value_type) else str(kind)


def column_values(column: Any, token_ids: bool) -> list[Any]:
    """A null is an empty document; a null among ids is -1, which no vocabulary holds."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if not token_ids:
        return list(column.cast(pa.large_binary()).fill_null(b"").to_pylist())
    lengths = column.cast(pa.large_list(pa.int64())).value_lengths().fill_null(0).to_numpy()
    return np.split(column.flatten().cast(pa.int64()).fill_null(-1).to_numpy(), np.cumsum(lengths))[:-1]


def _rewrite(file: File, scratch: str) -> Damage | None:
    source = open_parquet(file, buffer_size=HUGE_GROUP_BYTES)
    rows = max(1, _REWRITTEN_GROUP_BYTES * source.metadata.num_rows // sum(_group_bytes(source.metadata)))
    copied = 0
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with pq.ParquetWriter(scratch, source.schema_arrow, **options) as writer:
        batches = source.iter_batches(rows, use_threads=False)
        while True:
            try:
                batch = next(batches, None)
            except DECODING_ERRORS as error:
                lost = source.metadata.num_rows - copied
                size = file.size * lost // source.metadata.num_rows
                return Damage("corrupt_record", copied, size, f"rows from here on cannot be read ({error})", lost)
            if batch is None:
                return None
            writer.write_batch(batch)
            copied += batch.num_rows


def _group_bytes(metadata: Any) -> list[int]:
    return [metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)]


def _groups_in(layout: Layout, span: Span) -> range:
    if span.stop == span.start or span == (0, layout.extent):  # no footer is read for a whole shard
        return range(layout.row_groups if span.stop > span.start else 0)
    starts = _footer(layout.file)[1]
    return range(bisect.bisect_right(starts, span.start) - 1, bisect.bisect_left(starts, span.stop))


def _has_checksums(file: File) -> bool:
    """Most writers leave them out. Only a page's header tells: the checksum is its fourth integer field."""
    metadata = _footer(file)[0]
    if not metadata.num_rows:
        return True
    column = metadata.row_group(0).column(0)
    header = storage.range_reader(file)(column.dictionary_page_offset or column.data_page_offset, 32)
    return bool(re.match(rb"(\x15[\x80-\xff]*[\x00-\x7f]){4}", header))


class ParquetReader:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._read = storage.range_reader(layout.file)

    def _decode_group(self, group: int, columns: Columns, rows: range) -> list[list[Any]]:
        metadata, starts = _footer(self._layout.file)
        source = open_parquet(self._layout.file, self._read, metadata=metadata)
        table = source.read_row_group(group, list(columns.names), use_threads=False)
        if len(table := table.slice(rows.start - starts[group], len(rows))) != len(rows):
            raise pa.ArrowInvalid("it has fewer rows than the footer says")
        return [column_values(table[name], columns.token_ids) for name in columns.names]

    def _read_group(self, group: int, columns: Columns, rows: range) -> list[list[Any]] | Damage:
        size = self._layout.file.size * len(rows) // _footer(self._layout.file)[1][-1]
        types = self.column_types(Span(0, 0))
        wanted = "token ids" if columns.token_ids else "text"
        for name in columns.names:
            if name not in types:
                return Damage("missing_column", rows.start, size, f"the rows have no column {name!r}", len(rows))
            if types[name] != wanted:
                message = f"the column {name!r} holds {types[name]}, not {wanted}"
                return Damage("wrong_type", rows.start, size, message, len(rows))
        try:
            return read_twice(*DECODING_ERRORS)(self._decode_group, group, columns, rows)
        except DECODING_ERRORS as error:
            message = f"row group {group} cannot be read ({str(error).splitlines()[0]})"
            return Damage("corrupt_record", rows.start, size, message, len(rows))

    def _read_groups(self, span: Span, groups: Iterable[int], columns: Columns) -> Documents:
        documents, starts = Documents([[] for _ in columns.names], [], []), _footer(self._layout.file)[1]
        for group in groups:
            rows = range(max(starts[group], span.start), min(starts[group + 1], span.stop))
            if not rows:
                continue
            values = self._read_group(group, columns, rows)
            if isinstance(values, Damage):
                documents.damage.append(values)
                continue
            documents.positions.extend(rows)
            for column, more in zip(documents.columns, values, strict=True):
                column.extend(more)
        return documents

    def read_blocks(self, span: Span, blocks: range, block_bytes: int, columns: Columns) -> Documents:
        return self._read_groups(span, _groups_in(self._layout, span)[blocks.start : blocks.stop], columns)

    def read_all(self, span: Span, columns: Columns) -> Iterator[Documents]:
        for group in _groups_in(self._layout, span):
            yield self._read_groups(span, [group], columns)

    def read_ends(self, span: Span, columns: Columns) -> Documents:
        groups = _groups_in(self._layout, span)
        return self._read_groups(span, sorted({*groups[:1], *groups[-1:]}), columns)

    def column_types(self, span: Span) -> dict[str, str]:
        return {field.name: type_of(field.type) for field in _footer(self._layout.file)[0].schema.to_arrow_schema()}


class Format(RecordFormat):
    open = ParquetReader

    def lay_out(self, file: File, cache: Cache) -> Layout:
        lost, (metadata, starts), checksums = None, _footer(file), _has_checksums(file)
        several_rows = np.diff(starts) > 1
        if (several_rows & (np.array(_group_bytes(metadata)) > HUGE_GROUP_BYTES)).any():
            file, lost = seekable_copy(file, cache, "parquet", _rewrite)
            metadata = _footer(file)[0]
        sizes = _group_bytes(metadata)
        layout = Layout(file=file, extent=metadata.num_rows, data_bytes=sum(sizes), row_groups=len(sizes))
        return layout.replace(checksums=checksums, lost=lost)

    def count_records(self, file: File) -> int:
        return _footer(file)[1][-1]

    def count_blocks(self, layout: Layout, span: Span, block_bytes: int) -> int:
        return len(_groups_in(layout, span))
