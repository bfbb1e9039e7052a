"""Counts the special tokens, such as `</s>`, that stand typed in a dataset's text."""

import collections
import itertools
import math

from headrace.cache import Cache
from headrace.datasets.blocks import block_sources, laid_out
from headrace.datasets.manifest import Split
from headrace.formats.conversations import holds_messages, readable
from headrace.schema import Stored
from headrace.tokenizers.tokenizer import Tokenizer

_SEARCHED_BYTES = 16 << 20  # of each source


class TypedTokens(Stored):
    counts: dict[str, int]  # the most frequent first
    share: float  # of the data that was searched


def count_typed(split: Split, tokenizer: Tokenizer, cache: Cache) -> TypedTokens:
    if split.columns.token_ids or not tokenizer.special_tokens:
        return TypedTokens(counts={}, share=1)
    entry = cache.entry("special-tokens", 1, split.content_fingerprint, tokenizer.fingerprint)
    if known := entry.load(TypedTokens):
        return known
    counts: collections.Counter[bytes] = collections.Counter()
    searched, sources = 0.0, block_sources(laid_out(split, cache), skip_damage=True)
    for source in filter(None, sources):
        blocks = range(0, len(source), math.ceil(source.data_bytes / _SEARCHED_BYTES) or 1)
        searched += source.data_bytes * len(blocks) / len(source)
        for text in (text for part in source.read_each(blocks) for text in itertools.chain(*part.columns)):
            if split.is_plain_text or holds_messages(text):  # tuning's other text has them as tokens
                counts.update(match[0] for match in tokenizer.special_pattern.finditer(readable(text)))
    share = searched / max(sum(source.data_bytes for source in sources), 1)
    entry.save(found := TypedTokens(counts={text.decode(): count for text, count in counts.most_common()}, share=share))
    return found
