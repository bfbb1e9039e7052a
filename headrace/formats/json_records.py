"""Columns out of lines of JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydantic_core

from headrace.formats.conversations import MESSAGES, TOO_DEEP, as_field
from headrace.formats.interface import Columns, Damage, Documents, OptionalColumns, unread_mask_fault, unread_masks
from headrace.formats.lines import LINE_ENDS, Line
from headrace.limits import record_too_large

ABSENT = object()
_BLANK = re.compile(rb"(\xef\xbb\xbf)?\s*")  # files joined with `cat` keep each one's byte-order mark
_TYPES = {str: "text", type(None): "empty", dict: "an object", bool: "true or false"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_blank(line: Line) -> bool:
    return line.content is not None and bool(_BLANK.fullmatch(line.content))


def loads(content: bytes | bytearray) -> Any:
    try:
        return pydantic_core.from_json(content, cache_strings="keys")
    except ValueError:  # the slower parser also takes a byte-order mark, a raw tab and text that is not Unicode
        if b"\0" in content:  # a block that a crash has zeroed would join the lines at its ends into one document
            raise ValueError("it holds bytes that are zero") from None
        return json.loads(content.decode("utf-8-sig", "surrogateescape").rstrip("\r\n"), strict=False)


def parse(line: Line) -> dict[str, Any] | Damage:
    if line.content is None:
        return Damage("record_too_large", line.offset, line.size, record_too_large(line.size))
    try:
        row = loads(line.content)
    except (ValueError, RecursionError) as error:
        if not line.content.endswith(LINE_ENDS) and b"{" in line.content:
            return Damage("truncated", line.offset, line.size, "the file is cut off inside this line")
        reason = re.sub(r"( at)?: line 1 (column \d+).*", r" at \2", str(error))
        return Damage("not_json", line.offset, line.size, f"the line is not JSON ({reason})")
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


def text_bytes(text: str) -> bytes:
    """Half a surrogate pair becomes one byte that is not UTF-8, so that it is counted and read as those are."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\udcff", text).encode(errors="surrogateescape")


def _fields(row: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in row.items():
        if isinstance(value, dict) and prefix.count(".") < 4:
            yield from _fields(value, f"{prefix}{key}.")
        else:
            yield text_bytes(f"{prefix}{key}").decode(errors="replace"), type_of(value)


def column_types(row: dict[str, Any]) -> dict[str, str]:
    return dict(_fields(row, ""))


def _optional_values(row: dict[str, Any], line: Line, names: tuple[str, ...]) -> list[Any] | Damage:
    values = (reach(row, name) if "." in name else row.get(name, ABSENT) for name in names)
    try:
        return [
            None if each is ABSENT else text_bytes(each) if isinstance(each, str) else as_field(each) for each in values
        ]
    except RecursionError:
        return Damage("malformed_conversation", line.offset, line.size, TOO_DEEP)


def _values(line: Line, columns: Columns, unread: list[str]) -> list[Any] | Damage:
    """A null is an empty document."""
    if isinstance(row := parse(line), Damage):
        return row
    if isinstance(columns, OptionalColumns):
        return _optional_values(row, line, columns.names)
    for name in unread:
        if type_of(reach(row, name) or None) == "token ids":
            kind, message = unread_mask_fault(name)
            return Damage(kind, line.offset, line.size, message)
    values, wanted = list[Any](), "token ids" if columns.token_ids else "text"
    for name in columns.names:
        value = reach(row, name)
        if value is ABSENT:
            return Damage("missing_column", line.offset, line.size, f"the record has no column {name!r}")
        if (found := type_of(value)) not in (wanted, "empty"):
            message = f"the record's column {name!r} holds {found}, not {wanted}"
            return Damage("wrong_type", line.offset, line.size, message)
        values.append(np.array(value or [], np.int64) if columns.token_ids else text_bytes(value or ""))
    return values


def extract(lines: list[Line], columns: Columns) -> Documents:
    documents, unread = Documents.none_of(columns), unread_masks(columns)
    for line in lines:
        if not is_blank(line):
            documents.add(line.offset, _values(line, columns, unread))
    return documents
