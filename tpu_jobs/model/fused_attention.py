"""Attention by a fused kernel: splash on a TPU, and cuDNN on a GPU.

B rows, L positions, H query heads, K key heads, E head width, M documents of a row in one call.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from headrace.errors import SettingsError
from tpu_jobs.model.attention import Attend, Cache
from tpu_jobs.model.kernels import DOCUMENTS_AT_ONCE, LATER_CALLS, Kernel
from tpu_jobs.model.mesh import BATCH, sharding

_SPLASH_BLOCK = 512
_MOST_ELEMENTS = 2**31 - 1  # cuDNN's offsets are int32

# On one device: (the sliding window, queries already scaled, keys, values, segments) to the output.
OnDevice = Callable[[int | None, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def _splash(
    interpret: bool, window: int | None, q: jax.Array, k: jax.Array, v: jax.Array, segments_BxL: jax.Array
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    length = segments_BxL.shape[1]
    dimensions = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: dict[str, Any] = {f"block_{name}": math.gcd(length, _SPLASH_BLOCK) for name in dimensions}
    square = length, length
    seen = splash.LocalMask(square, (window - 1, 0), 0) if window else splash.CausalMask(square)
    mask = splash.MultiHeadMask([seen] * q.shape[1])
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=splash.BlockSizes(**sizes), interpret=interpret)
    return jax.vmap(kernel)(q, k, v, splash.SegmentIds(segments_BxL, segments_BxL))  # type: ignore[no-any-return]


def _cudnn(q_BxLxHxE: jax.Array, k: jax.Array, v: jax.Array, mask_type: str, **options: Any) -> jax.Array:
    from jax._src.cudnn import fused_attention_stablehlo as cudnn  # the public function takes no packed rows

    return cudnn.dot_product_attention(q_BxLxHxE, k, v, scale=1.0, mask_type=cudnn.MaskType[mask_type], **options)  # type: ignore[no-any-return]


def _cudnn_masked(window: int | None, q: jax.Array, k: jax.Array, v: jax.Array, segments_BxL: jax.Array) -> jax.Array:
    """Before Hopper, cuDNN takes the documents' borders only as a mask. All heads share it."""
    is_seen = segments_BxL[:, None, :, None] == segments_BxL[:, None, None, :]
    if window:  # cuDNN has no window beside a mask
        places_L = jnp.arange(segments_BxL.shape[1])
        is_seen &= places_L[:, None] - places_L < window
    q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
    return _cudnn(q, k, v, "CAUSAL", mask=is_seen).swapaxes(1, 2)


class PackedCall(NamedTuple):
    """The packed kernel's arguments for some of each row's documents. Unused entries are -1."""

    lengths_BxM: jax.Array
    offsets: jax.Array  # [B, M + 1]
    is_covered_BxL: jax.Array  # the kernel leaves all other positions of its results undefined


def document_numbers(segments_BxL: jax.Array) -> jax.Array:
    """From 0 in each row. Padding counts as a document, so that the kernel writes every position."""
    starts_anew = segments_BxL != jnp.concatenate([segments_BxL[:, :1], segments_BxL[:, :-1]], axis=1)
    return jnp.cumsum(starts_anew, axis=1, dtype=jnp.int32)


def count_calls(numbers_BxL: jax.Array) -> jax.Array:
    return numbers_BxL[:, -1].max() // DOCUMENTS_AT_ONCE + 1


