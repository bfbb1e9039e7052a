"""Best-fit-decreasing packing."""

import bisect
from typing import Any

import numpy as np


def pack(lengths: Any, row_length: int) -> list[list[int]]:
    """Rows of indexes into `lengths`. Longest first, each goes to the fullest row that still has room."""
    rows: list[list[int]] = []
    free: list[int] = []  # the distinct amounts of room that rows have, ascending
    rows_by_room: dict[int, list[list[int]]] = {}
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect.bisect_left(free, length)
        if at == len(free):
            row, room = [index], row_length
            rows.append(row)
        else:
            room = free[at]
            row = rows_by_room[room].pop()
            row.append(index)
            if not rows_by_room[room]:
                del free[at], rows_by_room[room]
        if room := room - length:
            if room not in rows_by_room:
                bisect.insort(free, room)
                rows_by_room[room] = []
            rows_by_room[room].append(row)
    return rows
