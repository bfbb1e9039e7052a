import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import tiktoken

from headrace.tokenizers.options import TokenizerType
from headrace.tokenizers.tokenizer import LibraryTokenizer

# A tiktoken file holds only ranks. The rest follows Llama 3, as MaxText does, so ids agree with both.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED_IDS = 256


class TikTokenTokenizer(LibraryTokenizer):
    type = TokenizerType.TIKTOKEN
    file_name = "tokenizer.tiktoken"

    def __init__(self, content: bytes) -> None:
        self.content = content
        lines = map(str.split, filter(str.strip, content.decode("utf-8-sig").splitlines()))
        self.ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        if any(bytes([byte]) not in self.ranks for byte in range(256)):
            raise ValueError("it lacks a token for some of the 256 bytes")
        if len(set(self.ranks.values())) < len(self.ranks):
            raise ValueError("two tokens share a rank")
        self._encoding = tiktoken.Encoding("file", pat_str=SPLIT_PATTERN, mergeable_ranks=self.ranks, special_tokens={})
        self._first_special = max(self.ranks.values()) + 1
        self.bos_id, self.eos_id = self._first_special, self._first_special + 1
        self.special_tokens = {"<|begin_of_text|>": self.bos_id, "<|end_of_text|>": self.eos_id}
        self.vocab_size = self._first_special + _RESERVED_IDS

    def _spelled(self, texts: list[bytes]) -> list[Any]:
        return [np.array(self._encoding.encode_ordinary(text.decode(errors="replace")), np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode([int(id) for id in ids if id < self._first_special])
