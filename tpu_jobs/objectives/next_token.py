"""The loss of predicting each next token."""

import jax
import jax.numpy as jnp

from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.weights import TrainState
from tpu_jobs.objectives.loss import BY_POSITION, Arrays, Loss, token_losses


class NextTokenLoss(Loss):
    def count(self, batch: Arrays) -> jax.Array:
        return jnp.sum(batch["inputs_segmentation"] > 0)

    def sums(self, model: Decoder, state: TrainState, batch: Arrays) -> dict[str, jax.Array]:
        segments = batch["inputs_segmentation"]
        losses = token_losses(model, batch["inputs"], batch["targets"], segments, batch["inputs_position"])
        losses = jnp.where(segments > 0, losses, 0)
        return {"loss": losses.sum(), BY_POSITION: losses}
