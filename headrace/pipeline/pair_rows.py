"""Rows for preference pairs: one pair a row, padded, not shifted."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from headrace.chat.completions import prompts_and_answers, shared_start
from headrace.chat.encoder import ChatEncoder
from headrace.chat.template import RefusedError
from headrace.datasets.tuning_records import sides_in
from headrace.errors import SettingsError
from headrace.formats.conversations import MalformedError, is_structure
from headrace.formats.interface import Documents, Integers, Mask
from headrace.pipeline.rows import Batch, Origins, Row, RowMaker, Window, join_tokens, tally_array, token_column
from headrace.pipeline.spec import PipelineSpec
from headrace.pipeline.tally import Tally
from headrace.tokenizers.tokenizer import TokenIds, Tokenizer

SIDES = ("chosen", "rejected")


class Pair(NamedTuple):
    bos: Integers
    prompt: Integers
    responses: list[Integers]
    scored: list[Mask]  # for each token of each response
    unwritten_tokens: int = 0
    is_rewritten: bool = False


def pair_of_conversations(encoder: ChatEncoder, record: Sequence[bytes]) -> Pair:
    chosen, rejected = sides = [*map(encoder.encode, sides_in(record))]
    if not all(side.is_target.any() for side in sides):
        raise RefusedError("a side of the preference pair has no assistant's turn after the prompt")
    shared = min(shared_start(chosen.ids, rejected.ids), *(int(side.is_target.argmax()) for side in sides))
    responses, scored = [side.ids[shared:] for side in sides], [side.is_target[shared:] for side in sides]
    bos = int(shared > 0 and chosen.ids[0] == encoder.bos_id)  # it stays if the prompt loses its start
    is_rewritten = chosen.is_rewritten or rejected.is_rewritten
    return Pair(chosen.ids[:bos], chosen.ids[bos:shared], responses, scored, chosen.unwritten_tokens, is_rewritten)


def ids_of_strings(tokenizer: Tokenizer, columns: Sequence[list[bytes]]) -> list[list[TokenIds]]:
    """For each of a pair's two or three columns."""
    no_prompts = [[b""] * len(columns[0])] if len(columns) == 2 else []
    return prompts_and_answers(tokenizer, [*no_prompts, *columns])[-len(columns) :]


