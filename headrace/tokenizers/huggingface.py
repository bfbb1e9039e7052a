import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import tokenizers

from headrace.tokenizers.chat_files import json_beside, token_text
from headrace.tokenizers.options import TokenizerType
from headrace.tokenizers.tokenizer import LibraryTokenizer, TokenIds


def load_exact(content: bytes, spells: bool) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_buffer(content)
    # Some published files cut at 512 tokens, pad, or drop merges at random.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        tokenizer.model.dropout = None
    tokenizer.encode_special_tokens = spells
    return tokenizer


def _encode(tokenizer: tokenizers.Tokenizer, texts: list[bytes]) -> list[TokenIds]:
    encodings = tokenizer.encode_batch_fast([text.decode(errors="replace") for text in texts], add_special_tokens=False)
    return [np.array(encoding.ids, np.int32) for encoding in encodings]


def _spellings(tokenizer: tokenizers.Tokenizer, special_tokens: dict[str, int]) -> dict[int, list[int]]:
    """Character by character, for the special tokens that the model itself finds in text, as unigram does."""
    spellings, unknown = {}, set()
    # The library raises a bare Exception for a character that a model without an unknown token lacks.
    with contextlib.suppress(Exception):
        unknown = {token.id for token in tokenizer.model.tokenize("\U0010ffff")}
    for text, id in special_tokens.items():
        with contextlib.suppress(Exception):
            if id not in unknown and id in _encode(tokenizer, [f"{text} a {text} a".encode()])[0]:
                spellings[id] = [token.id for character in text for token in tokenizer.model.tokenize(character)]
    return spellings


class HuggingFaceTokenizer(LibraryTokenizer):
    type = TokenizerType.HUGGINGFACE
    file_name = "tokenizer.json"

    def __init__(self, content: bytes, bos_id: int | None = None, eos_id: int | None = None) -> None:
        self.content, self.bos_id, self.eos_id = content, bos_id, eos_id
        self._tokenizer = load_exact(content, spells=True)
        self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens = {token.content: id for id, token in sorted(added.items()) if token.special}
        self._spellings = _spellings(self._tokenizer, self.special_tokens)

    @classmethod
    def from_files(cls, content: bytes, read_beside: Callable[[str], bytes | None]) -> Self:
        """Finds BOS and EOS wherever the model's makers put them."""
        tokenizer = cls(content)
        found: dict[str, int | None] = {}
        for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
            config = json_beside(read_beside, name)
            for role in {"bos", "eos"} - {*found}:
                token, id = token_text(config.get(f"{role}_token")), config.get(f"{role}_token_id")
                if token and (known := tokenizer._tokenizer.token_to_id(token)) is not None:
                    found[role] = known
                elif id is not None:
                    found[role] = id[0] if isinstance(id, list) else id
                elif role == "bos" and config.get("bos_token", "") is None:  # whatever id config.json has
                    found[role] = None
            if len(found) == 2:
                break
        for role, id in found.items():
            if id is not None and not 0 <= id < tokenizer.vocab_size:
                raise ValueError(
                    f"its config has {role}_token_id={id}, which is none of its {tokenizer.vocab_size} ids."
                )
        tokenizer.bos_id, tokenizer.eos_id = found.get("bos"), found.get("eos")
        return tokenizer

    @property
    def cache_marks(self) -> list[str]:
        return super().cache_marks or (["spell"] if self._spellings else [])

    def _respelled(self, ids: TokenIds) -> TokenIds:
        listed = ids.tolist()
        if self._spellings.keys().isdisjoint(listed):
            return ids
        return np.array([each for id in listed for each in self._spellings.get(id, [id])], np.int32)

    def _spelled(self, texts: list[bytes]) -> list[TokenIds]:
        encoded = _encode(self._tokenizer, texts)
        return [*map(self._respelled, encoded)] if self._spellings else encoded

    @functools.cached_property
    def _parsing(self) -> tokenizers.Tokenizer:
        return load_exact(self.content, spells=False)

    def _parsed(self, texts: list[bytes]) -> list[TokenIds]:
        return _encode(self._parsing, texts)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([int(id) for id in ids]))

    def byte_fallback_ids(self) -> list[int]:
        ids = (self._tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return [id for id in ids if id is not None]
