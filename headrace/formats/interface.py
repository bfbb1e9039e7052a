"""What every record format gives to discovery, validation and the pipeline."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from headrace.cache import Cache
from headrace.errors import DataError
from headrace.schema import Frozen
from headrace.storage import File

FileFormat = Literal["tfrecord", "arrayrecord", "parquet"]

# Every TFRecord block starts on a multiple of this, whatever the block size.
MIN_BLOCK_BYTES = 8 << 10

# Where positions are bytes, quick validation reads about so many at each end of a shard.
END_BYTES = 24 << 10


class Columns(NamedTuple):
    names: tuple[str, ...]
    token_ids: bool  # False: text

    @property
    def are_one_text(self) -> bool:
        return len(self.names) == 1 and not self.token_ids


class Damage(NamedTuple):
    """Bytes that hold no usable record."""

    kind: str
    offset: int | None  # a position, as its format counts them
    size: int
    message: str
    records: int = 1  # at least this many records are lost

    def describe(self, path: str) -> str:
        return f"{path}: {self.message}" if self.offset is None else f"{path}, offset {self.offset}: {self.message}"


class UnreadableShardError(DataError):
    """The file as a whole cannot be opened in its format."""

    def __init__(self, path: str, damage: Damage) -> None:
        super().__init__(damage.describe(path))
        self.damage = damage


class Layout(Frozen):
    """How to cut a shard into blocks without reading it. Its format says what a position is."""

    file: File  # the shard itself, or its seekable copy in the cache
    extent: int  # the position at its end
    data_bytes: int  # about how much it holds, uncompressed
    row_groups: int = 0
    checksums: bool = True
    lost: Damage | None = None  # the part of a compressed shard that could not be inflated


class Span(NamedTuple):
    """The selected positions of a shard."""

    start: int
    stop: int

    @property
    def is_covered_by_ends(self) -> bool:
        """For a span of bytes: whether reading its two ends reads everything."""
        return self.stop - self.start <= 4 * END_BYTES


@dataclasses.dataclass
class Documents:
    """The wanted columns of some records: bytes for text, arrays for token ids."""

    columns: list[list[Any]]
    positions: list[int]
    damage: list[Damage]
    path: str = "the dataset"  # for messages
    withheld: int = 0  # left out, as members of the gate set

    def __len__(self) -> int:
        return len(self.positions)


class ShardReader(Protocol):
    """Safe to share between threads."""

    def read_blocks(self, span: Span, blocks: range, block_bytes: int, columns: Columns) -> Documents:
        """The records that adjacent blocks own, checksums verified."""

    def read_all(self, span: Span, columns: Columns) -> Iterator[Documents]:
        """Every record in order, a bounded amount at a time."""

    def read_ends(self, span: Span, columns: Columns) -> Documents:
        """A few records from each end, and any damage that shows there."""

    def column_types(self, span: Span) -> dict[str, str]:
        """The columns of the first record, described for a person."""


class RecordFormat(Protocol):
    open: Callable[[Layout], ShardReader]

    def lay_out(self, file: File, cache: Cache) -> Layout:
        """Reads as little as it can, but makes a seekable copy of a file that needs one."""

    def count_records(self, file: File) -> int: ...

    def positions(self, file: File, records: Sequence[int]) -> tuple[list[int], int]:
        """Where the records with these numbers start, and how many records the file has."""
        return list(records), self.count_records(file)  # right where positions are records

    def count_blocks(self, layout: Layout, span: Span, block_bytes: int) -> int: ...