class PairRows(RowMaker):
    # `_response` is 1 on the tokens that DPO scores, and 0 on the prompt and the padding.
    arrays = tuple(f"{side}{kind}" for side in SIDES for kind in ("", "_segmentation", "_position", "_response"))
    step_arrays = arrays
    sequences_per_row = 2
    one_row_a_record = True

    def __init__(self, spec: PipelineSpec) -> None:
        super().__init__(spec)
        names = list(spec.columns.names)
        if len(names) not in (2, 3):
            raise SettingsError(f"Preference pairs need [chosen, rejected] or [prompt, chosen, rejected], not {names}.")
        if spec.pack:
            raise SettingsError("Preference pairs are padded, not packed: pass pack=False.")
        if spec.shift:
            raise SettingsError("Preference pairs are not shifted: leave with_shift out.")
        if spec.length < 2:
            raise SettingsError("A preference pair needs a length of at least 2.")

    def _of_ids(self, columns: Sequence[Integers]) -> Pair:
        """Without a prompt, the prompt is what both sides start with."""
        prompt, sides = columns[0], columns[-2:]
        if len(columns) == 2 or not len(prompt):
            shared = shared_start(*sides)
            prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
        responses = [join_tokens([side, self.marks.after(side)]) for side in sides]
        scored = [np.ones(len(each), bool) for each in responses]
        return Pair(self.marks.before_a_prompt(prompt), prompt, responses, scored)

    def _pairs(self, part: Documents) -> Iterator[Pair | ValueError]:
        spec, records = self.spec, [*zip(*part.columns, strict=True)]
        are_chats = np.array([not spec.columns.token_ids and any(map(is_structure, each)) for each in records], bool)
        columns: Sequence[Sequence[Integers]]
        if spec.tokenizer and not spec.columns.token_ids:
            columns = ids_of_strings(spec.tokenizer, part.only(~are_chats).columns)
        else:
            columns = [token_column([part], at, spec)[0] for at in range(len(spec.columns.names))]
        tokenized = zip(*columns, strict=True)
        for record, is_chat in zip(records, are_chats, strict=True):
            try:
                yield pair_of_conversations(self._encoder, record) if is_chat else self._of_ids(next(tokenized))
            except (RefusedError, MalformedError) as error:
                yield error

    def _fitted(self, pair: Pair, place: str) -> tuple[list[Integers], list[Mask], int]:
        """Each side's tokens, which of them are scored, and how many are cut off."""
        spec = self.spec
        bos, prompt, responses, scored, *_ = pair
        room, longest = spec.length - len(bos), max(map(len, responses))
        if len(prompt) + longest > room and not spec.truncate:
            raise SettingsError(
                f"{place}: a preference pair of {len(bos) + len(prompt) + longest:,} tokens does "
                f"not fit a row of {spec.length:,}. Raise max_target_length, or set use_truncation=true."
            )
        # The prompt loses its start, but keeps half the row; the responses lose their ends.
        kept = min(len(prompt), max(room - longest, room // 2))
        sides = [join_tokens([bos, prompt[len(prompt) - kept :], each[: room - kept]]) for each in responses]
        masks = [np.concatenate([np.zeros(len(bos) + kept, bool), each[: room - kept]]) for each in scored]
        for mask in masks:
            mask[:1] = False  # nothing predicts a first token
        return sides, masks, len(prompt) - kept + sum(max(len(each) - room + kept, 0) for each in responses)

    def window(self, parts: Sequence[Documents]) -> Window:
        sequences, masks, sizes = [], [], []
        rows, weighted, truncated, unwritten = [], [], [], []  # an entry for each row
        end = rewritten = 0
        outside_rows = Tally()
        for part in parts:
            for position, pair in zip(part.positions, self._pairs(part), strict=True):
                if isinstance(pair, ValueError):
                    outside_rows = outside_rows.plus(self.spec.refused(part.path, position, pair))
                    sizes.append(0)
                    continue
                (chosen, rejected), scored, cut_off = self._fitted(pair, f"{part.path}, offset {position}")
                rows.append([(end, len(chosen)), (end + len(chosen), len(rejected))])
                sequences += [chosen, rejected]
                masks += scored
                weighted.append(sum(int(each.sum()) for each in scored))
                truncated.append(cut_off)
                unwritten.append(pair.unwritten_tokens)
                rewritten += pair.is_rewritten
                sizes.append(len(chosen) + len(rejected))
                end += sizes[-1]
        cut = np.array(truncated) > 0
        dropped = {"truncated_tokens": truncated, "lone_tokens": unwritten}
        tallies = tally_array(len(rows), rows=1, documents=1, tokens=weighted, cut_documents=cut, **dropped)
        origins = Origins(parts, np.array(sizes, np.int64), np.zeros(len(sizes), np.int64), 0)
        is_target = np.concatenate([np.zeros(0, bool), *masks])
        tokens = join_tokens(sequences)
        return Window(tokens, rows, tallies, outside_rows, origins, is_target=is_target, rewritten_documents=rewritten)

    def batch(self, rows: Sequence[Row | None]) -> Batch:
        batch = {name: np.zeros((len(rows), self.spec.length), np.int32) for name in self.arrays}
        for at, row in enumerate(rows):
            if row is None:
                continue
            assert row.window.is_target is not None
            for side, (start, length) in zip(SIDES, row.window.rows[row.number], strict=True):
                batch[side][at, :length] = row.window.tokens[start : start + length]
                batch[f"{side}_segmentation"][at, :length] = 1
                batch[f"{side}_position"][at, :length] = np.arange(length)
                batch[f"{side}_response"][at, :length] = row.window.is_target[start : start + length]
        return batch
