"""A Llama decoder. B rows, L positions, D width, F hidden width, V vocabulary, H heads, E head width."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.attention import SPLASH_MULTIPLE, Attend, splash_attention, xla_attention
from tpu_jobs.model.mesh import BATCH, constrain
from tpu_jobs.model.products import product
from tpu_jobs.model.weights import Weights

# A loop compiles in the same time for any depth; so few layers run faster written out.
_MOST_UNROLLED_LAYERS = 4
_REMAT_POLICIES = {"minimal": jax.checkpoint_policies.dots_with_no_batch_dims_saveable, "full": None}


@dataclasses.dataclass(frozen=True)
class Runtime:
    """How the model is computed, as opposed to what it computes."""

    mesh: Mesh
    dtype: str = "float32"
    attention: str = "autoselected"
    remat_policy: str = "none"

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    def attention_within(self, segments_BxL: jax.Array) -> Attend:
        suits_splash = self.platform == "tpu" and segments_BxL.shape[1] % SPLASH_MULTIPLE == 0
        if self.attention == "flash" or (self.attention == "autoselected" and suits_splash):
            return splash_attention(segments_BxL, self.mesh)
        return xla_attention(segments_BxL)


def _rms_norm(x_BxLxD: jax.Array, scale_D: jax.Array, epsilon: float) -> jax.Array:
    wide = x_BxLxD.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon) * scale_D).astype(
        x_BxLxD.dtype
    )


def _rope_frequencies(shape: Architecture) -> Any:
    frequencies = shape.rope_max_timescale ** -(np.arange(0, shape.head_dim, 2) / shape.head_dim)
    if scaling := shape.rope_scaling:
        turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        unchanged = np.clip(
            (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1
        )
        frequencies = frequencies * (unchanged + (1 - unchanged) / scaling.factor)
    return frequencies.astype(np.float32)


def _rotate(x_BxHxLxE: jax.Array, rotation: tuple[jax.Array, jax.Array], scale: float = 1.0) -> jax.Array:
    """Pairs each element with the one half a head away, as Hugging Face's weights expect."""
    (cos, sin), (first, second) = rotation, jnp.split(x_BxHxLxE.astype(jnp.float32) * scale, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BxHxLxE.dtype)


class Layer(nnx.Module):
    """Holds all layers' weights stacked; the decoder calls it with one slice at a time."""

    def __init__(self, shape: Architecture, runtime: Runtime, weights: Weights) -> None:
        self.shape, self.runtime = shape, runtime
        self.attention_norm, self.mlp_norm = (nnx.Param(weights[name]) for name in ("attention_norm", "mlp_norm"))
        self.query, self.key, self.value, self.out = (
            nnx.Param(weights[name]) for name in ("query", "key", "value", "out")
        )
        self.gate, self.up, self.down = (nnx.Param(weights[name]) for name in ("gate", "up", "down"))

    def __call__(self, x_BxLxD: jax.Array, rotation: Any, attend: Attend, cache: Any) -> tuple[jax.Array, Any]:
        mesh, (rows, length, _), epsilon = self.runtime.mesh, x_BxLxD.shape, self.shape.normalization_layer_epsilon

        def project(x: jax.Array, weight: Any, axis: str | None) -> jax.Array:
            return constrain(product(x, weight[...], self.runtime.platform), mesh, BATCH, None, axis)

        normed = _rms_norm(x_BxLxD, self.attention_norm[...], epsilon)
        q, k, v = (
            project(normed, weight, "tensor").reshape(rows, length, -1, self.shape.head_dim).swapaxes(1, 2)
            for weight in (self.query, self.key, self.value)
        )
        mixed, cache = attend(_rotate(q, rotation, self.shape.head_dim**-0.5), _rotate(k, rotation), v, cache)
        x_BxLxD += project(mixed.swapaxes(1, 2).reshape(rows, length, -1), self.out, None)

        normed = _rms_norm(x_BxLxD, self.mlp_norm[...], epsilon)
        hidden_BxLxF = jax.nn.silu(project(normed, self.gate, "tensor")) * project(normed, self.up, "tensor")
        return x_BxLxD + project(hidden_BxLxF, self.down, None), cache


class Decoder(nnx.Module):
    """Wraps a plain dictionary of weights, which is what checkpoints store and the optimizer updates."""

    def __init__(self, shape: Architecture, runtime: Runtime, weights: Weights) -> None:
        self.shape, self.runtime = shape, runtime
        self.embedding = nnx.Param(weights["embedding"])
        self.layers = Layer(shape, runtime, weights)
        self.final_norm = nnx.Param(weights["final_norm"])
        self.unembedding = nnx.Param(weights["embedding"].T if shape.logits_via_embedding else weights["unembedding"])

    def __call__(
        self, tokens_BxL: jax.Array, positions_BxL: jax.Array, attend: Attend, caches: Any = None
    ) -> tuple[jax.Array, Any]:
        """The last hidden states, and the layers' new caches."""
        # Cast after the look-up, or the gradient of a frequent token would be summed in bfloat16.
        x_BxLxD = constrain(self.embedding[...][tokens_BxL].astype(self.runtime.dtype), self.runtime.mesh, BATCH)
        angles = positions_BxL[:, None, :, None] * _rope_frequencies(self.shape)
        rotation = jnp.cos(angles), jnp.sin(angles)
        graph, stacked = nnx.split(self.layers)

        def apply_layer(x: jax.Array, layer: Any) -> tuple[jax.Array, Any]:
            weights, cache = layer
            return nnx.merge(graph, weights)(x, rotation, attend, cache)

        unroll = self.shape.base_num_decoder_layers <= _MOST_UNROLLED_LAYERS
        if self.runtime.remat_policy in _REMAT_POLICIES:
            policy = _REMAT_POLICIES[self.runtime.remat_policy]
            apply_layer = jax.checkpoint(apply_layer, policy=policy, prevent_cse=unroll)
        x_BxLxD, caches = jax.lax.scan(apply_layer, x_BxLxD, (stacked, caches), unroll=unroll)
        return _rms_norm(x_BxLxD, self.final_norm[...], self.shape.normalization_layer_epsilon), caches

    def logits(self, hidden_BxLxD: jax.Array) -> jax.Array:
        logits_BxLxV = product(hidden_BxLxD, self.unembedding[...], self.runtime.platform, jnp.float32)
        return constrain(logits_BxLxV, self.runtime.mesh, BATCH, None, "tensor")
