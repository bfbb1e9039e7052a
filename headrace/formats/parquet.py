"""Parquet shards. A block is a row group of the file, if all are small, or else a chunk of its copy."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.cache import Cache, verifying_reader
from headrace.formats import examples, parquet_columns
from headrace.formats.compression import seekable_copy
from headrace.formats.interface import Columns, Damage, Documents, Fields, Layout, RecordFormat, ShardReader, Span
from headrace.formats.parquet_chunks import Chunks, chunked_copy
from headrace.formats.parquet_columns import EXAMPLES, column_types, fault_in, holds_examples, stored_columns
from headrace.formats.parquet_files import (
    DECODING_ERRORS,
    STREAMING_BYTES,
    footer_of,
    give_memory_back,
    group_bytes,
    group_rows,
    has_checksums,
    open_parquet,
    require_within_limits,
)
from headrace.limits import MAX_RECORD_BYTES, record_too_large
from headrace.meter import note_share
from headrace.storage import File, read_twice

_ROWS_AT_ONCE = 256
# A file is read where it lies if it stays within these. Larger groups would mix badly, and a larger footer
# would be slow to read again once the cache has dropped it.
SMALL_GROUP_BYTES, _SMALL_GROUP_ROWS, _SMALL_FOOTER_BYTES = 256 << 10, 4096, 256 << 10
# Version 1 of the data order follows the row groups that these give.
HUGE_GROUP_BYTES, _REWRITTEN_GROUP_BYTES = 4 << 20, 256 << 10
_CHUNKS_AT_ONCE = 16


def _values(column: pa.Array) -> list[Any]:
    if column.type in (pa.float16(), pa.float32()):
        return list(column.to_numpy())  # at their own precision
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    return list(column.to_pylist())


def _rows(batch: pa.RecordBatch, first: int, names: Sequence[str]) -> Iterator[Fields]:
    table = parquet_columns.flattened(pa.Table.from_batches([batch]))
    records = zip(*(_values(table[name]) for name in names), strict=True)
    return enumerate((dict(zip(names, record, strict=True)) for record in records), first)


class _RowGroups:
    def __init__(self, layout: Layout) -> None:
        self._file, self._read = layout.file, verifying_reader(layout.file)

    def starts(self) -> list[int]:
        return list(footer_of(self._file).starts)

    def _table(self, metadata: pq.FileMetaData, group: int, columns: Columns) -> pa.Table:
        source = open_parquet(self._file, self._read, metadata=metadata)
        table = source.read_row_group(group, list(columns.names), use_threads=False)
        if len(table) != metadata.row_group(group).num_rows:
            raise pa.ArrowInvalid("it has fewer rows than the footer says")
        return table

    def tables(self, groups: range, columns: Columns) -> Iterator[tuple[range, pa.Table | str]]:
        """Each group's rows, and its table or else what is wrong with it."""
        metadata, starts = footer_of(self._file)
        schema = metadata.schema.to_arrow_schema()
        stored = stored_columns(schema, columns)
        for group in groups:
            rows = range(starts[group], starts[group + 1])
            try:
                if fault_in(schema, stored) or not stored.names:
                    yield rows, schema.empty_table()
                else:
                    yield rows, read_twice(*DECODING_ERRORS)(self._table, metadata, group, stored)
            except DECODING_ERRORS as error:
                yield rows, f"row group {group} cannot be read ({str(error).splitlines()[0]})"


