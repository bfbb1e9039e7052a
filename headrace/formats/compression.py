"""Recognises gzip, zlib, zstd, bzip2 and xz by their content, and inflates them in bounded memory.

A shard that cannot be read in small pieces as it is gets a copy in the cache.
"""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import zstandard

from headrace import storage
from headrace.cache import Cache, CacheEntry
from headrace.formats.frames import CHUNK_BYTES, HEADER_BYTES, header_length
from headrace.formats.interface import Damage, UnreadableShardError
from headrace.limits import MAX_WINDOW_BYTES, TOO_INFLATED, inflates_too_far
from headrace.meter import followed
from headrace.schema import Stored
from headrace.storage import File

Rewrite = Callable[[File, str], Damage | None]  # fills a scratch file, and returns the part that it could not copy
_STEP_BYTES = 64 << 10  # small, because an error discards the output of its call
_ZSTD_STEP_BYTES = 1 << 10  # zstandard cannot limit its output, and one byte can stand for 32 KiB


class _Copy(Stored):
    file: File
    lost: Damage | None


def copy_entry(file: File, cache: Cache, *contents: object) -> CacheEntry:
    return cache.entry("copies", 1, file, *filter(None, [storage.change_time(file)]), *contents)


def cache_of(copy: File) -> Cache:
    return Cache(copy.path.rsplit("/", 3)[0])


def seekable_copy(file: File, cache: Cache, suffix: str, rewrite: Rewrite) -> tuple[File, Damage | None]:
    entry = copy_entry(file, cache)
    copy = entry.load(_Copy)
    if not copy or copy.file != storage.stat(copy.file.path):
        path = entry.unused_path("shard", suffix)
        with storage.writing(path) as scratch:
            lost = rewrite(file, scratch)
        copy = _Copy.model_validate({"file": storage.stat(path), "lost": lost})
        entry.save(copy)
    return copy.file, copy.lost


class _Buffering:
    """Gives bz2 and lzma, which keep the input that they have not used, zlib's interface."""

    def __init__(self, stream: bz2.BZ2Decompressor | lzma.LZMADecompressor) -> None:
        self._stream = stream

    def decompress(self, data: bytes, most: int) -> bytes:
        fed, self.unconsumed_tail = (data, b"") if self._stream.needs_input else (b"", data)
        content = self._stream.decompress(fed, most)
        self.eof, self.unused_data = self._stream.eof, self._stream.unused_data + self.unconsumed_tail
        return content


class _Zstd:
    """With zlib's interface. The library's own file reader takes a file that is cut short for a whole one."""

    def __init__(self) -> None:
        self._stream = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES).decompressobj()

    def decompress(self, data: bytes, most: int) -> bytes:
        content, used = bytearray(), 0
        while used < len(data) and len(content) < most and not self._stream.eof:
            content += self._stream.decompress(data[used : used + _ZSTD_STEP_BYTES])
            used += _ZSTD_STEP_BYTES
        self.eof, self.unconsumed_tail = self._stream.eof, data[used:]
        self.unused_data = self._stream.unused_data + self.unconsumed_tail
        return bytes(content)


def _gzip_or_zlib() -> Any:
    return zlib.decompressobj(zlib.MAX_WBITS | 32)


_SIGNATURES: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b\x08": _gzip_or_zlib,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _Zstd,  # pzstd starts with a frame that is to be skipped
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": lambda: _Buffering(bz2.BZ2Decompressor()),
    rb"\xfd7zXZ\x00": lambda: _Buffering(lzma.LZMADecompressor(memlimit=2 * MAX_WINDOW_BYTES)),
}


def has_signature(head: bytes) -> bool:
    """Bare zlib has none: plain text can start as it does."""
    return any(re.match(signature, head) for signature in _SIGNATURES)


def is_compressed_tfrecord(head: bytes) -> bool:
    # A plain file's first length can look like a signature, so a sound header wins.
    if len(head) < 2 or header_length(head) is not None:
        return False
    is_zlib = head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return has_signature(head) or (is_zlib and head[3:8] != bytes(5))


class Inflater:
    """The inflated bytes of a file, as ranges whose offsets never go back.

    A broken stream just ends, and `damage` then says why.
    """

    def __init__(self, file: File) -> None:
        self.damage: Damage | None = None
        self.stored_bytes_used = 0
        self._chunks = self._inflate(file)
        self._buffer, self._base = bytearray(), 0

    def _inflate(self, file: File) -> Iterator[bytes]:
        read = followed(storage.range_reader(file), file.size)
        at = inflated = 0
        stored, base = read(0, 4 * CHUNK_BYTES), 0
        start = next((each for signature, each in _SIGNATURES.items() if re.match(signature, stored)), _gzip_or_zlib)
        stream = start()
        while True:
            if not base <= at < base + len(stored):
                stored, base = read(at, 4 * CHUNK_BYTES), at
            fed = stored[at - base : at - base + _STEP_BYTES]
            try:
                content = stream.decompress(fed, CHUNK_BYTES)
            except (zlib.error, lzma.LZMAError, zstandard.ZstdError, OSError) as error:
                message = f"cannot be inflated ({error})"
                if "memory" in str(error).lower():
                    message = f"is compressed with a window over the limit of {MAX_WINDOW_BYTES >> 20} MiB"
                self.damage = Damage("corrupt_compression", at, file.size - at, message, 0)
                return
            if not (content or fed or stream.eof):
                self.damage = Damage("truncated", at, HEADER_BYTES, "the compressed stream is cut off", 0)
                return
            at += len(fed) - len(stream.unused_data if stream.eof else stream.unconsumed_tail)
            self.stored_bytes_used = at
            inflated += len(content)
            if inflates_too_far(inflated, at):
                raise UnreadableShardError(file.path, Damage("too_inflated", None, file.size, TOO_INFLATED))
            yield content
            if stream.eof:
                if at == file.size:
                    return
                stream = start()  # files joined with `cat`

    def read(self, offset: int, size: int) -> bytes:
        while True:
            passed = min(offset - self._base, len(self._buffer))
            del self._buffer[:passed]
            self._base += passed
            if self._base + len(self._buffer) >= offset + size or (chunk := next(self._chunks, None)) is None:
                return bytes(memoryview(self._buffer)[:size])
            self._buffer += chunk


def inflate_to(file: File, scratch: str) -> Damage | None:
    """Damage counts only if it shows twice, since storage may have sent bad bytes once."""
    return _inflate_once(file, scratch) and _inflate_once(file, scratch)


def _inflate_once(file: File, scratch: str) -> Damage | None:
    inflater = Inflater(file)
    with open(scratch, "wb") as out:
        while content := inflater.read(out.tell(), CHUNK_BYTES):
            out.write(content)
    return inflater.damage
