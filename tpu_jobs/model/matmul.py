"""The product of activations and a weight matrix."""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_vjp
def _cpu_matmul(x_NxI: jax.Array, weight_IxO: jax.Array) -> jax.Array:
    return x_NxI @ weight_IxO


def _backward(saved: Any, gradient_NxO: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_NxI, weight_IxO = saved
    # Left alone, XLA's CPU backend transposes the output's gradient, often the largest array of the step.
    transposed: Any = jax.lax.optimization_barrier
    if x_NxI.shape[1] <= gradient_NxO.shape[1]:
        weight_gradient = transposed(x_NxI.T) @ gradient_NxO
    else:
        weight_gradient = (transposed(gradient_NxO.T) @ x_NxI).T
    return gradient_NxO @ transposed(weight_IxO.T), weight_gradient


_cpu_matmul.defvjp(lambda x, weight: (x @ weight, (x, weight)), _backward)


def matmul(x_BxLxI: jax.Array, weight_IxO: jax.Array, platform: str, dtype: Any = None) -> jax.Array:
    weight_IxO = weight_IxO.astype(x_BxLxI.dtype)
    if platform != "cpu" or x_BxLxI.dtype != jnp.float32:
        return jnp.matmul(x_BxLxI, weight_IxO, preferred_element_type=dtype)
    return _cpu_matmul(x_BxLxI.reshape(-1, len(weight_IxO)), weight_IxO).reshape(*x_BxLxI.shape[:-1], -1)
