"""Text that is ready as it is, and needs no template. It is tokenized as TRL does."""

import copy
import functools
from collections.abc import Sequence

import numpy as np

from headrace.formats.interface import Integers
from headrace.tokenizers.conversion import starts_texts_with_bos
from headrace.tokenizers.tokenizer import TokenIds, Tokenizer


def shared_start(*sequences: Integers) -> int:
    shortest = min(map(len, sequences))
    different = np.flatnonzero(np.any([each[:shortest] != sequences[0][:shortest] for each in sequences], axis=0))
    return int(different[0]) if len(different) else shortest


def prompts_and_answers(tokenizer: Tokenizer, columns: Sequence[list[bytes]]) -> list[list[TokenIds]]:
    """The ids of each column, the first of which holds the prompts.

    An answer is tokenized together with its prompt, since a token may span the two. Whoever wrote such text has put its
    markers there, so they are read as tokens."""
    parsing = copy.copy(tokenizer)
    parsing.special_tokens_in_text = "parse"
    prompts, *answers = columns
    wholes = [
        parsing.encode_batch([b"".join(each) for each in zip(prompts, column, strict=True)]) for column in answers
    ]
    ends = [*map(shared_start, parsing.encode_batch(prompts), *wholes)]
    starts = [ids[:end] for ids, end in zip(wholes[0], ends, strict=True)]
    return [starts, *([ids[end:] for ids, end in zip(column, ends, strict=True)] for column in wholes)]


class Marks:
    """BOS and EOS for ids that may have them already."""

    def __init__(self, tokenizer: Tokenizer | None, bos: tuple[int, ...], eos: tuple[int, ...]) -> None:
        self._tokenizer, self._bos, self._eos = tokenizer, np.array(bos, np.int32), np.array(eos, np.int32)

    @functools.cached_property
    def _starts_prompts(self) -> bool:
        if not self._tokenizer or not len(self._bos):
            return False
        return starts_texts_with_bos(self._tokenizer)

    def before(self, ids: Integers) -> TokenIds:
        return self._bos[:0] if np.array_equal(ids[:1], self._bos) else self._bos

    def before_a_prompt(self, ids: Integers) -> TokenIds:
        """Only if the tokenizer itself starts a text so, as it will when the model is served."""
        return self.before(ids) if self._starts_prompts else self._bos[:0]

    def after(self, ids: Integers) -> TokenIds:
        """A template may put a newline after the last EOS."""
        has_ended = np.array_equal(ids[-1:], self._eos)
        if self._tokenizer and len(ids) > 1 and np.array_equal(ids[-2:-1], self._eos):
            has_ended = has_ended or not self._tokenizer.decode(ids[-1:].tolist()).strip()
        return self._eos[:0] if has_ended else self._eos
