"""Resolves `name[/config][:version]` under `dataset_path`, to a TFDS version or a delivered folder."""

import fnmatch
import json
import re
from collections.abc import Callable

from headrace import storage
from headrace.datasets.delivered_folder import CARD_FILE, DeliveredFolder, declared_configs
from headrace.datasets.tfds_folder import TfdsFolder, holds_dataset
from headrace.errors import DataError, SettingsError, listed
from headrace.storage import Listing
from headrace.storage.patterns import ListFolder

_VERSION = re.compile(r"\d+\.\d+\.\d+", re.ASCII)
_VERSION_PATTERN = re.compile(r"(\d+|\*)\.(\d+|\*)\.(\d+|\*)", re.ASCII)
_NOT_DATASETS = ("downloads", "manual", "extracted")  # TFDS keeps these beside its datasets
_LEVELS, _PROBED_FOLDERS = 2, 8  # a dataset and a config may lie above the versions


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
    parent = next(storage.parents(root), "")
    beside = storage.list_folder(parent).folders if parent else []
    hint = f" {parent} holds: {listed(beside)}." if beside else ""
    what = "is a file; give files as grain_train_files" if storage.stat(root) else "does not exist or is empty"
    raise SettingsError(f"dataset_path {root} {what}.{hint}")


def _pick_version(
    folder: str,
    versions: list[str],
    is_complete: Callable[[TfdsFolder], bool],
    notes: list[str],
    list_folder: ListFolder,
) -> TfdsFolder:
    passed: list[tuple[TfdsFolder, str]] = []
    for version in versions:
        candidate = TfdsFolder(f"{folder}/{version}", list_folder(f"{folder}/{version}"))
        if candidate.has_metadata and is_complete(candidate):
            break
        passed.append((candidate, "shards are missing" if candidate.has_metadata else "it has no dataset_info.json"))
    else:  # none is complete: take the most promising, and let its own faults be reported
        candidate = max((each for each, _ in passed), key=lambda each: (each.has_metadata, bool(each.split_names)))
        passed = passed[: [each for each, _ in passed].index(candidate)]
    notes += [f"Passed over {each.path}: {reason}." for each, reason in passed]
    return candidate


def _require_not_empty(folder: str, listing: Listing, root: str) -> None:
    if not any(listing):
        parent = folder.rpartition("/")[0]
        others = [f"{parent}/{name}" for name in _children(storage.list_folder(parent))]
        names = [each.removeprefix(f"{root}/") for each in others if any(storage.list_folder(each))]
        raise SettingsError(f"{folder} is empty. Datasets or configs beside it: {listed(names)}.")


def _is_tfds(folder: str, list_folder: ListFolder, levels: int) -> bool:
    """Whether a version's folder or TFDS metadata lies here, or within so many levels."""
    listing = list_folder(folder)
    if _versions(listing) or (holds_dataset(listing) and TfdsFolder(folder, listing).has_metadata):
        return True
    children = [f"{folder}/{name}" for name in _children(listing)[:_PROBED_FOLDERS] if levels and "=" not in name]
    return any(_is_tfds(child, list_folder, levels - 1) for child in children)


def _parse(name: str) -> tuple[list[str], str]:
    location, _, version = (part.strip() for part in name.partition(":"))
    parts = [part.strip() for part in location.split("/") if part.strip()]
    if not version and parts and _VERSION_PATTERN.fullmatch(parts[-1]):
        version = parts.pop()
    version = version.rstrip("/")
    if version and not _VERSION_PATTERN.fullmatch(version):
        raise SettingsError(f"{name!r}: a version is three numbers or stars, like 3.1.0 or 3.*.*.")
    return parts, version


def _is_named_as_by_tfds(listing: Listing) -> bool:
    """Files like `corpus-train.tfrecord-00000-of-00008`, whose metadata was not copied."""
    return any(re.search(r"-.*\.(tfrecord|array_?record|parquet)s?-\d", file.name) for file in listing.files)


def resolve_name(
    root: str, name: str, is_complete: Callable[[TfdsFolder], bool], notes: list[str], list_folder: ListFolder
) -> TfdsFolder | DeliveredFolder:
    """The folder that `name` means. `root` may already point at a dataset, a config or a version."""
    parts, version = _parse(name)
    folder, listing = root, list_folder(root)
    _require_exists(root, listing)
    for at, part in enumerate([*parts, None]):
        card = next((each for each in listing.files if each.name == CARD_FILE), None)
        if not version and declared_configs(card):
            return DeliveredFolder(folder, "/".join(parts[at:]))
        if part is None:
            break
        if part not in listing.folders:
            there = listed(_children(listing))
            raise SettingsError(f"There is no dataset {name!r}: {folder} has no {part!r}. It holds: {there}.")
        folder = f"{folder}/{part}"
        listing = list_folder(folder)
    _require_not_empty(folder, listing, root)
    if not version and not (_is_named_as_by_tfds(listing) or _is_tfds(folder, list_folder, _LEVELS)):
        return DeliveredFolder(folder)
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
        listing = list_folder(folder)
        _require_not_empty(folder, listing, root)

    if not _versions(listing) and not version:
        return TfdsFolder(folder, listing)
    if not (matching := fnmatch.filter(_versions(listing), version or "*")):
        raise SettingsError(f"{folder} has no version {version}. It has: {listed(_versions(listing))}.")
    return _pick_version(folder, matching, is_complete, notes, list_folder)
