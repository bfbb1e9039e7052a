"""Finds the files that a glob pattern names, with one listing for each folder that it passes."""

import fnmatch
import re

from headrace import storage
from headrace.storage import File, Listing

_WILDCARD = re.compile(r"[*?\[]")
_SCRATCH_FOLDER = re.compile(r"\..*|_temporary")  # snapshots and unfinished output, which wildcards stay out of


def name_matches(name: str, pattern: str) -> bool:
    # Equality first, so that a file or folder really called `data[1]` is found.
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def expand(pattern: str) -> Listing:
    """The files and folders (as paths) that an absolute pattern matches. `**` crosses folders."""
    root = "/".join(pattern.split("/")[:3]) if storage.in_bucket(pattern) else ""
    files: dict[str, File] = {}
    folders: list[str] = []

    def walk(folder: str, parts: list[str]) -> None:
        while len(parts) > 1 and not _WILDCARD.search(parts[0]):
            folder, parts = f"{folder}/{parts[0]}", parts[1:]
        here = storage.list_folder(folder)
        part, rest = parts[0], parts[1:]
        if part == "**":
            walk(folder, rest or ["*"])
        if part == "**" or rest:
            for name in [part] if part in here.folders else fnmatch.filter(here.folders, part):
                if _SCRATCH_FOLDER.fullmatch(name) and name[0] != part[0]:
                    folders.append(f"{folder}/{name}")
                else:
                    walk(f"{folder}/{name}", parts if part == "**" else rest)
        else:
            exact = [file for file in here.files if file.name == part]
            files.update((file.path, file) for file in exact or here.files if name_matches(file.name, part))
            folders.extend(f"{folder}/{name}" for name in here.folders if name_matches(name, part))

    walk(root, pattern.removeprefix(root).strip("/").split("/"))
    return Listing(sorted(files.values()), folders)
