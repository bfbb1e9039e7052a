import json
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import tokenizers

from headrace.tokenizers.options import TokenizerType
from headrace.tokenizers.tokenizer import Tokenizer


class HuggingFaceTokenizer(Tokenizer):
    type = TokenizerType.HUGGINGFACE
    file_name = "tokenizer.json"

    def __init__(self, content: bytes, bos_id: int | None = None, eos_id: int | None = None) -> None:
        self.content, self.bos_id, self.eos_id = content, bos_id, eos_id
        self._tokenizer: Any = tokenizers.Tokenizer.from_buffer(content)
        # Some published files cut at 512 tokens or pad.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        # "<|endoftext|>" in a document is text, and does not end the document.
        self._tokenizer.encode_special_tokens = True
        self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1

    @classmethod
    def from_files(cls, content: bytes, read_beside: Callable[[str], bytes | None]) -> Self:
        """Finds BOS and EOS wherever the model's makers put them."""
        tokenizer = cls(content)
        found: dict[str, int | None] = {"bos": None, "eos": None}
        for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
            config = json.loads(read_beside(name) or "{}")
            for role in [role for role, id in found.items() if id is None]:
                token, id = config.get(f"{role}_token"), config.get(f"{role}_token_id")
                if token:
                    text = token["content"] if isinstance(token, dict) else token
                    found[role] = tokenizer._tokenizer.token_to_id(text)
                elif id is not None:
                    found[role] = id[0] if isinstance(id, list) else id
            if None not in found.values():
                break
        tokenizer.bos_id, tokenizer.eos_id = found["bos"], found["eos"]
        return tokenizer

    def encode_batch(self, texts: list[bytes]) -> list[Any]:
        strings = [text.decode(errors="replace") for text in texts]
        encodings = self._tokenizer.encode_batch_fast(strings, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([int(id) for id in ids]))

    def byte_fallback_ids(self) -> list[int]:
        ids = (self._tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return [id for id in ids if id is not None]
