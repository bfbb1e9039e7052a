"""The interface of all tokenizers."""

import abc
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, ClassVar

from headrace import storage
from headrace.growth import fingerprint
from headrace.schema import Stored
from headrace.tokenizers.options import TokenizerType

DESCRIPTION_FILE = "headrace_tokenizer.json"


class Description(Stored):
    """Stands beside a saved tokenizer, since not every model file says which tokens begin and end a document."""

    type: TokenizerType
    bos_id: int | None
    eos_id: int | None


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

    def save(self, folder: str) -> str:
        """Writes a folder that `load_tokenizer` reads, and returns the model file's path."""
        folder = storage.absolute(str(folder))
        storage.write(f"{folder}/{self.file_name}", self.content)
        Description(type=self.type, bos_id=self.bos_id, eos_id=self.eos_id).save(f"{folder}/{DESCRIPTION_FILE}")
        return f"{folder}/{self.file_name}"
