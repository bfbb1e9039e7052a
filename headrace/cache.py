"""Results of stages, shared by runs and machines through a folder.

On disk, each file of an entry has a checksum for every block, so checking costs only what is read anyway. A file that
fails is removed, which makes its entry a miss. A bucket keeps checksums of its own.
"""

import contextlib
import os
import re
import typing
import urllib.parse
from collections.abc import Iterator
from typing import Literal, TypeVar

import google_crc32c

from headrace import storage
from headrace.errors import DataError, HeadraceError
from headrace.schema import DamagedFileError, Stored, fingerprint
from headrace.storage import File, ReadRange

Result = TypeVar("Result", bound=Stored)

# Named here, so that pruning removes nothing else from a folder that may be shared.
Kind = Literal[
    "builtin", "checksums", "chosen", "compile-times", "conversations", "copies", "document-folders", "documents",
    "fit", "replay", "scores", "scoring-jobs", "shard-checks", "special-tokens", "surveys", "tokenizer", "tokens",
    "validation",
    "curation/contaminated", "curation/duplicates", "curation/eval-grams", "curation/filtered", "curation/kept",
    "curation/matches", "curation/rules",
]  # fmt: skip
_ENTRY_NAME = re.compile(f"(?:{'|'.join(typing.get_args(Kind))})/[0-9a-f]{{32}}")
_IN_ENTRY = re.compile(f"(?P<folder>.*/{_ENTRY_NAME.pattern})/(?P<name>.+)", re.DOTALL)
_WATCHERS: list[set[str]] = []

_RESULT = "result.json"
_BLOCK_BYTES, _CHECKSUM_BYTES = 16 << 10, 4


class DamagedCacheError(HeadraceError):
    """No `DataError`, since the user's data is not at fault."""


def entries_named_in(text: str) -> set[str]:
    return set(_ENTRY_NAME.findall(text))


@contextlib.contextmanager
def watching_entries() -> Iterator[set[str]]:
    """Collects the name of each entry that this process asks for, on any thread."""
    names = set[str]()
    _WATCHERS.append(names)
    try:
        yield names
    finally:
        _WATCHERS[:] = [each for each in _WATCHERS if each is not names]


def is_watched() -> bool:
    return bool(_WATCHERS)


def _checksums_of(content: bytes) -> bytes:
    blocks = (content[start : start + _BLOCK_BYTES] for start in range(0, len(content), _BLOCK_BYTES))
    return b"".join(google_crc32c.value(block).to_bytes(_CHECKSUM_BYTES) for block in blocks)


def _checksums_of_file(path: str) -> bytes:
    with open(path, "rb") as file:
        return b"".join(map(_checksums_of, iter(lambda: file.read(64 * _BLOCK_BYTES), b"")))


def _checksums_path(path: str) -> str | None:
    """None for a file that is not in a cache on disk."""
    match = _IN_ENTRY.fullmatch(path) if storage.is_local(path) else None
    return f"{match['folder']}/.{urllib.parse.quote(match['name'], safe='')}.crc" if match else None


def _discarded(path: str) -> DamagedCacheError:
    storage.remove(path)
    return DamagedCacheError(
        f"{path} in the cache was damaged, and has been removed. Run the same command again, and it is made anew."
    )


def verified(path: str) -> str:
    """For a file that is about to be read whole. Gives the path back, unless it is a damaged file of the cache."""
    checksums = _checksums_path(path)
    if checksums and storage.stat(checksums) and storage.read(checksums) != _checksums_of_file(path):
        raise _discarded(path)
    return path


