"""Keeps a chat model's general answers while it is tuned on a narrow task, or reads documents.

A few hundred conversations of one kind teach a small model to answer everything in that way, and documents teach it
not to answer at all. So it first answers a varied set of prompts, and between its steps it is drawn back to the
probabilities that it gave then.
Training on the answers' tokens alone would change it too, by making it ever surer of them.

B rows, L positions, A positions of an answer, K likeliest tokens, V vocabulary.
"""

import dataclasses
import pathlib
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import yaml

from configs.groups import TrainingOptions
from headrace.schema import Added, Stored, fingerprint
from headrace.tokenizers.tokenizer import Tokenizer
from tpu_jobs.model.attention import xla_attention
from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.mesh import replicated
from tpu_jobs.model.model import TrainState
from tpu_jobs.model.predictor import Predictor, Sampling
from tpu_jobs.objectives.losses import Arrays, Loss
from tpu_jobs.protocol.spec import ExampleScores, TaskResult
from tpu_jobs.training.step import StepFunctions, step_controls

_PROMPTS = pathlib.Path(__file__).with_name("rehearsal_prompts.yaml")
# A narrow task changes the kind of an answer, which its start decides. Documents change its layout and its end too.
_ANSWER_TOKENS, _ANSWER_TOKENS_WITH_TEXT = 24, 64
_LIKELIEST = 16
_LEAST_ROWS = 8
_STEPS_TO_A_REHEARSAL, _MOST_REHEARSALS = 2, 100  # documents go on wearing a model down, so with them there is no most
# A step on documents is nearly always clipped, and a rehearsal is not. At its full weight, it overshoots.
_WEIGHT_WITH_TEXT = 0.25
_HELD_OUT = 48  # the last prompts


class Answer(Stored):
    prompt_ids: list[int]
    new_ids: list[int]
    likeliest: list[list[int]] = []  # for each new id, the tokens that the model thought likeliest there
    probabilities: list[list[float]] = []


class Answers(Stored):
    answers: list[Answer]
    held_out: Annotated[list[Answer], Added([])] = []


def _longest(answers: list[Answer]) -> tuple[int, int]:
    return max(len(each.prompt_ids) for each in answers), max(len(each.new_ids) for each in answers)


def _rows(answers: list[Answer], prompt_length: int, answer_length: int) -> dict[str, npt.NDArray[np.generic]]:
    """Prompts are padded on the left, so that all answers have the same places."""
    inputs, segments, positions = np.zeros((3, len(answers), prompt_length + answer_length - 1), np.int32)
    likeliest = np.zeros((len(answers), answer_length, _LIKELIEST), np.int32)
    probabilities = np.zeros(likeliest.shape, np.float32)
    for row, answer in enumerate(answers):
        ids = answer.prompt_ids + answer.new_ids[:-1]
        start = prompt_length - len(answer.prompt_ids)
        place = row, slice(start, start + len(ids))
        inputs[place], segments[place], positions[place] = ids, 1, range(len(ids))
        if answer.likeliest:
            likeliest[row, : len(answer.new_ids)] = answer.likeliest
            probabilities[row, : len(answer.new_ids)] = answer.probabilities
    rows = {"inputs": inputs, "segments": segments, "positions": positions}
    return rows | {"likeliest": likeliest, "probabilities": probabilities}


def _log_probabilities(decoder: Decoder, rows: Arrays) -> jax.Array:
    hidden_BxLxD, _ = decoder(rows["inputs"], rows["positions"], xla_attention(rows["segments"]))
    return jax.nn.log_softmax(decoder.logits(hidden_BxLxD[:, -rows["likeliest"].shape[1] :]))


def _cross_entropies(decoder: Decoder, rows: Arrays) -> jax.Array:
    """To the stored probabilities, with all other tokens as one. Their gradient starts at zero."""
    log_p_BxAxV, wanted_BxAxK = _log_probabilities(decoder, rows), rows["probabilities"]
    is_likely = (rows["likeliest"][..., None] == jnp.arange(log_p_BxAxV.shape[-1])).any(-2)
    of_likely = (wanted_BxAxK * jnp.take_along_axis(log_p_BxAxV, rows["likeliest"], -1)).sum(-1)
    of_others = jnp.maximum(1 - wanted_BxAxK.sum(-1), 0) * jax.nn.logsumexp(log_p_BxAxV, -1, where=~is_likely)
    return -jnp.where(wanted_BxAxK[..., 0] > 0, of_likely + of_others, 0)


