"""Replaces each private value with the placeholder of its kind, such as `[EMAIL]`."""

import collections
import contextlib
import functools
import importlib.metadata
import importlib.util
from collections.abc import Collection
from typing import Any

from headrace.errors import SettingsError, how_to_install
from headrace.formats.conversations import MalformedError, as_document, is_structure, structure_of
from headrace.privacy.finding import FINDERS, Kind, Text

Counts = collections.Counter[str]

_VERSION = 2  # raised when the same text is redacted in another way
LIBRARIES: dict[Kind, str] = {"card": "stdnum", "iban": "stdnum", "phone": "phonenumbers"}  # of the extra `redact`


@functools.cache
def require_libraries(kinds: tuple[Kind, ...]) -> None:
    if lacking := [kind for kind in kinds if kind in LIBRARIES and not importlib.util.find_spec(LIBRARIES[kind])]:
        raise SettingsError(f"redact={','.join(lacking)} checks numbers with a library. {how_to_install('redact')}")


@functools.cache
def versions(kinds: tuple[Kind, ...]) -> list[object]:
    """For cache keys. Numbering plans change, and the library with them."""
    require_libraries(kinds)
    return [kinds, _VERSION, *([importlib.metadata.version("phonenumberslite")] if "phone" in kinds else [])]


def places_in(content: bytes, kinds: Collection[Kind]) -> list[tuple[int, int, Kind]]:
    """In order. Values that overlap make one place."""
    text, ranked = Text(content), tuple(kind for kind in FINDERS if kind in kinds)
    require_libraries(ranked)
    found = sorted((*place, rank) for rank, kind in enumerate(ranked) for place in FINDERS[kind](text))
    merged: list[tuple[int, int, int]] = []
    for start, stop, rank in found:
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1]), min(rank, merged[-1][2])
        else:
            merged.append((start, stop, rank))
    return [(start, stop, ranked[rank]) for start, stop, rank in merged]


def _of_text(content: bytes, kinds: Collection[Kind], counts: Counts, lead: int = 0) -> bytes:
    """The first `lead` bytes only say what follows, and are left out."""
    parts, done = [], lead
    for start, stop, kind in places_in(content, kinds):
        if stop > lead:
            parts += [content[done:start], f"[{kind.upper()}]".encode()]
            counts[kind] += 1
            done = stop
    return b"".join([*parts, content[done:]])


def _of_value(value: Any, name: str, kinds: Collection[Kind], counts: Counts) -> Any:
    """In a tool call, only its name may tell that a value is a password."""
    if isinstance(value, dict):
        return {_of_value(key, "", kinds, counts): _of_value(each, key, kinds, counts) for key, each in value.items()}
    if isinstance(value, list):
        return [_of_value(each, name, kinds, counts) for each in value]
    if not isinstance(value, str | int):
        return value
    lead, before = f'{name}: "'.encode(errors="replace"), counts.total()
    text = _of_text(lead + f'{value}"'.encode(errors="replace"), kinds, counts, len(lead))
    return value if counts.total() == before else text.removesuffix(b'"').decode(errors="replace")


def redacted(document: bytes, kinds: Collection[Kind], counts: Counts) -> bytes:
    """Text, or a conversation with all its parts. It adds to `counts`."""
    if is_structure(document):
        with contextlib.suppress(MalformedError):  # a text may have the mark too
            before = counts.total()
            structure = _of_value(structure_of(document), "", kinds, counts)
            return document if counts.total() == before else as_document(structure)
    return _of_text(document, kinds, counts)
