"""A user's own filters and maps on documents."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from headrace.errors import HeadraceError, SettingsError
from headrace.formats.conversations import as_document, holds_messages, is_structure, structure_of
from headrace.formats.interface import Columns, Documents
from headrace.formats.json_records import text_bytes


class DocumentFunction(NamedTuple):
    kind: Literal["filter", "map"]
    function: Callable[[Any], Any]


def _text_or_messages(document: bytes) -> Any:
    if holds_messages(document) and isinstance(held := structure_of(document), dict):
        return held["messages"]
    return structure_of(document) if is_structure(document) else document.decode(errors="replace")


def _shown(values: Sequence[Any], columns: Columns) -> Any:
    """Copies, so that a function which changes its argument cannot change a later epoch."""
    shown = [np.array(value) if columns.token_ids else _text_or_messages(value) for value in values]
    return shown[0] if len(shown) == 1 else dict(zip(columns.names, shown, strict=True))


def _stored_value(value: Any, before: Any, token_ids: bool) -> Any:
    if not token_ids and isinstance(value, str):
        return text_bytes(value)
    if not token_ids and isinstance(value, list) and all(isinstance(each, dict) for each in value):
        held = structure_of(before) if holds_messages(before) else None  # its tools stay with it
        return as_document(held | {"messages": value} if isinstance(held, dict) else value)
    if not token_ids and isinstance(value, dict) and value.keys() == {"prompt", "completion"}:
        return as_document(value)
    ids = np.asarray(value)
    if token_ids and ids.ndim == 1 and (ids.dtype.kind in "iu" or not len(ids)):
        return ids.astype(np.int64)
    wanted = "token ids" if token_ids else "a string"
    raise SettingsError(
        f"The function of with_map gave {value!r:.60}, not {wanted}. To drop documents, use with_filter."
    )


def _stored(document: Any, before: list[Any], columns: Columns) -> list[Any]:
    if len(columns.names) == 1:
        return [_stored_value(document, before[0], columns.token_ids)]
    if not isinstance(document, dict) or not document.keys() >= {*columns.names}:
        raise SettingsError(
            f"The function of with_map gave {document!r:.60}, not a dictionary of {list(columns.names)}."
        )
    return [
        _stored_value(document[name], was, columns.token_ids) for name, was in zip(columns.names, before, strict=True)
    ]


def _passed_through(functions: Sequence[DocumentFunction], values: list[Any], columns: Columns) -> list[Any] | None:
    for kind, function in functions:
        try:
            result = function(_shown(values, columns))
        except StopIteration as error:  # it would pass for the end of the data
            raise HeadraceError(f"The function of with_{kind} raised StopIteration.") from error
        if kind == "map":
            values = _stored(result, values, columns)
        elif not result:
            return None
    return values


def apply_functions(functions: Sequence[DocumentFunction], part: Documents, columns: Columns) -> Documents:
    kept = Documents([[] for _ in columns.names], [], part.damage, part.path, part.withheld)
    for position, *values in zip(part.positions, *part.columns, strict=True):
        try:
            if (record := _passed_through(functions, values, columns)) is not None:
                kept.add(position, record)
        except Exception as error:
            error.add_note(f"On the document of {part.path} at offset {position}.")
            raise
    return kept
