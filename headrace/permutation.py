"""Seeded shuffles that stored runs can depend on for ever.

They are plain integer arithmetic, so no library's upgrade changes them, and any position can be
computed alone: six million blocks start as fast as six.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

_ROUNDS = 8


def _mix(values: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """SplitMix64's output function."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def seeded_hashes(values: Sequence[int], *key: int) -> npt.NDArray[np.uint64]:
    """A random-looking 64-bit number for each value."""
    state = np.zeros(1, np.uint64)
    for part in key:
        state = _mix(state ^ np.uint64(part % (1 << 64)))
    return _mix(_mix(np.asarray(values, np.uint64)) ^ state)


def shuffled_order(size: int, *key: int) -> npt.NDArray[np.int64]:
    return np.argsort(seeded_hashes(range(size), *key), kind="stable")


def permute(positions: Sequence[int], size: int, *key: int) -> npt.NDArray[np.int64]:
    """The elements at `positions` of a permutation of range(size): a Feistel network, applied again to
    any value that lands outside the range."""
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = seeded_hashes(range(_ROUNDS), *key)
    values = np.array(positions, np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ _mix(right ^ round_key) & mask
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
