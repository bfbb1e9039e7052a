"""Results of stages, shared by runs and machines through a folder."""

import contextlib
import os
import re
import typing
from collections.abc import Iterator
from typing import Literal, TypeVar

from headrace import storage
from headrace.growth import fingerprint
from headrace.schema import DamagedFileError, Stored

Result = TypeVar("Result", bound=Stored)

# Named here, so that pruning removes nothing else from a folder that may be shared.
Kind = Literal[
    "builtin", "checksums", "chosen", "compile-times", "conversations", "copies", "fit", "replay", "scores",
    "scoring-jobs", "shard-checks", "special-tokens", "surveys", "tokenizer", "tokens", "validation",
    "curation/contaminated", "curation/duplicates", "curation/eval-grams", "curation/filtered", "curation/kept",
    "curation/matches", "curation/rules",
]  # fmt: skip
_ENTRY_NAME = re.compile(f"(?:{'|'.join(typing.get_args(Kind))})/[0-9a-f]{{32}}")
_WATCHERS: list[set[str]] = []


def entries_named_in(text: str) -> set[str]:
    return set(_ENTRY_NAME.findall(text))


@contextlib.contextmanager
def watching_entries() -> Iterator[set[str]]:
    """Collects the name of each entry that this process asks for, on any thread."""
    _WATCHERS.append(names := set[str]())
    try:
        yield names
    finally:
        _WATCHERS[:] = [each for each in _WATCHERS if each is not names]


def is_watched() -> bool:
    return bool(_WATCHERS)


class CacheEntry:
    """A folder for one result and its files. The result is written last, so unfinished work is a miss."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def unused_path(self, stem: str, suffix: str) -> str:
        """For a file that is later read by its stamp: a run that does the same work at once must not replace it."""
        return self.path(f"{stem}-{os.urandom(4).hex()}.{suffix}")

    def load(self, kind: type[Result]) -> Result | None:
        try:
            return kind.load_if_present(self.path("result.json"))
        except DamagedFileError:
            return None

    def save(self, result: Stored) -> None:
        result.save(self.path("result.json"))


class Cache:
    def __init__(self, folder: str | None = None) -> None:
        user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        self.folder = storage.absolute(os.fspath(folder or f"{user_cache}/headrace"))

    def entry(self, kind: Kind, version: int, *inputs: object) -> CacheEntry:
        """`inputs` are the stage's settings and the stamps or hashes of what it reads."""
        name = f"{kind}/{fingerprint(version, *inputs)}"
        for names in _WATCHERS:
            names.add(name)
        return CacheEntry(f"{self.folder}/{name}")

    def entry_names(self) -> list[str]:
        kinds = typing.get_args(Kind)
        found = (f"{kind}/{name}" for kind in kinds for name in storage.list_folder(f"{self.folder}/{kind}").folders)
        return [*filter(_ENTRY_NAME.fullmatch, found)]
