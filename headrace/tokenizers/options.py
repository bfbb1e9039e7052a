import enum
from typing import Annotated, Literal

import pydantic

from headrace.datasets.options import PathText
from headrace.schema import Added, Options, Role

DEFAULT_VOCAB_SIZE = 32_768
SpecialTokenRule = Literal["spell", "parse"]


class TokenizerType(enum.StrEnum):
    """The kinds of tokenizer that `load_tokenizer` reads.

    >>> TokenizerType("huggingface") is TokenizerType.HUGGINGFACE
    True
    """

    SENTENCEPIECE = "sentencepiece"
    HUGGINGFACE = "huggingface"
    TIKTOKEN = "tiktoken"


class TokenizerOptions(Options):
    """A tokenizer to load, or how to train one.

    >>> TokenizerOptions(vocab_size=4096, tokenizer_algorithm="bpe").max_corpus_chars
    10000000
    """

    tokenizer_path: Annotated[PathText, Role.TOKENIZER] = ""
    """A SentencePiece or tiktoken file, a Hugging Face folder or hub name, or a run folder. Unset: train one."""
    tokenizer_type: Annotated[TokenizerType | None, Role.TOKENIZER] = None
    """Detected from `tokenizer_path` if unset. Only `sentencepiece` can be trained."""
    vocab_size: Annotated[int | None, Role.TOKENIZER] = pydantic.Field(default=None, ge=2, le=1 << 24)
    """Unset: the given tokenizer's size, or 32,768. A size above a given tokenizer's pads the model."""
    tokenizer_algorithm: Annotated[Literal["unigram", "bpe"], Role.TOKENIZER] = "unigram"
    """What to train. Unigram encodes several times faster."""
    max_corpus_chars: Annotated[int, Role.TOKENIZER] = pydantic.Field(default=10_000_000, ge=1)
    """The most text to train on, sampled from the whole dataset."""
    tokenizer_seed: Annotated[int, Role.TOKENIZER] = pydantic.Field(default=0, ge=0)
    """Picks the sample."""
    special_tokens_in_text: Annotated[SpecialTokenRule | None, Role.ORDER, Added(None)] = None
    """Whether a `</s>` in a document is text or that token. Unset: `spell`, or what the starting run had."""
    chat_template_path: Annotated[PathText, Role.TOKENIZER, Added("")] = ""
    """A Jinja file, or a Hugging Face model whose chat template to use. Unset: the tokenizer's own."""
