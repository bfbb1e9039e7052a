"""The decoder that all families share.

B rows, L positions, D width, F hidden width, V vocabulary, H heads, E head width.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.attention import (
    SPLASH_MULTIPLE,
    Attend,
    Rotation,
    rotate,
    rotation_at,
    splash_attention,
    xla_attention,
)
from tpu_jobs.model.mesh import BATCH, constrain, create_mesh, with_whole_weight
from tpu_jobs.model.weight_specs import weight_specs
from tpu_jobs.model.weights import Weights

# Runs stacked layers of more than one kind in loops, with no conditional, which the TPU compiler cannot estimate.


# Of a kind: the function from the stream and one layer's arrays to the stream and what that layer leaves.
LayerOfKind = Callable[[Any], Callable[[jax.Array, Any], tuple[jax.Array, Any]]]


def _period(kinds: Sequence[Hashable]) -> int | None:
    repeating = (size for size in range(2, len(kinds) // 2 + 1) if kinds[size:] == kinds[:-size])
    return next(repeating, None)


def run_layers(
    layer_of: LayerOfKind, x: jax.Array, stacked: Any, kinds: Sequence[Hashable], unroll: bool
) -> tuple[jax.Array, Any]:
    """Like `jax.lax.scan`. A pattern that repeats becomes an outer loop, so that it is compiled once."""
    if len({*kinds}) == 1:
        return jax.lax.scan(layer_of(kinds[0]), x, stacked, unroll=unroll)
    if period := _period(kinds):
        done = len(kinds) - len(kinds) % period
        groups = jax.tree.map(lambda each: each[:done].reshape(-1, period, *each.shape[1:]), stacked)
        x, left = jax.lax.scan(
            lambda x, group: run_layers(layer_of, x, group, kinds[:period], unroll), x, groups, unroll=unroll
        )
        left = jax.tree.map(lambda each: each.reshape(done, *each.shape[2:]), left)
    else:
        done = next(at for at, kind in enumerate(kinds) if kind != kinds[0])
        x, left = run_layers(layer_of, x, jax.tree.map(lambda each: each[:done], stacked), kinds[:done], unroll)
    if done == len(kinds):
        return x, left
    x, more = run_layers(layer_of, x, jax.tree.map(lambda each: each[done:], stacked), kinds[done:], unroll)
    return x, jax.tree.map(lambda *parts: jnp.concatenate(parts), left, more)


# The product of activations and a weight matrix.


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


# A loop compiles in the same time for any depth; so few layers run faster written out.
_MOST_UNROLLED_LAYERS = 4
_REMAT_POLICIES = {"minimal": jax.checkpoint_policies.dots_with_no_batch_dims_saveable, "full": None}
_ACTIVATIONS: dict[str, Any] = {"silu": jax.nn.silu, "gelu_pytorch_tanh": jax.nn.gelu}


@dataclasses.dataclass(frozen=True)
class Runtime:
    """How the model is computed, as opposed to what it computes."""

    mesh: Mesh
    dtype: str = "float32"
    attention: str = "autoselected"
    remat_policy: str = "none"
    gathers_once: bool = False  # each device holds all weights during a step, and sums its own gradients

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    def on_one_device(self) -> Self:
        return dataclasses.replace(self, mesh=create_mesh((1, 1, 1), [self.mesh.devices.flat[0]]), gathers_once=False)

    def attention_within(self, segments_BxL: jax.Array) -> Attend:
        suits_splash = self.platform == "tpu" and segments_BxL.shape[1] % SPLASH_MULTIPLE == 0
        if self.attention == "flash" or (self.attention == "autoselected" and suits_splash):
            return splash_attention(segments_BxL, self.mesh, interpret=self.platform != "tpu")
        return xla_attention(segments_BxL)


class Decoder:
    def __init__(self, shape: Architecture, runtime: Runtime, weights: Weights) -> None:
        self.shape, self.runtime, self.weights = shape, runtime, weights
        self._specs = weight_specs(shape)
        self.output_layer = "embedding" if shape.logits_via_embedding else "unembedding"

    def with_whole(self, name: str, function: Callable[..., Any], *by_row: jax.Array) -> Any:
        """`function(weight, *by_row)`, on each device for its own rows."""
        runtime = self.runtime
        return with_whole_weight(function, self.weights[name], self._specs[name], runtime.dtype, runtime.mesh, *by_row)

    def _look_up(self, embedding_VxD: jax.Array, tokens_BxL: jax.Array) -> jax.Array:
        # Cast after the look-up, or the gradient of a frequent token would be summed in bfloat16.
        return (embedding_VxD[tokens_BxL] * self.shape.embedding_scale).astype(self.runtime.dtype)

    def _norm(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        wide, epsilon = x.astype(jnp.float32), self.shape.normalization_layer_epsilon
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
        return (normed * (scale + self.shape.norm_offset)).astype(x.dtype)

    def _norm_if_any(self, x: jax.Array, layer: Weights, name: str) -> jax.Array:
        return self._norm(x, layer[name]) if name in layer else x

    def _project(self, x: jax.Array, layer: Weights, name: str, axis: str | None) -> jax.Array:
        result = matmul(x, layer[name], self.runtime.platform)
        if name in self.shape.biases:
            result += layer[f"{name}_bias"].astype(result.dtype)
        return constrain(result, self.runtime.mesh, BATCH, None, axis)

    def _attention(self, x_BxLxD: jax.Array, layer: Weights, rotation: Rotation, attend: Any, cache: Any) -> Any:
        (rows, length, _), width = x_BxLxD.shape, self.shape.head_dim

        def heads(name: str) -> jax.Array:
            x_BxLxHxE = self._project(x_BxLxD, layer, name, "tensor").reshape(rows, length, -1, width)
            return self._norm_if_any(x_BxLxHxE, layer, f"{name}_norm").swapaxes(1, 2)

        queries = rotate(heads("query"), rotation, self.shape.query_scale or width**-0.5)
        mixed, cache = attend(queries, rotate(heads("key"), rotation), heads("value"), cache)
        return self._project(mixed.swapaxes(1, 2).reshape(rows, length, -1), layer, "out", None), cache

    def _mlp(self, x_BxLxD: jax.Array, layer: Weights) -> jax.Array:
        gate_BxLxF, up_BxLxF = (self._project(x_BxLxD, layer, name, "tensor") for name in ("gate", "up"))
        return self._project(_ACTIVATIONS[self.shape.activation](gate_BxLxF) * up_BxLxF, layer, "down", None)

    def _layer(self, rotation: Rotation, attend: Any, x_BxLxD: jax.Array, weights_and_cache: Any) -> Any:
        layer, cache = weights_and_cache
        mixed, cache = self._attention(self._norm(x_BxLxD, layer["attention_norm"]), layer, rotation, attend, cache)
        x_BxLxD += self._norm_if_any(mixed, layer, "attention_output_norm")
        changed = self._mlp(self._norm(x_BxLxD, layer["mlp_norm"]), layer)
        return x_BxLxD + self._norm_if_any(changed, layer, "mlp_output_norm"), cache

    def __call__(
        self, tokens_BxL: jax.Array, positions_BxL: jax.Array, attend: Attend, caches: Any = None
    ) -> tuple[jax.Array, Any]:
        """The last hidden states, and the layers' new caches."""
        shape, policy = self.shape, self.runtime.remat_policy
        unroll = shape.base_num_decoder_layers <= _MOST_UNROLLED_LAYERS
        usual = sliding = rotation_at(positions_BxL, shape.head_dim, shape.rope_max_timescale, shape.rope_scaling)
        if shape.sliding_rope_timescale:
            sliding = rotation_at(positions_BxL, shape.head_dim, shape.sliding_rope_timescale, None)

        def layer_with(window: int | None) -> Any:
            layer = functools.partial(self._layer, sliding if window else usual, functools.partial(attend, window))
            if policy in _REMAT_POLICIES:
                # Inside a loop, the compiler cannot merge a recomputation with the first one.
                return jax.checkpoint(layer, policy=_REMAT_POLICIES[policy], prevent_cse=unroll or len({*windows}) > 1)
            return layer

        layers = range(shape.base_num_decoder_layers)
        windows = [shape.sliding_window if at in shape.sliding_layers else None for at in layers]
        stacked = {name: self.weights[name] for name, spec in self._specs.items() if spec.is_stacked}
        x_BxLxD = constrain(self.with_whole("embedding", self._look_up, tokens_BxL), self.runtime.mesh, BATCH)
        x_BxLxD, caches = run_layers(layer_with, x_BxLxD, (stacked, caches), windows, unroll)
        return self._norm(x_BxLxD, self.weights["final_norm"]), caches

    def logits_by(self, output_weight: jax.Array, hidden_BxLxD: jax.Array) -> jax.Array:
        weight_DxV = output_weight.T if self.shape.logits_via_embedding else output_weight
        return matmul(hidden_BxLxD, weight_DxV, self.runtime.platform, jnp.float32)

    def logits(self, hidden_BxLxD: jax.Array) -> jax.Array:
        logits_BxLxV = self.logits_by(self.weights[self.output_layer], hidden_BxLxD)
        return constrain(logits_BxLxV, self.runtime.mesh, BATCH, None, "tensor")
