"""Turns a file pattern into shards."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable

from headrace import storage
from headrace.cache import Cache
from headrace.datasets import file_names
from headrace.datasets.delivered_folder import DeliveredFolder
from headrace.datasets.document_folder import DocumentFolder
from headrace.datasets.lake_tables import expand_live
from headrace.datasets.manifest import Shard, Source
from headrace.datasets.split_syntax import select
from headrace.datasets.tfds_folder import TfdsFolder, require_one_copy
from headrace.errors import DataError, SettingsError, listed
from headrace.formats.interface import FileFormat
from headrace.storage import File, Listing
from headrace.storage.patterns import name_matches


def _nothing_matches(pattern: str) -> SettingsError:
    if "\\" in pattern:
        return SettingsError(
            f"No file matches {pattern}. It holds a backslash, which stays when a pattern is quoted: "
            f"write {pattern.replace(chr(92), '')}"
        )
    if ";" in pattern.removeprefix(os.getcwd()):
        return SettingsError(
            f"No file matches {pattern}. If it is a mixture, a part has no weight: write 'a*,0.3;b*,0.7'."
        )
    for folder in storage.parents(pattern):
        listing = storage.list_folder(folder)
        if any(listing):
            break
    else:
        return SettingsError(f"No file matches {pattern}, and its folder does not exist.")
    names = [f"{name}/" for name in listing.folders] + [file.name for file in listing.files]
    return SettingsError(f"No file matches {pattern}. {folder} holds: {listed(names)}.")


def is_folder(pattern: str) -> bool:
    return any(storage.list_folder(pattern)) and not storage.stat(pattern)


def match_files(
    pattern: str, on_note: Callable[[str], None], *, shards: bool = True, matched: Listing | None = None
) -> tuple[list[File], str]:
    """The data files of an absolute pattern, and the pattern as it was applied: a folder means all in it.

    Among `shards` a README is no data; among loose text it is.
    """
    files, folders = matched or expand_live(pattern)
    if not files and folders == [pattern]:
        return match_files(f"{pattern}/*", on_note, shards=shards)
    if shards:
        files = [file for file in files if file.path == pattern or not file_names.METADATA.fullmatch(file.name)]
    kept = [file for file in files if file.path == pattern or not file_names.LEFTOVER.fullmatch(file.name)]
    kept = file_names.without_stray_json(kept) if shards else kept
    ignored = {file.name for file in files} - {file.name for file in kept}
    ignored |= {f"{path.rpartition('/')[2]}/" for path in folders}
    for note in file_names.ignored_note(pattern, [*ignored]):
        on_note(note)
    if not kept:
        raise _nothing_matches(pattern)
    require_one_copy(pattern, [file.path for file in kept])
    return sorted(kept, key=lambda file: file_names.natural_order(file.path)), pattern


def absent_matches(pattern: str, files: list[File]) -> list[str]:
    """A sibling that the pattern would not match is left out on purpose."""
    absent = file_names.absent_siblings(file.path for file in files)
    return [path for path in absent if name_matches(path.rpartition("/")[2], pattern.rpartition("/")[2])]


def unspoken_parts(pattern: str, files: list[File]) -> list[str]:
    """Each file's path below the last folder that the pattern names outright."""
    named = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
    return [file.path.removeprefix(f"{named}/") for file in files]


def _counts_by_metadata(files: list[File], file_format: FileFormat) -> dict[str, int | None]:
    """A pattern into a TFDS folder still gets its record counts checked."""
    counts: dict[str, int | None] = {}
    for path, here in itertools.groupby(files, lambda file: file.path.rpartition("/")[0]):
        if metadata := storage.stat(f"{path}/{file_names.METADATA_FILE}"):
            # Hugging Face writes another kind of dataset_info.json, and the pattern may match no split.
            with contextlib.suppress(DataError, SettingsError):
                folder = TfdsFolder(path, storage.Listing([metadata, *here], []))
                for name in folder.split_names:
                    counts |= {shard.path: shard.records for shard in folder.split(name, file_format).shards}
    return counts


def _may_be_shard(file: File) -> bool:
    """In a folder that is given as files, shards may have any name."""
    return not file.name.lower().endswith((".md", ".py", ".yaml", ".yml", ".png", ".jpg", ".log"))


def source_from_pattern(
    pattern: str, wanted: FileFormat | None, notes: list[str], cache: Cache, *, for_training: bool
) -> Source:
    names_a_folder = is_folder(pattern)
    matched = Listing([], []) if names_a_folder else expand_live(pattern)
    if names_a_folder:
        documents = DocumentFolder.at(pattern, wanted, cache)
    else:
        documents = DocumentFolder.matching(pattern, matched.files, wanted, cache) if matched.files else None
    if documents:
        split = documents.best_split(for_training)
        notes += documents.notes() + documents.others_note(split)
        return select(documents, split, wanted)
    if names_a_folder:
        folder = DeliveredFolder(pattern, is_data=_may_be_shard)
        split = folder.best_split(for_training)
        file_format, found = folder.split(split, wanted)
        notes += folder.notes() + folder.others_note(split)
        files, applied = [each.file for each in found if each.file], f"{pattern}/*"
        missing = [each.path for each in found if not each.file]
    else:
        files, applied = match_files(pattern, notes.append, matched=matched)
        files, file_format = file_names.of_one_format(applied, files, wanted)
        missing = absent_matches(applied, files)
    if for_training:
        notes += file_names.held_out_note(pattern, unspoken_parts(applied, files))
    counts = _counts_by_metadata(files, file_format)
    shards = tuple(Shard(file=file, records=counts.get(file.path)) for file in files)
    return Source(format=file_format, shards=shards, missing=tuple(missing))
