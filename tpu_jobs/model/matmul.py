"""The product with a weight, written for each platform as its compiler runs it fastest.

B rows, L positions, N tokens, I inputs, O outputs.
"""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_vjp
def _cpu_matmul(x_NxI: jax.Array, weight_IxO: jax.Array) -> jax.Array:
    return x_NxI @ weight_IxO


def _backward(saved: tuple[jax.Array, jax.Array], gradient_NxO: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_NxI, weight_IxO = saved
    # Left alone, XLA's CPU backend transposes the output's gradient, often the largest array of the step.
    transposed: Any = jax.lax.optimization_barrier
    if x_NxI.shape[1] <= gradient_NxO.shape[1]:
        weight_gradient = transposed(x_NxI.T) @ gradient_NxO
    else:
        weight_gradient = (transposed(gradient_NxO.T) @ x_NxI).T
    return gradient_NxO @ transposed(weight_IxO.T), weight_gradient


_cpu_matmul.defvjp(lambda x, weight: (x @ weight, (x, weight)), _backward)


@jax.custom_vjp
def _widening_matmul(x_BxLxI: jax.Array, weight_IxO: jax.Array) -> jax.Array:
    """Of 16-bit arrays, into float32. JAX would go backward in float32, which takes a GPU twice as long."""
    return jnp.matmul(x_BxLxI, weight_IxO, preferred_element_type=jnp.float32)


def _narrow_backward(saved: tuple[jax.Array, jax.Array], gradient_BxLxO: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vjp(jnp.matmul, *saved)[1](gradient_BxLxO.astype(saved[0].dtype))  # type: ignore[no-any-return]


_widening_matmul.defvjp(lambda x, weight: (_widening_matmul(x, weight), (x, weight)), _narrow_backward)


def _summed_in_float32(subscripts: str, first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, first, second, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _cpu_widening_matmul(x_NxI: jax.Array, weight_IxO: jax.Array) -> jax.Array:
    """XLA uses a CPU's 16-bit instructions only for a float32 result, and else copies all weights to float32."""
    return _summed_in_float32("ni,io->no", x_NxI, weight_IxO)


def _cpu_narrow_backward(saved: tuple[jax.Array, jax.Array], gradient_NxO: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_NxI, weight_IxO = saved
    gradient_NxO = gradient_NxO.astype(x_NxI.dtype)
    of_x = _summed_in_float32("no,io->ni", gradient_NxO, weight_IxO)
    of_weight = _summed_in_float32("ni,no->io", x_NxI, gradient_NxO)
    return of_x.astype(x_NxI.dtype), of_weight.astype(x_NxI.dtype)


_cpu_widening_matmul.defvjp(lambda x, weight: (_cpu_widening_matmul(x, weight), (x, weight)), _cpu_narrow_backward)


def matmul(
    x_BxLxI: jax.Array, weight_IxO: jax.Array, platform: str, dtype: jax.typing.DTypeLike | None = None
) -> jax.Array:
    weight_IxO = weight_IxO.astype(x_BxLxI.dtype)
    if platform == "gpu" and dtype == jnp.float32:
        return _widening_matmul(x_BxLxI, weight_IxO)
    if platform != "cpu":
        return jnp.matmul(x_BxLxI, weight_IxO, preferred_element_type=dtype)
    product = _cpu_matmul if x_BxLxI.dtype == jnp.float32 else _cpu_widening_matmul
    result_NxO = product(x_BxLxI.reshape(-1, len(weight_IxO)), weight_IxO)
    return result_NxO.astype(dtype or x_BxLxI.dtype).reshape(*x_BxLxI.shape[:-1], -1)
