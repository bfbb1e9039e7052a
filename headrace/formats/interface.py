"""What every record format gives to discovery, validation and the pipeline."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from headrace.cache import Cache
from headrace.errors import DataError
from headrace.schema import Added, Frozen
from headrace.storage import File

FileFormat = Literal["tfrecord", "arrayrecord", "parquet", "jsonl", "documents"]
Integers = npt.NDArray[np.integer[Any]]  # token ids, lengths, offsets or counts, of whatever width
Mask = npt.NDArray[np.bool_]

# Every block of bytes starts on a multiple of this, whatever the block size.
MIN_BLOCK_BYTES = 8 << 10

# Where positions are bytes, quick validation reads about so many at each end of a shard.
END_BYTES = 24 << 10

LABELS, TARGET_MASK = "labels", "completion_mask"  # beside ids: -100 and 0 on those that are no targets
_LABEL_NAMES = (LABELS, TARGET_MASK, "assistant_masks")
_PADDING_MASK = "attention_mask"


@dataclasses.dataclass(frozen=True)
class Packed:
    """A column whose documents are ranges of one array."""

    values: Integers  # uint8 for text, int64 for token ids
    bounds: Integers  # [document, (start, stop)]

    def __len__(self) -> int:
        return len(self.bounds)

    @property
    def lengths(self) -> Integers:
        return self.bounds[:, 1] - self.bounds[:, 0]

    def views(self) -> Iterator[memoryview]:
        return map(self.values.data.__getitem__, map(slice, *self.bounds.T.tolist()))

    def __iter__(self) -> Iterator[Any]:
        """As the documents of any other column."""
        return map(bytes if self.values.dtype == np.uint8 else np.asarray, self.views())

    def only(self, kept: Mask | list[bool]) -> "Packed":
        return Packed(self.values, self.bounds[kept])


class Columns(NamedTuple):
    """The columns that a split reads, and whether they hold token ids."""

    names: tuple[str, ...]
    token_ids: bool  # False: text

    @property
    def are_one_text(self) -> bool:
        return len(self.names) == 1 and not self.token_ids


class OptionalColumns(Columns):
    """Of tuning data. Each may hold any value, as `as_field` writes it, and is None in a record that lacks it."""


class MaskedColumns(Columns):
    """Ids, and every label and mask that their first record has. A record with another would be misread."""


def is_labelled(columns: Columns) -> bool:
    return columns.token_ids and columns.names[1:] == (TARGET_MASK,)


def label_names(types: Mapping[str, str]) -> list[str]:
    """The columns among `types` that tell which of a record's ids are targets."""
    return [name for name in _LABEL_NAMES if types.get(name) in ("token ids", "empty")]


def _padding_masks(ids: Sequence[str]) -> dict[str, str]:
    pattern = r"input_ids$" if len(ids) > 1 else r"input_ids$|[^./]+$"
    return {name: re.sub(pattern, _PADDING_MASK, name) for name in ids}


def mask_names(columns: Columns, types: Mapping[str, str]) -> dict[str, str]:
    """For each column of ids that has one among `types`, the column that is 0 on its padding."""
    ids = columns.names[:1] if is_labelled(columns) else columns.names
    masks = _padding_masks(ids) if columns.token_ids else {}
    return {name: mask for name, mask in masks.items() if mask in types and mask not in ids}


def unread_masks(columns: Columns) -> list[str]:
    """The labels and masks that no record may have, since they are not among the columns."""
    if not isinstance(columns, MaskedColumns) or not columns.token_ids:
        return []
    ids = [name for name in columns.names if name not in _LABEL_NAMES and not name.endswith(_PADDING_MASK)]
    possible = [*_padding_masks(ids).values(), *(_LABEL_NAMES if len(ids) == 1 else ())]
    return [name for name in possible if name not in columns.names]


def unread_mask_fault(name: str) -> tuple[str, str]:
    return "unread_mask", f"the data has {name!r} here, but not in its first record. Give it to every record"


class Damage(NamedTuple):
    """Bytes that hold no usable record."""

    kind: str
    offset: int | None  # a position, as its format counts them
    size: int
    message: str
    records: int = 1  # at least this many records are lost

    def describe(self, path: str, line: int | None = None, unit: str = "line") -> str:
        if line:
            return f"{path}, {unit} {line}: {self.message}"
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
    columns: Annotated[tuple[str, ...], Added(())] = ()  # if it holds for reading these alone
    chunked: Annotated[bool, Added(False)] = False  # `file` is a copy of Parquet's columns, and `row_groups` its chunks
    of_array: Annotated[bool, Added(False)] = False  # `file` is a copy of a JSON array, with a line for each record
    indexed: Annotated[bool, Added(False)] = False  # `file` is a copy of an ArrayRecord shard's records, with an index


