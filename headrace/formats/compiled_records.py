"""Takes columns out of a buffer of TFRecords in compiled loops, with no Python object for a record.

The loops take only what is sound and written the usual way, and stop at the first record that is not. What that
record means is left to `frames` and protobuf, so the two paths cannot judge it differently.
"""

from typing import Any

import numpy as np

from headrace.formats.frames import FRAME_BYTES, HEADER_BYTES
from headrace.formats.interface import MIN_BLOCK_BYTES, Columns, Documents, Integers, Mask, Packed, unread_masks
from headrace.formats.intrinsics import compiled, crc32c, load_8, load_32, load_64

# Protobuf's tags for fields 1, 2 and 3 with a length.
_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A
_HIGH_BITS = int(np.uint64(0x8080808080808080).astype(np.int64))


@compiled
def _is_checked(buffer: Integers, start: int, stop: int) -> bool:
    """Whether the four bytes at `stop` are the masked checksum of those before."""
    crc = crc32c(buffer, start, stop)
    return bool((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF == load_32(buffer, stop))


@compiled
def _holds_header(buffer: Integers, start: int, stop: int) -> bool:
    for at in range(start, stop - HEADER_BYTES + 1):
        if load_32(buffer, at + 4) == 0 and _is_checked(buffer, at, at + 8):
            return True
    return False


@compiled
def _walk_frames(buffer: Integers, base: int, stop: int, edges: Integers) -> int:
    """Fills in where each sound record starts, and where the last one ends. `base` is the buffer's offset."""
    count = at = 0
    while at < stop and at + FRAME_BYTES <= len(buffer):
        length = load_64(buffer, at)
        if not 0 <= length <= len(buffer) - at - FRAME_BYTES or not _is_checked(buffer, at, at + 8):
            break
        start, next_block = at + HEADER_BYTES, at + MIN_BLOCK_BYTES - (base + at) % MIN_BLOCK_BYTES
        end = start + length
        if not _is_checked(buffer, start, end) or _holds_header(buffer, max(start, next_block), end):
            break
        count, at = count + 1, end + 4
        edges[count] = at
    return count


@compiled
def _character_size(buffer: Integers, at: int, stop: int) -> int:
    """Of one that is not ASCII; 0 if the bytes there are no UTF-8."""
    lead = load_8(buffer, at)
    size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    if lead < 0xC2 or lead > 0xF4 or at + size > stop:
        return 0
    # The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
    low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
    high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
    for later in range(at + 1, at + size):
        byte = load_8(buffer, later)
        if byte < low or byte > high:
            return 0
        low, high = 0x80, 0xBF
    return size


@compiled
def _is_utf8(buffer: Integers, at: int, stop: int) -> bool:
    while at < stop:
        while at + 16 <= stop and (load_64(buffer, at) | load_64(buffer, at + 8)) & _HIGH_BITS == 0:
            at += 16
        near = min(at + 16, stop)
        while at < near:
            size = 1 if load_8(buffer, at) < 0x80 else _character_size(buffer, at, stop)
            if size == 0:
                return False
            at += size
    return True


@compiled
def _field(buffer: Integers, at: int, stop: int, tag: int) -> tuple[int, int]:
    """The range of the content, if a field with this tag stands at `at` and ends by `stop`. Else -1 twice."""
    if 0 <= at < stop and load_8(buffer, at) == tag:
        length = 0
        for place in range(min(4, stop - at - 1)):
            byte = load_8(buffer, at + 1 + place)
            length |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                start = at + place + 2
                return (start, start + length) if start + length <= stop else (-1, -1)
    return -1, -1


@compiled
def _only_field(buffer: Integers, at: int, stop: int, tag: int) -> int:
    """Where its content starts, if the field fills the range. Else -1."""
    start, end = _field(buffer, at, stop, tag)
    return start if end == stop else -1


@compiled
def _is_name(buffer: Integers, start: int, stop: int, name: Integers) -> bool:
    if stop - start != len(name):
        return False
    for at in range(len(name)):  # noqa: SIM110
        if load_8(buffer, start + at) != load_8(name, at):
            return False
    return True


@compiled
def _feature(buffer: Integers, at: int, stop: int, name: Integers) -> tuple[int, int]:
    """The range of an Example's feature. Of two with one name the last counts, as in protobuf."""
    found, at = (-1, -1), _only_field(buffer, at, stop, _FIRST)
    while at != stop:
        entry, at = _field(buffer, at, stop, _FIRST)
        key, key_end = _field(buffer, entry, at, _FIRST)
        value = _only_field(buffer, key_end, at, _SECOND)
        if value < 0 or not _is_utf8(buffer, key, key_end):
            return -1, -1
        if _is_name(buffer, key, key_end, name):
            found = value, at
    return found


@compiled
def _find_values(buffer: Integers, edges: Integers, name: Integers, kind: int, bounds: Integers) -> int:
    """Fills in the range of each record's one text, or of its packed ids."""
    for record in range(len(edges) - 1):
        start, stop = _feature(buffer, edges[record] + HEADER_BYTES, edges[record + 1] - 4, name)
        start = _only_field(buffer, _only_field(buffer, start, stop, kind), stop, _FIRST)
        if start < 0:
            return record
        bounds[record, 0], bounds[record, 1] = start, stop
    return len(edges) - 1


@compiled
def _decode_ids(buffer: Integers, bounds: Integers, ids: Integers) -> int:
    """Turns each range of varints into a range of `ids`."""
    filled = 0
    for record in range(len(bounds)):
        first, value, shift = filled, 0, 0
        for at in range(bounds[record, 0], bounds[record, 1]):
            byte = load_8(buffer, at)
            ids[filled] = value = value | (byte & 0x7F) << shift
            goes_on = byte >> 7  # arithmetic, since a branch on it would often be mispredicted
            filled, value, shift = filled + 1 - goes_on, value * goes_on, (shift + 7) * goes_on
            if shift > 56:
                return record
        if shift:
            return record
        bounds[record, 0], bounds[record, 1] = first, filled
    return len(bounds)


@compiled
def _mark_not_utf8(buffer: Integers, bounds: Integers, marks: Mask) -> None:
    for record in range(len(bounds)):
        marks[record] = not _is_utf8(buffer, bounds[record, 0], bounds[record, 1])


def not_utf8(texts: Packed) -> list[int]:
    marks = np.empty(len(texts), bool)
    _mark_not_utf8(texts.values, texts.bounds, marks)
    return list(np.flatnonzero(marks).tolist())


def take_records(content: bytes, base: int, stop: int, columns: Columns) -> tuple[Documents, int]:
    """The first records of `content`, which was read at the offset `base`, and the offset after them.
    None starts at `stop` or later."""
    buffer, edges = np.frombuffer(content, np.uint8), np.empty(len(content) // FRAME_BYTES + 1, np.int64)
    edges[0] = 0
    count, found = _walk_frames(buffer, base, stop - base, edges), []
    if any(name.encode() in content for name in unread_masks(columns)):
        count = 0  # the general reader tells which records have it
    for name in columns.names:
        values, bounds, key = buffer, np.empty((count, 2), np.int64), np.frombuffer(name.encode(), np.uint8)
        count = _find_values(buffer, edges[: count + 1], key, _THIRD if columns.token_ids else _FIRST, bounds)
        if columns.token_ids:
            values = np.empty(len(content), np.int64)
            count = _decode_ids(buffer, bounds[:count], values)
        found.append((values, bounds))
    packed: list[Any] = [Packed(values, bounds[:count]) for values, bounds in found]
    positions: Any = edges[:count] + base
    return Documents(packed, positions, []), base + int(edges[count])
