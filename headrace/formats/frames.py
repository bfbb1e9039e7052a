"""TFRecord framing: length (8 bytes), its checksum (4), payload, its checksum (4).

A reader can start anywhere, since a header can be found by its checksum, and never steps over damage.
"""

import functools
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from google_crc32c import value as crc32c

from headrace.formats.interface import MIN_BLOCK_BYTES, Damage
from headrace.limits import MAX_RECORD_BYTES, record_too_large
from headrace.storage import ReadRange

HEADER_BYTES = 12
FRAME_BYTES = 16
CHUNK_BYTES = 1 << 20
# Read on both sides of a block, so that one request nearly always holds its last record
# and the header before its first.
MARGIN_BYTES = 24 << 10

_header = struct.Struct("<QI").unpack_from
_checksum = struct.Struct("<I").unpack_from
_ZEROS = bytes(4)  # the upper half of any length that we accept
_zero_run = re.compile(b"\0*").match


class Frames(NamedTuple):
    payloads: list[bytes]
    offsets: list[int]
    damage: list[Damage]


def _masked(content: bytes) -> int:
    crc: int = crc32c(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(1 << 16)
def _length_checksum(length: int) -> int:
    return _masked(length.to_bytes(8, "little"))


def frame(payload: bytes) -> bytes:
    header = struct.pack("<QI", len(payload), _length_checksum(len(payload)))
    return b"".join([header, payload, struct.pack("<I", _masked(payload))])


def unframe(content: bytes) -> bytes | None:
    """The payload, if `content` is one sound frame."""
    payload = content[HEADER_BYTES:-4]
    whole = header_length(content) == len(content) - FRAME_BYTES
    return payload if whole and _masked(payload) == _checksum(content, len(content) - 4)[0] else None


def header_length(buffer: bytes, at: int = 0) -> int | None:
    """The payload length, if a header with a right checksum stands at `at`."""
    if at + HEADER_BYTES > len(buffer):
        return None
    length, checksum = _header(buffer, at)
    return int(length) if checksum == _length_checksum(length) else None


def find_header(buffer: bytes, start: int, stop: int) -> int | None:
    """The first position in [start, stop) that holds a header."""
    search = start + 4
    while (run := buffer.find(_ZEROS, search, stop + 7)) >= 0:
        search = _zero_run(buffer, run).end()  # type: ignore[union-attr]
        # Inside a long run both length and checksum are zero, which is no header: try only its two ends.
        near_end = range(max(run, search - 11), search - 7)
        candidates: list[int] = [*range(run - 4, min(run, search - 7)), *near_end]
        for at in candidates:
            if start <= at < stop and header_length(buffer, at) is not None:
                return at
    return None


def holds_false_header(payload: bytes, offset: int) -> bool:
    """Whether a block that starts inside this record would take part of it for a header."""
    boundary = MIN_BLOCK_BYTES - offset % MIN_BLOCK_BYTES - HEADER_BYTES
    return boundary < len(payload) and find_header(payload, max(boundary, 0), len(payload)) is not None


class FrameScanner:
    """Reads the records whose headers start in [start, stop), and checks the header that follows them.

    `aligned` says that a record starts at `start`. `floor` is the lowest offset worth looking at.
    """

    def __init__(
        self, read: ReadRange, start: int, stop: int, *, aligned: bool = True, floor: int = 0, chunk: int = CHUNK_BYTES
    ) -> None:
        self._read, self._start, self._stop = read, start, stop
        self._aligned, self._floor, self._chunk = aligned, floor, chunk
        self._buffer, self._base, self._at_end = b"", start, False

    def _load(self, offset: int, least: int = 0) -> None:
        size = max(least, min(max(self._stop - offset, 0), self._chunk) + MARGIN_BYTES)
        self._buffer, self._base = self._read(offset, size), offset
        self._at_end = len(self._buffer) < size

    def _have(self, offset: int, size: int) -> None:
        if offset < self._base or (offset + size > self._base + len(self._buffer) and not self._at_end):
            self._load(offset, size + HEADER_BYTES)

    def _search(self, start: int, stop: int | None) -> int:
        """The first header from `start` on; else `stop`, or the end of the file."""
        while stop is None or start < stop:
            self._have(start, HEADER_BYTES)
            end = self._base + len(self._buffer)
            reach = end if self._at_end else end - HEADER_BYTES + 1
            reach = reach if stop is None else min(reach, stop)
            found = find_header(self._buffer, start - self._base, reach - self._base)
            if found is not None:
                return self._base + found
            if self._at_end:
                return max(start, end) if stop is None else stop
            start = reach
        return stop

    def _first_record(self) -> int:
        """Bad bytes in transit could hide a header from the search, and a record would vanish unseen.
        So the search must agree with the records just before the block, or else with a second read."""
        before = max(self._floor, self._start - MARGIN_BYTES)
        self._load(before)
        at = find_header(self._buffer, 0, self._start - before)
        while at is not None and before + at < self._start:
            length = header_length(self._buffer, at)
            at = None if length is None else at + length + FRAME_BYTES
        first = self._search(self._start, self._stop)
        if at is not None and min(before + at, self._stop) == first:
            return first
        return min(first, FrameScanner(self._read, self._start, first)._search(self._start, first))

    def _walk(self, offset: int) -> tuple[Frames, int]:
        """The hot loop: takes whole, sound records from the buffer, and stops at anything else."""
        buffer, base = self._buffer, self._base
        at, end, stop = offset - base, len(buffer), min(self._stop - base, len(buffer) - HEADER_BYTES)
        payloads: list[bytes] = []
        offsets: list[int] = []
        while at < stop:
            length, checksum = _header(buffer, at)
            after = at + length + FRAME_BYTES
            if after > end or checksum != _length_checksum(length):
                break
            payload = buffer[at + HEADER_BYTES : after - 4]
            # `_masked`, without the call; the product holds the checksum twice, so shifting it rotates.
            if ((crc32c(payload) * 0x100000001 >> 15) + 0xA282EAD8) & 0xFFFFFFFF != _checksum(buffer, after - 4)[0]:
                break
            payloads.append(payload)
            offsets.append(base + at)
            at = after
        return Frames(payloads, offsets, []), base + at

    def _fault(self, offset: int) -> tuple[str, str] | None:
        """What is wrong with the record at `offset`; past `stop`, only with its header."""
        self._have(offset, HEADER_BYTES)
        if 0 < self._base + len(self._buffer) - offset < HEADER_BYTES:
            return "truncated", "the file ends inside a record's header"
        length = header_length(self._buffer, offset - self._base)
        if length is None:
            return "corrupt_header", "a record's length does not match its checksum"
        if offset >= self._stop and length < 1 << 32:  # the next block can find this header, and reports it
            return None
        if length > MAX_RECORD_BYTES:
            return "record_too_large", record_too_large(length)
        self._have(offset, length + FRAME_BYTES)
        at = offset - self._base + HEADER_BYTES
        if at + length + 4 > len(self._buffer):
            return "truncated", "the file ends inside a record"
        if _masked(self._buffer[at : at + length]) != _checksum(self._buffer, at + length)[0]:
            return "corrupt_record", "a record does not match its checksum"
        return None

    def _reaches(self, offset: int) -> bool:
        return offset < 1 << 62 and bool(self._read(offset - 1, 1))

    def _damage(self, offset: int) -> Damage | None:
        if not self._fault(offset):
            return None
        self._load(offset)  # storage may have sent bad bytes once
        if not (fault := self._fault(offset)):
            return None
        after = offset + (header_length(self._buffer, offset - self._base) or 0) + FRAME_BYTES
        # A sound header says where the next record starts, unless the file ends before.
        if fault[0] != "corrupt_record" and not (fault[0] == "record_too_large" and self._reaches(after)):
            after = self._search(offset + 1, None)
        return Damage(fault[0], offset, after - offset, fault[1])

    def __iter__(self) -> Iterator[Frames]:
        offset = self._start if self._aligned else self._first_record()
        if offset >= self._stop:
            return
        while True:
            self._have(offset, HEADER_BYTES)
            frames, offset = self._walk(offset)
            self._have(offset, HEADER_BYTES)
            finished = offset >= self._base + len(self._buffer)
            if not finished and (damage := self._damage(offset)):
                frames.damage.append(damage)
                offset += damage.size
            else:
                finished = finished or offset >= self._stop
            if frames.payloads or frames.damage:
                yield frames
            if finished:
                return
