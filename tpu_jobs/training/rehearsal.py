"""Keeps a chat model's general answers while it is tuned on a narrow task.

A few hundred conversations of one kind teach a small model to answer everything in that way, at any rate that teaches
it the task. So it first answers a varied set of prompts, and between its steps it is trained on those answers.
"""

import itertools
import pathlib

import numpy as np
import yaml

from headrace.chat.encoder import ChatEncoder
from headrace.pipeline.rows import Batch
from headrace.schema import Stored
from tpu_jobs.training.predictor import Continuing, Predictor

_PROMPTS = pathlib.Path(__file__).with_name("rehearsal_prompts.yaml")
_ANSWER_TOKENS = 48
_ARRAYS = ("inputs", "targets", "inputs_segmentation", "inputs_position", "targets_segmentation")


class Rehearsal(Stored):
    """Token ids."""

    prompts: list[list[int]]
    answers: list[list[int]]

    @classmethod
    def answered_by(cls, predictor: Predictor, encoder: ChatEncoder) -> "Rehearsal":
        prompts = [encoder.prompt([{"role": "user", "content": each}]) for each in yaml.safe_load(_PROMPTS.read_text())]
        answers = predictor.continuations(
            prompts, Continuing(_ANSWER_TOKENS, 0, lambda new: new[-1] in encoder.end_ids)
        )
        return cls(prompts=prompts, answers=answers)

    def _rows(self, length: int, fill_to: int) -> list[list[tuple[list[int], int]]]:
        """Each row's conversations, as their ids and the length of their prompt."""
        rows: list[list[tuple[list[int], int]]] = []
        used = fill_to
        for prompt, answer in zip(self.prompts, self.answers, strict=True):
            if len(prompt) > length:
                continue
            ids = (prompt + answer)[: length + 1]
            if used + len(ids) - 1 > fill_to:
                rows, used = [*rows, []], 0
            rows[-1].append((ids, len(prompt)))
            used += len(ids) - 1
        return rows

    def batch(self, number: int, size: int, length: int, fill_to: int) -> Batch:
        """The global batch of this number. The conversations come round in turn, each at most once in a batch."""
        rows, arrays = self._rows(length, fill_to or length), np.zeros((len(_ARRAYS), size, length), np.int32)
        first = number * size % max(len(rows), 1)
        for at, row in enumerate(itertools.islice(rows[first:] + rows[:first], size)):
            end = 0
            for segment, (ids, prompt) in enumerate(row, 1):
                places = np.arange(len(ids) - 1)
                own = ids[:-1], ids[1:], np.full(len(places), segment), places, segment * (places >= prompt - 1)
                arrays[:, at, end : end + len(places)] = own
                end += len(places)
        return dict(zip(_ARRAYS, arrays, strict=True))