class Span(NamedTuple):
    """The selected positions of a shard."""

    start: int
    stop: int

    @property
    def is_covered_by_ends(self) -> bool:
        """For a span of bytes: whether reading its two ends reads everything."""
        return self.stop - self.start <= 4 * END_BYTES

    def count_byte_blocks(self, block_bytes: int) -> int:
        return -(-self.stop // block_bytes) - self.start // block_bytes if self.stop > self.start else 0

    def bytes_of(self, blocks: range, block_bytes: int) -> tuple[int, int]:
        origin = self.start - self.start % block_bytes
        return max(origin + blocks.start * block_bytes, self.start), min(origin + blocks.stop * block_bytes, self.stop)


@dataclasses.dataclass
class Documents:
    """The wanted columns of some records: bytes for text, arrays for token ids."""

    columns: list[list[Any]]  # from `read_packed`, a column may be `Packed` and the positions an array
    positions: list[int]
    damage: list[Damage]
    path: str = "the dataset"  # for messages
    withheld: int = 0  # left out, as members of the gate set
    forgotten: list[int] = dataclasses.field(default_factory=list)  # the positions of those that are banned
    redacted: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # values, by kind

    def __len__(self) -> int:
        return len(self.positions)

    @classmethod
    def none_of(cls, columns: Columns) -> "Documents":
        return cls([[] for _ in columns.names], [], [])

    def add(self, position: int, record: Sequence[Any] | Damage) -> None:
        if isinstance(record, Damage):
            self.damage.append(record)
            return
        self.positions.append(position)
        for column, value in zip(self.columns, record, strict=True):
            column.append(value)

    def extend(self, more: "Documents") -> None:
        for mine, theirs in zip(self.columns, more.columns, strict=True):
            mine.extend(theirs)
        self.positions.extend(more.positions)
        self.damage.extend(more.damage)
        self.forgotten += more.forgotten
        self.redacted += more.redacted

    def only(self, kept: Mask | list[bool]) -> "Documents":
        """`kept` has a truth value for each record."""
        parts: list[Any] = [*self.columns, self.positions]
        parts = [each.only(kept) if isinstance(each, Packed) else [*itertools.compress(each, kept)] for each in parts]
        return dataclasses.replace(self, columns=parts[:-1], positions=parts[-1])


# A record's position, and the wanted columns that it has: a number, a text, a date, None, or a list of them.
Fields = tuple[int, dict[str, Any]]


class ShardReader(Protocol):
    """Safe to share between threads."""

    def read_blocks(self, span: Span, blocks: range, block_bytes: int, columns: Columns) -> Documents:
        """The records that adjacent blocks own, checksums verified."""

    def read_all(self, span: Span, columns: Columns) -> Iterator[Documents]:
        """Every record in order, a bounded amount at a time."""

    def read_packed(self, span: Span, columns: Columns) -> Iterator[Documents]:
        """The same, in the way that is fastest on much data, whatever it costs to start."""
        return self.read_all(span, columns)

    def read_ends(self, span: Span, columns: Columns) -> Documents:
        """A few records from each end, and any damage that shows there."""

    def column_types(self, span: Span) -> dict[str, str]:
        """The columns of the first record, described for a person."""


class RecordFormat(Protocol):
    open: Callable[[Layout], ShardReader]

    def lay_out(self, file: File, cache: Cache, columns: Columns | None = None) -> Layout:
        """Reads as little as it can, but makes a seekable copy of a file that needs one.
        Without `columns`, it gives the blocks of version 1 of the data order."""

    def count_records(self, file: File) -> int: ...

    def positions(self, file: File, records: Sequence[int]) -> tuple[list[int], int]:
        """Where the records with these numbers start, and how many records the file has."""
        return list(records), self.count_records(file)  # right where positions are records

    def count_blocks(self, layout: Layout, span: Span, block_bytes: int) -> int: ...

    def read_fields(self, file: File, layout: Layout, span: Span, names: Sequence[str]) -> Iterator[Fields]:
        """Columns of any type, from each sound record in order. `layout` may have been made for other columns."""

    def field_names(self, file: File, layout: Layout, span: Span) -> list[str]:
        """All that the first record has."""
        return [*self.open(layout).column_types(span)]

    def lines_at(self, layout: Layout, positions: Iterable[int]) -> dict[int, int]:
        """The number of the line at each position, if the format has lines."""
        return {}
