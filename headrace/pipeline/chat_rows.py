"""Rows of whole conversations, in which only the assistant's turns are targets."""

from collections.abc import Sequence

import numpy as np

from headrace.chat.completions import prompts_and_answers
from headrace.chat.encoder import Encoded
from headrace.chat.template import RefusedError
from headrace.datasets.tuning_records import Completion, example_in
from headrace.errors import SettingsError
from headrace.formats.conversations import MalformedError
from headrace.formats.interface import Documents
from headrace.pipeline.rows import Batch, Origins, Row, RowMaker, Window, join_tokens, tally_array
from headrace.pipeline.spec import PipelineSpec
from headrace.pipeline.tally import Tally
from headrace.pipeline.text_rows import TextRows, cut, rows_of_pieces, text_batch
from headrace.tokenizers.tokenizer import chat_of

_NOTHING = Encoded(np.zeros(0, np.int32), np.zeros(0, bool), 0)


def _fitted(whole: Encoded, spec: PipelineSpec) -> tuple[Encoded, Tally]:
    """What a row takes of a conversation, and where its tokens go. It is never continued in another row."""
    size, room = len(whole.ids), spec.length + spec.shift
    targets = int(whole.is_target[spec.shift : room].sum())
    tally = Tally(documents=1, lone_tokens=whole.unwritten_tokens)
    if size <= room and not targets:
        return _NOTHING, tally.plus(Tally(lone_tokens=size))
    if size <= room:
        return whole, tally.plus(Tally(tokens=targets, text_bytes=whole.target_bytes))
    if not spec.truncate or not targets:
        return _NOTHING, tally.plus(Tally(cut_documents=1, truncated_tokens=size))
    kept = Encoded(whole.ids[:room], whole.is_target[:room], whole.target_bytes * targets // int(whole.is_target.sum()))
    truncated = Tally(tokens=targets, cut_documents=1, text_bytes=kept.target_bytes, truncated_tokens=size - room)
    return kept, tally.plus(truncated)


def _pieces_of_text(whole: Encoded, spec: PipelineSpec) -> list[tuple[int, Tally]]:
    """Text without a prompt goes on in other rows, as any document does. Each piece has its length and its tally."""
    targets = np.array([len(whole.ids) - spec.shift])
    pieces = cut(targets, targets, np.array([whole.target_bytes]), spec.length)
    return [*zip(pieces.lengths.tolist(), map(Tally._make, pieces.tallies.tolist()), strict=True)]


class ChatRows(RowMaker):
    arrays = TextRows.arrays
    step_arrays = (*TextRows.step_arrays, "targets_segmentation")

    def __init__(self, spec: PipelineSpec) -> None:
        super().__init__(spec)
        names = list(spec.columns.names)
        if len(names) > 2 or spec.columns.token_ids or not spec.tokenizer:
            raise SettingsError(f"Conversations need a column of messages and perhaps one of tools, not {names}.")
        self._tokenizer, self._chat = spec.tokenizer, chat_of(spec.tokenizer)

    @property
    def identity(self) -> list[object]:
        return [*super().identity, self._chat]

    def _of_completion(self, example: Completion) -> Encoded:
        texts = [each.encode() for each in example]
        (prompt,), (completion,) = prompts_and_answers(self._tokenizer, [[each] for each in texts])
        ids = np.concatenate([prompt, completion])
        bos = self.marks.before_a_prompt(ids)
        ids = join_tokens([bos, ids, self.marks.after(completion)])
        return Encoded(ids, np.arange(len(ids)) >= len(bos) + len(prompt), len(texts[1]))

    def _encoded(self, record: Sequence[bytes]) -> tuple[Encoded, bool]:
        """With whether it may go on in another row."""
        example = example_in(record)
        if isinstance(example, Completion):
            return self._of_completion(example), not example.prompt and not self.spec.truncate
        return self._encoder.encode(example), False

    def window(self, parts: Sequence[Documents]) -> Window:
        spec = self.spec
        conversations = []
        starts, lengths, tallies = [], [], []  # an entry for each piece
        outside_rows = Tally()
        end = 0
        for part in parts:
            for position, *record in zip(part.positions, *part.columns, strict=True):
                try:
                    whole, goes_on = self._encoded(record)
                    kept, tally = _fitted(whole, spec)
                except (RefusedError, MalformedError) as error:
                    kept, tally, goes_on = _NOTHING, spec.refused(part.path, position, error), False
                pieces = [(len(kept.ids) - spec.shift, tally)] if len(kept.ids) else []
                if goes_on and tally.cut_documents:
                    kept, pieces = whole, _pieces_of_text(whole, spec)
                if not pieces:
                    outside_rows = outside_rows.plus(tally)
                for number, (length, of_piece) in enumerate(pieces):
                    starts.append(end + number * spec.length)
                    lengths.append(length)
                    tallies.append(of_piece)
                conversations.append(kept)
                end += len(kept.ids)
        by_piece = np.array(tallies, np.int64) if tallies else tally_array(0)
        rows, by_row = rows_of_pieces(np.array(starts, np.int64), np.array(lengths, np.int64), by_piece, spec)
        sizes = np.array([len(each.ids) for each in conversations], np.int64)
        origins = Origins(parts, sizes, np.array([each.target_bytes for each in conversations]), spec.shift)
        is_target = np.concatenate([each.is_target for each in (_NOTHING, *conversations)])
        tokens = join_tokens([each.ids for each in conversations])
        rewritten = sum(each.is_rewritten for each in conversations)
        return Window(tokens, rows, by_row, outside_rows, origins, is_target=is_target, rewritten_documents=rewritten)

    def batch(self, rows: Sequence[Row | None]) -> Batch:
        return text_batch(rows, self.spec)
