"""The losses: of each next token, and DPO's of each preference pair.

B rows, L positions, D width, V vocabulary.
"""

import abc
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from configs.groups import TrainingOptions
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.mesh import BATCH, constrain, works_by_device
from tpu_jobs.model.model import TrainState, Weights

# Past this many logits on a device, they are computed a slice of the row at a time.
LOGITS_AT_ONCE = 1 << 27
BY_POSITION = "by_position"
ANSWERED, EXACT = "answered", "exact"  # counts of conversations
_GATE_BETA = 0.1

Arrays = dict[str, jax.Array]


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
        """What it keeps from the trained weights as they start. Each entry becomes an item of the checkpoints."""
        return {}

    @abc.abstractmethod
    def count(self, batch: Arrays) -> jax.Array:
        """What the sums are divided by. The arrays may have a leading axis of accumulation steps."""

    @abc.abstractmethod
    def sums(self, decoder: Decoder, state: TrainState, batch: Arrays) -> dict[str, jax.Array]:
        """The `loss`, and any metrics to log beside it.

        With `BY_POSITION`, the loss as [row, position], each source and each document gets a score too."""


class _OutputLayer:
    """Its methods are for `Decoder.with_whole`."""

    def __init__(self, decoder: Decoder, rows: int, length: int) -> None:
        self._decoder, self._mesh = decoder, decoder.model.mesh
        self._is_by_device = works_by_device(self._mesh, rows)
        logits = rows * length * decoder.shape.vocab_size // self._mesh.size
        even = (count for count in range(1, length + 1) if length % count == 0)
        self._slices = next((count for count in even if logits <= count * LOGITS_AT_ONCE), length)

    def _sliced(self, *arrays: jax.Array) -> list[jax.Array]:
        return [each.reshape(len(each), self._slices, -1, *each.shape[2:]).swapaxes(0, 1) for each in arrays]

    def _joined(self, slices: jax.Array) -> jax.Array:
        return jax.lax.collapse(slices.swapaxes(0, 1), 1, 3)

    def _at_once(self, weight: jax.Array, hidden_BxLxD: jax.Array, targets_BxL: jax.Array) -> jax.Array:
        logits_BxLxV = self._decoder.logits_by(weight, hidden_BxLxD)
        if not self._is_by_device:
            logits_BxLxV = constrain(logits_BxLxV, self._mesh, BATCH, None, "tensor")
        return self._of_logits(logits_BxLxV, targets_BxL)

    def _of_logits(self, logits_BxLxV: jax.Array, targets_BxL: jax.Array) -> jax.Array:
        is_target = jnp.arange(logits_BxLxV.shape[-1]) == targets_BxL[..., None]  # no gather, so it shards over V
        return jax.nn.logsumexp(logits_BxLxV, axis=-1) - jnp.where(is_target, logits_BxLxV, 0).sum(axis=-1)

    def losses(self, weight: jax.Array, hidden_BxLxD: jax.Array, targets_BxL: jax.Array) -> jax.Array:
        """A slice's logits are computed again when going backward."""
        if self._slices == 1:
            return self._at_once(weight, hidden_BxLxD, targets_BxL)
        of_slice = jax.checkpoint(lambda part: self._at_once(weight, *part), prevent_cse=False)
        return self._joined(jax.lax.map(of_slice, self._sliced(hidden_BxLxD, targets_BxL)))

    def sum(self, weight: jax.Array, *by_row: jax.Array) -> tuple[jax.Array, jax.Array]:
        """It is known which targets count, so a slice's gradient is taken while its logits are there."""

        def summed(losses_of: Any, weight: jax.Array, hidden: jax.Array, targets: jax.Array, counts: jax.Array) -> Any:
            losses = jnp.where(counts, losses_of(weight, hidden, targets), 0)
            return losses.sum(), jax.lax.stop_gradient(losses)

        def forward(weight: jax.Array, *by_row: jax.Array) -> Any:
            def add_slice(total: jax.Array, part: Any) -> Any:
                (of_weight, of_hidden), losses = jax.grad(summed, (1, 2), has_aux=True)(self._at_once, weight, *part)
                return total + of_weight, (of_hidden, losses)

            of_weight, (of_hidden, losses) = jax.lax.scan(add_slice, jnp.zeros_like(weight), self._sliced(*by_row))
            return (losses.sum(), self._joined(losses)), (of_weight, self._joined(of_hidden))

        def backward(gradients: Any, of_results: Any) -> Any:
            return *((of_results[0] * each).astype(each.dtype) for each in gradients), None, None

        whole: Any = functools.partial(summed, self.losses)
        if self._slices > 1:
            whole = jax.custom_vjp(whole)
            whole.defvjp(forward, backward)
        total, losses_BxL = whole(weight, *by_row)
        return total[None], losses_BxL


class _OutputLayerWithMisses(_OutputLayer):
    """Beside each loss, whether another token is likelier than the target."""

    def _of_logits(self, logits_BxLxV: jax.Array, targets_BxL: jax.Array) -> jax.Array:
        return jnp.stack([super()._of_logits(logits_BxLxV, targets_BxL), logits_BxLxV.argmax(-1) != targets_BxL], -1)


def _hidden(decoder: Decoder, inputs_BxL: jax.Array, segments_BxL: jax.Array, positions_BxL: jax.Array) -> jax.Array:
    # A batch arrives with its rows spread over the tensor axis too.
    segments_BxL, positions_BxL = (constrain(each, decoder.model.mesh, BATCH) for each in (segments_BxL, positions_BxL))
    return decoder(inputs_BxL, positions_BxL, decoder.attention_within(segments_BxL))[0]


