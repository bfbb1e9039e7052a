"""Protobuf's integers. The packed token ids of many records are decoded in a few array operations."""

import itertools
from typing import Any

import numpy as np

# A varint holds 7 bits a byte, lowest first, and all bytes but its last have the top bit set.
_LAST, _BEFORE = np.divmod(np.arange(1 << 16, dtype=np.int32), 1 << 8)
# An id's value by its last byte and the one before, which settles all ids below 16,384.
_BY_LAST_TWO = np.where(_BEFORE >= 0x80, _LAST << 7 | _BEFORE & 0x7F, _LAST)
_LONGEST = 4


def encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + encode_varint(value >> 7)


def decode_varints(packed: list[bytes]) -> list[Any] | None:
    """None unless all are plain, of at most 28 bits."""
    if not all(each and each[-1] < 0x80 for each in packed):
        return None
    padded = b"".join([bytes(_LONGEST), *packed])
    content = np.frombuffer(padded, np.uint8)
    continues = content >= 0x80
    ends = (~continues[_LONGEST:]).nonzero()[0]
    pairs = np.ndarray(len(padded) - _LONGEST, "<u2", padded, _LONGEST - 1, (1,))
    ids = _BY_LAST_TWO.take(np.ascontiguousarray(pairs).take(ends))
    two_before = continues[_LONGEST - 1 : -1] & continues[_LONGEST - 2 : -2]
    if two_before.any():
        longer = two_before.take(ends).nonzero()[0]
        for back in range(2, _LONGEST):
            ids[longer] = ids[longer] << 7 | content[ends[longer] + _LONGEST - back] & 0x7F
            longer = longer[continues[ends[longer] + _LONGEST - back - 1]]
        if len(longer):
            return None
    bounds = [0, *ends.searchsorted([*itertools.accumulate(map(len, packed))]).tolist()]
    return [ids[start:stop] for start, stop in itertools.pairwise(bounds)]
