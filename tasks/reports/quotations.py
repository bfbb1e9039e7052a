"""Where a run's records could quote its data: the starts of documents, and a sample that the model knows by heart."""

import itertools
from collections.abc import Iterator

from headrace.datasets.blocks import block_sources
from headrace.datasets.manifest import Split
from headrace.formats.conversations import readable
from headrace.tokenizers.tokenizer import Tokenizer

_EXCERPT_CHARS = 300
_SHORTEST_QUOTATION = 24  # characters; much less would take out every common phrase
_SEARCHED_BYTES = 16 << 20


def excerpts(split: Split) -> list[str]:
    """The starts of a few documents, from blocks far apart."""
    if split.columns.token_ids:
        return []
    sources = block_sources(split, skip_damage=True)
    parts = (part for source in sources for part in source.read_each(range(0, len(source), len(source) // 3 + 1)))
    texts = (readable(part.columns[0][0])[: 8 * _EXCERPT_CHARS].decode(errors="replace") for part in parts if part)
    return [f"{text[:_EXCERPT_CHARS]} …" if len(text) > _EXCERPT_CHARS else text for text in texts]


def _searched_documents(split: Split, tokenizer: Tokenizer) -> Iterator[bytes]:
    """All of a small source, and evenly spread blocks of a large one. A model learns by heart what it sees often,
    which is a small source in many epochs, or what stands all over a large one."""
    for source in block_sources(split, skip_damage=True):
        for part in source.read_each(range(0, len(source), source.data_bytes // _SEARCHED_BYTES + 1)):
            for document in itertools.chain(*part.columns):
                yield tokenizer.decode(document).encode() if split.columns.token_ids else readable(document)


def without_quotations(sample: str, prompt: str, split: Split, tokenizer: Tokenizer) -> str:
    """Each passage after the prompt that stands in the training data becomes `[…]`."""
    starts = range(len(sample) - _SHORTEST_QUOTATION + 1)
    if not starts:
        return sample
    data = b"\n".join(_searched_documents(split, tokenizer))
    quoted: set[int] = set()
    for start in starts:
        if sample[start : start + _SHORTEST_QUOTATION].encode() in data:
            quoted.update(range(max(start, len(prompt)), start + _SHORTEST_QUOTATION))
    runs = itertools.groupby(range(len(sample)), quoted.__contains__)
    return "".join("[…]" if is_quoted else "".join(sample[at] for at in places) for is_quoted, places in runs)