def token_losses(
    decoder: Decoder, inputs_BxL: jax.Array, targets_BxL: jax.Array, segments_BxL: jax.Array, positions_BxL: jax.Array
) -> jax.Array:
    hidden_BxLxD = _hidden(decoder, inputs_BxL, segments_BxL, positions_BxL)
    layer = _OutputLayer(decoder, *inputs_BxL.shape)
    return decoder.with_whole(decoder.output_layer, layer.losses, hidden_BxLxD, targets_BxL)  # type: ignore[no-any-return]


def summed_losses(
    decoder: Decoder,
    inputs_BxL: jax.Array,
    targets_BxL: jax.Array,
    segments_BxL: jax.Array,
    positions_BxL: jax.Array,
    counts_BxL: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The sum over the targets that count, and each one's loss, which has no gradient.

    It saves one product with the output layer over the sum of `token_losses`."""
    hidden_BxLxD = _hidden(decoder, inputs_BxL, segments_BxL, positions_BxL)
    layer = _OutputLayer(decoder, *inputs_BxL.shape)
    totals, losses_BxL = decoder.with_whole(decoder.output_layer, layer.sum, hidden_BxLxD, targets_BxL, counts_BxL)
    return totals.sum(), losses_BxL


def _counts(batch: Arrays) -> jax.Array:
    """Where all targets count, their segmentation is a copy that is not sent to the devices."""
    return jnp.greater(batch["targets_segmentation" if "targets_segmentation" in batch else "inputs_segmentation"], 0)


class NextTokenLoss(Loss):
    def count(self, batch: Arrays) -> jax.Array:
        return jnp.sum(_counts(batch))

    def sums(self, decoder: Decoder, state: TrainState, batch: Arrays) -> dict[str, jax.Array]:
        rows = batch["inputs"], batch["targets"], batch["inputs_segmentation"], batch["inputs_position"]
        total, losses = summed_losses(decoder, *rows, _counts(batch))
        return {"loss": total, BY_POSITION: losses}


class AnswerLoss(NextTokenLoss):
    """For scoring conversations. It also counts those whose answers greedy decoding would give, to the last token."""

    def sums(self, decoder: Decoder, state: TrainState, batch: Arrays) -> dict[str, jax.Array]:
        segments_BxL, counts_BxL = batch["inputs_segmentation"], _counts(batch)
        hidden_BxLxD = _hidden(decoder, batch["inputs"], segments_BxL, batch["inputs_position"])
        layer = _OutputLayerWithMisses(decoder, *segments_BxL.shape)
        both_BxLx2 = decoder.with_whole(decoder.output_layer, layer.losses, hidden_BxLxD, batch["targets"])
        losses_BxL, misses_BxL = (jnp.where(counts_BxL, both_BxLx2[..., at], 0) for at in (0, 1))
        by_segment = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=segments_BxL.shape[1] + 1))
        is_answered = by_segment(counts_BxL.astype(jnp.float32), segments_BxL) > 0
        is_exact = is_answered & (by_segment(misses_BxL, segments_BxL) == 0)
        return {"loss": losses_BxL.sum(), BY_POSITION: losses_BxL, ANSWERED: is_answered.sum(), EXACT: is_exact.sum()}


def _response_log_odds(decoder: Decoder, batch: Arrays) -> jax.Array:
    """For each pair, log p(chosen response) - log p(rejected response)."""

    def both(kind: str) -> jax.Array:  # interleaved, so that a pair stays on its device
        chosen, rejected = batch[f"chosen{kind}"], batch[f"rejected{kind}"]
        return jnp.stack([chosen, rejected], axis=1).reshape(-1, chosen.shape[1])

    tokens = both("")
    losses = token_losses(decoder, tokens, jnp.roll(tokens, -1, axis=1), both("_segmentation"), both("_position"))
    in_response = jnp.roll(both("_response"), -1, axis=1) > 0  # position 0 never is, so nothing wraps around
    by_side = jnp.where(in_response, losses, 0).sum(axis=1).reshape(-1, 2)
    return by_side[:, 1] - by_side[:, 0]


class PreferenceLoss(Loss):
    flops_factor = 8 / 3  # both sides of a pair, and the reference model forward
    has_steady_range = False  # it nears zero, and then one hard pair makes a batch's whole loss

    def of_guessing(self, shape: Architecture) -> float:
        return math.log(2)

    def extra_state(self, weights: Weights) -> TrainState:
        return {"reference": jax.tree.map(jnp.copy, weights)}

    def count(self, batch: Arrays) -> jax.Array:
        return jnp.sum(batch["chosen_segmentation"][..., 0] > 0)

    def _rewards(self, decoder: Decoder, state: TrainState, batch: Arrays) -> jax.Array:
        reference = Decoder(decoder.model, decoder.weights | state["reference"])  # adapters share their base
        margins = _response_log_odds(decoder, batch) - jax.lax.stop_gradient(_response_log_odds(reference, batch))
        return self.options.dpo_beta * margins

    def sums(self, decoder: Decoder, state: TrainState, batch: Arrays) -> dict[str, jax.Array]:
        losses = -jax.nn.log_sigmoid(self._rewards(decoder, state, batch))
        losses = jnp.where(batch["chosen_segmentation"][:, 0] > 0, losses, 0)
        return {"loss": losses.sum(), BY_POSITION: losses[:, None]}


class UnreferencedPreferenceLoss(PreferenceLoss):
    """For the gate. With no reference and one beta, it compares between any two models."""

    def _rewards(self, decoder: Decoder, state: TrainState, batch: Arrays) -> jax.Array:
        return _GATE_BETA * _response_log_odds(decoder, batch)
