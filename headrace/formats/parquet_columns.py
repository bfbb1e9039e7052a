"""Arrow's columns as documents. A dotted name reaches into a struct."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.formats.conversations import MESSAGES, as_field
from headrace.formats.interface import (
    Columns,
    OptionalColumns,
    is_labelled,
    label_names,
    mask_names,
    unread_mask_fault,
    unread_masks,
)

EXAMPLES = "data"  # the one column of the Parquet that TFDS writes, which holds serialized Examples
EXAMPLE_COLUMNS = Columns((EXAMPLES,), token_ids=False)
_TEXTS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def _type_of(kind: pa.DataType) -> str:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if kind in _TEXTS:
        return "text"
    if pa.types.is_null(kind) or (isinstance(kind, _LISTS) and pa.types.is_null(kind.value_type)):
        return "empty"
    if isinstance(kind, _LISTS) and pa.types.is_struct(kind.value_type):
        return MESSAGES
    is_whole = isinstance(kind, _LISTS) and (pa.types.is_integer(kind.value_type) or kind.value_type == pa.bool_())
    return "token ids" if is_whole else str(kind)


def _leaves(fields: Iterable[pa.Field]) -> Iterator[pa.Field]:
    for field in fields:
        yield from _leaves(field.flatten()) if pa.types.is_struct(field.type) else [field]


def column_types(schema: pa.Schema) -> dict[str, str]:
    return {field.name: _type_of(field.type) for field in _leaves(schema)}


def holds_examples(schema: pa.Schema) -> bool:
    return bool(schema.names == [EXAMPLES] and schema.field(0).type in (pa.binary(), pa.large_binary()))


def fault_in(schema: pa.Schema, columns: Columns) -> tuple[str, str] | None:
    """The kind and description of what keeps these columns from being read."""
    types, wanted = column_types(schema), "token ids" if columns.token_ids else "text"
    for name in () if isinstance(columns, OptionalColumns) else columns.names:
        if name not in types:
            return "missing_column", f"the rows have no column {name!r}"
        if types[name] not in (wanted, "empty"):
            return "wrong_type", f"the column {name!r} holds {types[name]}, not {wanted}"
    return next((unread_mask_fault(name) for name in unread_masks(columns) if types.get(name) == "token ids"), None)


def stored_columns(schema: pa.Schema, columns: Columns) -> Columns:
    """What has to be read of a file for these columns."""
    if holds_examples(schema) and columns != EXAMPLE_COLUMNS:
        return EXAMPLE_COLUMNS
    if isinstance(columns, OptionalColumns):
        present = {*schema.names, *column_types(schema)}
        return columns._replace(names=tuple(name for name in columns.names if name in present))
    if is_labelled(columns):
        return columns._replace(names=(columns.names[0], *label_names(column_types(schema))))
    return columns


def with_masks(schema: pa.Schema, stored: Columns, wanted: Columns | None = None) -> Columns:
    masks = mask_names(wanted or stored, column_types(schema)) if stored.token_ids else {}
    return stored._replace(names=(*stored.names, *masks.values()))


def _as_ids(column: pa.Array) -> pa.LargeListArray:
    lengths = column.value_lengths().fill_null(0).to_numpy()
    ids = column.flatten().cast(pa.int64()).fill_null(-1)
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), ids)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every field that any other has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def flattened(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def plain_columns(table: pa.Table, columns: Columns) -> pa.RecordBatch:
    """A record batch of large binaries, or of large lists of int64. A null is an empty document, and a null among
    ids is -1, which no vocabulary holds."""
    flat = flattened(table)
    plain = {}
    for name in columns.names:
        column = (table if name in table.schema.names else flat)[name]
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if _type_of(column.type) == "empty":
            column = pa.nulls(len(column), pa.list_(pa.int64()) if columns.token_ids else pa.binary())
        elif _type_of(column.type) != "text" and isinstance(columns, OptionalColumns):
            rows = column.to_pylist(maps_as_pydicts="lossy")
            column = pa.array([as_field(_without_nulls(row)) for row in rows], pa.large_binary())
        plain[name] = _as_ids(column) if columns.token_ids else column.cast(pa.large_binary()).fill_null(b"")
    return pa.record_batch(plain)


def column_values(plain: pa.Array) -> list[Any]:
    if not pa.types.is_large_list(plain.type):
        return list(plain.to_pylist())
    return np.split(plain.flatten().to_numpy(), np.cumsum(plain.value_lengths().to_numpy()))[:-1]


def plain_batches(source: pq.ParquetFile, group: int, size: int, columns: Columns) -> Iterator[pa.RecordBatch]:
    """The rows of a group of `size` bytes, a few megabytes at a time."""
    rows = min(max((2 << 20) * source.metadata.row_group(group).num_rows // max(size, 1), 1), 1024)
    for batch in source.iter_batches(rows, [group], list(columns.names), use_threads=False):
        yield plain_columns(pa.Table.from_batches([batch]), columns)
