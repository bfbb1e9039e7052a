"""Compares the new documents of each shard with the champion's data: to stop junk, and to know what to blame."""

import functools
import itertools
import math
import statistics
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from headrace.curation.gate_copies import GateSets
from headrace.datasets.gate import texts_of
from headrace.datasets.manifest import Shard, Split
from headrace.formats.hashing import are_among
from headrace.formats.interface import Documents
from headrace.permutation import shuffled_order
from headrace.tokenizers.tokenizer import Tokenizer
from tasks.retraining.copying import drawn
from tasks.retraining.hashes import Hashes
from tasks.retraining.seen import Novelty

_SAMPLE_BYTES = 64 << 10  # of all documents together
_START_BYTES = 2 << 10  # of each
_CHUNK_BYTES = 16 << 10
_LEAST_BYTES = 2 << 10
_MOST_USUAL_SHARDS = 64  # of each source
_SHARDS_FOR_BLAME = 8  # of each source
_FAMILIAR_DOCUMENTS = 500  # of each gate set

# Junk is far beyond the distance between prose, source code and a dictionary.
_MOST_COMPRESSION = 3.0
_NOISE_COMPRESSION = 0.75
_NOISE_BYTES_A_TOKEN = 0.7
_LEAST_COMPRESSION_OF_TEXT = 1.7
# Each statistic's label, and how far it differs between shards of one kind of text, as a factor.
_STATISTICS = {
    "compression": ("compression", 1.25),
    "bytes_per_token": ("bytes a token", 1.15),
    "median_length": ("median length", 3.0),
    "familiar_pairs": ("share of word pairs that the gate sets hold too", 1.6),
}
# In a sample of so few documents, or so few kilobytes, chance adds as much variance again.
_NOISY_SAMPLE = 16
_PAIRS_BY_CHANCE = 8  # a small gate shares so few with any text that their number says nothing

WordPairs = frozenset[tuple[bytes, bytes]]


def word_pairs(texts: Iterable[bytes]) -> list[tuple[bytes, bytes]]:
    return [pair for text in texts for pair in itertools.pairwise(text[:_START_BYTES].lower().split())]


class Profile(NamedTuple):
    """A few statistics of a shard's text, by which junk is told from what a model has trained on."""

    size: int  # of the sample
    documents: int
    pairs: int
    compression: float
    bytes_per_token: float
    median_length: float
    familiar_pairs: float

    @classmethod
    def of(cls, parts: Iterable[Documents], tokenizer: Tokenizer, familiar: WordPairs) -> "Profile | None":
        """Of the starts of the first documents. None if there is no text."""
        starts: list[bytes] = []
        lengths = []
        size = 0
        for text in filter(None, (text for each in parts for text in each.columns[0])):
            starts.append(text[:_START_BYTES].decode(errors="ignore").encode() or b"?")
            lengths.append(len(text))
            size += len(starts[-1])
            if size >= _SAMPLE_BYTES:
                break
        if not starts:
            return None
        # In chunks of one size, since more text always compresses better.
        whole = b"\n".join(starts)
        packed = sum(len(zlib.compress(whole[at : at + _CHUNK_BYTES])) for at in range(0, len(whole), _CHUNK_BYTES))
        tokens = max(sum(map(len, tokenizer.encode_batch(starts))), 1)
        pairs = word_pairs(starts)
        known = sum(pair in familiar for pair in pairs) / max(len(pairs), 1)
        return cls(size, len(starts), len(pairs), len(whole) / packed, size / tokens, statistics.median(lengths), known)


def _junk_beside(profile: Profile, usual: Profile) -> str | None:
    if profile.compression > _MOST_COMPRESSION * usual.compression:
        return (
            f"it repeats itself: it compresses {profile.compression:.1f} times, "
            f"and the champion's data {usual.compression:.1f} times"
        )
    is_dense = profile.compression < min(_NOISE_COMPRESSION * usual.compression, _LEAST_COMPRESSION_OF_TEXT)
    has_short_tokens = profile.bytes_per_token < _NOISE_BYTES_A_TOKEN * usual.bytes_per_token
    if profile.size >= _LEAST_BYTES and is_dense and has_short_tokens:
        return (
            f"it looks like noise: it hardly compresses, and has {profile.bytes_per_token:.1f} bytes a token, "
            f"where the champion's data has {usual.bytes_per_token:.1f}"
        )
    return None


