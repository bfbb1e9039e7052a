"""A seeded sample of a split's text, spread over all its shards, read through Grain."""

import codecs
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from headrace.datasets.blocks import BlockSource, block_sources
from headrace.datasets.manifest import Split
from headrace.formats.conversations import readable
from headrace.meter import Meter
from headrace.permutation import permute, seeded_hashes

# Even a small sample draws on this many blocks, so that a corpus sorted by language is still represented.
_LEAST_BLOCKS = 128
_LOT_CHARS = 1 << 15  # a longer document is sampled in parts, or one book could be the whole sample
_LOTS_AT_ONCE = 512


class Sample(NamedTuple):
    texts: list[str]
    others: list[str]  # documents that were read but not taken


def _first_chars(texts: list[str], chars: int) -> Sample:
    for count, text in enumerate(texts):
        if len(text) >= chars:
            return Sample([*texts[:count], text[:chars]], texts[count + 1 :])
        chars -= len(text)
    return Sample(texts, [])


def _parts(text: bytes) -> Iterator[str]:
    """Decoded a little at a time, as a string can take four times the bytes."""
    pending, step = "", 4 * _LOT_CHARS
    for more in codecs.iterdecode((text[at : at + step] for at in range(0, len(text), step)), "utf-8", "replace"):
        pending += more
        while len(pending) >= _LOT_CHARS:
            yield pending[:_LOT_CHARS]
            pending = pending[_LOT_CHARS:]
    if pending:
        yield pending


def _sample_source(blocks: BlockSource, chars: int, spare_chars: int, seed: int) -> Sample:
    import grain  # three seconds, which a cached or given tokenizer does not pay

    wanted = chars + spare_chars
    shuffled = grain.MapDataset.range(len(blocks)).map(lambda at: int(permute([at], len(blocks), seed)[0]))
    options = grain.ReadOptions(num_threads=8, prefetch_buffer_size=8)
    # Each document draws a lot, and only the lowest lots are kept: memory is bounded, however large a block is.
    pool: list[tuple[int, str]] = []
    pooled = read = filled = 0
    meter = Meter("sampling", min(_LEAST_BLOCKS, len(blocks)), "blocks")
    for count, documents in enumerate(shuffled.map(blocks.__getitem__).to_iter_dataset(options)):
        parts = (part for column in documents.columns for text in column for part in _parts(readable(text)))
        drawn = 0
        while texts := [*itertools.islice(parts, _LOTS_AT_ONCE)]:
            lots = seeded_hashes(range(drawn, drawn + len(texts)), seed, count)
            drawn += len(texts)
            pool += zip(lots.tolist(), texts, strict=True)
            added = sum(map(len, texts))
            read += added
            pooled += added
            if pooled > 3 * wanted:
                pool.sort()
                del pool[len(_first_chars([text for _, text in pool], wanted).texts) :]
                pooled = sum(len(text) for _, text in pool)
        filled += bool(drawn)
        enough = max(_LEAST_BLOCKS, (count + 1) * wanted // max(read, 1)) + (count + 1 - filled)
        meter.reach(count + 1, min(max(enough, count + 1), len(blocks)))
        if read >= wanted and filled >= _LEAST_BLOCKS:
            break
    meter.finish()
    taken, others = _first_chars([text for _, text in sorted(pool) if text], chars)
    return Sample(taken, _first_chars(others, spare_chars).texts)


def sample_text(split: Split, chars: int, seed: int, skip_damage: bool, spare_chars: int = 0) -> Sample:
    """At most `chars` characters, shared among a mixture's sources by their weights."""
    total = sum(source.weight for source in split.sources)
    sample = Sample([], [])
    for source, blocks in zip(split.sources, block_sources(split, skip_damage), strict=True):
        share = source.weight / total
        part = _sample_source(blocks, int(chars * share), int(spare_chars * share), seed)
        sample.texts.extend(filter(None, part.texts))
        sample.others.extend(filter(None, part.others))
    return sample
