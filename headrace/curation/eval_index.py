"""The 13-grams of the evaluation sets, in parts that each fit into memory."""

import io
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash

from headrace import storage
from headrace.cache import Cache, verified
from headrace.curation.scratch import Ints, are_intact, new_file, written
from headrace.datasets.blocks import laid_out
from headrace.datasets.manifest import Split
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.formats.conversations import spoken
from headrace.meter import Meter
from headrace.schema import Frozen, Stored
from headrace.storage import File

GRAM_WORDS = 13
PART_GRAMS = 8_000_000


class Prefilter:
    """Few hashes match, and a glance at this table rules out most of the others without a search."""

    def __init__(self, hashes: Ints, slots_a_hash: int) -> None:
        self._mask = (slots_a_hash << len(hashes).bit_length()) - 1
        self._table = np.zeros(self._mask + 1, bool)
        self._table[hashes & self._mask] = True

    def may_match(self, hashes: Ints) -> npt.NDArray[np.bool_]:
        found: npt.NDArray[np.bool_] = self._table[hashes & self._mask]
        return found


class EvalIndex(NamedTuple):
    hashes: Ints  # distinct and sorted; a gram's number is its place here
    first_documents: npt.NDArray[np.int32]  # of each gram
    in_order: npt.NDArray[np.int32]  # the numbers of the documents' grams
    starts: Ints  # of each document among those, and the end of the last
    sets: npt.NDArray[np.int32]  # of each document

    @classmethod
    def of(cls, documents: list[Ints], sets: list[int]) -> "EvalIndex":
        hashes, firsts, in_order = np.unique(np.concatenate(documents), return_index=True, return_inverse=True)
        starts = np.cumsum([0, *map(len, documents)])
        first_documents = (np.searchsorted(starts, firsts, "right") - 1).astype(np.int32)
        return cls(hashes, first_documents, in_order.astype(np.int32), starts, np.array(sets, np.int32))

    @classmethod
    def load(cls, file: File) -> "EvalIndex":
        return cls(**np.load(io.BytesIO(storage.read(verified(file.path)))))


class IndexPart(Frozen):
    file: File
    digest: str


class IndexedSets(Stored):
    names: tuple[str, ...]
    parts: tuple[IndexPart, ...]
    short_documents: int  # of fewer words than a gram has


def _texts(split: Split, also_edited: bool) -> Iterator[list[bytes]]:
    meter = Meter("indexing a set", split.data_bytes)
    for source in split.sources:
        for shard in source.shards:
            for documents in meter.through(OpenShard(shard, Reading.of(source, split)).read_all(), shard.data_bytes):
                yield from ([*map(spoken, column)] for column in documents.columns)
                if also_edited and split.is_plain_text:
                    from headrace.curation.quality.measuring import as_c4_leaves_them

                    yield from map(as_c4_leaves_them, documents.columns)


def _distinct_documents(sets: Mapping[str, Split], also_edited: bool, cache: Cache) -> Iterator[tuple[int, Ints, int]]:
    """Each one's set, grams and number of words."""
    from headrace.curation.shingles import runs_of

    seen = set()
    for number, split in enumerate(sets.values()):
        for texts in _texts(laid_out(split, cache), also_edited):
            for runs, ends, lengths, _ in runs_of(texts, GRAM_WORDS, numbers_alike=False):
                for grams, words in zip(np.split(runs.copy(), ends[1:-1]), lengths.tolist(), strict=True):
                    key = xxhash.xxh3_64_intdigest(grams.data)
                    if words and key not in seen:
                        seen.add(key)
                        yield number, grams, words


def index_sets(sets: Mapping[str, Split], also_edited: bool, cache: Cache) -> IndexedSets:
    """`also_edited` adds each document as the filter `c4` would leave a copy of it."""
    content = [(name, split.content_fingerprint) for name, split in sets.items()]
    entry = cache.entry("curation/eval-grams", 1, content, also_edited, PART_GRAMS)
    found = entry.load(IndexedSets)
    if found and are_intact(*(part.file for part in found.parts)):
        return found
    parts: list[IndexPart] = []
    documents: list[Ints] = []
    numbers: list[int] = []
    size = short = 0

    def write_part() -> None:
        index = EvalIndex.of(documents, numbers)
        digest = xxhash.xxh3_128(str([*sets][: numbers[-1] + 1]).encode())
        for each in index:
            digest.update(each.data)
        path = entry.unused_path("grams", "npz")
        with new_file(path) as out:
            np.savez(out, **index._asdict())
        parts.append(IndexPart(file=written(path), digest=digest.hexdigest()))

    for number, grams, words in _distinct_documents(sets, also_edited, cache):
        documents.append(grams)
        numbers.append(number)
        size += len(grams) + GRAM_WORDS
        short += words < GRAM_WORDS
        if size >= PART_GRAMS:
            write_part()
            documents, numbers, size = [], [], 0
    if documents:
        write_part()
    found = IndexedSets(names=tuple(sets), parts=tuple(parts), short_documents=short)
    entry.save(found)
    return found
