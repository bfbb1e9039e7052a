"""Recognises gzip and zlib by their content, and inflates them in bounded memory."""

import zlib
from collections.abc import Iterator

from headrace import storage
from headrace.formats.frames import CHUNK_BYTES, HEADER_BYTES, header_length
from headrace.formats.interface import Damage, UnreadableShardError
from headrace.limits import TOO_INFLATED, inflates_too_far
from headrace.storage import File

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def is_compressed(head: bytes) -> bool:
    # A plain file's first length can look like a signature, so a sound header wins.
    if len(head) < 2 or header_length(head) is not None:
        return False
    is_zlib = head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return head.startswith(b"\x1f\x8b\x08") or (is_zlib and head[3:8] != bytes(5))


class Inflater:
    """The inflated bytes of a file, as ranges whose offsets never go back.

    A broken stream just ends, and `damage` then says why.
    """

    def __init__(self, file: File) -> None:
        self.damage: Damage | None = None
        self._chunks = self._inflate(file)
        self._buffer, self._base = bytearray(), 0

    def _inflate(self, file: File) -> Iterator[bytes]:
        read, size, inflated = storage.range_reader(file), file.size, 0
        stream, offset, pending = zlib.decompressobj(_GZIP_OR_ZLIB), 0, b""
        while True:
            if not pending:
                pending = read(offset, 4 * CHUNK_BYTES)
                offset += len(pending)
            if stream.eof:
                if not pending:
                    return
                stream = zlib.decompressobj(_GZIP_OR_ZLIB)  # files joined with `cat`
            at = offset - len(pending)
            try:
                # Small steps, because an error discards the output of its call.
                content = stream.decompress(pending[: 64 << 10], CHUNK_BYTES)
            except zlib.error as error:
                self.damage = Damage("corrupt_compression", at, size - at, f"cannot be inflated ({error})", 0)
                return
            if not (content or pending or stream.eof):
                self.damage = Damage("truncated", at, HEADER_BYTES, "the compressed stream is cut off", 0)
                return
            left = stream.unused_data if stream.eof else stream.unconsumed_tail
            pending = left + pending[64 << 10 :]
            if inflates_too_far(inflated := inflated + len(content), offset - len(pending)):
                raise UnreadableShardError(file.path, Damage("too_inflated", None, size, TOO_INFLATED))
            yield content

    def read(self, offset: int, size: int) -> bytes:
        while True:
            passed = min(offset - self._base, len(self._buffer))
            del self._buffer[:passed]
            self._base += passed
            if self._base + len(self._buffer) >= offset + size or (chunk := next(self._chunks, None)) is None:
                return bytes(self._buffer[:size])
            self._buffer += chunk
