"""Results of stages, shared by runs and machines through a folder."""

import os
from typing import TypeVar

from headrace import storage
from headrace.growth import fingerprint
from headrace.schema import DamagedFileError, Stored

Result = TypeVar("Result", bound=Stored)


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

    def entry(self, stage: str, version: int, *inputs: object) -> CacheEntry:
        """`inputs` are the stage's settings and the stamps or hashes of what it reads."""
        return CacheEntry(f"{self.folder}/{stage}/{fingerprint(version, *inputs)}")
