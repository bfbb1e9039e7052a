"""The next-token loss and DPO's, as sums, so that any split of a batch adds up to the same."""

from typing import Any

import jax
import jax.numpy as jnp

from tpu_jobs.model.decoder import Decoder

Arrays = dict[str, Any]

# Past this many logits on a device, they are computed a slice of the row at a time, and again when going backward.
LOGITS_AT_ONCE = 1 << 27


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


def next_token_loss(model: Decoder, batch: Arrays) -> jax.Array:
    segments = batch["inputs_segmentation"]
    losses = token_losses(model, batch["inputs"], batch["targets"], segments, batch["inputs_position"])
    return jnp.where(segments > 0, losses, 0).sum()


def _response_log_odds(model: Decoder, batch: Arrays) -> jax.Array:
    """For each pair, log p(chosen response) - log p(rejected response)."""

    def both(kind: str) -> jax.Array:  # interleaved, so that a pair stays on its device
        chosen, rejected = batch[f"chosen{kind}"], batch[f"rejected{kind}"]
        return jnp.stack([chosen, rejected], axis=1).reshape(-1, chosen.shape[1])

    tokens = both("")
    losses = token_losses(model, tokens, jnp.roll(tokens, -1, axis=1), both("_segmentation"), both("_position"))
    in_response = jnp.roll(both("_response"), -1, axis=1) > 0  # position 0 never is, so nothing wraps around
    by_side = jnp.where(in_response, losses, 0).sum(axis=1).reshape(-1, 2)
    return by_side[:, 1] - by_side[:, 0]


def preference_loss(model: Decoder, reference: Decoder, batch: Arrays, beta: float) -> jax.Array:
    margins = _response_log_odds(model, batch) - jax.lax.stop_gradient(_response_log_odds(reference, batch))
    return jnp.where(batch["chosen_segmentation"][:, 0] > 0, -jax.nn.log_sigmoid(beta * margins), 0).sum()


def loss_terms(batch: Arrays) -> jax.Array:
    """What a mean loss is taken over: target tokens, or preference pairs."""
    counted = batch["inputs_segmentation"] if "inputs" in batch else batch["chosen_segmentation"][..., 0]
    return jnp.sum(counted > 0)
