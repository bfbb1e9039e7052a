"""The lines of a file, from any range of its bytes. A line ends at LF, CR LF or CR, and belongs where it starts."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from headrace.formats.frames import CHUNK_BYTES, MARGIN_BYTES
from headrace.limits import MAX_RECORD_BYTES
from headrace.storage import ReadRange

LINE_ENDS = (b"\n", b"\r")


class Line(NamedTuple):
    offset: int
    size: int
    content: bytes | bytearray | None  # with its end; None if it is over the limit


def _with_whole_end(read: ReadRange, offset: int, content: bytes) -> bytes:
    """CR LF is one line end, wherever a read has stopped."""
    return content + b"\n" if content.endswith(b"\r") and read(offset + len(content), 1) == b"\n" else content


def _long_line(read: ReadRange, offset: int, start: bytes) -> Line:
    content, size = bytearray(start), len(start)
    while more := read(offset + size, CHUNK_BYTES):
        end = min(filter(None, (more.find(each) + 1 for each in LINE_ENDS)), default=None)
        size += len(more := _with_whole_end(read, offset + size, more[:end]))
        if size <= MAX_RECORD_BYTES:
            content += more
        if end:
            break
    return Line(offset, size, content if size <= MAX_RECORD_BYTES else None)


def scan_lines(read: ReadRange, start: int, stop: int, *, aligned: bool, chunk: int) -> Iterator[list[Line]]:
    """The lines that start in [start, stop), a chunk at a time. `aligned` says that one starts at `start`."""
    at = start if aligned else start - 1
    while at < stop and (buffer := read(at, size := min(stop - at, chunk) + MARGIN_BYTES)):
        buffer = _with_whole_end(read, at, buffer)
        # Searching is far faster than splitting, which counts inside a very long line.
        contents = buffer.splitlines(keepends=True) if any(end in buffer for end in LINE_ENDS) else [buffer]
        offsets = itertools.accumulate(map(len, contents), initial=at)
        lines = [Line(offset, len(content), content) for offset, content in zip(offsets, contents, strict=False)]
        goes_on = len(buffer) == size and not buffer.endswith(LINE_ENDS)
        if goes_on and len(lines) > 1:
            lines, goes_on = lines[:-1], False
        elif goes_on and aligned:
            lines, goes_on = [_long_line(read, at, buffer)], False
        at = lines[-1].offset + lines[-1].size
        yield [line for line in (lines if aligned else lines[1:]) if line.offset < stop]
        aligned = not goes_on


def line_numbers(read: ReadRange, offsets: Iterable[int]) -> dict[int, int]:
    """From 1, as an editor counts them. It reads all that comes before, so only faults get a number."""
    numbers, number, at, last = {}, 1, 0, b""
    for offset in sorted(set(offsets)):
        while at < offset and (content := read(at, min(offset - at, 8 * CHUNK_BYTES))):
            number += content.count(b"\n") + content.count(b"\r") - (last + content).count(b"\r\n")
            at, last = at + len(content), content[-1:]
        numbers[offset] = number
    return numbers
