"""The lines of a file, from any range of its bytes, and columns out of lines of JSON.

A line ends at LF, CR LF or CR, and belongs where it starts.
"""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pydantic_core

from headrace.formats.conversations import MESSAGES, TOO_DEEP, as_field
from headrace.formats.frames import CHUNK_BYTES, MARGIN_BYTES
from headrace.formats.interface import Columns, Damage, Documents, OptionalColumns, unread_mask_fault, unread_masks
from headrace.limits import MAX_RECORD_BYTES, record_too_large
from headrace.storage import ReadRange

LINE_ENDS = (b"\n", b"\r")
ABSENT = object()
_BLANK = re.compile(rb"(\xef\xbb\xbf)?\s*")  # files joined with `cat` keep each one's byte-order mark
_TYPES = {str: "text", type(None): "empty", dict: "an object", bool: "true or false"}
# The parser's words, and what a person needs to hear instead.
_FAULTS = {
    " at line 2 ": "it ends too early",
    "invalid unicode code point": "it is not UTF-8; `headrace convert --encoding` reads other encodings",
    "control character": "a string is not closed, or holds a raw tab or another control character",
    "recursion limit": TOO_DEEP,
    "surrogate": "a string holds half a surrogate pair",
    "end of hex escape": "a string holds half a surrogate pair",
}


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
        more = _with_whole_end(read, offset + size, more[:end])
        size += len(more)
        if size <= MAX_RECORD_BYTES:
            content += more
        if end:
            break
    return Line(offset, size, content if size <= MAX_RECORD_BYTES else None)


def scan_lines(read: ReadRange, start: int, stop: int, *, aligned: bool, chunk: int) -> Iterator[list[Line]]:
    """The lines that start in [start, stop), a chunk at a time. `aligned` says that one starts at `start`."""
    at = start if aligned else start - 1
    while at < stop:
        size = min(stop - at, chunk) + MARGIN_BYTES
        buffer = _with_whole_end(read, at, read(at, size))
        if not buffer:
            return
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
    numbers = {}
    number = 1
    at, last = 0, b""  # how far it has read, and the byte before
    for offset in sorted(set(offsets)):
        while at < offset and (content := read(at, min(offset - at, 8 * CHUNK_BYTES))):
            number += content.count(b"\n") + content.count(b"\r") - (last + content).count(b"\r\n")
            at, last = at + len(content), content[-1:]
        numbers[offset] = number
    return numbers


def is_blank(line: Line) -> bool:
    return line.content is not None and bool(_BLANK.fullmatch(line.content))


def loads(content: bytes | bytearray) -> Any:
    if content.startswith(codecs.BOM_UTF8):
        content = content[len(codecs.BOM_UTF8) :]
    return pydantic_core.from_json(content, cache_strings="keys")


def parse(line: Line) -> dict[str, Any] | Damage:
    if line.content is None:
        return Damage("record_too_large", line.offset, line.size, record_too_large(line.size))
    try:
        row = loads(line.content)
    except ValueError as error:
        said = str(error)
        if said.startswith("EOF") and not line.content.endswith(LINE_ENDS):
            return Damage("truncated", line.offset, line.size, "the file is cut off inside this line")
        fault = next((fault for words, fault in _FAULTS.items() if words in said), said.replace("line 1 ", ""))
        return Damage("not_json", line.offset, line.size, f"the line is not JSON ({fault})")
    if not isinstance(row, dict):
        return Damage("not_json", line.offset, line.size, "the line is not a JSON object")
    return row


def reach(row: Any, name: str) -> Any:
    """The value of a key, or of a nested one that a dotted name leads to; else `ABSENT`."""
    if not isinstance(row, dict):
        return None if row is None else ABSENT
    if name in row:
        return row[name]
    nested = (reach(value, name[len(key) + 1 :]) for key, value in row.items() if name.startswith(f"{key}."))
    return next((value for value in nested if value is not ABSENT), ABSENT)


def type_of(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        return MESSAGES
    if isinstance(value, list):
        are_whole = {*map(type, value)} <= {int, bool} and max(map(abs, value), default=0) < 1 << 63
        return "token ids" if are_whole else "a list"
    return _TYPES.get(type(value), "a number")


def column_types(row: dict[str, Any], prefix: str = "") -> dict[str, str]:
    types: dict[str, str] = {}
    for key, value in row.items():
        if isinstance(value, dict) and prefix.count(".") < 4:
            types |= column_types(value, f"{prefix}{key}.")
        else:
            types[f"{prefix}{key}"] = type_of(value)
    return types


def _optional_values(row: dict[str, Any], names: tuple[str, ...]) -> list[bytes | None]:
    values = (reach(row, name) if "." in name else row.get(name, ABSENT) for name in names)
    return [None if each is ABSENT else each.encode() if isinstance(each, str) else as_field(each) for each in values]


def _values(line: Line, columns: Columns, unread: list[str]) -> list[Any] | Damage:
    """A null is an empty document."""
    row = parse(line)
    if isinstance(row, Damage):
        return row
    if isinstance(columns, OptionalColumns):
        return _optional_values(row, columns.names)
    for name in unread:
        if type_of(reach(row, name) or None) == "token ids":
            kind, message = unread_mask_fault(name)
            return Damage(kind, line.offset, line.size, message)
    wanted = "token ids" if columns.token_ids else "text"
    values: list[Any] = []
    for name in columns.names:
        value = reach(row, name)
        if value is ABSENT:
            return Damage("missing_column", line.offset, line.size, f"the record has no column {name!r}")
        found = type_of(value)
        if found not in (wanted, "empty"):
            message = f"the record's column {name!r} holds {found}, not {wanted}"
            return Damage("wrong_type", line.offset, line.size, message)
        values.append(np.array(value or [], np.int64) if columns.token_ids else (value or "").encode())
    return values


def extract(lines: list[Line], columns: Columns) -> Documents:
    documents, unread = Documents.none_of(columns), unread_masks(columns)
    for line in lines:
        if not is_blank(line):
            documents.add(line.offset, _values(line, columns, unread))
    return documents