class ParquetReader(ShardReader):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._groups = Chunks(layout) if layout.chunked else _RowGroups(layout)
        self.groups_in = functools.cache(self._groups_in)

    def _groups_in(self, span: Span) -> range:
        if span.stop == span.start or span == (0, self._layout.extent):  # nothing is read for a whole shard
            return range(self._layout.row_groups if span.stop > span.start else 0)
        starts = self._groups.starts()
        return range(bisect.bisect_right(starts, span.start) - 1, bisect.bisect_left(starts, span.stop))

    def _lost(self, kind: str, message: str, rows: range) -> Damage:
        size = self._layout.data_bytes if self._layout.columns else self._layout.file.size
        return Damage(kind, rows.start, size * len(rows) // self._layout.extent, message, len(rows))

    def _add_rows(self, documents: Documents, table: pa.Table, rows: range, columns: Columns) -> None:
        stored = stored_columns(table.schema, columns)
        fault = fault_in(table.schema, stored) if stored.names else ("missing_column", "the rows have no known column")
        if fault:
            documents.damage.append(self._lost(*fault, rows))
            return
        values = [*map(parquet_columns.column_values, parquet_columns.plain_columns(table, stored).columns)]
        more = Documents(values, list(rows), [])
        if table.nbytes > MAX_RECORD_BYTES and not stored.token_ids:
            sizes = [sum(map(len, record)) for record in zip(*values, strict=True)]
            large = [(row, size) for row, size in zip(rows, sizes, strict=True) if size > MAX_RECORD_BYTES]
            more = more.only([size <= MAX_RECORD_BYTES for size in sizes])
            more.damage += [Damage("record_too_large", row, size, record_too_large(size)) for row, size in large]
        if holds_examples(table.schema) and stored != columns:
            more = examples.extract(more.columns[0], more.positions, more.damage, columns)
        else:
            by_name = dict(zip(stored.names, more.columns, strict=True))
            more.columns = [by_name.get(name) or [None] * len(more) for name in columns.names]
        documents.extend(more)

    def _read(self, span: Span, groups: range, columns: Columns) -> Documents:
        documents = self._decoded(span, groups, columns)
        lengths = (len(each) for column in documents.columns for each in column if each is not None)
        give_memory_back(max(lengths, default=0))
        return documents

    def _decoded(self, span: Span, groups: range, columns: Columns) -> Documents:
        documents = Documents.none_of(columns)
        for held, table in self._groups.tables(groups, columns):
            rows = range(max(held.start, span.start), min(held.stop, span.stop))
            if not rows:
                continue
            if isinstance(table, str):
                documents.damage.append(self._lost("corrupt_record", table, rows))
            else:
                self._add_rows(documents, table.slice(rows.start - held.start, len(rows)), rows, columns)
        return documents

    def read_blocks(self, span: Span, blocks: range, block_bytes: int, columns: Columns) -> Documents:
        return self._read(span, self.groups_in(span)[blocks.start : blocks.stop], columns)

    def read_all(self, span: Span, columns: Columns) -> Iterator[Documents]:
        groups, step = self.groups_in(span), _CHUNKS_AT_ONCE if self._layout.chunked else 1
        return (self._read(span, groups[at : at + step], columns) for at in range(0, len(groups), step))

    def read_ends(self, span: Span, columns: Columns) -> Documents:
        groups = self.groups_in(span)
        documents = self._read(span, groups[:1], columns)
        documents.extend(self._read(span, groups[1:][-1:], columns))
        return documents

    def column_types(self, span: Span) -> dict[str, str]:
        if not self._layout.chunked:
            schema = footer_of(self._layout.file).metadata.schema.to_arrow_schema()
            if not holds_examples(schema):
                return column_types(schema)
        firsts = (range(group, group + 1) for group in self.groups_in(span))
        tables = (table for each in firsts for _, table in self._groups.tables(each, parquet_columns.EXAMPLE_COLUMNS))
        table = next((each for each in tables if not isinstance(each, str) and len(each)), None)
        if table is None:
            return {}
        inner = examples.column_types(table[EXAMPLES][0].as_py() or b"") if holds_examples(table.schema) else {}
        return inner or column_types(table.schema)


def _rewrite(file: File, scratch: str) -> Damage | None:
    source = open_parquet(file, buffer_size=HUGE_GROUP_BYTES)
    rows = max(1, _REWRITTEN_GROUP_BYTES * source.metadata.num_rows // sum(group_bytes(source.metadata)))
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
            note_share(copied / source.metadata.num_rows)


def _in_place(file: File, metadata: pq.FileMetaData, sizes: list[int]) -> Layout:
    return Layout(file=file, extent=metadata.num_rows, data_bytes=sum(sizes), row_groups=len(sizes))


def _with_all_columns(file: File, metadata: pq.FileMetaData, cache: Cache) -> Layout:
    """Stored positions in version 1 of the data order depend on these blocks."""
    sizes, rows = group_bytes(metadata), group_rows(metadata)
    require_within_limits(file, sizes, rows)
    if not any(count > 1 and size > HUGE_GROUP_BYTES for size, count in zip(sizes, rows, strict=True)):
        return _in_place(file, metadata, sizes)
    copy, lost = seekable_copy(file, cache, "parquet", _rewrite)
    metadata = open_parquet(copy).metadata
    return _in_place(copy, metadata, group_bytes(metadata)).replace(lost=lost)


def _with_needed_columns(file: File, metadata: pq.FileMetaData, cache: Cache, columns: Columns) -> Layout:
    schema = metadata.schema.to_arrow_schema()
    stored = parquet_columns.with_masks(schema, stored_columns(schema, columns), columns)
    if fault_in(schema, stored) or not stored.names:  # the reader reports it, from the footer alone
        return _in_place(file, metadata, group_bytes(metadata))
    sizes, rows = group_bytes(metadata, list(stored.names)), group_rows(metadata)
    require_within_limits(file, sizes, rows)
    has_small_groups = max(sizes, default=0) <= SMALL_GROUP_BYTES and max(rows, default=0) <= _SMALL_GROUP_ROWS
    if has_small_groups and metadata.serialized_size <= _SMALL_FOOTER_BYTES:
        return _in_place(file, metadata, sizes)
    return chunked_copy(file, metadata, stored, cache)


class Format(RecordFormat):
    open = ParquetReader

    def lay_out(self, file: File, cache: Cache, columns: Columns | None = None) -> Layout:
        metadata = open_parquet(file).metadata
        if columns:
            layout = _with_needed_columns(file, metadata, cache, columns).replace(columns=columns.names)
        else:
            layout = _with_all_columns(file, metadata, cache)
        return layout.replace(checksums=has_checksums(file, metadata))

    def read_fields(self, file: File, layout: Layout, span: Span, names: Sequence[str]) -> Iterator[Fields]:
        """Straight from the file, since its copy holds only the columns that are trained on."""
        source = open_parquet(file, buffer_size=STREAMING_BYTES)
        of_examples = holds_examples(source.schema_arrow)
        stored = [EXAMPLES] if of_examples else [name for name in column_types(source.schema_arrow) if name in names]
        if not stored:
            yield from ((row, {}) for row in range(*span))
            return
        starts = itertools.accumulate(group_rows(source.metadata), initial=0)
        for group, (row, stop) in enumerate(itertools.pairwise(starts)):
            if stop <= span.start or row >= span.stop:
                continue
            with contextlib.suppress(*DECODING_ERRORS):  # the caller notices the rows that are left out
                for batch in source.iter_batches(_ROWS_AT_ONCE, [group], stored, use_threads=False):
                    if of_examples:
                        payloads = [each or b"" for each in batch[EXAMPLES].to_pylist()]
                        yield from examples.fields_of(payloads, range(row, row + len(batch)), names)
                    else:
                        yield from _rows(batch, row, stored)
                    row += len(batch)

    def field_names(self, file: File, layout: Layout, span: Span) -> list[str]:
        schema = open_parquet(file).schema_arrow
        return [*(self.open(layout).column_types(span) if holds_examples(schema) else column_types(schema))]

    def count_records(self, file: File) -> int:
        return int(open_parquet(file).metadata.num_rows)

    def count_blocks(self, layout: Layout, span: Span, block_bytes: int) -> int:
        return layout.row_groups if span == (0, layout.extent) and span.stop else len(self.open(layout).groups_in(span))
