"""Which blocks make each window of each lane. Stored runs depend on every number here."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from headrace.permutation import permute

# About 170 rows of ordinary text. Packing leaves one row of a window part empty, so this bounds the waste.
_WINDOW_BYTES_PER_POSITION = 768
# Lanes times blocks of a window: this many blocks in flight shuffle a sorted corpus well.
_BLOCKS_IN_FLIGHT = 256
_MOST_DEFAULT_LANES = 64
# With fewer windows than this in an epoch, lanes end too unevenly and steps run part empty.
_WINDOWS_PER_LANE = 16


def default_lanes(data_bytes: int, batch_size: int, length: int) -> int:
    """The largest divisor of the batch size that still gives each lane many windows."""
    most = data_bytes // (_WINDOWS_PER_LANE * _WINDOW_BYTES_PER_POSITION * max(length, 1024))
    return max(lanes for lanes in range(1, min(max(most, 1), _MOST_DEFAULT_LANES) + 1) if batch_size % lanes == 0)


class WindowPlan:
    """Each epoch's blocks are permuted and dealt to the lanes in turn; a lane's share is cut into even windows."""

    def __init__(
        self, blocks: int, block_bytes: int, data_bytes: int, lanes: int, length: int, key: Sequence[int] | None
    ) -> None:
        self._blocks, self._lanes, self._key = blocks, lanes, key
        mixing_bytes = _BLOCKS_IN_FLIGHT * block_bytes // lanes if key is not None else 0
        window_bytes = max(_WINDOW_BYTES_PER_POSITION * length, mixing_bytes, block_bytes)
        self.windows_per_epoch = max(1, min(data_bytes // (lanes * window_bytes), math.ceil(blocks / lanes)))

    def count(self, epochs: int | None) -> int:
        return sys.maxsize if epochs is None else epochs * self.windows_per_epoch

    def blocks(self, lane: int, window: int) -> Any:
        epoch, number = divmod(window, self.windows_per_epoch)
        # Dealing goes on where the last epoch stopped, so that the odd blocks go round the lanes.
        dealt = range((lane - epoch * self._blocks) % self._lanes, self._blocks, self._lanes)
        start, stop = (len(dealt) * edge // self.windows_per_epoch for edge in (number, number + 1))
        return dealt[start:stop] if self._key is None else permute(dealt[start:stop], self._blocks, *self._key, epoch)
