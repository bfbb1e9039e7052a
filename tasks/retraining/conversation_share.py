"""Keeps a night's conversations at their weight beside its documents.

A night is one pass, so a source's share is what it brings. Few conversations come new, and a model that reads only
documents for a night loses its task. So seen ones are replayed, and then all are repeated, up to their weight.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

from headrace.datasets.manifest import Shard, Source, Split
from headrace.formats.conversations import spoken
from headrace.tokenizers.tokenizer import Tokenizer
from tasks.retraining.copying import drawn

_SAMPLED_RECORDS = 256
_SAMPLED_BYTES = 4 << 10  # of each
_BYTES_A_TOKEN = 4  # before there is a tokenizer
_MOST_PASSES = 100

# A copy of about so many bytes of a source, if it has any.
Draw = Callable[[Source, int], list[Shard]]


def size_of(shards: Sequence[Shard]) -> int:
    return sum(shard.lengths.total if shard.lengths else shard.data_bytes for shard in shards)


def _targets_a_byte(train: Split, source: Source, tokenizer: Tokenizer | None) -> float:
    """A mixture is weighted by the tokens that are trained on, which in a conversation are the answers."""
    parts = drawn(source, train, lambda hashes: hashes >= 0, 0)
    records = [*itertools.islice((each for part in parts for each in part.columns[0]), _SAMPLED_RECORDS)]
    said = [spoken(each, only_answers=True) for each in records]
    starts = [each[:_SAMPLED_BYTES].decode(errors="ignore").encode() for each in said]
    size = sum(map(len, starts)) or 1
    tokens_a_byte = sum(map(len, tokenizer.encode_batch(starts))) / size if tokenizer else 1 / _BYTES_A_TOKEN
    return (tokens_a_byte * sum(map(len, said)) + len(records)) / (sum(map(len, records)) or 1)


def _repeated(source: Source, size: float, draw: Draw) -> Source:
    passes = min(size / max(size_of(source.shards), 1), _MOST_PASSES)
    if passes <= 1:
        return source
    return source.replace(
        shards=(*source.shards * int(passes), *draw(source, round(passes % 1 * size_of(source.shards))))
    )


class ConversationShare:
    """`train` has the weights that the settings give."""

    def __init__(self, train: Split, tokenizer: Tokenizer | None) -> None:
        self._train = train
        self._targets_a_byte = functools.cache(lambda at: _targets_a_byte(train, train.sources[at], tokenizer))
        self._of_text = [at for at, each in enumerate(train.sources) if each.text_column]
        self._weight_of_text = sum(train.sources[at].weight for at in self._of_text)

    def _targets(self, at: int, shards: Sequence[Shard]) -> float:
        return size_of(shards) * self._targets_a_byte(at)

    def sizes_wanted(self, parts: list[list[Shard]]) -> dict[int, float]:
        """In bytes, by the number of each source of conversations. `parts` are tonight's shards of every source."""
        of_text = sum(self._targets(at, parts[at]) for at in self._of_text)
        return {
            at: of_text * source.weight / self._weight_of_text / self._targets_a_byte(at)
            for at, source in enumerate(self._train.sources)
            if not source.text_column and self._of_text and self._targets_a_byte(at)
        }

    def kept(self, sources: list[Source], draw: Draw) -> list[Source]:
        """Each gets the weight of what it then holds, so that all last to the night's end."""
        wanted = self.sizes_wanted([[*each.shards] for each in sources])
        if not wanted:
            return sources
        sources = [_repeated(each, wanted[at], draw) if at in wanted else each for at, each in enumerate(sources)]
        targets = [self._targets(at, each.shards) for at, each in enumerate(sources)]
        return [each.replace(weight=count / sum(targets)) for each, count in zip(sources, targets, strict=True)]