def plain_junk(profile: Profile, usual: Iterable[Profile]) -> str | None:
    """Why it is junk, if it is so beside each of the usual ones. It takes no more of them than it needs."""
    reason = None
    for each in (each for each in usual if each.size >= _LEAST_BYTES):
        found = _junk_beside(profile, each)
        if not found:
            return None
        reason = reason or found
    return reason


class Oddity(NamedTuple):
    distance: float  # above 1 is unusual
    reason: str


def oddity(profile: Profile, usual: Sequence[Profile]) -> Oddity:
    """The statistic in which it differs most from the usual profile that is nearest."""
    chance = math.sqrt(1 + _NOISY_SAMPLE / min(profile.documents, profile.size / 1024))

    def in_statistic(name: str, other: Profile) -> Oddity:
        label, usual_spread = _STATISTICS[name]
        mine, theirs = getattr(profile, name), getattr(other, name)
        floor = _PAIRS_BY_CHANCE / max(min(profile.pairs, other.pairs), 1) if name == "familiar_pairs" else 0
        distance = abs(math.log((mine + floor) / (theirs + floor), usual_spread)) / chance
        return Oddity(distance, f"its {label} is {mine:,.3g}, against {theirs:,.3g} in the champion's data")

    furthest = (max(in_statistic(name, other) for name in _STATISTICS) for other in usual)
    return min(furthest, default=Oddity(0, ""))


def stand_out(oddities: Sequence[Oddity]) -> list[bool]:
    """Which of the shards that arrived together are unusual, and about as much so as the oddest of them."""
    limit = max(1.0, max((each.distance for each in oddities), default=0) / 1.5)
    return [each.distance > limit for each in oddities]


class Screen:
    """`seen` are the shards of `data` that the champion's line has trained on."""

    def __init__(self, data: Split, seen: Split, unseen: Hashes, gates: GateSets, tokenizer: Tokenizer) -> None:
        self._data = data
        self._seen = seen
        self._gates = gates
        self._tokenizer = tokenizer
        self._sources = {shard: source for source in data.sources for shard in source.shards}
        texts = (text for split in gates.splits for text in texts_of(split)[:_FAMILIAR_DOCUMENTS])
        self._familiar = frozenset(word_pairs(texts))
        self._of_seen = functools.cache(lambda shard: self._of(shard, unseen, are_wanted=False))
        self._new: dict[Shard, Profile | None] = {}

    def _of(self, shard: Shard, hashes: Hashes, are_wanted: bool) -> Profile | None:
        source = self._sources[shard].replace(shards=(shard,))
        parts = drawn(source, self._data, lambda found: are_among(found, hashes) == are_wanted, 0)
        return Profile.of(parts, self._tokenizer, self._familiar)

    def profile(self, new: Novelty) -> Profile | None:
        """None for a shard of conversations, whose harm no such statistic shows."""
        if new.shard not in self._sources:
            return None
        if new.shard not in self._new:
            self._new[new.shard] = self._of(new.shard, np.unique(new.to_train["hash"]), are_wanted=True)
        return self._new[new.shard]

    def _of_seen_shards(self, most: int) -> Iterator[Profile]:
        for source in self._seen.sources:
            order = dict.fromkeys([len(source.shards) - 1, *shuffled_order(len(source.shards), 0)[:most].tolist()])
            yield from filter(None, (self._of_seen(source.shards[at]) for at in order))

    @functools.cached_property
    def _of_gates(self) -> list[Profile]:
        parts = (drawn(split.sources[0], split, lambda found: found >= 0, 0) for split in self._gates.splits)
        return [*filter(None, (Profile.of(each, self._tokenizer, frozenset()) for each in parts))]

    def junk(self, new: Novelty) -> str | None:
        usual = itertools.chain(self._of_gates, self._of_seen_shards(_MOST_USUAL_SHARDS))
        profile = self.profile(new)
        return plain_junk(profile, usual) if profile else None

    def oddities(self, arrived: Sequence[Novelty]) -> list[Oddity]:
        found = [self.profile(each) for each in arrived]
        usual = list(self._of_seen_shards(_SHARDS_FOR_BLAME))
        if not usual:
            # A gate set holds all of its own word pairs, so the most familiar shard stands in for that.
            familiar = max((each.familiar_pairs for each in found if each), default=1)
            usual = [each._replace(familiar_pairs=familiar) for each in self._of_gates]
        return [oddity(each, usual) if each else Oddity(0, "") for each in found]
