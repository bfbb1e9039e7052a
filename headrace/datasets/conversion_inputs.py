"""Which files `headrace convert` reads for what it was given."""

import logging
import re
from collections.abc import Sequence

from headrace import storage
from headrace.datasets import file_names
from headrace.datasets.delivered_folder import DeliveredFolder
from headrace.datasets.file_patterns import absent_matches, is_folder, match_files, unspoken_parts
from headrace.datasets.split_names import TRAIN, held_out_note
from headrace.errors import DataError, SettingsError, listed
from headrace.formats import COMPRESSED, format_by_name
from headrace.storage import File
from headrace.storage.patterns import expand

log = logging.getLogger(__name__)

TABLE_NAME = re.compile(rf".*\.(csv|tsv|tab){COMPRESSED}?", re.IGNORECASE)


def _holds_records(file: File) -> bool:
    is_named_so = format_by_name(file.name) in ("parquet", "jsonl") or TABLE_NAME.fullmatch(file.name)
    return bool(is_named_so) and not file_names.METADATA.fullmatch(file.name)


def _is_dataset(folder: str, loose_text: bool) -> bool:
    """A folder of notes or code may hold a table or some JSON too."""
    if loose_text or not is_folder(folder):
        return False
    files = [file for file in expand(f"{folder}/**", folder).files if not file_names.is_side_file(file.name)]
    others = [file for file in files if not _holds_records(file) and not file.name.endswith((".md", ".png", ".jpg"))]
    return sum(file.size for file in files if _holds_records(file)) > sum(file.size for file in others)


def _require_one_form(folder: str, files: list[File]) -> None:
    first: dict[str, File] = {}
    for file in files:
        stem = re.sub(rf"(?i)\.\w+?{COMPRESSED}?$", "", file.path, count=1)
        if (other := first.setdefault(stem, file)) != file:
            raise SettingsError(
                f"{folder} holds both {other.name} and {file.name}, which look like the same data. "
                "Give a pattern that matches the files you want."
            )


def _inputs(pattern: str, split: str, loose_text: bool) -> tuple[list[File], list[str]]:
    notes: list[str] = []
    if _is_dataset(pattern, loose_text):
        folder = DeliveredFolder(pattern, is_data=_holds_records)
        chosen = split if folder.usual_name(split) or split in folder.split_names else folder.best_split(split == TRAIN)
        files, applied = folder.files(chosen), f"{pattern}/*"
        _require_one_form(pattern, files)
        absent, notes = folder.absent(chosen, files), folder.notes() + folder.others_note(chosen)
    else:
        files, applied = match_files(pattern, notes.append, shards=False)
        if not loose_text and any(map(_holds_records, files)):
            files = file_names.without_stray_json(
                [file for file in files if not file_names.METADATA.fullmatch(file.name)]
            )
        absent = absent_matches(applied, files)
    for note in notes + (held_out_note(pattern, unspoken_parts(applied, files)) if split == TRAIN else []):
        log.warning("%s", note)
    return files, absent


def input_files(patterns: Sequence[str], split: str, loose_text: bool) -> list[File]:
    found = [_inputs(storage.absolute(pattern), split, loose_text) for pattern in patterns]
    files = [*{file: None for each, _ in found for file in each}]
    absent = {path for _, each in found for path in each}
    if len(patterns) > 1:  # as a shell passes a pattern
        absent |= {*file_names.absent_siblings(file.path for file in files)}
    if absent := absent - {file.path for file in files}:
        raise DataError(
            f"Shards are missing: {listed(sorted(absent), 5)}. "
            "Restore them, or give one pattern, in quotes, that names only the shards you want."
        )
    return files
