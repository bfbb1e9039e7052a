"""How many lanes the data keeps busy, and which blocks make each of their windows.

Stored runs depend on every number here.
"""

import math
from collections.abc import Iterator, Sequence

from headrace.datasets.blocks import MAX_BLOCK_BYTES, BlockSource
from headrace.datasets.manifest import Source, Split
from headrace.formats.interface import Integers
from headrace.permutation import permute

# A lane with more tokens than the others ends later, and until then their rows are empty. These two keep that
# to about 4% of an epoch: a lane's size varies by 2% of itself, and no document is over 3% of a lane.
_SPREAD, _LONGEST_SHARE = 0.02, 0.03
_PROBES = 128
_PROBED_BYTES = 64 << 30  # above this, even the longest document allowed is a small part of a lane
_NOTEWORTHY_REPEATS = 4
# About 170 rows of ordinary text. Packing leaves one row of a window part empty, so this bounds the waste.
_WINDOW_BYTES_PER_POSITION = 768
_SMALL_WINDOW_BYTES_PER_POSITION = 256
# Lanes times blocks of a window: this many blocks in flight shuffle a sorted corpus well.
_BLOCKS_IN_FLIGHT = 256
_MOST_DEFAULT_LANES = 64
# With fewer windows than this in an epoch, lanes end too unevenly and steps run part empty.
_WINDOWS_PER_LANE = 16
_MOST_EPOCHS_A_WINDOW = 1 << 20


