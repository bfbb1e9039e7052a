"""Tokenizes in pieces, since the libraries take up to 70 bytes of memory for each byte of one call.

A text is cut only where the tokenizer would start a new token anyway. Each piece is then encoded behind a little
of the text before it, so that a tokenizer which marks the start of a text does not mark the piece.
"""

import array
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Encode = Callable[[list[bytes]], list[Any]]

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
    return (cut := _character_at(text, earliest)), cut, 0


def _encode_long(encode: Encode, text: bytes) -> Any:
    ids, cut, start, known = array.array("i"), 0, 0, 0  # an array grows in place, where joining would need a copy
    while len(text) - cut > 2 * PIECE_BYTES:
        cut, next_start, next_known = _cut_after(encode, text, cut + PIECE_BYTES)
        ids.frombytes(encode([text[start:cut]])[0][known:].tobytes())
        start, known = next_start, next_known
    ids.frombytes(encode([text[start:]])[0][known:].tobytes())
    return np.frombuffer(ids, np.int32)


def encode_in_pieces(encode: Encode, texts: list[bytes]) -> Iterator[Any]:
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
