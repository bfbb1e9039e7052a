"""The interface of all tokenizers."""

import abc
import copy
import functools
import hashlib
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from headrace import storage
from headrace.datasets.manifest import FIRST_RULES, LATEST_RULES
from headrace.growth import Added, fingerprint
from headrace.schema import Stored
from headrace.tokenizers.chat_files import ChatSettings
from headrace.tokenizers.long_texts import encode_in_pieces
from headrace.tokenizers.options import SpecialTokenRule, TokenizerType

DESCRIPTION_FILE = "headrace_tokenizer.json"


class Description(Stored):
    """Stands beside a saved tokenizer, since not every model file says which tokens begin and end a document."""

    type: TokenizerType
    bos_id: int | None
    eos_id: int | None
    special_tokens_in_text: Annotated[SpecialTokenRule, Added("spell")] = "spell"
    chat: Annotated[ChatSettings, Added(ChatSettings())] = ChatSettings()


class Tokenizer(abc.ABC):
    """Text to ids and back. Adds no BOS or EOS itself: the pipeline does, once.

    Safe to share between threads. Get one from `load_tokenizer` or `train_tokenizer`.
    """

    type: ClassVar[TokenizerType]
    file_name: ClassVar[str]
    content: bytes
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    special_tokens: dict[str, int] = {}
    """The ids of marks like `</s>`, by their text."""
    special_tokens_in_text: SpecialTokenRule = "spell"
    _rules = LATEST_RULES
    _chat = ChatSettings()

    @abc.abstractmethod
    def encode_batch(self, texts: list[bytes]) -> list[Any]:
        """An int32 array for each UTF-8 text. Bytes that are not UTF-8 are read as U+FFFD."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def byte_fallback_ids(self) -> list[int]:
        """The tokens that stand for one byte of a character which the vocabulary lacks."""
        return []

    def encode(self, text: str) -> list[int]:
        return list(self.encode_batch([text.encode(errors="surrogateescape")])[0].tolist())

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.type, hashlib.sha256(self.content).hexdigest(), self.bos_id, self.eos_id)

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[bytes]:
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        return re.compile(b"|".join(re.escape(text.encode()) for text in longest_first) or b"(?!)")

    @property
    def cache_marks(self) -> list[str]:
        """What decides ids beside the fingerprint. Empty where the first release gave the same."""
        return ["parse", "once"] if self.special_tokens_in_text == "parse" else []

    def by_rules(self, rules: int) -> Self:
        """As it reads the data of a manifest with these rules."""
        tokenizer = copy.copy(self)
        tokenizer._rules = min(rules, self._rules)
        return tokenizer

    def save(self, folder: str) -> str:
        """Writes a folder that `load_tokenizer` reads, and returns the model file's path."""
        folder = storage.absolute(str(folder))
        storage.write(f"{folder}/{self.file_name}", self.content)
        marks = Description(type=self.type, bos_id=self.bos_id, eos_id=self.eos_id, chat=self._chat)
        marks.replace(special_tokens_in_text=self.special_tokens_in_text).save(f"{folder}/{DESCRIPTION_FILE}")
        return f"{folder}/{self.file_name}"


def chat_of(tokenizer: Tokenizer) -> ChatSettings:
    """Not an attribute, since these settings are no part of the public API."""
    return tokenizer._chat


def has_latest_rules(tokenizer: Tokenizer) -> bool:
    return tokenizer._rules == LATEST_RULES


def with_chat(tokenizer: Tokenizer, **changes: object) -> Tokenizer:
    changed = copy.copy(tokenizer)
    changed._chat = tokenizer._chat.replace(**changes)
    return changed


class LibraryTokenizer(Tokenizer):
    """What Headrace's own kinds share."""

    @abc.abstractmethod
    def _spelled(self, texts: list[bytes]) -> list[Any]: ...

    def _spelled_after_a_mark(self, texts: list[bytes]) -> list[Any]:
        return self._spelled(texts)

    def _parsed(self, texts: list[bytes]) -> list[Any]:
        def ids_of(text: bytes) -> Any:
            marks = [[self.special_tokens[mark.decode()]] for mark in self.special_pattern.findall(text)]
            start, *rest = self.special_pattern.split(text)
            (first,), others = self._spelled([start]), self._spelled_after_a_mark(rest)
            parts = (part for pair in zip(marks, others, strict=True) for part in pair)
            return np.concatenate([first, *parts], dtype=np.int32)

        return [*map(ids_of, texts)]

    def encode_batch(self, texts: list[bytes]) -> list[Any]:
        encode = self._parsed if self.special_tokens_in_text == "parse" else self._spelled
        return encode(texts) if self._rules == FIRST_RULES else [*encode_in_pieces(encode, texts)]
