"""How many lanes data with very long documents can keep busy, and which sources of a mixture repeat."""

import math
from collections.abc import Iterator, Sequence

from headrace.datasets.blocks import MAX_BLOCK_BYTES, BlockSource
from headrace.datasets.manifest import Source, Split

# A lane with more tokens than the others ends later, and until then their rows are empty. These two keep that
# to about 4% of an epoch: a lane's size varies by 2% of itself, and no document is over 3% of a lane.
_SPREAD, _LONGEST_SHARE = 0.02, 0.03
_PROBES = 128
_PROBED_BYTES = 64 << 30  # above this, even the longest document allowed is a small part of a lane
_NOTEWORTHY_REPEATS = 4


def _probed(blocks: BlockSource) -> Iterator[tuple[float, float]]:
    """A block that owns no record lies inside a long one, and reading on from there tells how long it is."""
    spacing, block_bytes, reached = max(len(blocks) // _PROBES, 1), blocks.data_bytes / len(blocks), 0
    probes = range(spacing // 2, len(blocks), spacing)
    for probe, part in zip(probes, blocks.read_each(probes), strict=True):
        if probe < reached or part or part.damage or part.withheld:
            continue
        reached = probe + 1
        while reached < len(blocks) and not any(
            blocks.read(ahead := range(reached, min(reached + max((reached - probe) // 2, 1), len(blocks))))
        ):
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
    data_bytes, longest, squares, most = sum(each.data_bytes for each in sources), 1.0, 1.0, math.inf
    for source, blocks in zip(split.sources, sources, strict=True):
        for size, square in _long_documents(source, blocks, may_probe and not split.is_held_out):
            longest, squares = max(longest, size), squares + square
            if (most := min(_LONGEST_SHARE * data_bytes / longest, (_SPREAD * data_bytes) ** 2 / squares)) < 2:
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