class _DistillationLoss(Loss):
    def __init__(self, options: TrainingOptions, weight: float) -> None:
        super().__init__(options)
        self._weight = weight

    def count(self, batch: Arrays) -> jax.Array:
        return jnp.sum(batch["probabilities"][..., 0] > 0)

    def sums(self, decoder: Decoder, state: TrainState, batch: Arrays) -> Arrays:
        return {"loss": self._weight * _cross_entropies(decoder, batch).sum()}


def _batch_size(steps: StepFunctions) -> int:
    return -(-_LEAST_ROWS // steps.model.mesh.size) * steps.model.mesh.size


def own_answers(steps: StepFunctions, state: TrainState, tokenizer: Tokenizer, has_text: bool) -> Answers:
    prompts = yaml.safe_load(_PROMPTS.read_text())
    rehearsed = len(prompts) - _HELD_OUT
    questions = [[{"role": "user", "content": each}] for each in prompts]
    sampling = Sampling(_ANSWER_TOKENS_WITH_TEXT if has_text else _ANSWER_TOKENS)
    said = Predictor(steps.model, steps.computed_weights(state), tokenizer).answers(questions, sampling)
    answers = [Answer(prompt_ids=each.prompt_ids, new_ids=each.new_ids) for each in said]

    def likeliest_in(state: TrainState, rows: Arrays) -> tuple[jax.Array, jax.Array]:
        decoder = Decoder(steps.model, steps.as_computed(state)["weights"])
        return jax.lax.top_k(jnp.exp(_log_probabilities(decoder, rows)), _LIKELIEST)

    compiled = jax.jit(likeliest_in, out_shardings=replicated(steps.model.mesh))
    lengths, size = _longest(answers), _batch_size(steps)
    for first in range(0, len(answers), size):
        members = answers[first : first + size]
        probabilities, ids = jax.device_get(compiled(state, _rows(members, *lengths)))
        for row, answer in enumerate(members):
            own = row, slice(len(answer.new_ids))
            answers[first + row] = answer.replace(
                likeliest=ids[own].tolist(), probabilities=probabilities[own].tolist()
            )
    return Answers(answers=answers[:rehearsed], held_out=answers[rehearsed:])


def divergence_from(answers: list[Answer], steps: StepFunctions, state: TrainState) -> TaskResult:
    """For each answer, Kullback and Leibler's from the probabilities that the model once gave, in nats a token."""

    def of_rows(state: TrainState, rows: Arrays) -> jax.Array:
        wanted_BxAxK = rows["probabilities"]
        rest_BxA = jnp.maximum(1 - wanted_BxAxK.sum(-1), 0)
        entropies_BxA = jax.scipy.special.entr(wanted_BxAxK).sum(-1) + jax.scipy.special.entr(rest_BxA)
        decoder = Decoder(steps.model, steps.as_computed(state)["weights"])
        return (_cross_entropies(decoder, rows) - entropies_BxA).sum(-1) / (wanted_BxAxK[..., 0] > 0).sum(-1)

    compiled = jax.jit(of_rows, out_shardings=replicated(steps.model.mesh))
    lengths, size = _longest(answers), _batch_size(steps)
    batches = (_rows(answers[first : first + size], *lengths) for first in range(0, len(answers), size))
    values = np.concatenate([compiled(state, rows) for rows in batches])
    scores = ExampleScores(value=values.mean(), higher_is_better=False, examples=tuple(values.tolist()))
    return TaskResult(key=fingerprint([each.new_ids for each in answers]), figures={}, metrics={"divergence": scores})


class Rehearsal:
    """Extra steps between a run's own, with its optimizer and its rate."""

    def __init__(self, steps: StepFunctions, stored: Answers, schedule_steps: int, has_text: bool) -> None:
        self.answers = stored.answers
        self.held_out = stored.held_out if has_text else []
        self._size, self._weight_decay = _batch_size(steps), steps.options.weight_decay
        self._lengths = _longest(self.answers)
        self._interval = max(0 if has_text else schedule_steps // _MOST_REHEARSALS, _STEPS_TO_A_REHEARSAL)
        loss = _DistillationLoss(steps.options, _WEIGHT_WITH_TEXT if has_text else 1.0)
        self._step = dataclasses.replace(steps, loss=loss).training()

    def follows(self, step: int) -> bool:
        return step % self._interval == 0

    def after(self, step: int, state: TrainState, rate: float) -> TrainState:
        """The answers come round in turn. Every host has all of them."""
        first = step // self._interval * self._size
        members = [self.answers[at % len(self.answers)] for at in range(first, first + self._size)]
        one_part = {name: array[None] for name, array in _rows(members, *self._lengths).items()}
        state, _ = self._step(state, one_part, None, step_controls(rate, self._weight_decay))
        return state