def packed_call(numbers_BxL: jax.Array, call: jax.Array | int) -> PackedCall:
    wanted = call * DOCUMENTS_AT_ONCE + jnp.arange(DOCUMENTS_AT_ONCE + 1)
    edges = jnp.sum(numbers_BxL[:, None, :] < wanted[:, None], axis=-1, dtype=jnp.int32)
    lengths_BxM = jnp.diff(edges)
    offsets = jnp.pad(jnp.where(lengths_BxM > 0, edges[:, :-1], -1), ((0, 0), (0, 1)), constant_values=-1)
    return PackedCall(jnp.where(lengths_BxM > 0, lengths_BxM, -1), offsets, numbers_BxL // DOCUMENTS_AT_ONCE == call)


def _one_call(window: int | None, call: PackedCall, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    # JAX before 0.11.1 gives grouped keys the wrong offsets, and with any JAX they need more scratch memory.
    k, v = (jnp.repeat(each, q.shape[2] // each.shape[2], axis=2) for each in (k, v))
    lengths = {"q_seqlen": call.lengths_BxM, "kv_seqlen": call.lengths_BxM}
    offsets = {"q_offsets": call.offsets, "kv_offsets": call.offsets}
    return _cudnn(q, k, v, "PADDING_CAUSAL", sliding_window_length=window, **lengths, **offsets)


def _with_later_calls(first: Any, numbers_BxL: jax.Array, results_of: Callable[[PackedCall], Any]) -> Any:
    """Documents do not see each other, so each position of a result or a gradient comes from one call."""

    def add_call(number: jax.Array, so_far: Any) -> Any:
        call = packed_call(numbers_BxL, number)
        is_new = call.is_covered_BxL[:, :, None, None]
        return jax.tree.map(lambda new, old: jnp.where(is_new, new, old), results_of(call), so_far)

    with jax.named_scope(LATER_CALLS):
        return jax.lax.fori_loop(1, count_calls(numbers_BxL), add_call, first)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_calls(window: int | None, numbers_BxL: jax.Array, *qkv: jax.Array) -> jax.Array:
    """Any number of documents. Most rows need one call, and JAX cannot differentiate the loop over the others."""
    first = _one_call(window, packed_call(numbers_BxL, 0), *qkv)
    return _with_later_calls(first, numbers_BxL, lambda call: _one_call(window, call, *qkv))  # type: ignore[no-any-return]


def _forward(window: int | None, numbers_BxL: jax.Array, *qkv: jax.Array) -> tuple[jax.Array, Any]:
    first, backward = jax.vjp(functools.partial(_one_call, window, packed_call(numbers_BxL, 0)), *qkv)
    output = _with_later_calls(first, numbers_BxL, lambda call: _one_call(window, call, *qkv))
    return output, (backward, numbers_BxL, qkv)


def _backward(window: int | None, saved: Any, gradient: jax.Array) -> tuple[jax.Array | None, ...]:
    backward, numbers_BxL, qkv = saved

    def gradients_of(call: PackedCall) -> Any:
        return jax.vjp(functools.partial(_one_call, window, call), *qkv)[1](gradient)

    return None, *_with_later_calls(backward(gradient), numbers_BxL, gradients_of)


_in_calls.defvjp(_forward, _backward)


def _cudnn_packed(window: int | None, q: jax.Array, k: jax.Array, v: jax.Array, segments_BxL: jax.Array) -> jax.Array:
    if q.size <= _MOST_ELEMENTS:
        qkv = (each.swapaxes(1, 2) for each in (q, k, v))
        return _in_calls(window, document_numbers(segments_BxL), *qkv).swapaxes(1, 2)
    if len(q) == 1:
        raise SettingsError("A row is too long for cuDNN. Lower max_target_length, or raise ici_tensor_parallelism.")
    halves = zip(*(jnp.array_split(each, 2) for each in (q, k, v, segments_BxL)), strict=True)
    return jnp.concatenate([_cudnn_packed(window, *half) for half in halves])


def fused_attention(kernel: Kernel, segments_BxL: jax.Array, mesh: Mesh, platform: str) -> Attend:
    kernels: dict[Kernel, OnDevice] = {
        "splash": functools.partial(_splash, platform != "tpu"),  # only tests ask for it elsewhere
        "cudnn_packed": _cudnn_packed,
        "cudnn_masked": _cudnn_masked,
    }

    def attend(window: int | None, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        on_device = functools.partial(kernels[kernel], window if window and window < q.shape[2] else None)
        if mesh.size == 1:
            return on_device(q, k, v, segments_BxL), cache
        # The compiler cannot partition a kernel, so each device gets its rows and heads by hand.
        heads, rows = sharding(mesh, k.shape, BATCH, "tensor").spec, sharding(mesh, segments_BxL.shape, BATCH).spec
        sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=(heads, heads, heads, rows), out_specs=heads)
        return sharded(on_device, check_vma=False)(q, k, v, segments_BxL), cache

    return attend
