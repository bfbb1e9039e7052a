"""The decoder that all families share.

B rows, L positions, D width, F hidden width, V vocabulary, H heads, E head width.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tpu_jobs.model.attention import Attend, Cache, Rotation, rotate, rotation_at, xla_attention
from tpu_jobs.model.fused_attention import fused_attention
from tpu_jobs.model.matmul import matmul
from tpu_jobs.model.mesh import BATCH, constrain, with_whole_weight
from tpu_jobs.model.model import Model, Weights
from tpu_jobs.model.weight_specs import adapter_of

# A loop compiles in the same time for any depth; so few layers run faster written out.
_MOST_UNROLLED_LAYERS = 4
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"silu": jax.nn.silu, "gelu_pytorch_tanh": jax.nn.gelu}

# From the stream and one layer's arrays to the stream and what that layer leaves.
Layer = Callable[[jax.Array, Any], tuple[jax.Array, Any]]


def _is_a_costly_product(lora_rank: int | None, primitive: Any, *arguments: Any, **parameters: Any) -> bool:
    """With a weight, or the whole of cuDNN's attention. That with an adapter's B is as large, but cheap to repeat."""
    if primitive.name.startswith("dot_product_attention_fwd"):
        return True
    with_a_weight = jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *arguments, **parameters)
    return bool(with_a_weight and arguments[0].shape[-1] != lora_rank)


def _period(kinds: Sequence[Hashable]) -> int | None:
    repeating = (size for size in range(2, len(kinds) // 2 + 1) if kinds[size:] == kinds[:-size])
    return next(repeating, None)


def run_layers(
    layer_of: Callable[[Any], Layer], x: jax.Array, stacked: Any, kinds: Sequence[Hashable], unroll: bool
) -> tuple[jax.Array, Any]:
    """Like `jax.lax.scan`, for layers of several kinds. It has no conditional, which the TPU compiler cannot estimate.

    A pattern that repeats becomes an outer loop, so that it is compiled once."""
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


class Decoder:
    """A model with its weights."""

    def __init__(self, model: Model, weights: Weights) -> None:
        self.model = model
        self.shape = model.shape
        self.weights = weights
        self.output_layer = "embedding" if model.shape.logits_via_embedding else "unembedding"

    def attention_within(self, segments_BxL: jax.Array) -> Attend:
        model = self.model
        if model.kernel == "plain":
            return xla_attention(segments_BxL, model.mesh.size)
        return fused_attention(model.kernel, segments_BxL, model.mesh, model.platform)

    def with_whole(self, name: str, function: Callable[..., Any], *by_row: jax.Array) -> Any:
        """`function(weight, *by_row)`, on each device for its own rows."""
        model = self.model
        return with_whole_weight(function, self.weights[name], model.specs[name], model.dtype, model.mesh, *by_row)

    def look_up(self, embedding_VxD: jax.Array, tokens_BxL: jax.Array) -> jax.Array:
        # Cast after the look-up, or the gradient of a frequent token would be summed in bfloat16.
        return (embedding_VxD[tokens_BxL].astype(jnp.float32) * self.shape.embedding_scale).astype(self.model.dtype)

    def norm(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        wide, epsilon = x.astype(jnp.float32), self.shape.normalization_layer_epsilon
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
        return (normed * (scale + self.shape.norm_offset)).astype(x.dtype)

    def _norm_if_any(self, x: jax.Array, layer: Weights, name: str) -> jax.Array:
        return self.norm(x, layer[name]) if name in layer else x

    def _project(self, x: jax.Array, layer: Weights, name: str, axis: str | None) -> jax.Array:
        platform = self.model.platform
        result = matmul(x, layer[name], platform)
        if self.shape.lora_rank:
            a_IxR, b_RxO = (layer[each] for each in adapter_of(name))
            result += matmul(matmul(x, a_IxR, platform) * self.shape.lora_scale, b_RxO, platform)
        if name in self.shape.biases:
            result += layer[f"{name}_bias"].astype(result.dtype)
        return constrain(result, self.model.mesh, BATCH, None, axis)

    def _attention(
        self, x_BxLxD: jax.Array, layer: Weights, rotation: Rotation, attend: Any, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        rows, length, _ = x_BxLxD.shape
        width = self.shape.head_dim

        def heads(name: str) -> jax.Array:
            x_BxLxHxE = self._project(x_BxLxD, layer, name, "tensor").reshape(rows, length, -1, width)
            return self._norm_if_any(x_BxLxHxE, layer, f"{name}_norm").swapaxes(1, 2)

        queries = rotate(heads("query"), rotation, self.shape.query_scale or width**-0.5)
        mixed, cache = attend(queries, rotate(heads("key"), rotation), heads("value"), cache)
        return self._project(mixed.swapaxes(1, 2).reshape(rows, length, -1), layer, "out", None), cache

    def _mlp(self, x_BxLxD: jax.Array, layer: Weights) -> jax.Array:
        gate_BxLxF, up_BxLxF = (self._project(x_BxLxD, layer, name, "tensor") for name in ("gate", "up"))
        return self._project(_ACTIVATIONS[self.shape.activation](gate_BxLxF) * up_BxLxF, layer, "down", None)

    def _layer(
        self, rotation: Rotation, attend: Any, x_BxLxD: jax.Array, weights_and_cache: tuple[Weights, Cache]
    ) -> tuple[jax.Array, Cache]:
        layer, cache = weights_and_cache
        mixed, cache = self._attention(self.norm(x_BxLxD, layer["attention_norm"]), layer, rotation, attend, cache)
        x_BxLxD += self._norm_if_any(mixed, layer, "attention_output_norm")
        changed = self._mlp(self.norm(x_BxLxD, layer["mlp_norm"]), layer)
        return x_BxLxD + self._norm_if_any(changed, layer, "mlp_output_norm"), cache

    def layer_with(self, window: int | None, positions_BxL: jax.Array, attend: Attend) -> Layer:
        shape = self.shape
        timescale, scaling = shape.rope_max_timescale, shape.rope_scaling
        if window and shape.sliding_rope_timescale:
            timescale, scaling = shape.sliding_rope_timescale, None
        rotation = rotation_at(positions_BxL, shape.head_dim, timescale, scaling)
        return functools.partial(self._layer, rotation, functools.partial(attend, window))

    def __call__(
        self, tokens_BxL: jax.Array, positions_BxL: jax.Array, attend: Attend, caches: Cache = None
    ) -> tuple[jax.Array, Cache]:
        """The last hidden states, and what the layers add to their caches."""
        shape, policy, windows = self.shape, self.model.remat_policy, self.shape.windows
        # In a loop, a GPU copies all that a layer keeps for going backward into a stack and out again.
        keeps_much_on_a_gpu = self.model.platform == "gpu" and policy != "full" and caches is None
        unroll = shape.base_num_decoder_layers <= _MOST_UNROLLED_LAYERS or keeps_much_on_a_gpu
        layers = {window: self.layer_with(window, positions_BxL, attend) for window in dict.fromkeys(windows)}
        if policy != "none":
            kept = functools.partial(_is_a_costly_product, shape.lora_rank) if policy == "minimal" else None
            # Inside a loop, the compiler cannot merge a recomputation with the first one.
            recomputed = functools.partial(jax.checkpoint, policy=kept, prevent_cse=unroll or len(layers) > 1)
            layers = {window: recomputed(layer) for window, layer in layers.items()}
        stacked = {name: self.weights[name] for name, spec in self.model.specs.items() if spec.is_stacked}
        x_BxLxD = constrain(self.with_whole("embedding", self.look_up, tokens_BxL), self.model.mesh, BATCH)
        x_BxLxD, caches = run_layers(layers.__getitem__, x_BxLxD, (stacked, caches), windows, unroll)
        return self.norm(x_BxLxD, self.weights["final_norm"]), caches

    def logits_by(self, output_weight: jax.Array, hidden_BxLxD: jax.Array) -> jax.Array:
        weight_DxV = output_weight.T if self.shape.logits_via_embedding else output_weight
        return matmul(hidden_BxLxD, weight_DxV, self.model.platform, jnp.float32)

    def logits(self, hidden_BxLxD: jax.Array) -> jax.Array:
        logits_BxLxV = self.logits_by(self.weights[self.output_layer], hidden_BxLxD)
        return constrain(logits_BxLxV, self.model.mesh, BATCH, None, "tensor")
