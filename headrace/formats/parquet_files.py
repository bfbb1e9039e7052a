"""Opens Parquet files, and keeps a bounded amount of their footers."""

import itertools
import re
import threading
from typing import Any, NamedTuple

import cachetools
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.cache import verifying_reader
from headrace.formats.interface import Damage, UnreadableShardError
from headrace.limits import MAX_METADATA_BYTES, MAX_RECORD_BYTES, TOO_INFLATED, inflates_too_far, record_too_large
from headrace.storage import File, RangeFile, ReadRange, read_twice

# What pyarrow raises for bytes that make no sense; it wraps most of them in a plain OSError.
DECODING_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)
STREAMING_BYTES = 1 << 20  # as `buffer_size`; without one, pyarrow reads a row group's whole column at once
_CACHED_FOOTER_BYTES = 4 << 20  # as they are stored; parsed, they take about ten times that
_SCHEMA_BYTES = 4 << 10
_LARGE_BYTES = 16 << 20


def _require_small_footer(file: File, read: ReadRange) -> None:
    if file.size > MAX_METADATA_BYTES and (end := read(file.size - 8, 8)).endswith(b"PAR1"):
        size = int.from_bytes(end[:4], "little")
        if MAX_METADATA_BYTES < size < file.size:
            message = f"its footer has {size:,} bytes, over the limit of {MAX_METADATA_BYTES:,} for metadata"
            raise UnreadableShardError(file.path, Damage("unreadable", None, file.size, message))


def open_parquet(file: File, read: ReadRange | None = None, **options: Any) -> pq.ParquetFile:
    read = read or verifying_reader(file)
    if "metadata" not in options:
        _require_small_footer(file, read)
    options |= {"page_checksum_verification": True, "pre_buffer": False}
    try:
        return read_twice(*DECODING_ERRORS)(pq.ParquetFile, RangeFile(read, file.size), **options)
    except PermissionError:
        raise
    except DECODING_ERRORS as error:
        message = "not a Parquet file, or cut off or damaged at its end"
        raise UnreadableShardError(file.path, Damage("unreadable", None, file.size, message)) from error


def give_memory_back(used_bytes: int) -> None:
    """Arrow keeps what it has freed, and after a long document that is several times the document."""
    if used_bytes > _LARGE_BYTES:
        pa.default_memory_pool().release_unused()


def group_rows(metadata: pq.FileMetaData) -> list[int]:
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


def group_bytes(metadata: pq.FileMetaData, names: list[str] | None = None) -> list[int]:
    """Uncompressed, of all columns or of those named."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    if names is None:
        return [group.total_byte_size for group in groups]
    starts = tuple(f"{name}." for name in names)
    leaves = [at for at in range(metadata.num_columns) if f"{metadata.schema.column(at).path}.".startswith(starts)]
    return [sum(group.column(leaf).total_uncompressed_size for leaf in leaves) for group in groups]


def require_within_limits(file: File, sizes: list[int], rows: list[int]) -> None:
    """By the sizes that the footer states, so that nothing has to be inflated to find out."""
    if inflates_too_far(sum(sizes), file.size):
        raise UnreadableShardError(file.path, Damage("too_inflated", None, file.size, TOO_INFLATED))
    mean = max((size // (count or 1) for size, count in zip(sizes, rows, strict=True)), default=0)
    if mean > MAX_RECORD_BYTES:
        raise UnreadableShardError(file.path, Damage("record_too_large", None, file.size, record_too_large(mean)))


def has_checksums(file: File, metadata: pq.FileMetaData) -> bool:
    """Most writers leave them out. Only a page's header tells: the checksum is its fourth integer field."""
    if not metadata.num_rows:
        return True
    column = metadata.row_group(0).column(0)
    header = verifying_reader(file)(column.dictionary_page_offset or column.data_page_offset, 32)
    return bool(re.match(rb"(\x15[\x80-\xff]*[\x00-\x7f]){4}", header))


class Footer(NamedTuple):
    metadata: pq.FileMetaData
    starts: list[int]  # the first row of each group, and then the number of rows


def _footer_bytes(footer: Footer) -> int:
    """One that is larger than the whole cache is kept alone."""
    return int(min(footer.metadata.serialized_size + _SCHEMA_BYTES, _CACHED_FOOTER_BYTES))


@cachetools.cached(cachetools.LRUCache(_CACHED_FOOTER_BYTES, _footer_bytes), lock=threading.Lock())  # type: ignore[untyped-decorator]
def footer_of(file: File) -> Footer:
    metadata = open_parquet(file).metadata
    return Footer(metadata, [0, *itertools.accumulate(group_rows(metadata))])
