"""Documents from all over a source, in a seeded order, at a cost that does not depend on its size."""

from collections.abc import Callable, Iterator
from typing import Any

from headrace.datasets.blocks import BlockSource
from headrace.datasets.manifest import Source, Split
from headrace.formats.hashing import document_hashes
from headrace.formats.interface import Documents
from headrace.permutation import permute

_BLOCKS_AT_ONCE = 32


def drawn(source: Source, split: Split, is_wanted: Callable[[Any], Any], *seed: int) -> Iterator[Documents]:
    """A block at a time. `is_wanted` takes hashes. Damage is passed over: validation has reported it."""
    blocks = BlockSource(source, split, skip_damage=True)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        chosen = permute(range(start, min(start + _BLOCKS_AT_ONCE, len(blocks))), len(blocks), *seed)
        for documents in blocks.read_each(chosen.tolist()):
            yield documents.only(is_wanted(document_hashes(documents, split.columns.token_ids)))
