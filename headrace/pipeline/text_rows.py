"""Rows for predicting the next token: documents are cut into pieces, and the pieces packed."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headrace.errors import SettingsError
from headrace.formats.interface import Documents, Integers, is_labelled
from headrace.pipeline.rows import Batch, Origins, Row, RowMaker, Window, join_tokens, tally_array, token_column
from headrace.pipeline.spec import PipelineSpec
from headrace.pipeline.tally import Tally


class Pieces(NamedTuple):
    """Documents, cut to the length of a row. Each array has an entry for each piece."""

    owners: Integers  # the number of its document
    offsets: Integers  # in that document
    lengths: Integers
    tallies: Integers


def cut(targets: Integers, kept: Integers, text_bytes: Integers, row_length: int) -> Pieces:
    """Each array has an entry for each document. Of its `targets`, the first `kept` go into pieces."""
    counts = -(-kept // row_length)
    owners = np.repeat(np.arange(len(targets)), counts)
    offsets = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * row_length
    lengths = np.minimum(kept[owners] - offsets, row_length)
    # A cut document's bytes go to its pieces by length, and add up exactly.
    sizes, whole = text_bytes[owners], targets[owners]
    shares = sizes * (offsets + lengths) // whole - sizes * offsets // whole
    tallies = tally_array(len(owners), tokens=lengths, documents=offsets == 0, text_bytes=shares)
    return Pieces(owners, offsets, lengths, tallies)


def pack(lengths: Integers, row_length: int) -> list[list[int]]:
    """Rows of indexes into `lengths`, by best fit decreasing: longest first, each to the fullest row with room."""
    rows: list[list[int]] = []
    free: list[int] = []  # the distinct amounts of room that rows have, ascending
    rows_by_room: dict[int, list[list[int]]] = {}
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect.bisect_left(free, length)
        if at == len(free):
            row, room = [index], row_length
            rows.append(row)
        else:
            room = free[at]
            row = rows_by_room[room].pop()
            row.append(index)
            if not rows_by_room[room]:
                del free[at], rows_by_room[room]
        room -= length
        if room:
            if room not in rows_by_room:
                bisect.insort(free, room)
                rows_by_room[room] = []
            rows_by_room[room].append(row)
    return rows


class TextRows(RowMaker):
    """Documents are shifted, then cut, then packed: the token after a cut is still predicted, and none
    predicts across documents."""

    arrays = tuple(f"{side}{kind}" for kind in ("", "_segmentation", "_position") for side in ("inputs", "targets"))
    step_arrays = ("inputs", "targets", "inputs_segmentation", "inputs_position")

    def __init__(self, spec: PipelineSpec) -> None:
        super().__init__(spec)
        names = list(spec.columns.names)
        if len(names) != 1 and not is_labelled(spec.columns):
            raise SettingsError(f"Give one column, not {names}, or use_dpo=True for preference pairs.")

    def _marked(self, documents: Sequence[Integers]) -> tuple[Sequence[Integers], Integers]:
        """The arrays to join, and each document's size with its BOS and EOS."""
        spec, sizes = self.spec, np.fromiter(map(len, documents), np.int64, len(documents))
        if spec.tokenizer and spec.tokenizer.special_tokens_in_text == "parse":  # the text may have them already
            marked = [np.concatenate([self.marks.before(ids), ids, self.marks.after(ids)]) for ids in documents]
            return marked, np.fromiter(map(len, marked), np.int64, len(marked))
        bos, eos = np.array(spec.bos, np.int32), np.array(spec.eos, np.int32)
        parts = [part for ids in documents for part in (bos, ids, eos)] if spec.bos or spec.eos else documents
        return parts, sizes + len(bos) + len(eos)

    def window(self, parts: Sequence[Documents]) -> Window:
        spec, length = self.spec, self.spec.length
        documents, text_bytes = token_column(parts, 0, spec)
        marked, sizes = self._marked(documents)
        fits_two_bytes = spec.tokenizer and not spec.columns.token_ids and spec.tokenizer.vocab_size <= 1 << 16
        tokens = join_tokens(marked, np.uint16 if fits_two_bytes else np.int32)

        targets = np.maximum(sizes - spec.shift, 0)
        kept = np.minimum(targets, length) if spec.truncate else targets
        owners, offsets, lengths, by_piece = cut(targets, kept, text_bytes, length)
        starts = (np.cumsum(sizes) - sizes)[owners] + offsets
        is_first = offsets == 0
        by_piece[:, Tally._fields.index("cut_documents")] = is_first & (targets > length)[owners]
        by_piece[:, Tally._fields.index("truncated_tokens")] = is_first * (targets - kept)[owners]
        outside_rows = Tally(documents=int((kept == 0).sum()), lone_tokens=int(sizes[kept == 0].sum()))

        is_target = None
        if is_labelled(spec.columns):
            is_target = join_tokens([mask for part in parts for mask in part.columns[1]]) != 0
            before = np.concatenate([[0], np.cumsum(is_target)])
            taught = before[starts + spec.shift + lengths] - before[starts + spec.shift]
            by_piece[:, Tally._fields.index("tokens")] = taught
            idle = taught == 0
            left_out = Tally.of_rows(by_piece[idle])._replace(lone_tokens=int(lengths[idle].sum()))
            outside_rows = outside_rows.plus(left_out)
            starts, lengths, by_piece = starts[~idle], lengths[~idle], by_piece[~idle]
        rows, tallies = rows_of_pieces(starts, lengths, by_piece, spec)
        origins = Origins(parts, sizes, text_bytes, spec.shift)
        return Window(tokens, rows, tallies, outside_rows, origins, is_target=is_target)

    def batch(self, rows: Sequence[Row | None]) -> Batch:
        return text_batch(rows, self.spec)


def rows_of_pieces(
    starts: Integers, lengths: Integers, by_piece: Integers, spec: PipelineSpec
) -> tuple[list[list[tuple[int, int]]], Integers]:
    """Each row's pieces, and its tally."""
    room = spec.fill_to or spec.length
    rows = (
        sorted(map(sorted, pack(np.minimum(lengths, room), room)))
        if spec.pack
        else [[at] for at in range(len(lengths))]
    )
    row_starts = np.cumsum([0, *map(len, rows)])[:-1]
    tallies = np.add.reduceat(by_piece[[at for row in rows for at in row]], row_starts) if rows else by_piece
    tallies[:, Tally._fields.index("rows")] = 1
    pieces = list(zip(starts.tolist(), lengths.tolist(), strict=True))
    return [[pieces[at] for at in row] for row in rows], tallies


def text_batch(rows: Sequence[Row | None], spec: PipelineSpec) -> Batch:
    inputs, targets, segments, positions = np.zeros((4, len(rows), spec.length), np.int32)
    counts = np.ones(inputs.shape, bool)
    places = np.arange(spec.length, dtype=np.int32)
    shift = int(spec.shift)
    for at, row in enumerate(rows):
        if row is None:
            continue
        tokens, is_target = row.window.tokens, row.window.is_target
        end = 0
        for segment, (start, length) in enumerate(row.window.rows[row.number], 1):
            place = at, slice(end, end + length)
            end += length
            inputs[place] = tokens[start : start + length]
            targets[place] = tokens[start + shift : start + shift + length]
            segments[place] = segment
            positions[place] = places[:length]
            if is_target is not None:
                counts[place] = is_target[start + shift : start + shift + length]
    values = inputs, targets, segments, segments * counts, positions, positions.copy()
    return dict(zip(TextRows.arrays, values, strict=True))
