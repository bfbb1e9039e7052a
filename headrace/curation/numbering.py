"""A source shard's documents in batches, each with its number in the file."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.datasets.manifest import Shard
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.formats import FORMATS
from headrace.formats.hashing import are_held_out, document_hashes
from headrace.formats.interface import Documents, Span

_BATCH_BYTES, _BATCH_DOCUMENTS = 1 << 19, 1 << 13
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
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_DOCUMENTS:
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
