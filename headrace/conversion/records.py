"""The files that `headrace convert` reads, the records that it writes, and the account of what it could not read."""

import io
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from headrace import storage
from headrace.conversion.readers import DocumentUnit, Lost, Readers, TextFile, Values
from headrace.datasets import file_names
from headrace.datasets.delivered_folder import DeliveredFolder
from headrace.datasets.file_names import TRAIN, held_out_note
from headrace.datasets.file_patterns import absent_matches, is_folder, match_files, unspoken_parts
from headrace.datasets.shard_reading import require_downloaded
from headrace.datasets.writing import Record
from headrace.errors import DataError, SettingsError, counted, listed
from headrace.formats import COMPRESSED, format_by_name, format_by_signature
from headrace.meter import Meter
from headrace.storage import File
from headrace.storage.patterns import expand

log = logging.getLogger(__name__)

InputFormat = Literal["text", "jsonl", "csv", "tsv", "parquet"]

_NAMED_FAULTS = 10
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


def _detect_format(file: File, head: bytes) -> InputFormat:
    if (named := format_by_signature(head) or format_by_name(file.name)) in ("parquet", "jsonl"):
        return named
    if TABLE_NAME.fullmatch(file.name):
        return "csv"
    if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"[^"\n]*"\s*:', head):
        raise SettingsError(f"{file.path} starts like JSON Lines but is not named so. Pass --format jsonl or text.")
    return "text"


def _read_file(
    readers: Readers, file: File, input_format: InputFormat | None, on_read: Callable[[int], None]
) -> Iterator[Values | Lost]:
    require_downloaded(file)
    text = TextFile(file, on_read)
    match input_format or _detect_format(file, text.head):
        case "parquet":
            return readers.parquet(file, on_read)
        case "jsonl":
            return readers.json_lines(file, text)
        case "csv" | "tsv":
            return readers.table(file, text)
        case "text":
            return readers.plain_text(file, text)


class _Losses:
    def __init__(self, max_bad_fraction: float | None) -> None:
        self._limit, self._records, self._bytes = max_bad_fraction, 0, 0

    def add(self, lost: Lost) -> None:
        fault = f"{lost.place}: {lost.message}."
        if self._limit is None:
            raise DataError(f"{fault} Restore the file, or add on_bad_data=skip to leave damaged records out.")
        if self._records < _NAMED_FAULTS:
            log.warning("%s", f"{fault} It is left out.")
        self._records, self._bytes = self._records + lost.records, self._bytes + lost.size

    def require_tolerable(self, sound_bytes: int) -> None:
        if self._records and self._limit is not None:
            share = self._bytes / max(self._bytes + sound_bytes, 1)
            message = (
                f"The input loses {counted(self._records, 'damaged record')}, {share:.3%} of its bytes; "
                f"max_bad_fraction={self._limit:g}."
            )
            if share > self._limit:
                raise DataError(message)
            log.warning("%s", message)


def _with_nulls_empty(records: Iterable[tuple[File, Values]]) -> Iterator[Record]:
    """A null becomes an empty text or no ids, whichever the first record that has a value holds."""
    kinds: dict[str, type] = {}
    waiting = empty = 0
    for file, values in records:
        found = {name: type(value) for name, value in values.items() if value is not None}
        empty += not any(values.values())
        if not kinds and not found:
            waiting += 1
            continue
        if not kinds:
            kinds = dict.fromkeys(values, next(iter(found.values()))) | found
            yield from itertools.repeat({name: kind() for name, kind in kinds.items()}, waiting)
        if not found.items() <= kinds.items():
            raise DataError(f"{file.path}: a column holds text in some records and token ids in others.")
        yield {name: value or kinds[name]() for name, value in values.items()}
    if empty:
        log.warning(f"The input has {counted(empty, 'empty document')}.")


def read_records(
    files: Sequence[File],
    columns: Sequence[str],
    input_format: InputFormat | None,
    unit: DocumentUnit | None,
    encoding: str,
    max_bad_fraction: float | None = None,
) -> Iterator[Record]:
    """With `max_bad_fraction`, damaged records are left out, up to that share of the bytes."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError as error:
        raise SettingsError(f"--encoding {encoding} is not a text encoding that Python knows.") from error
    readers, losses = Readers(columns, unit, encoding), _Losses(max_bad_fraction)
    finished, meter = 0, Meter("reading", sum(file.size for file in files))

    def on_read(of_this_file: int) -> None:
        meter.reach(finished + of_this_file)

    def sound_records() -> Iterator[tuple[File, Values]]:
        nonlocal finished
        for file in files:
            for record in _read_file(readers, file, input_format, on_read):
                if isinstance(record, Lost):
                    losses.add(record)
                else:
                    yield file, record
            finished += file.size

    yield from _with_nulls_empty(sound_records())
    losses.require_tolerable(readers.sound_bytes)
