"""A source's shards as one numbered sequence of blocks: a Grain data source that needs no index."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from headrace import storage
from headrace.cache import Cache
from headrace.datasets.manifest import Shard, Source, Split
from headrace.errors import DataError
from headrace.formats import FORMATS, format_for
from headrace.formats.hashing import document_hashes, without
from headrace.formats.interface import MIN_BLOCK_BYTES, Documents, Layout, ShardReader
from headrace.growth import fingerprint
from headrace.parallel import IO_THREADS, map_in_threads

MAX_BLOCK_BYTES = 128 << 10
_BLOCKS_WANTED = 1024  # below this many, blocks get smaller, so that a well-mixed window stays small
_PREVIEW_BLOCKS, _SAMPLED_BLOCKS = 32, 4


def _laid_out_source(source: Source, cache: Cache) -> Source:
    def lay_out(shard: Shard) -> Shard:
        layout = shard.layout or format_for(source.format).lay_out(shard.file, cache)
        if layout.lost and not shard.layout:
            raise DataError(layout.lost.describe(shard.file.path))
        return shard.replace(layout=layout)

    def assume_plain(shard: Shard) -> Shard:
        return shard.replace(layout=Layout(file=shard.file, extent=shard.file.size, data_bytes=shard.file.size))

    if all(shard.layout for shard in source.shards):
        return source
    # Opening every shard would make the start as slow as the dataset is large. A compressed shard
    # among plain ones is still refused when its first block is read.
    spread = source.shards[:: -(-len(source.shards) // IO_THREADS)]
    if FORMATS[source.format].positions == "bytes":
        opened = map_in_threads(lay_out, spread)
        if all(each.layout and each.layout.file == each.file for each in opened):
            return source.replace(shards=tuple(map(assume_plain, source.shards)))
    return source.replace(shards=tuple(map_in_threads(lay_out, source.shards)))


def laid_out(split: Split, cache: Cache) -> Split:
    """Gives each shard its layout, where validation has not already."""
    split.require_complete()
    return split.replace(sources=tuple(_laid_out_source(source, cache) for source in split.sources))


class BlockSource:
    def __init__(self, source: Source, split: Split, skip_damage: bool) -> None:
        self._shards, self._columns, self._skip_damage = source.shards, split.columns, skip_damage
        self._withheld = frozenset(split.withheld)
        self._format = format_for(source.format)
        self.data_bytes = sum(shard.data_bytes for shard in source.shards)
        fitting = 1 << max(self.data_bytes // _BLOCKS_WANTED, 1).bit_length() - 1
        self.block_bytes = min(max(fitting, MIN_BLOCK_BYTES), MAX_BLOCK_BYTES)
        counts = (self._format.count_blocks(s.layout, s.span, self.block_bytes) for s in source.shards if s.layout)
        self._first_blocks = [0, *itertools.accumulate(counts)]
        self.in_bucket = any(shard.layout and storage.in_bucket(shard.layout.file.path) for shard in source.shards[:1])
        self._threads = IO_THREADS if self.in_bucket else 1
        self._reader = functools.cache(self._open)

    def _open(self, number: int) -> ShardReader:
        layout = self._shards[number].layout
        assert layout is not None
        return self._format.open(layout)

    def __len__(self) -> int:
        return self._first_blocks[-1]

    def __getitem__(self, block: SupportsIndex) -> Documents:
        return self.read([int(block)])[0]

    def _read_run(self, run: tuple[int, range]) -> Documents:
        number, blocks = run
        shard = self._shards[number]
        documents = self._reader(number).read_blocks(shard.span, blocks, self.block_bytes, self._columns)
        if documents.damage and not self._skip_damage:
            raise DataError(
                f"{documents.damage[0].describe(shard.file.path)}. `headrace validate` lists all such problems; "
                "on_bad_data=skip leaves damaged records out."
            )
        documents.path = shard.file.path
        return without(documents, self._withheld)

    def read(self, blocks: Sequence[int] | Any) -> list[Documents]:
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


def block_sources(split: Split, skip_damage: bool) -> list[BlockSource]:
    return [BlockSource(source, split, skip_damage) for source in split.sources]


def preview(split: Split, chars: int, skip_damage: bool) -> list[str]:
    """Some text from evenly spread blocks of each source."""
    texts = []
    for source in block_sources(split, skip_damage):
        parts = source.read(range(0, len(source), -(-len(source) // _PREVIEW_BLOCKS) or 1))
        for documents in parts:
            left = (most := chars // len(split.sources)) // len(parts)
            for text in itertools.chain(*documents.columns):
                if left > 0 and text:
                    texts.append(text.decode(errors="replace")[:most])
                    left -= len(text)
    return texts


def sample_digest(split: Split) -> str:
    """Tells datasets apart that no validation has read, by a few blocks from the first to the last."""
    hashes = []
    for source in filter(None, block_sources(split, skip_damage=True)):
        parts = source.read(np.unique(np.linspace(0, len(source) - 1, _SAMPLED_BLOCKS, dtype=int)))
        hashes += [int(document_hashes(part, split.columns.token_ids).sum()) for part in parts]
    return fingerprint(hashes)
