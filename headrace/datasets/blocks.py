"""A source's shards as one numbered sequence of blocks: a Grain data source that needs no index."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import SupportsIndex

import numpy as np

from headrace import storage
from headrace.cache import Cache
from headrace.datasets.manifest import Shard, Source, Split
from headrace.datasets.shard_reading import OpenShard, Reading, describe_damage, lay_out
from headrace.errors import DataError
from headrace.formats import COMPRESSED, counts_bytes, format_for
from headrace.formats.conversations import readable
from headrace.formats.hashing import document_hashes, without
from headrace.formats.interface import MIN_BLOCK_BYTES, Columns, Documents, Integers, Layout
from headrace.meter import Meter
from headrace.parallel import IO_THREADS, map_in_threads, usable_cores
from headrace.schema import fingerprint

MAX_BLOCK_BYTES = 128 << 10
_BLOCKS_WANTED = 1024  # below this many, blocks get smaller, so that a well-mixed window stays small
_PREVIEW_BLOCKS, _SAMPLED_BLOCKS = 32, 4
_OPEN_SHARDS = 1 << 15


def _laid_out_source(source: Source, columns: Columns | None, cache: Cache) -> Source:
    names = columns.names if columns else ()

    def is_laid_out(shard: Shard) -> bool:
        return bool(shard.layout and (shard.layout.columns == names or not shard.layout.extent))

    def with_layout(shard: Shard) -> Shard:
        if is_laid_out(shard):
            return shard
        layout = lay_out(shard.file, source.format, cache, columns)
        if layout.lost and not shard.layout:
            raise DataError(layout.lost.describe(shard.file.path))
        return shard.replace(layout=layout)

    def lay_out_all(shards: Sequence[Shard]) -> list[Shard]:
        meter = Meter("opening", sum(shard.file.size for shard in shards))
        counted = meter.counting(with_layout, lambda shard: shard.file.size)
        # Each thread may be making a copy, with its buffers.
        threads = IO_THREADS // 2 if storage.has_latency(shards[0].file.path) else usable_cores()
        return map_in_threads(counted, shards, threads)

    def assume_plain(shard: Shard) -> Shard:
        return shard.replace(layout=Layout(file=shard.file, extent=shard.file.size, data_bytes=shard.file.size))

    if all(map(is_laid_out, source.shards)):
        return source
    # Opening every shard would make the start as slow as the dataset is large. A compressed shard
    # among plain ones, and named like them, is still refused when its first block is read.
    spread = source.shards[:: -(-len(source.shards) // IO_THREADS)]
    named_compressed = any(re.search(f"{COMPRESSED}$", shard.file.name.lower()) for shard in source.shards)
    if counts_bytes(source.format) and not named_compressed:
        opened = lay_out_all(spread)
        if all(each.layout and each.layout.file == each.file for each in opened):
            return source.replace(shards=tuple(map(assume_plain, source.shards)))
    return source.replace(shards=tuple(lay_out_all(source.shards)))


def laid_out(split: Split, cache: Cache, all_columns: bool = False) -> Split:
    """Gives each shard the layout that the split's columns need, where validation has not already.

    Version 1 of the data order follows the blocks of Parquet with `all_columns`.
    """
    split.require_complete()
    sources = []
    for source in split.sources:
        columns = None if all_columns else Reading.of(source, split).layout_columns
        sources.append(_laid_out_source(source, columns, cache))
    return split.replace(sources=tuple(sources))


class BlockSource:
    def __init__(self, source: Source, split: Split, skip_damage: bool) -> None:
        self.shards, self._reading, self._skip_damage = source.shards, Reading.of(source, split), skip_damage
        self._withheld = frozenset(split.withheld)
        self.data_bytes = sum(shard.data_bytes for shard in source.shards)
        fitting = 1 << max(self.data_bytes // _BLOCKS_WANTED, 1).bit_length() - 1
        self.block_bytes = min(max(fitting, MIN_BLOCK_BYTES), MAX_BLOCK_BYTES)
        counts = (
            format_for(source.format).count_blocks(s.layout, s.span, self.block_bytes)
            for s in source.shards
            if s.layout
        )
        self._first_blocks = [0, *itertools.accumulate(counts)]
        self.has_latency = any(each.layout and storage.has_latency(each.layout.file.path) for each in source.shards[:1])
        self._threads = IO_THREADS if self.has_latency else 1
        self._open = functools.lru_cache(_OPEN_SHARDS)(lambda number: OpenShard(self.shards[number], self._reading))

    def __len__(self) -> int:
        return self._first_blocks[-1]

    def __getitem__(self, block: SupportsIndex) -> Documents:
        return self.read([int(block)])[0]

    def _read_run(self, run: tuple[int, range]) -> Documents:
        number, blocks = run
        shard = self.shards[number]
        documents = self._open(number).read_blocks(blocks, self.block_bytes)
        if documents.damage and not self._skip_damage:
            raise DataError(
                f"{describe_damage(documents.damage[0], shard, self._reading.format)}. `headrace validate` lists "
                "all such problems; on_bad_data=skip leaves damaged records out."
            )
        documents.path = shard.file.path
        return without(documents, self._withheld, self._reading.columns.token_ids)

    def read(self, blocks: Sequence[int] | Integers) -> list[Documents]:
        """The blocks' records in file order. Neighbours share one request, and requests run at once."""
        runs: list[tuple[int, range]] = []
        for block in np.sort(blocks).tolist():
            number = bisect.bisect_right(self._first_blocks, block) - 1
            inner = block - self._first_blocks[number]
            if runs and runs[-1][0] == number and runs[-1][1].stop == inner:
                runs[-1] = number, range(runs[-1][1].start, inner + 1)
            else:
                runs.append((number, range(inner, inner + 1)))
        return map_in_threads(self._read_run, runs, self._threads)

    def read_each(self, blocks: Sequence[int]) -> Iterator[Documents]:
        """One for each block, in the order given, and only a few of them in memory."""
        for start in range(0, len(blocks), self._threads):
            yield from map_in_threads(self.__getitem__, blocks[start : start + self._threads], self._threads)


def block_sources(split: Split, skip_damage: bool) -> list[BlockSource]:
    return [BlockSource(source, split, skip_damage) for source in split.sources]


def preview(split: Split, chars: int, skip_damage: bool) -> list[str]:
    """Some text from evenly spread blocks of each source."""
    texts = []
    most = chars // max(len(split.sources), 1)
    for source in block_sources(split, skip_damage):
        parts = source.read(range(0, len(source), -(-len(source) // _PREVIEW_BLOCKS) or 1))
        for documents in parts:
            left = most // len(parts)
            for text in map(readable, itertools.chain(*documents.columns)):
                if left > 0 and text:
                    texts.append(text[: 4 * most].decode(errors="replace")[:most])
                    left -= len(text)
    return texts


def sample_digest(split: Split) -> str:
    """Tells datasets apart that no validation has read, by a few blocks from the first to the last."""
    hashes = []
    for source in filter(None, block_sources(split, skip_damage=True)):
        parts = source.read(np.unique(np.linspace(0, len(source) - 1, _SAMPLED_BLOCKS, dtype=int)))
        hashes += [int(document_hashes(part, split.columns.token_ids).sum()) for part in parts]
    return fingerprint(hashes)