def _probed(blocks: BlockSource) -> Iterator[tuple[float, float]]:
    """A block that owns no record lies inside a long one, and reading on from there tells how long it is."""
    spacing = max(len(blocks) // _PROBES, 1)
    block_bytes = blocks.data_bytes / len(blocks)
    reached = 0
    probes = range(spacing // 2, len(blocks), spacing)
    for probe, part in zip(probes, blocks.read_each(probes), strict=True):
        if probe < reached or part or part.damage or part.withheld:
            continue
        reached = probe + 1
        while reached < len(blocks):
            ahead = range(reached, min(reached + max((reached - probe) // 2, 1), len(blocks)))
            if any(blocks.read(ahead)):
                break
            reached = ahead.stop
        size = (reached - probe + min(reached - probe, spacing / 2)) * block_bytes
        if size > 2 * MAX_BLOCK_BYTES:
            yield size, size * max(size, spacing * block_bytes)


def _long_documents(source: Source, blocks: BlockSource, may_probe: bool) -> Iterator[tuple[float, float]]:
    """Sizes and their squares, in the source's own bytes, which hold more than the column."""
    known = [shard.lengths for shard in source.shards if shard.lengths]
    if len(known) == len(source.shards):
        scale = blocks.data_bytes / max(sum(each.total for each in known), 1)
        yield from ((each.longest * scale, each.squares * scale**2) for each in known if each.squares)
    elif may_probe and 0 < blocks.data_bytes < _PROBED_BYTES:
        yield from _probed(blocks)


def most_even_lanes(split: Split, sources: Sequence[BlockSource], may_probe: bool) -> float:
    data_bytes = sum(each.data_bytes for each in sources)
    longest = squares = 1.0
    most = math.inf
    for source, blocks in zip(split.sources, sources, strict=True):
        for size, square in _long_documents(source, blocks, may_probe and not split.is_held_out):
            longest, squares = max(longest, size), squares + square
            most = min(_LONGEST_SHARE * data_bytes / longest, (_SPREAD * data_bytes) ** 2 / squares)
            if most < 2:
                return 1
    return most


def repetition_warnings(split: Split) -> list[str]:
    """For a mixture that keeps its weights to the end. The sizes are in bytes, which only roughly count tokens."""
    sizes = [max(sum(shard.data_bytes for shard in source.shards), 1) for source in split.sources]
    paces = [source.weight / size for source, size in zip(split.sources, sizes, strict=True)]
    warnings = []
    for number, (source, size, pace) in enumerate(zip(split.sources, sizes, paces, strict=True), 1):
        if (repeats := pace / min(paces)) > _NOTEWORTHY_REPEATS:
            share = source.weight / sum(each.weight for each in split.sources)
            warnings.append(
                f"Source {number} of the mixture has only {size:,} bytes for {share:.3g} of the tokens, so it repeats "
                f"about {repeats:,.0f} times for each pass over source {paces.index(min(paces)) + 1}."
            )
    return warnings


def default_lanes(data_bytes: int, batch_size: int, length: int, at_most: float = math.inf) -> int:
    """The largest divisor of the batch size that still gives each lane many windows."""
    by_size = data_bytes // (_WINDOWS_PER_LANE * _WINDOW_BYTES_PER_POSITION * max(length, 1024))
    most = max(int(min(by_size, at_most, _MOST_DEFAULT_LANES)), 1)
    return max(lanes for lanes in range(1, most + 1) if batch_size % lanes == 0)


class WindowPlan:
    """Each epoch's blocks are permuted and dealt to the lanes in turn; a lane's share is cut into even windows.

    A lane's windows are numbered from 0. `epochs` is None for ever.
    """

    def __init__(
        self, blocks: int, block_bytes: int, data_bytes: int, lanes: int, length: int, key: Sequence[int] | None
    ) -> None:
        self._blocks, self.lanes, self._key = blocks, lanes, key
        mixing_bytes = _BLOCKS_IN_FLIGHT * block_bytes // lanes if key is not None else 0
        window_bytes = max(_WINDOW_BYTES_PER_POSITION * length, mixing_bytes, block_bytes)
        self.windows_per_epoch = max(1, min(data_bytes // (lanes * window_bytes), math.ceil(blocks / lanes)))

    def to_begin(self, window: int, epochs: int | None) -> int | None:
        """The number under which a window is read, if none of its rows is taken yet. None past the end."""
        return window if epochs is None or window < epochs * self.windows_per_epoch else None

    def to_go_on(self, window: int, epochs: int | None) -> int | None:
        return self.to_begin(window, epochs)

    def after(self, window: int) -> int:
        return window + 1

    def _dealt(self, lane: int, first_epoch: int, epochs: int) -> range:
        # Dealing goes on where the last epoch stopped, so that the odd blocks go round the lanes.
        return range((lane - first_epoch * self._blocks) % self.lanes, epochs * self._blocks, self.lanes)

    def blocks(self, lane: int, window: int) -> Sequence[int] | Integers:
        epoch, number = divmod(window, self.windows_per_epoch)
        dealt = self._dealt(lane, epoch, 1)
        start, stop = (len(dealt) * edge // self.windows_per_epoch for edge in (number, number + 1))
        return dealt[start:stop] if self._key is None else permute(dealt[start:stop], self._blocks, *self._key, epoch)

    def in_first_epoch(self, lane: int, window: int, parts: int) -> int:
        """How many of the window's parts are, counted from its start."""
        return parts if window < self.windows_per_epoch else 0


def epochs_to_fill_a_window(data_bytes: int, lanes: int, length: int) -> int:
    return min(max(_SMALL_WINDOW_BYTES_PER_POSITION * length * lanes // max(data_bytes, 1), 1), _MOST_EPOCHS_A_WINDOW)


class RepeatingPlan(WindowPlan):
    """For a source too small to fill rows: a window holds up to `most` epochs of a lane's share.

    Its number says with which epoch it starts and how many it holds. So a saved cursor means the same window
    when a run is resumed with more epochs.
    """

    def __init__(self, blocks: int, lanes: int, most: int) -> None:
        self._blocks, self.lanes, self._most, self.windows_per_epoch = blocks, lanes, most, 1

    def _epochs_of(self, window: int) -> tuple[int, int]:
        return divmod(window, self._most + 1)

    def to_begin(self, window: int, epochs: int | None) -> int | None:
        first = self._epochs_of(window)[0]
        count = self._most if epochs is None else min(self._most, epochs - first)
        return first * (self._most + 1) + count if count > 0 else None

    def to_go_on(self, window: int, epochs: int | None) -> int | None:
        return window if self.to_begin(window, epochs) else None

    def after(self, window: int) -> int:
        return sum(self._epochs_of(window)) * (self._most + 1)

    def blocks(self, lane: int, window: int) -> list[int]:
        return [place % self._blocks for place in self._dealt(lane, *self._epochs_of(window))]

    def in_first_epoch(self, lane: int, window: int, parts: int) -> int:
        return 0 if self._epochs_of(window)[0] else len(self._dealt(lane, 0, 1))
