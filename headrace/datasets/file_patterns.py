"""Turns a file pattern into shards."""

import contextlib
import itertools
from collections.abc import Callable

from headrace import storage
from headrace.datasets import file_names
from headrace.datasets.manifest import Shard, Source
from headrace.datasets.tfds_folder import TfdsFolder, require_one_copy
from headrace.errors import DataError, SettingsError, listed
from headrace.formats import format_by_name, format_by_signature
from headrace.formats.interface import FileFormat
from headrace.storage import File
from headrace.storage.patterns import expand, name_matches


def _nothing_matches(pattern: str) -> SettingsError:
    if "\\" in pattern:
        return SettingsError(
            f"No file matches {pattern}. It holds a backslash, which stays when a pattern is quoted: "
            f"write {pattern.replace(chr(92), '')}"
        )
    folder = pattern.rpartition("/")[0]
    while folder not in ("", "gs:/") and not any(listing := storage.list_folder(folder)):
        folder = folder.rpartition("/")[0]
    if folder in ("", "gs:/"):
        return SettingsError(f"No file matches {pattern}, and its folder does not exist.")
    names = [f"{name}/" for name in listing.folders] + [file.name for file in listing.files]
    return SettingsError(f"No file matches {pattern}. {folder} holds: {listed(names)}.")


def match_files(pattern: str, on_note: Callable[[str], None], *, shards: bool = True) -> tuple[list[File], str]:
    """The data files of an absolute pattern, and the pattern as it was applied: a folder means all in it.

    Among `shards` a README is no data; among loose text it is.
    """
    files, folders = expand(pattern)
    if not files and folders == [pattern]:
        return match_files(f"{pattern}/*", on_note, shards=shards)
    if shards:
        files = [file for file in files if file.path == pattern or not file_names.METADATA.fullmatch(file.name)]
    kept = [file for file in files if file.path == pattern or not file_names.LEFTOVER.fullmatch(file.name)]
    ignored = {file.name for file in files} - {file.name for file in kept}
    for note in file_names.ignored_note(pattern, [*ignored, *(f"{path.rpartition('/')[2]}/" for path in folders)]):
        on_note(note)
    if not kept:
        raise _nothing_matches(pattern)
    require_one_copy(pattern, [file.path for file in kept])
    return sorted(kept, key=lambda file: file_names.natural_order(file.path)), pattern


def _of_one_format(pattern: str, files: list[File], wanted: FileFormat | None) -> tuple[list[File], FileFormat]:
    named = sorted({found for file in files if (found := format_by_name(file.name))})
    if len(named) > 1 and wanted not in named:
        raise SettingsError(f"{pattern} matches {' and '.join(named)} files. Choose with grain_file_type.")
    if wanted and len(named) > 1:
        files = [file for file in files if format_by_name(file.name) in (wanted, None)]
        return files, wanted
    signed = format_by_signature(storage.range_reader(files[0])(0, 16))
    found = signed or (named[0] if named else wanted) or "tfrecord"
    if wanted and wanted != found:
        raise SettingsError(f"grain_file_type={wanted}, but {files[0].path} is {found}.")
    return files, found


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


def source_from_pattern(pattern: str, weight: float, wanted: FileFormat | None, notes: list[str]) -> Source:
    files, pattern = match_files(pattern, notes.append)
    files, file_format = _of_one_format(pattern, files, wanted)
    counts = _counts_by_metadata(files, file_format)
    # A sibling that the pattern would not match is left out on purpose.
    name_pattern = pattern.rpartition("/")[2]
    absent = file_names.absent_siblings(file.path for file in files)
    shards = tuple(Shard(file=file, records=counts.get(file.path)) for file in files)
    missing = tuple(path for path in absent if name_matches(path.rpartition("/")[2], name_pattern))
    return Source(format=file_format, shards=shards, weight=weight, missing=missing)
