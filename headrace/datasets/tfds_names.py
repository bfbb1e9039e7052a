"""Resolves `name[/config][:version]` under a TFDS data folder, one listing a level."""

import fnmatch
import json
import re
from collections.abc import Callable

from headrace import storage
from headrace.datasets.tfds_folder import TfdsFolder, holds_dataset
from headrace.errors import DataError, SettingsError, listed
from headrace.storage import Listing

_VERSION = re.compile(r"\d+\.\d+\.\d+", re.ASCII)
_VERSION_PATTERN = re.compile(r"(\d+|\*)\.(\d+|\*)\.(\d+|\*)", re.ASCII)
_NOT_DATASETS = ("downloads", "manual", "extracted")  # TFDS keeps these beside its datasets


def _versions(listing: Listing) -> list[str]:
    """Newest first."""
    versions = filter(_VERSION.fullmatch, listing.folders)
    return sorted(versions, key=lambda version: [*map(int, version.split("."))], reverse=True)


def _children(listing: Listing) -> list[str]:
    return [name for name in listing.folders if not name.startswith((".", "_")) and name not in _NOT_DATASETS]


def _default_config(folder: str, listing: Listing) -> str | None:
    path = f"{folder}/.config/metadata.json"
    if ".config" not in listing.folders or not storage.stat(path):
        return None
    try:
        return str(json.loads(storage.read(path))["default_config_name"])
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} does not name a default config: {error!r}.") from error


def _require_exists(root: str, listing: Listing) -> None:
    if listing.files or listing.folders:
        return
    parent = root.rpartition("/")[0]
    beside = storage.list_folder(parent).folders if parent != "gs:/" else []
    hint = f" {parent} holds: {listed(beside)}." if beside else ""
    what = "is a file; give files as grain_train_files" if storage.stat(root) else "does not exist or is empty"
    raise SettingsError(f"dataset_path {root} {what}.{hint}")


def _pick_version(
    folder: str, versions: list[str], is_complete: Callable[[TfdsFolder], bool], notes: list[str]
) -> TfdsFolder:
    passed: list[tuple[TfdsFolder, str]] = []
    for version in versions:
        candidate = TfdsFolder(f"{folder}/{version}", storage.list_folder(f"{folder}/{version}"))
        if candidate.has_metadata and is_complete(candidate):
            break
        passed.append((candidate, "shards are missing" if candidate.has_metadata else "it has no dataset_info.json"))
    else:  # none is complete: take the most promising, and let its own faults be reported
        candidate = max((each for each, _ in passed), key=lambda each: (each.has_metadata, bool(each.split_names)))
        passed = passed[: [each for each, _ in passed].index(candidate)]
    notes += [f"Passed over {each.path}: {reason}." for each, reason in passed]
    return candidate


def resolve_name(root: str, name: str, is_complete: Callable[[TfdsFolder], bool], notes: list[str]) -> TfdsFolder:
    """The version folder that `name` means. `root` may already point at a dataset, a config or a version."""
    location, _, version = (part.strip() for part in name.partition(":"))
    parts = [part.strip() for part in location.split("/") if part.strip()]
    if not version and parts and _VERSION_PATTERN.fullmatch(parts[-1]):
        version = parts.pop()
    version = version.rstrip("/")
    if version and not _VERSION_PATTERN.fullmatch(version):
        raise SettingsError(f"{name!r}: a version is three numbers or stars, like 3.1.0 or 3.*.*.")

    folder, listing = root, storage.list_folder(root)
    _require_exists(root, listing)
    for part in parts:
        if part not in listing.folders:
            there = listed(_children(listing))
            raise SettingsError(f"There is no dataset {name!r}: {folder} has no {part!r}. It holds: {there}.")
        folder = f"{folder}/{part}"
        listing = storage.list_folder(folder)
    while not _versions(listing) and not holds_dataset(listing):
        children = _children(listing)
        child = children[0] if len(children) == 1 else _default_config(folder, listing)
        if child not in children:
            so_far = folder.removeprefix(root).strip("/")
            choices = [f"{so_far}/{each}".strip("/") for each in children]
            raise SettingsError(
                f"{folder} holds several datasets or configs. Set dataset_name to one of: {listed(choices)}."
                if children
                else f"{folder} holds no TFDS dataset. Set grain_train_files or use `headrace convert`."
            )
        folder = f"{folder}/{child}"
        listing = storage.list_folder(folder)

    if not _versions(listing) and not version:
        return TfdsFolder(folder, listing)
    if not (matching := fnmatch.filter(_versions(listing), version or "*")):
        raise SettingsError(f"{folder} has no version {version}. It has: {listed(_versions(listing))}.")
    return _pick_version(folder, matching, is_complete, notes)
