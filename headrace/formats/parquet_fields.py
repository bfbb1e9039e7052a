"""Columns of any type, straight from a Parquet file, since its copy holds only those that are trained on."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from headrace.formats import examples
from headrace.formats.interface import Fields, Span
from headrace.formats.parquet_columns import EXAMPLES, holds_examples
from headrace.formats.parquet_files import DECODING_ERRORS, STREAMING_BYTES, group_rows, open_parquet
from headrace.storage import File

_ROWS_AT_ONCE = 256


def _paths(fields: Any) -> Iterator[str]:
    for field in fields:
        yield from _paths(field.flatten()) if pa.types.is_struct(field.type) else [field.name]


def _values(column: Any) -> list[Any]:
    if column.type in (pa.float16(), pa.float32()):
        return list(column.to_numpy())  # at their own precision
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    return list(column.to_pylist())


def _rows(batch: Any, first: int, names: Sequence[str]) -> Iterator[Fields]:
    table = pa.Table.from_batches([batch])
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    records = zip(*(_values(table[name]) for name in names), strict=True)
    return enumerate((dict(zip(names, record, strict=True)) for record in records), first)


def read_fields(file: File, span: Span, names: Sequence[str]) -> Iterator[Fields]:
    source = open_parquet(file, buffer_size=STREAMING_BYTES)
    of_examples = holds_examples(source.schema_arrow)
    stored = [EXAMPLES] if of_examples else [name for name in _paths(source.schema_arrow) if name in names]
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
