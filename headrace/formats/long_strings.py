"""Parses a very long line of JSON without making a Python string of its long values, which could take four
times their bytes."""

import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

PIECE_BYTES = 1 << 20
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
# Not inside an escape, a character, or a pair of surrogates.
_SAFE_CUT = re.compile(rb"(?<!\\)(?= |[\xc2-\xf4]|\\u(?![dD][c-fC-F]))")


def _pieces(line: bytes | bytearray, start: int, stop: int) -> Iterator[bytes]:
    while start < stop:
        cut = _SAFE_CUT.search(line, start + PIECE_BYTES, stop)
        yield b'"%b"' % bytes(line[start : (start := cut.start() if cut else stop)])


def _put_back(value: Any, texts: dict[str, bytes]) -> Any:
    if isinstance(value, dict):
        return {key: _put_back(each, texts) for key, each in value.items()}
    return texts.get(value, value) if isinstance(value, str) else value


def parse_long(line: bytes | bytearray, parse: Callable[[bytes], Any], encode: Callable[[str], bytes]) -> Any:
    """What `parse` would give, but with each long string of an object as bytes."""
    texts: dict[str, bytes] = {}
    rest, at = bytearray(), 0
    for match in _STRING.finditer(line):
        if match.end() - match.start() > PIECE_BYTES:
            pieces = _pieces(line, match.start() + 1, match.end() - 1)
            texts[stand_in := uuid.uuid4().hex] = b"".join(encode(parse(piece)) for piece in pieces)
            rest += line[at : match.start()] + f'"{stand_in}"'.encode()
            at = match.end()
    return _put_back(parse(bytes(rest + line[at:])), texts)
