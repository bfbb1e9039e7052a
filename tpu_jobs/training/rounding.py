"""Lets a step in bfloat16 see changes that are smaller than bfloat16 can hold.

An open model's weights are whole bfloat16 values, and a short tuning moves most by far less than the gap to the next
one. Rounded to the nearest, they would not move at all, so training would push on blindly and the float32 weights
would overshoot. Here each weight has its own threshold instead, and so a matrix is right on average.
"""

from typing import Any

import jax
import jax.numpy as jnp

from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.weight_specs import weight_specs
from tpu_jobs.model.weights import TrainState


def dithered(weight: jax.Array) -> jax.Array:
    """As float32. The thresholds follow from a weight's place, so they are the same on any mesh and in every step."""
    place = jnp.uint32(0)
    for axis in range(weight.ndim):
        place = (place + jax.lax.broadcasted_iota(jnp.uint32, weight.shape, axis)) * jnp.uint32(0x9E3779B1)
        place = (place ^ (place >> 15)) * jnp.uint32(0x85EBCA6B)
    bits = jax.lax.bitcast_convert_type(weight, jnp.uint32) + (place >> 16)
    return jax.lax.bitcast_convert_type(bits & jnp.uint32(0xFFFF0000), jnp.float32)


def with_dithered_weights(state: TrainState, shape: Architecture) -> TrainState:
    """DPO's reference too, or it would differ from the model that it starts as."""
    specs = weight_specs(shape)

    def rounded(name: str, weight: Any) -> Any:
        if not specs[name].is_matrix:
            return weight
        # The gradients of the embedding and the output layer are sums of too many parts for bfloat16.
        return dithered(weight).astype(jnp.bfloat16 if specs[name].is_stacked else jnp.float32)

    models = {item: weights for item, weights in state.items() if item != "optimizer"}
    return state | {
        item: {name: rounded(name, each) for name, each in weights.items()} for item, weights in models.items()
    }
