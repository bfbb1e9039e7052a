"""The weights' names, shapes, places on the mesh and starting values. Checkpoints depend on the first two."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from headrace.permutation import scramble
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.mesh import Axis, sharding

Weights = dict[str, Any]

_INTO: tuple[Axis, ...] = (None, "fsdp", "tensor")
_OUT_OF: tuple[Axis, ...] = (None, "tensor", "fsdp")


def abstract_weights(shape: Architecture, mesh: Mesh) -> Weights:
    layers, width, hidden = shape.base_num_decoder_layers, shape.base_emb_dim, shape.base_mlp_dim
    queries, keys = shape.base_num_query_heads * shape.head_dim, shape.base_num_kv_heads * shape.head_dim
    table: dict[str, tuple[tuple[int, ...], tuple[Axis, ...]]] = {
        "embedding": ((shape.vocab_size, width), ("tensor", "fsdp")),
        "attention_norm": ((layers, width), ()),
        "query": ((layers, width, queries), _INTO),
        "key": ((layers, width, keys), _INTO),
        "value": ((layers, width, keys), _INTO),
        "out": ((layers, queries, width), _OUT_OF),
        "mlp_norm": ((layers, width), ()),
        "gate": ((layers, width, hidden), _INTO),
        "up": ((layers, width, hidden), _INTO),
        "down": ((layers, hidden, width), _OUT_OF),
        "final_norm": ((width,), ()),
    }
    if not shape.logits_via_embedding:
        table["unembedding"] = ((width, shape.vocab_size), ("fsdp", "tensor"))
    return {
        name: jax.ShapeDtypeStruct(sizes, jnp.float32, sharding=sharding(mesh, sizes, *axes))
        for name, (sizes, axes) in table.items()
    }


def is_norm(name: str) -> bool:
    return name.endswith("_norm")


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def _deviation(name: str, sizes: tuple[int, ...], shape: Architecture) -> float:
    # Small logits, so that the loss starts near ln(vocabulary). An output layer that is smaller still learns slowly.
    if name == "embedding":
        return 0.25 / math.sqrt(shape.base_emb_dim) if shape.logits_via_embedding else 1
    if name == "unembedding":
        return 0.5 / math.sqrt(shape.base_emb_dim)
    # The residual stream keeps its size whatever the depth.
    branches = 2 * shape.base_num_decoder_layers if name in ("out", "down") else 1
    return 1 / math.sqrt(sizes[1] * branches)


def _mix(bits: Any) -> Any:
    """MurmurHash3's finalizer."""
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def _noise(key: Any, sizes: tuple[int, ...]) -> Any:
    """Uniform with variance 1, as a hash of each index. jax.random takes seconds to compile, in every new run."""
    for axis in range(len(sizes)):
        key = _mix(key + _mix(jax.lax.broadcasted_iota(jnp.uint32, sizes, axis) + jnp.uint32(0x9E3779B9)))
    return ((key >> 8).astype(jnp.float32) / (1 << 23) - 1) * math.sqrt(3)


def initial_weights(shape: Architecture, mesh: Mesh, seed: int) -> Weights:
    """The same for a seed on any mesh, and never whole on one device."""
    abstract = abstract_weights(shape, mesh)

    def draw(keys: jax.Array) -> Weights:
        return {
            name: jnp.ones(leaf.shape)
            if is_norm(name)
            else _deviation(name, leaf.shape, shape) * _noise(key, leaf.shape)
            for key, (name, leaf) in zip(keys, abstract.items(), strict=True)
        }

    keys = scramble(range(len(abstract)), seed).astype("uint32")
    return jax.jit(draw, out_shardings=shardings_of(abstract))(keys)  # type: ignore[no-any-return]
