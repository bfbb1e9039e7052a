"""Turns a window's documents into rows, and rows into the arrays of a batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.errors import DataError
from headrace.formats.interface import Documents
from headrace.pipeline.packing import pack
from headrace.pipeline.recipe import Recipe
from headrace.pipeline.tally import Tally

Batch = dict[str, Any]  # int32 arrays [row, position]
TEXT_ARRAYS = tuple(f"{side}{kind}" for kind in ("", "_segmentation", "_position") for side in ("inputs", "targets"))


@dataclasses.dataclass
class Window:
    """Rows are kept as references into `tokens`, a quarter of the memory of their arrays."""

    tokens: Any
    rows: list[list[tuple[int, ...]]]  # a row's pieces, each starting with (start, length)
    tallies: Any  # [row, field of Tally]
    rowless: Tally  # what belongs to no row

    def reordered(self, order: Any) -> "Window":
        return Window(self.tokens, [self.rows[at] for at in order.tolist()], self.tallies[order], self.rowless)


def token_column(parts: Sequence[Documents], column: int, recipe: Recipe) -> tuple[list[Any], Any]:
    """Each document's ids, without BOS and EOS, and its size in bytes of text."""
    values = [value for part in parts for value in part.columns[column]]
    if recipe.tokenizer and not recipe.columns.token_ids:
        return recipe.tokenizer.encode_batch(values), np.fromiter(map(len, values), np.int64, len(values))
    limit = recipe.vocab_size or 1 << 31
    for part in filter(None, parts):
        ids = np.concatenate(part.columns[column])
        if len(ids) and not 0 <= ids.min() <= ids.max() < limit:
            raise DataError(
                f"{part.path}: the column {recipe.columns.names[column]!r} (token ids) holds the id "
                f"{ids.min() if ids.min() < 0 else ids.max()}, outside the vocabulary of {limit:,}. Check vocab_size."
            )
    return values, np.zeros(len(values), np.int64)


def join_tokens(sequences: list[Any]) -> Any:
    return np.concatenate([np.zeros(0, np.int32), *sequences], dtype=np.int32)


def tally_array(rows: int, /, **fields: Any) -> Any:
    tallies = np.zeros((rows, len(Tally._fields)), np.int64)
    for name, values in fields.items():
        tallies[:, Tally._fields.index(name)] = values
    return tallies


class TextRows:
    """Documents are shifted, then cut, then packed: the token after a cut is still predicted, and none
    predicts across documents."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._positions = np.arange(recipe.length, dtype=np.int32)

    def window(self, parts: Sequence[Documents]) -> Window:
        recipe, length = self._recipe, self._recipe.length
        documents, text_bytes = token_column(parts, 0, recipe)
        sizes = np.fromiter(map(len, documents), np.int64, len(documents)) + len(recipe.bos) + len(recipe.eos)
        bos, eos = np.array(recipe.bos, np.int32), np.array(recipe.eos, np.int32)
        tokens = join_tokens(
            [part for ids in documents for part in (bos, ids, eos)] if recipe.bos or recipe.eos else documents
        )

        targets = np.maximum(sizes - recipe.shift, 0)
        kept = np.minimum(targets, length) if recipe.truncate else targets
        counts = -(-kept // length)
        owner = np.repeat(np.arange(len(documents)), counts)
        offsets = (np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]) * length
        lengths = np.minimum(kept[owner] - offsets, length)
        starts = (np.cumsum(sizes) - sizes)[owner] + offsets

        first, whole = offsets == 0, targets[owner]
        by_piece = tally_array(
            len(owner),
            tokens=lengths,
            documents=first,
            cut_documents=first & (whole > length),
            # A cut document's bytes go to its pieces by length, and add up exactly.
            text_bytes=text_bytes[owner] * (offsets + lengths) // whole - text_bytes[owner] * offsets // whole,
            truncated_tokens=first * (targets - kept)[owner],
        )
        rows = sorted(map(sorted, pack(lengths, length))) if recipe.pack else [[at] for at in range(len(owner))]
        row_starts = np.cumsum([0, *map(len, rows)])[:-1]
        tallies = np.add.reduceat(by_piece[[at for row in rows for at in row]], row_starts) if rows else by_piece
        tallies[:, Tally._fields.index("rows")] = 1
        pieces: list[tuple[int, ...]] = list(zip(starts.tolist(), lengths.tolist(), strict=True))
        rowless = Tally(documents=int((counts == 0).sum()), lone_tokens=int(sizes[counts == 0].sum()))
        return Window(tokens, [[pieces[at] for at in row] for row in rows], tallies, rowless)

    def batch(self, rows: Sequence[tuple[Window, int] | None]) -> Batch:
        inputs, targets, segments, positions = np.zeros((4, len(rows), self._recipe.length), np.int32)
        shift = int(self._recipe.shift)
        for at, row in enumerate(rows):
            if row is None:
                continue
            tokens, end = row[0].tokens, 0
            for segment, (start, length) in enumerate(row[0].rows[row[1]], 1):
                place = at, slice(end, end := end + length)
                inputs[place] = tokens[start : start + length]
                targets[place] = tokens[start + shift : start + shift + length]
                segments[place] = segment
                positions[place] = self._positions[:length]
        return dict(
            zip(TEXT_ARRAYS, (inputs, targets, segments, segments.copy(), positions, positions.copy()), strict=True)
        )
