"""The interface of all tokenizers.

They tokenize in pieces, since the libraries take up to 70 bytes of memory for each byte of one call. A text is cut only
where the tokenizer would start a new token anyway. Each piece is then encoded behind a little of the text before it,
so that a tokenizer which marks the start of a text does not mark the piece. Only a stretch of `PIECE_BYTES` with no
place to cut, like a million spaces, can give other tokens than the whole text would.
"""

import abc
import array
import copy
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, ClassVar

import numpy as np
import numpy.typing as npt

from headrace import storage
from headrace.schema import Added, Stored, fingerprint
from headrace.tokenizers.chat_files import ChatSettings
from headrace.tokenizers.options import SpecialTokenRule, TokenizerType

TokenIds = npt.NDArray[np.int32]
Encode = Callable[[list[bytes]], list[TokenIds]]

DESCRIPTION_FILE = "headrace_tokenizer.json"
PIECE_BYTES = 256 << 10  # twice this is still short of the million spaces at which tiktoken's pattern overflows
_CONTEXT_BYTES, _TRIED_CUTS = 256, 8
_CHARACTER = re.compile(rb"(?![\x80-\xbf])")
_CUTS = (re.compile(rb"(?<=\w)(?= \w)"), re.compile(rb"(?<=\S)(?= \S)|(?<=\S\n)(?=\S)"), _CHARACTER)  # the best first


def _character_at(text: bytes, at: int) -> int:
    match = _CHARACTER.search(text, max(at, 0), at + 4)
    return match.start() if match else at


def _cut_after(encode: Encode, text: bytes, earliest: int) -> tuple[int, int, int]:
    """Where to cut, where the context before it starts, and how many tokens that context has."""
    for pattern in _CUTS:
        for match in itertools.islice(pattern.finditer(text, earliest, earliest + PIECE_BYTES), _TRIED_CUTS):
            cut = match.start()
            start, stop = (_character_at(text, cut + side * _CONTEXT_BYTES) for side in (-1, 1))
            before, around = encode([text[start:cut], text[start:stop]])
            if np.array_equal(before, around[: len(before)]):
                return cut, start, len(before)
    cut = _character_at(text, earliest)
    return cut, cut, 0


def _encode_long(encode: Encode, text: bytes) -> TokenIds:
    ids = array.array("i")  # it grows in place, where joining would need a copy
    cut = start = known = 0
    while len(text) - cut > 2 * PIECE_BYTES:
        cut, next_start, next_known = _cut_after(encode, text, cut + PIECE_BYTES)
        ids.frombytes(encode([text[start:cut]])[0][known:].tobytes())
        start, known = next_start, next_known
    ids.frombytes(encode([text[start:]])[0][known:].tobytes())
    return np.frombuffer(ids, np.int32)


def encode_in_pieces(encode: Encode, texts: list[bytes]) -> Iterator[TokenIds]:
    group: list[bytes] = []
    size = 0
    for text in texts:
        if size + len(text) > 2 * PIECE_BYTES:
            yield from encode(group)
            group, size = [], 0
        if len(text) > 2 * PIECE_BYTES:
            yield _encode_long(encode, text)
        else:
            group.append(text)
            size += len(text)
    yield from encode(group)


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
    _chat = ChatSettings()

    @abc.abstractmethod
    def encode_batch(self, texts: list[bytes]) -> list[TokenIds]:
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
        """What decides ids beside the fingerprint."""
        return ["parse", "once"] if self.special_tokens_in_text == "parse" else []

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


def with_chat(tokenizer: Tokenizer, **changes: object) -> Tokenizer:
    changed = copy.copy(tokenizer)
    changed._chat = tokenizer._chat.replace(**changes)
    return changed


class LibraryTokenizer(Tokenizer):
    """What Headrace's own kinds share."""

    @abc.abstractmethod
    def _spelled(self, texts: list[bytes]) -> list[TokenIds]: ...

    def _spelled_after_a_mark(self, texts: list[bytes]) -> list[TokenIds]:
        return self._spelled(texts)

    def _parsed(self, texts: list[bytes]) -> list[TokenIds]:
        def ids_of(text: bytes) -> TokenIds:
            marks = [[self.special_tokens[mark.decode()]] for mark in self.special_pattern.findall(text)]
            start, *rest = self.special_pattern.split(text)
            (first,) = self._spelled([start])
            others = self._spelled_after_a_mark(rest)
            parts = (part for pair in zip(marks, others, strict=True) for part in pair)
            return np.concatenate([first, *parts], dtype=np.int32)

        return [*map(ids_of, texts)]

    def encode_batch(self, texts: list[bytes]) -> list[TokenIds]:
        encode = self._parsed if self.special_tokens_in_text == "parse" else self._spelled
        return [*encode_in_pieces(encode, texts)]


def end_ids_of(tokenizer: Tokenizer) -> set[int]:
    """Its EOS, and the other tokens on which its makers end a generation."""
    return {id for id in (tokenizer.eos_id, *chat_of(tokenizer).stop_ids) if id is not None}
