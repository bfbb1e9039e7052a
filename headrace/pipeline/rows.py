"""What a row maker is: it turns a window's documents into rows, and rows into the arrays of a batch."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt

from headrace.chat.completions import Marks
from headrace.chat.encoder import ChatEncoder
from headrace.errors import DataError
from headrace.formats.interface import Documents, Integers, Mask
from headrace.pipeline.spec import PipelineSpec, apply_functions
from headrace.pipeline.tally import Tally

Batch = dict[str, npt.NDArray[np.int32]]  # [row, position]
_TOKENS = Tally._fields.index("tokens")


class Piece(NamedTuple):
    """The part of one document that stands in a row."""

    path: str
    position: int
    ids: Integers
    text_bytes: int  # its share of the document's, by length
    targets: int


class Origins:
    """Which document each of a window's tokens belongs to. Training itself never asks."""

    def __init__(self, parts: Sequence[Documents], sizes: Integers, text_bytes: Integers, shift: int) -> None:
        self._parts = [(part.path, part.positions) for part in parts]
        self._starts, self._sizes, self._text_bytes, self._shift = np.cumsum(sizes) - sizes, sizes, text_bytes, shift

    @functools.cached_property
    def _places(self) -> list[tuple[str, int]]:
        return [(path, position) for path, positions in self._parts for position in positions]

    def _owner(self, start: int) -> int:
        return int(self._starts.searchsorted(start, "right")) - 1

    def place(self, start: int) -> tuple[str, int, int]:
        """The file and the position of the document that holds this token, and the token's number in it."""
        owner = self._owner(start)
        return *self._places[owner], start - int(self._starts[owner])

    def piece(self, tokens: Integers, is_target: Mask | None, start: int, length: int) -> Piece:
        owner = self._owner(start)
        offset = start - self._starts[owner]
        size = self._text_bytes[owner]
        whole = self._sizes[owner] - self._shift
        share = size * (offset + length) // whole - size * offset // whole
        targets = length if is_target is None else is_target[start + self._shift :][:length].sum()
        return Piece(*self._places[owner], tokens[start : start + length], int(share), int(targets))


class LeftOut(NamedTuple):
    """What a window held beside its rows."""

    tally: Tally
    filtered_documents: int


@dataclasses.dataclass
class Window:
    """Rows are kept as references into `tokens`, a quarter of the memory of their arrays."""

    tokens: Integers
    rows: list[list[tuple[int, int]]]  # a row's pieces, each with its start and length
    tallies: Integers  # [row, field of Tally]
    outside_rows: Tally  # what belongs to no row
    origins: Origins
    filtered_documents: int = 0
    is_target: Mask | None = None  # for each of `tokens`, unless all are
    rewritten_documents: int = 0  # conversations that the template had to get in another way

    @property
    def left_out(self) -> LeftOut:
        return LeftOut(self.outside_rows, self.filtered_documents)

    def reordered(self, order: Integers) -> "Window":
        return dataclasses.replace(self, rows=[self.rows[at] for at in order.tolist()], tallies=self.tallies[order])

    def unfinished_after(self, rows: int) -> set[tuple[str, int]]:
        """The documents, by file and position, of which some part is in none of the first rows."""
        taken, left = (
            {self.origins.place(start) for row in part for start, length in row if length}
            for part in (self.rows[:rows], self.rows[rows:])
        )
        return {(path, position) for path, position, _ in left - taken}

    def pieces(self, row: int) -> list[Piece]:
        places = ((start, length) for start, length in self.rows[row] if length)
        return [self.origins.piece(self.tokens, self.is_target, *place) for place in places]


class Row(NamedTuple):
    window: Window
    number: int
    source: int  # its place in the mixture

    @property
    def tokens(self) -> int:
        return int(self.window.tallies[self.number, _TOKENS])


class RowMaker(abc.ABC):
    """Raises `SettingsError`, when it is created, for a pipeline that it cannot follow."""

    arrays: ClassVar[tuple[str, ...]]
    """The names in a batch."""
    step_arrays: ClassVar[tuple[str, ...]]
    """Those that are no copies of others. Only they reach the training step, and make the batch's digest."""
    sequences_per_row: ClassVar[int] = 1
    one_row_a_record: ClassVar[bool] = False
    """Then it neither packs nor shifts, and truncation cannot change the order."""

    def __init__(self, spec: PipelineSpec) -> None:
        spec.check()
        self.spec, self.marks = spec, Marks(spec.tokenizer, spec.bos, spec.eos)

    @functools.cached_property
    def _encoder(self) -> ChatEncoder:
        assert self.spec.tokenizer
        return ChatEncoder(self.spec.tokenizer)

    @property
    def identity(self) -> list[object]:
        """What decides the batches, apart from the data. Epochs only decide where they end."""
        spec = self.spec
        tokens = (spec.tokenizer and spec.tokenizer.fingerprint, spec.bos, spec.eos)
        truncate = spec.truncate and not self.one_row_a_record
        parts = [spec.columns, tokens, truncate, spec.seed, spec.shift, spec.batch_size, spec.length, spec.pack]
        if spec.order_version > 1:
            parts.append(spec.order_version)
        if spec.tokenizer and spec.tokenizer.special_tokens_in_text == "parse":
            parts.append("parse")
        if spec.fill_to:
            parts.append({"fill_to": spec.fill_to})
        return [*parts, *(each.kind for each in spec.functions)]

    def window_of(self, parts: Sequence[Documents]) -> Window:
        """After the user's functions."""
        if not self.spec.functions:
            return self.window(parts)
        kept = [apply_functions(self.spec.functions, part, self.spec.columns) for part in parts]
        window = self.window(kept)
        window.filtered_documents = sum(map(len, parts)) - sum(map(len, kept))
        return window

    @abc.abstractmethod
    def window(self, parts: Sequence[Documents]) -> Window: ...

    @abc.abstractmethod
    def batch(self, rows: Sequence[Row | None]) -> Batch:
        """None is an empty row."""


def token_column(parts: Sequence[Documents], column: int, spec: PipelineSpec) -> tuple[Sequence[Integers], Integers]:
    """Each document's ids, without BOS and EOS, and its size in bytes of text."""
    values = [value for part in parts for value in part.columns[column]]
    if spec.tokenizer and not spec.columns.token_ids:
        return spec.tokenizer.encode_batch(values), np.fromiter(map(len, values), np.int64, len(values))
    limit = spec.vocab_size or 1 << 31
    for part in filter(None, parts):
        ids = np.concatenate(part.columns[column])
        if len(ids) and not 0 <= ids.min() <= ids.max() < limit:
            raise DataError(
                f"{part.path}: the column {spec.columns.names[column]!r} (token ids) holds the id "
                f"{ids.min() if ids.min() < 0 else ids.max()}, outside the vocabulary of {limit:,}. Check vocab_size."
            )
    return values, np.zeros(len(values), np.int64)


def join_tokens(sequences: Sequence[Integers], kind: type[np.integer[Any]] = np.int32) -> Integers:
    return np.concatenate([np.zeros(0, kind), *sequences], dtype=kind, casting="unsafe")


def tally_array(rows: int, /, **fields: npt.ArrayLike) -> Integers:
    tallies = np.zeros((rows, len(Tally._fields)), np.int64)
    for name, values in fields.items():
        tallies[:, Tally._fields.index(name)] = values
    return tallies
