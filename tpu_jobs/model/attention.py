"""Causal attention within a segment, and the rotary position embeddings that it uses.

B rows, L and S positions, H query heads, K key heads, E head width.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from tpu_jobs.model.architecture import RopeScaling

# Past this many scores on a device, they are computed for a block of queries at a time.
SCORES_AT_ONCE = 1 << 29
_BLOCKS_PAST_THAT = 4  # going backward, a block needs several copies of its scores

Rotation = tuple[jax.Array, jax.Array]  # cosines and sines
Cache = tuple[jax.Array, jax.Array] | None  # keys and values, when sampling
# (the sliding window, queries already scaled, keys, values, the layer's cache) to (output, the layer's new cache)
Attend = Callable[[int | None, jax.Array, jax.Array, jax.Array, Cache], tuple[jax.Array, Cache]]


def _unchanged_share(
    frequencies: npt.NDArray[np.float64], timescale: float, scaling: RopeScaling
) -> npt.NDArray[np.float64] | float:
    """Frequencies that turn often within the original context stay, and the slow ones are stretched."""
    context = scaling.original_max_position_embeddings
    if scaling.rope_type == "llama3":
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        return np.clip((context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
    if scaling.rope_type == "yarn":
        count = len(frequencies)
        turns = scaling.beta_fast, scaling.beta_slow
        fast, slow = (count * math.log(context / (2 * math.pi * each), timescale) for each in turns)
        fast, slow = (math.floor(fast), math.ceil(slow)) if scaling.truncate else (fast, slow)
        fast, slow = max(fast, 0), min(slow, 2 * count - 1)
        return np.asarray(1 - np.clip((np.arange(count) - fast) / (slow - fast or 0.001), 0, 1))
    return 0.0 if scaling.rope_type == "linear" else 1.0


def _document_lengths(positions_BxL: jax.Array) -> jax.Array:
    """For each token of a packed row."""
    length = positions_BxL.shape[1]
    places_L = jnp.arange(length)
    is_last = (jnp.roll(positions_BxL, -1, axis=1) != positions_BxL + 1) | (places_L == length - 1)
    last_places = jax.lax.cummin(jnp.where(is_last, places_L, length), axis=1, reverse=True)
    return positions_BxL + last_places - places_L + 1


def rotation_at(positions_BxL: jax.Array, width: int, timescale: float, scaling: RopeScaling | None) -> Rotation:
    exponents = np.arange(0, width, 2) / width
    frequencies = timescale**-exponents
    if scaling:
        unchanged = _unchanged_share(frequencies, timescale, scaling)
        frequencies = frequencies * (unchanged + (1 - unchanged) / scaling.factor)
    angles = positions_BxL[:, None, :, None] * frequencies.astype(np.float32)
    if scaling and scaling.rope_type == "dynamic":  # the timescale grows with a document that is over the context
        over = jnp.maximum(_document_lengths(positions_BxL) / scaling.original_max_position_embeddings - 1, 0)
        angles *= (1 + scaling.factor * over[:, None, :, None]) ** (-exponents * width / (width - 2))
    size = scaling.attention_factor if scaling else 1.0
    return size * jnp.cos(angles), size * jnp.sin(angles)


def rotate(x_BxHxLxE: jax.Array, rotation: Rotation, scale: float = 1.0) -> jax.Array:
    """Pairs each element with the one half a head away, as Hugging Face's weights expect."""
    cos, sin = rotation
    first, second = jnp.split(x_BxHxLxE.astype(jnp.float32) * scale, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BxHxLxE.dtype)


def _masked_attention(
    q_BxHxLxE: jax.Array, k_BxKxSxE: jax.Array, v_BxKxSxE: jax.Array, mask_BxLxS: jax.Array
) -> jax.Array:
    rows, heads, length, width = q_BxHxLxE.shape
    key_heads, span = k_BxKxSxE.shape[1:3]
    # The queries that share a key head are stacked, which leaves two plain batched products.
    stacked = q_BxHxLxE.reshape(rows, key_heads, -1, width)
    scores = jnp.einsum("bkle,bkse->bkls", stacked, k_BxKxSxE, preferred_element_type=jnp.float32)
    scores = jnp.where(mask_BxLxS[:, None], scores.reshape(rows, heads, length, span), -1e30)
    weights = jax.nn.softmax(scores).astype(v_BxKxSxE.dtype).reshape(rows, key_heads, -1, span)
    return jnp.einsum("bkls,bkse->bkle", weights, v_BxKxSxE).reshape(q_BxHxLxE.shape)


def _is_seen(query_places_L: jax.Array, span: int, window: int | None) -> jax.Array:
    distances_LxS = query_places_L[:, None] - jnp.arange(span)
    return (distances_LxS >= 0) & (distances_LxS < (window or span))


def _attention_within(
    q_BxHxLxE: jax.Array, k: jax.Array, v: jax.Array, mask_at: Callable[[jax.Array], jax.Array], devices: int
) -> jax.Array:
    """`mask_at` gives the mask [B, L, S] for the queries with these numbers."""
    length = q_BxHxLxE.shape[2]
    scores = math.prod(q_BxHxLxE.shape[:3]) * k.shape[2] // devices
    if scores <= SCORES_AT_ONCE:
        return _masked_attention(q_BxHxLxE, k, v, mask_at(jnp.arange(length)))
    block = max(length * SCORES_AT_ONCE // (scores * _BLOCKS_PAST_THAT), 1)
    numbers = jnp.minimum(jnp.arange(math.ceil(length / block) * block), length - 1).reshape(-1, block)
    # Unless the masks seem to depend on the layer, JAX computes all of them before the loop over the layers.
    numbers, _ = jax.lax.optimization_barrier((numbers, jax.lax.stop_gradient(q_BxHxLxE)))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_block(numbers: jax.Array) -> jax.Array:
        return _masked_attention(q_BxHxLxE[:, :, numbers], k, v, mask_at(numbers))

    return jax.lax.collapse(jnp.moveaxis(jax.lax.map(of_block, numbers), 0, 2), 2, 4)[:, :, :length]


def xla_attention(segments_BxL: jax.Array, devices: int = 1) -> Attend:
    """Plain attention, which is right on any device and in any precision."""
    segments_BxL = jnp.asarray(segments_BxL)

    def attend(window: int | None, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        def mask_at(numbers: jax.Array) -> jax.Array:
            together_BxLxS = segments_BxL[:, numbers, None] == segments_BxL[:, None, :]
            return together_BxLxS & _is_seen(numbers, segments_BxL.shape[1], window)

        return _attention_within(q, k, v, mask_at, devices), cache

    return attend


def cached_attention(start: jax.Array, padding_B: jax.Array) -> Attend:
    """For sampling: the new keys and values stand at `start`, and queries see all before them but the padding at the
    start of each row. It returns only the new ones, or each token would write the whole cache again."""

    def attend(window: int | None, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        assert cache
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], k, start, 2)
        values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, 2)
        is_text = jnp.arange(keys.shape[2]) >= padding_B[:, None, None]

        def mask_at(numbers: jax.Array) -> jax.Array:
            return _is_seen(start + numbers, keys.shape[2], window) & is_text

        return _attention_within(q, keys, values, mask_at, devices=1), (k, v)

    return attend
