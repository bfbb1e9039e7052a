"""The record formats behind one interface, and what discovery and validation need to know of each."""

import functools
import pkgutil
import re
from typing import Final, Literal, NamedTuple

from headrace.formats.interface import FileFormat, RecordFormat


class FormatDescription(NamedTuple):
    positions: Literal["bytes", "records"]  # with bytes, only reading a whole shard tells how many records it has
    tfds_suffix: str
    suffix_pattern: str  # the suffix in all its spellings
    name_pattern: str  # found anywhere in a file's name
    signature: bytes | None = None
    by_columns: bool = False  # its layout depends on the columns that are read


COMPRESSED = r"(\.(gz|gzip|zst|zstd|bz2|xz))"  # the suffixes of compressed files
_RIEGELI = b"\x83\xafp\xd1\r\x88J?"  # the container that ArrayRecord uses

# Each is the class `Format` in the file of its name, imported on demand: pyarrow alone takes a fifth of a second.
FORMATS: dict[FileFormat, FormatDescription] = {
    "tfrecord": FormatDescription("bytes", "tfrecord", "tfrecords?", r"\.tfrec"),
    "arrayrecord": FormatDescription("records", "array_record", "array_?record", r"\.array_?record", _RIEGELI),
    "parquet": FormatDescription("records", "parquet", "parquet", r"(?i)\.parquet", b"PAR1", by_columns=True),
    "jsonl": FormatDescription("bytes", "jsonl", "jsonl", rf"(?i)\.(jsonl?|ndjson|jsonlines)(-[\w-]+)?{COMPRESSED}?$"),
}
DOCUMENTS: Final = "documents"  # no name tells this format, as its shards are Headrace's own bundles of files


def counts_bytes(name: FileFormat) -> bool:
    """Whether its positions are bytes, and not records."""
    return name in FORMATS and FORMATS[name].positions == "bytes"


@functools.cache
def format_for(name: FileFormat) -> RecordFormat:
    return pkgutil.resolve_name(f"headrace.formats.{name}:Format")()  # type: ignore[no-any-return]


def format_by_name(file_name: str) -> FileFormat | None:
    return next((name for name, each in FORMATS.items() if re.search(each.name_pattern, file_name)), None)


def format_by_signature(head: bytes) -> FileFormat | None:
    return next((name for name, each in FORMATS.items() if each.signature and head.startswith(each.signature)), None)
