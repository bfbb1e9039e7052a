"""Compares the new documents of each shard with the champion's data: to stop junk, and to know what to blame."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace.datasets.gate import texts_of
from headrace.datasets.manifest import Shard, Split
from headrace.permutation import shuffled_order
from headrace.retraining import profiles
from headrace.retraining.gate_copies import GateSets
from headrace.retraining.hash_files import are_among
from headrace.retraining.novelty import Novelty
from headrace.retraining.profiles import Oddity, Profile
from headrace.retraining.sampling import drawn
from headrace.tokenizers.tokenizer import Tokenizer

_MOST_USUAL_SHARDS, _SHARDS_FOR_BLAME = 64, 8  # of each source
_FAMILIAR_DOCUMENTS = 500  # of each gate set


class Screen:
    """`seen` are the shards of `data` that the champion's line has trained on."""

    def __init__(self, data: Split, seen: Split, unseen: Any, gates: GateSets, tokenizer: Tokenizer) -> None:
        self._data, self._seen, self._unseen, self._gates, self._tokenizer = data, seen, unseen, gates, tokenizer
        self._sources = {shard: source for source in data.sources for shard in source.shards}
        texts = (text for split in gates.splits for text in texts_of(split)[:_FAMILIAR_DOCUMENTS])
        self._familiar = frozenset(profiles.word_pairs(texts))
        self._of_seen = functools.cache(lambda shard: self._of(shard, self._unseen, False))
        self._new: dict[Shard, Profile | None] = {}

    def _of(self, shard: Shard, hashes: Any, are_wanted: bool) -> Profile | None:
        source = self._sources[shard].replace(shards=(shard,))
        parts = drawn(source, self._data, lambda found: are_among(found, hashes) == are_wanted, 0)
        return Profile.of(parts, self._tokenizer, self._familiar)

    def profile(self, new: Novelty) -> Profile | None:
        if new.shard not in self._new:
            self._new[new.shard] = self._of(new.shard, np.unique(new.to_train["hash"]), True)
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
        return profiles.plain_junk(profile, usual) if (profile := self.profile(new)) else None

    def oddities(self, arrived: Sequence[Novelty]) -> list[Oddity]:
        found = [self.profile(each) for each in arrived]
        if not (usual := [*self._of_seen_shards(_SHARDS_FOR_BLAME)]):
            # A gate set holds all of its own word pairs, so the most familiar shard stands in for that.
            familiar = max((each.familiar_pairs for each in found if each), default=1)
            usual = [each._replace(familiar_pairs=familiar) for each in self._of_gates]
        return [profiles.oddity(each, usual) if each else Oddity(0, "") for each in found]
