"""Rounds weights to 16 bits without losing a small update."""

import jax
import jax.numpy as jnp

_DROPPED_BITS = {"bfloat16": 16, "float16": 13}  # of a float32


def dithered(weight: jax.Array, dtype: str = "bfloat16", layer: jax.Array | int = 0) -> jax.Array:
    """Rounded to the type's values, each entry by its own threshold, so that a matrix is right on average.

    An open model's weights are whole 16-bit values, and a short tuning moves most by far less than the gap to the
    next one. Rounded to the nearest, they would not move at all, so training would push on blindly and the float32
    weights would overshoot. A threshold follows from the entry's place, so it is the same on any mesh and in any step.
    `layer` is where `weight` begins on its first axis, if it is a part of a stack.
    """
    place = jnp.uint32(layer)
    for axis in range(weight.ndim):
        place = (place + jax.lax.broadcasted_iota(jnp.uint32, weight.shape, axis)) * jnp.uint32(0x9E3779B1)
        place = (place ^ (place >> 15)) * jnp.uint32(0x85EBCA6B)
    dropped = _DROPPED_BITS[dtype]
    bits = jax.lax.bitcast_convert_type(weight, jnp.uint32) + (place >> (32 - dropped))
    return jax.lax.bitcast_convert_type(bits >> dropped << dropped, jnp.float32)
