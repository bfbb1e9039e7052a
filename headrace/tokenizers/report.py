"""How well a tokenizer suits the data."""

import unicodedata
from typing import Annotated, Any

import numpy as np

from headrace.schema import Added, Stored
from headrace.tokenizers.options import TokenizerType
from headrace.tokenizers.tokenizer import Tokenizer

_UNKNOWN = "\u2047"  # as SentencePiece decodes it


class TokenizerReport(Stored):
    """Where a tokenizer is, and how it did on text of the dataset."""

    path: str
    """The model file, for `load_tokenizer`."""
    fingerprint: str
    type: TokenizerType
    vocab_size: int
    trained: bool
    training_chars: int
    held_out: bool
    """False if all text was needed for training, so that the figures below are of training text."""
    documents: int
    bytes_per_token: float
    round_trip: float
    """The share of documents that come back from encode and decode unchanged."""
    byte_fallback: float
    """The share of tokens that stand for single bytes."""
    documents_with_u2581: int
    """SentencePiece decodes this character as a space."""
    cached: bool = False
    typed_special_tokens: Annotated[dict[str, int], Added({})] = {}
    """How often each special token stands in the training text that was searched."""
    searched_share: Annotated[float, Added(0.0)] = 0.0


def measure(tokenizer: Tokenizer, texts: list[str]) -> dict[str, Any]:
    encoded = [text.encode() for text in texts]
    ids = tokenizer.encode_batch(encoded)
    tokens = max(sum(map(len, ids)), 1)
    fallback = np.isin(np.concatenate([*ids, np.zeros(0, np.int32)]), tokenizer.byte_fallback_ids())
    is_parsed = tokenizer.special_tokens_in_text == "parse"  # decoding leaves those tokens out
    expected = [tokenizer.special_pattern.sub(b"", text).decode() for text in encoded] if is_parsed else texts
    unchanged = sum(tokenizer.decode(each.tolist()) == text for each, text in zip(ids, expected, strict=True))
    return {
        "fingerprint": tokenizer.fingerprint,
        "type": tokenizer.type,
        "vocab_size": tokenizer.vocab_size,
        "documents": len(texts),
        "bytes_per_token": sum(map(len, encoded)) / tokens,
        "round_trip": unchanged / max(len(texts), 1),
        "byte_fallback": int(fallback.sum()) / tokens,
        "documents_with_u2581": sum("\u2581" in text for text in texts),
    }


def lost_share(tokenizer: Tokenizer, texts: list[str]) -> float:
    """Of the characters, those that have no token. Changes of case, spacing and Unicode form lose none."""

    def length(text: str) -> int:
        plain = tokenizer.special_pattern.sub(b"", text.encode()).decode()  # decoding leaves those out
        return len("".join(unicodedata.normalize("NFKC", plain).replace(_UNKNOWN, "").split()))

    before = sum(map(length, texts))
    after = sum(length(tokenizer.decode(tokenizer.encode(text))) for text in texts)
    return max(before - after, 0) / max(before, 1)
