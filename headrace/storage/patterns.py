"""Finds the files that a glob pattern names, with one listing for each folder that it passes."""

import fnmatch
import os
import pathlib
import re
from collections.abc import Callable, Iterator

from headrace import storage
from headrace.errors import DataError
from headrace.parallel import map_in_threads
from headrace.storage import File, Listing
from headrace.storage.backend import BROKEN_LINK

ListFolder = Callable[[str], Listing]

_WILDCARD = re.compile(r"[*?\[]")
# Snapshots and unfinished output, which wildcards stay out of.
_SCRATCH_FOLDER = re.compile(
    r"\..*|_(temporary|te?mp|staging|spark_metadata|delta_log|SUCCESS)([._-].*)?|__(MACOSX|pycache__|magic.*)"
    r"|(beam-temp|temp-beam)-.*|.*\.incomplete\w*|incomplete\..*"
)


def name_matches(name: str, pattern: str) -> bool:
    # Equality first, so that a file or folder really called `data[1]` is found.
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _not_mounted(link: str) -> DataError:
    return DataError(
        f"{link} is a link to {os.readlink(link)}, which is empty or not there, so its data would be left out. "
        "Mount it, or remove the link."
    )


def _links_in(folder: str) -> int:
    return sum(each.is_symlink() for each in (pathlib.Path(folder), *pathlib.Path(folder).parents))


def _once_each(files: list[File]) -> list[File]:
    """Of a folder that links lead to as well, only the files under its own name."""
    folders = sorted({os.path.dirname(file.path) for file in files})
    if len(folders) < 2 or not storage.is_local(folders[0]):
        return files
    by_place: dict[str, str] = {}
    for folder in sorted(folders, key=_links_in):
        by_place.setdefault(os.path.realpath(folder), folder)
    kept = {*by_place.values()}
    return [file for file in files if os.path.dirname(file.path) in kept]


class _Walk:
    def __init__(self) -> None:
        self.files: dict[str, File] = {}
        self.folders: list[str] = []

    def _may_follow(self, path: str) -> bool:
        if not storage.is_local(path) or not os.path.islink(path):
            return True
        if not os.listdir(path):
            raise _not_mounted(path)
        return not f"{os.path.realpath(os.path.dirname(path))}/".startswith(f"{os.path.realpath(path)}/")  # a circle

    def _descend(self, folder: str, here: Listing, parts: list[str]) -> None:
        part, rest = parts[0], parts[1:]
        for file in here.files:
            if file.stamp == BROKEN_LINK and name_matches(file.name, part) and not file.name.startswith("."):
                raise _not_mounted(file.path)
        for name in [part] if part in here.folders else fnmatch.filter(here.folders, part):
            if _SCRATCH_FOLDER.fullmatch(name) and name[0] != part[0]:
                self.folders.append(f"{folder}/{name}")
            elif self._may_follow(f"{folder}/{name}"):
                self.walk(f"{folder}/{name}", parts if part == "**" else rest)

    def walk(self, folder: str, parts: list[str], here: Listing | None = None) -> None:
        while len(parts) > 1 and not _WILDCARD.search(parts[0]):
            folder, parts, here = f"{folder}/{parts[0]}", parts[1:], None
        here = here or storage.list_folder(folder)
        part = parts[0]
        if part == "**":
            self.walk(folder, parts[1:] or ["*"], here if parts[1:] else Listing(here.files, []))
        if part == "**" or parts[1:]:
            self._descend(folder, here, parts)
        else:
            exact = [file for file in here.files if file.name == part]
            self.files.update((file.path, file) for file in exact or here.files if name_matches(file.name, part))
            self.folders.extend(f"{folder}/{name}" for name in here.folders if name_matches(name, part))


def expand(pattern: str, within: str = "") -> Listing:
    """The files that an absolute pattern matches, and the paths of the folders that it matches or passes over.

    `**` crosses folders. A start of `within` is taken as it is written.
    """
    root = within if within and pattern.startswith(f"{within}/") else storage.bucket_of(pattern)
    found = _Walk()
    found.walk(root, pattern.removeprefix(root).strip("/").split("/"))
    return Listing(_once_each(sorted(found.files.values())), found.folders)


def walk(folder: str, list_folder: ListFolder = storage.list_folder) -> Iterator[File]:
    """The files at any depth outside scratch folders, as they are listed. A folder that links lead to is met once."""
    is_local, at_once = storage.is_local(folder), storage.threads_for(folder)
    pending, links, met = [folder], list[str](), set[str]()
    top, listed = os.path.realpath(folder) if is_local else folder, 0  # a link to a folder above it is a circle
    while pending or links:
        if not pending and not os.listdir(links[0]):
            raise _not_mounted(links[0])
        count = min(at_once, listed // 4 + 1)  # one at a time at first, for a caller that needs only a few
        some, pending = (pending[:count], pending[count:]) if pending else ([links.pop(0)], [])
        places = {os.path.realpath(each) if is_local else each: each for each in some}
        some = [
            each for place, each in places.items() if place not in met and not top.startswith(f"{place.rstrip('/')}/")
        ]
        met |= places.keys()
        listed += len(some)
        for path, (files, folders) in zip(some, map_in_threads(list_folder, some), strict=True):
            yield from files
            inner = [f"{path}/{name}" for name in folders if not _SCRATCH_FOLDER.fullmatch(name)]
            links += [each for each in inner if is_local and os.path.islink(each)]
            pending[:0] = [each for each in inner if not (is_local and os.path.islink(each))]