def verifying_reader(file: File) -> ReadRange:
    """`storage.range_reader`, which for a file of the cache also verifies the blocks that it reads."""
    read = storage.range_reader(file)
    checksums = _checksums_path(file.path)
    if not checksums:
        return read

    def read_verified(offset: int, size: int) -> bytes:
        first, skipped = divmod(offset, _BLOCK_BYTES)
        try:
            content = read(offset - skipped, -(-(skipped + size) // _BLOCK_BYTES) * _BLOCK_BYTES)
        except DataError as error:  # another reader may have found the damage first
            raise DamagedCacheError(str(error)) from error
        found = _checksums_of(content)
        stored = storage.read_from(checksums, first * _CHECKSUM_BYTES, len(found)) if found else b""
        if stored and stored != found:  # an earlier release stored none
            raise _discarded(file.path)
        return content[skipped : skipped + size]

    return read_verified


def _checksummed_files(folder: str) -> Iterator[tuple[str, str]]:
    """Of an entry on disk: the path of each file but the result, and of its checksums."""
    for file in storage.list_folder(folder).files:
        match = re.fullmatch(r"\.(.+)\.crc", file.name)
        if match and match[1] != _RESULT:
            yield f"{folder}/{urllib.parse.unquote(match[1])}", file.path


def _is_sound(path: str, checksums: str) -> bool:
    """Reads a file only if its change time, which no program can set back, says that something has touched it."""
    try:
        if os.stat(path).st_ctime_ns >= os.stat(checksums).st_mtime_ns:
            verified(path)
            with contextlib.suppress(OSError):  # the cache may be another user's
                os.utime(checksums)
    except (FileNotFoundError, DamagedCacheError):
        return False
    return True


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
            content = storage.read(self.path(_RESULT))
            return kind.parse(content, self.path(_RESULT)) if self._is_intact(content) else None
        except (FileNotFoundError, DamagedFileError):
            return None

    def _is_intact(self, result: bytes) -> bool:
        """With the other entries whose files the result names."""
        checksums = _checksums_path(self.path(_RESULT))
        if not checksums:
            return True
        if not storage.stat(checksums):
            return self._takes_over(result, checksums)
        if storage.read(checksums) != _checksums_of(result):
            return False
        return all(_is_sound(*each) for folder in self._folders_of(result) for each in _checksummed_files(folder))

    def _folders_of(self, result: bytes) -> set[str]:
        cache = re.sub(f"/{_ENTRY_NAME.pattern}$", "", self.folder)
        return {self.folder, *(f"{cache}/{name}" for name in entries_named_in(result.decode(errors="replace")))}

    def _takes_over(self, result: bytes, checksums: str) -> bool:
        """An entry of an earlier release gets checksums, unless a file of it has been touched since it was made."""
        entries = [*map(CacheEntry, self._folders_of(result))]
        made_at = os.stat(self.path(_RESULT)).st_ctime_ns
        files = (file for each in entries for file in storage.files_under(each.folder))
        unchecked = (file.path for file in files if not file.name.startswith(".") and file.name != _RESULT)
        if any(os.stat(path).st_ctime_ns > made_at for path in unchecked):
            return False
        with contextlib.suppress(OSError):  # the cache may be another user's
            for each in entries:
                each._write_checksums()
            storage.write(checksums, _checksums_of(result))
        return True

    def save(self, result: Stored) -> None:
        content = result.model_dump_json(indent=1).encode()
        if checksums := _checksums_path(self.path(_RESULT)):
            self._write_checksums()
            storage.write(checksums, _checksums_of(content))
        storage.write(self.path(_RESULT), content)

    def _write_checksums(self) -> None:
        for path, its_checksums in _checksummed_files(self.folder):
            if not storage.stat(path):
                storage.remove(its_checksums)
        for file in storage.files_under(self.folder):
            checksums = _checksums_path(file.path)
            is_hidden = "/." in file.path.removeprefix(self.folder)  # checksums, and what is still being written
            if not checksums or is_hidden or file.name == _RESULT:
                continue
            earlier = storage.stat(checksums)
            if not earlier or storage.written_at(earlier) <= storage.written_at(file):
                storage.write(checksums, _checksums_of_file(file.path))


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
