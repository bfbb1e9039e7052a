"""Lines and paragraphs of decoded text, as arrays of [line, (start, stop)]. Each recipe cuts them its own way."""

from typing import Any

import numpy as np

from headrace.curation.characters import CODE, LINE_BREAK, MIXER, SPACE
from headrace.formats.machine import compiled, compiled_without_arrays

NEWLINE, _RETURN = 10, 13


@compiled
def find_breaks(text: Any) -> Any:
    """The places of line breaks of every kind."""
    places, count = np.empty(len(text) + 1, np.int64), 0
    for start in range(0, len(text), 32):
        block, kinds = text[start : start + 32], 0
        for at in range(len(block)):  # the processor does many of these at once
            kinds |= block[at]
        for at in range(len(block) if kinds & LINE_BREAK else 0):
            places[count] = start + at
            count += block[at] & LINE_BREAK != 0
    return places[:count]


@compiled
def all_lines(text: Any, breaks: Any) -> Any:
    """As `str.splitlines` gives them."""
    lines, count, start = np.empty((len(breaks) + 1, 2), np.int64), 0, 0
    for at in breaks:
        if not (at and text[at] & CODE == NEWLINE and text[at - 1] & CODE == _RETURN):
            lines[count, 0], lines[count, 1] = start, at
            count += 1
        start = at + 1
    lines[count, 0], lines[count, 1] = start, len(text)
    return lines[: count + (start < len(text))]


@compiled
def parts_between(text: Any, breaks: Any, start: int, stop: int, newlines: int) -> Any:
    """What lies between runs of at least so many newlines."""
    parts, count, run_end = np.empty((len(breaks) + 1, 2), np.int64), 0, start
    for at in breaks:
        if at < run_end or at >= stop:
            continue
        run_end = at
        while run_end < stop and text[run_end] & CODE == NEWLINE:
            run_end += 1
        if run_end - at >= newlines:
            parts[count, 0], parts[count, 1] = start, at
            count, start = count + 1, run_end
    parts[count, 0], parts[count, 1] = start, stop
    return parts[: count + 1]


@compiled_without_arrays
def stripped(text: Any, start: int, stop: int) -> tuple[int, int]:
    while start < stop and text[start] & SPACE:
        start += 1
    while start < stop and text[stop - 1] & SPACE:
        stop -= 1
    return start, stop


@compiled
def slots_for(count: int) -> int:
    """The size of a hash table that stays under half full."""
    size = 16
    while size < 2 * count:
        size *= 2
    return size


@compiled
def count_repeats(text: Any, parts: Any) -> tuple[int, int]:
    """How many parts are the same as an earlier one, and their characters."""
    if len(parts) < 2:
        return 0, 0
    table = np.full(slots_for(len(parts)), -1, np.int64)
    repeats = characters = 0
    for part in range(len(parts)):
        content = text[parts[part, 0] : parts[part, 1]]
        total = weighted = 0
        for character in content:
            total += character
            weighted += total
        slot = (total * MIXER ^ weighted) * MIXER >> 36 & len(table) - 1
        while table[slot] >= 0 and not _are_equal(content, text[parts[table[slot], 0] : parts[table[slot], 1]]):
            slot = slot + 1 & len(table) - 1
        if table[slot] >= 0:
            repeats, characters = repeats + 1, characters + len(content)
        else:
            table[slot] = part
    return repeats, characters


@compiled_without_arrays
def _are_equal(first: Any, second: Any) -> bool:
    at = 0
    while at < len(first) == len(second) and first[at] == second[at]:
        at += 1
    return bool(at == len(first) == len(second))
