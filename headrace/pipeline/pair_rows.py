"""Rows for preference pairs: one pair a row, padded, not shifted."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.errors import SettingsError
from headrace.formats.interface import Documents
from headrace.pipeline.rows import Batch, Origins, Row, RowMaker, Window, join_tokens, tally_array, token_column
from headrace.pipeline.spec import PipelineSpec
from headrace.pipeline.tally import Tally

SIDES = ("chosen", "rejected")


def _shared_start(chosen: Any, rejected: Any) -> int:
    shorter = min(len(chosen), len(rejected))
    different = np.flatnonzero(chosen[:shorter] != rejected[:shorter])
    return int(different[0]) if len(different) else shorter


class PairRows(RowMaker):
    # `_response` is 1 on the tokens that DPO scores, and 0 on the prompt and the padding.
    arrays = tuple(f"{side}{kind}" for side in SIDES for kind in ("", "_segmentation", "_position", "_response"))
    step_arrays = arrays
    sequences_per_row = 2
    one_row_a_record = True

    def __init__(self, spec: PipelineSpec) -> None:
        super().__init__(spec)
        if len(names := list(spec.columns.names)) not in (2, 3):
            raise SettingsError(f"Preference pairs need [chosen, rejected] or [prompt, chosen, rejected], not {names}.")
        if spec.pack:
            raise SettingsError("Preference pairs are padded, not packed: pass pack=False.")
        if spec.shift:
            raise SettingsError("Preference pairs are not shifted: leave with_shift out.")
        if spec.length < 2:
            raise SettingsError("A preference pair needs a length of at least 2.")

    def _prompt_and_responses(self, columns: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Without a prompt column, the prompt is what both sides start with."""
        if len(columns) == 2:
            shared = _shared_start(*columns)
            columns = (columns[0][:shared], columns[0][shared:], columns[1][shared:])
        eos = np.array(self.spec.eos, np.int32)
        return columns[0], [join_tokens([response, eos]) for response in columns[1:]]

    def window(self, parts: Sequence[Documents]) -> Window:
        spec, bos = self.spec, np.array(self.spec.bos, np.int32)
        columns = [token_column(parts, column, spec)[0] for column in range(len(spec.columns.names))]
        places = [(part.path, position) for part in parts for position in part.positions]
        sequences, rows, weighted, truncated, end = [], [], [], [], 0
        for (path, position), *record in zip(places, *columns, strict=True):
            prompt, responses = self._prompt_and_responses(record)
            room, longest = spec.length - len(bos), max(map(len, responses))
            if len(prompt) + longest > room and not spec.truncate:
                raise SettingsError(
                    f"{path}, offset {position}: a preference pair of {len(bos) + len(prompt) + longest:,} tokens does "
                    f"not fit a row of {spec.length:,}. Raise max_target_length, or set use_truncation=true."
                )
            # The prompt loses its start, but keeps half the row; the responses lose their ends.
            kept = min(len(prompt), max(room - longest, room // 2))
            context = len(bos) + kept
            row: list[tuple[int, ...]] = []
            for response in responses:
                sequences.append(join_tokens([bos, prompt[len(prompt) - kept :], response[: room - kept]]))
                row.append((end, len(sequences[-1]), max(context, 1)))
                end += len(sequences[-1])
            rows.append(row)
            weighted.append(sum(max(length - start, 0) for _, length, start in row))
            truncated.append(len(prompt) - kept + sum(max(len(each) - room + kept, 0) for each in responses))
        cut = np.array(truncated) > 0
        tallies = tally_array(
            len(rows), rows=1, documents=1, tokens=weighted, cut_documents=cut, truncated_tokens=truncated
        )
        sizes = np.array([sum(length for _, length, _ in row) for row in rows], np.int64)
        return Window(join_tokens(sequences), rows, tallies, Tally(), Origins(parts, sizes, 0 * sizes, 0))

    def batch(self, rows: Sequence[Row | None]) -> Batch:
        batch = {name: np.zeros((len(rows), self.spec.length), np.int32) for name in self.arrays}
        for at, row in enumerate(rows):
            if row is None:
                continue
            for side, (start, length, response) in zip(SIDES, row.window.rows[row.number], strict=True):
                batch[side][at, :length] = row.window.tokens[start : start + length]
                batch[f"{side}_segmentation"][at, :length] = 1
                batch[f"{side}_position"][at, :length] = np.arange(length)
                batch[f"{side}_response"][at, response:length] = 1
        return batch
