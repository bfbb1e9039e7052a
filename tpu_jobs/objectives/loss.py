"""What a loss is, and the loss of each token, from which all are made."""

import abc
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from configs.groups import TrainingOptions
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.weights import TrainState, Weights

Arrays = dict[str, Any]
BY_POSITION = "by_position"

# Past this many logits on a device, they are computed a slice of the row at a time, and again when going backward.
LOGITS_AT_ONCE = 1 << 27


class Loss(abc.ABC):
    """It gives sums and not means, so that any split of a batch adds up to the same."""

    flops_factor: ClassVar[float] = 1
    """A row's work, in forward and backward passes over one sequence."""
    has_steady_range: ClassVar[bool] = True
    """Its value changes little from one batch to the next, so that a spike can be told."""

    def __init__(self, options: TrainingOptions) -> None:
        self.options = options

    def of_guessing(self, shape: Architecture) -> float:
        return math.log(shape.vocab_size)

    def extra_state(self, weights: Weights) -> TrainState:
        """What it keeps from the starting weights. Each entry becomes an item of the checkpoints."""
        return {}

    @abc.abstractmethod
    def count(self, batch: Arrays) -> jax.Array:
        """What the sums are divided by. The arrays may have a leading axis of accumulation steps."""

    @abc.abstractmethod
    def sums(self, model: Decoder, state: TrainState, batch: Arrays) -> dict[str, jax.Array]:
        """The `loss`, and any metrics to log beside it.

        With `BY_POSITION`, the loss as [row, position], each source and each document gets a score too."""


def _target_losses(model: Decoder, hidden_BxLxD: jax.Array, targets_BxL: jax.Array) -> jax.Array:
    logits_BxLxV = model.logits(hidden_BxLxD)
    is_target = jnp.arange(logits_BxLxV.shape[-1]) == targets_BxL[..., None]  # no gather, so it shards over V
    return jax.nn.logsumexp(logits_BxLxV, axis=-1) - jnp.where(is_target, logits_BxLxV, 0).sum(axis=-1)


def token_losses(
    model: Decoder, inputs_BxL: jax.Array, targets_BxL: jax.Array, segments_BxL: jax.Array, positions_BxL: jax.Array
) -> jax.Array:
    hidden_BxLxD, _ = model(inputs_BxL, positions_BxL, model.runtime.attention_within(segments_BxL))
    rows, length = inputs_BxL.shape
    logits = rows * length * model.shape.vocab_size // model.runtime.mesh.size
    slices = next((n for n in range(1, length + 1) if length % n == 0 and logits <= n * LOGITS_AT_ONCE), length)
    if slices == 1:
        return _target_losses(model, hidden_BxLxD, targets_BxL)
    parts = [x.reshape(rows, slices, -1, *x.shape[2:]).swapaxes(0, 1) for x in (hidden_BxLxD, targets_BxL)]
    losses = jax.lax.map(jax.checkpoint(lambda part: _target_losses(model, *part), prevent_cse=False), parts)
    return losses.swapaxes(0, 1).reshape(rows, length)  # type: ignore[no-any-return]
