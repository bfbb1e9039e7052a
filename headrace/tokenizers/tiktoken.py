import base64
from collections.abc import Sequence

import numpy as np
import regex
import tiktoken

from headrace.tokenizers.options import TokenizerType
from headrace.tokenizers.tokenizer import LibraryTokenizer, TokenIds

# A tiktoken file holds only ranks. The rest follows Llama 3, as MaxText does, so ids agree with both.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED_IDS = 256
_LLAMA_3_RANKS = 128_000
_MOST_OWN_RANKS = 100_000  # the published ones that split much like Llama 3, such as cl100k and Qwen's, have more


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

    def unlike_llama_3(self) -> str:
        """What shows that it was made with another split pattern or other special ids, if anything does."""
        if len(self.ranks) == _LLAMA_3_RANKS:
            return ""
        if len(self.ranks) > _MOST_OWN_RANKS:
            return f"it has {len(self.ranks):,} ranks, and Llama 3 has {_LLAMA_3_RANKS:,}"
        # BPE makes no token across a split. But white space splits otherwise alone than in a text.
        tokens = [token.decode() for token in self.ranks if token.isascii() and not token.isspace()]
        pattern = regex.compile(SPLIT_PATTERN)
        for token in tokens:
            if len(pattern.findall(token)) > 1:
                return f"it has the token {token!r}, which Llama 3's pattern cuts apart"
        numbers = [token for token in tokens if token.isdigit()]
        if len(numbers) == 10 + 100 and max(map(len, numbers)) == 2:
            return "it has every number of two digits and none of three, which Llama 3's pattern keeps together"
        return ""

    def _spelled(self, texts: list[bytes]) -> list[TokenIds]:
        return [np.array(self._encoding.encode_ordinary(text.decode(errors="replace")), np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode([int(id) for id in ids if id < self._first_special])
