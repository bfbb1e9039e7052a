import functools
import itertools
from collections.abc import Sequence
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from headrace.tokenizers.options import TokenizerType
from headrace.tokenizers.tokenizer import LibraryTokenizer, TokenIds


class SentencePieceTokenizer(LibraryTokenizer):
    type = TokenizerType.SENTENCEPIECE
    file_name = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._processor: Any = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(content)
        self.vocab_size = len(self._processor)
        marks = self._processor.bos_id(), self._processor.eos_id()
        self.bos_id, self.eos_id = (id if id >= 0 else None for id in marks)
        ids = list(range(self.vocab_size))
        # User-defined symbols are ordinary pieces, and are always read as such.
        controls = itertools.compress(ids, self._processor.is_control(ids))
        self.special_tokens = {self._processor.id_to_piece(id): id for id in controls}

    def _spelled(self, texts: list[bytes]) -> list[TokenIds]:
        # One thread: the pipeline's workers are the parallelism.
        return self._processor.encode(texts, return_type="numpy", num_threads=1) if texts else []

    @functools.cached_property
    def _continuing(self) -> Any:
        """Puts no space before a text."""
        model = sentencepiece_model_pb2.ModelProto.FromString(self.content)
        model.normalizer_spec.add_dummy_prefix = False
        return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())

    def _spelled_after_a_mark(self, texts: list[bytes]) -> list[TokenIds]:
        return self._continuing.encode(texts, return_type="numpy", num_threads=1) if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._processor.decode([int(id) for id in ids]))

    def byte_fallback_ids(self) -> list[int]:
        return [id for id in range(self.vocab_size) if self._processor.is_byte(id)]
