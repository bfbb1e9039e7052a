"""One reader for each kind of file that `headrace convert` takes. A value of None is a null."""

import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from headrace import storage
from headrace.conversion.tables import read_table
from headrace.errors import DataError, SettingsError, listed
from headrace.formats import COMPRESSED, json_records
from headrace.formats.compression import Inflater, has_signature
from headrace.formats.interface import Columns, Damage, mask_names
from headrace.formats.json_records import Line
from headrace.formats.jsonl import require_json_lines
from headrace.limits import MAX_RECORD_BYTES
from headrace.storage import File

_BUFFER_BYTES = 4 << 20
_HEAD_BYTES = 4096
_UNDECODED = re.compile("[\ud800-\udfff]")
_CODE_NAME = re.compile(
    rf".*\.(py|c|cc|cpp|h|hpp|go|java|js|ts|rs|rb|sh|sql|html?|css|md|rst|tex){COMPRESSED}?", re.IGNORECASE
)

DocumentUnit = Literal["line", "paragraph", "file"]
Values = dict[str, Any]


class TextFile(io.RawIOBase):
    """Its bytes from the start, inflated if need be. `on_read` is told how far into the stored file they reach."""

    def __init__(self, file: File, on_read: Callable[[int], None]) -> None:
        self._on_read = on_read
        self.path, self._read, self._offset = file.path, storage.range_reader(file), 0
        self._inflater = Inflater(file) if has_signature(self._read(0, _HEAD_BYTES)) else None
        self._read = self._inflater.read if self._inflater else self._read
        self.head = self._read(0, _HEAD_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._read(self._offset, len(buffer))
        buffer[: len(content)] = content
        self._offset += len(content)
        self._on_read(self._inflater.stored_bytes_used if self._inflater else self._offset)
        return len(content)

    def lines(self, encoding: str, is_damaged: Callable[[str], bool] = lambda line: False) -> Iterator[str]:
        """Each ends in LF, whatever it ended in, except perhaps the last. A damaged one may end inside a character."""
        # Undecodable bytes are kept as surrogates, so that the error can name their line.
        text = io.TextIOWrapper(io.BufferedReader(self, _BUFFER_BYTES), encoding, errors="surrogateescape")
        for number in itertools.count(1):
            where = f"{self.path}, line {number}"
            try:
                line = text.readline(MAX_RECORD_BYTES + 1)
                # How much a broken stream has lost is unknown, so no share of damage can excuse it.
                if not line.endswith("\n") and self._inflater and (damage := self._inflater.damage):
                    raise DataError(f"{where}: the file is cut off or damaged: {damage.message}.")
                if not line.isascii() and _UNDECODED.search(line) and not is_damaged(line):
                    raise UnicodeError
            except UnicodeError as error:
                raise DataError(
                    f"{where}: not {encoding.removesuffix('-sig')} text. "
                    "Name its encoding with --encoding, such as cp1252 or utf-16."
                ) from error
            if len(line) > MAX_RECORD_BYTES:
                raise DataError(f"{where}: over the limit of {MAX_RECORD_BYTES:,} bytes.")
            if "\0" in line:
                raise DataError(f"{where}: a NUL byte. If this is text, try --encoding utf-16-le.")
            if not line:
                return
            yield line


class Lost(NamedTuple):
    place: str
    message: str
    size: int
    records: int = 1


def _joined(path: str, lines: Iterator[str]) -> str:
    document = bytearray()
    for line in lines:
        document += line.encode()
        if len(document) > MAX_RECORD_BYTES:
            raise DataError(f"{path}: a document is over the limit of {MAX_RECORD_BYTES:,} bytes. Try --document line.")
    return document.decode()


def _text_documents(path: str, lines: Iterator[str], unit: DocumentUnit) -> Iterator[str]:
    if unit == "file":
        yield _joined(path, lines)
    elif unit == "line":
        yield from (line.removesuffix("\n") for line in lines)
    else:
        yield from (_joined(path, group).removesuffix("\n") for _, group in itertools.groupby(lines, str.isspace))


def _as_line(content: str) -> Line:
    return Line(0, len(content), content.encode(errors="replace"))


def _is_cut_json(content: str) -> bool:
    return content.startswith('{"') and isinstance(json_records.parse(_as_line(content)), Damage)


def _without_padding(values: Values, masks: Mapping[str, Any]) -> Values | str:
    for name, mask in masks.items():
        if not isinstance(mask, list) or len(mask) != len(values[name]):
            return f"the attention_mask is not as long as {name!r}"
        values[name] = [*itertools.compress(values[name], mask)]
    return values


class Readers:
    def __init__(self, columns: Sequence[str], unit: DocumentUnit | None, encoding: str) -> None:
        self._columns, self._unit, self._encoding = columns, unit, encoding
        self.sound_bytes = 0

    def _json_values(self, row: Values, place: str) -> Values | str:
        """Or what is wrong with them."""
        values = {name: json_records.reach(row, name) for name in self._columns}
        for name, value in values.items():
            if value is json_records.ABSENT:
                fault = f"the record has no key {name!r}. It has: {listed([*json_records.column_types(row)])}"
                if not self.sound_bytes:
                    raise SettingsError(f"{place}: {fault}. Choose with --column.")
                return fault
            if (found := json_records.type_of(value)) not in ("text", "token ids", "empty"):
                return f"{name!r} holds {found}, which is neither text nor token ids"
            values[name] = value.encode() if found == "text" else value
        if not (ids := tuple(name for name, value in values.items() if isinstance(value, list))):
            return values
        masks = mask_names(Columns(ids, token_ids=True), json_records.column_types(row))
        return _without_padding(values, {name: json_records.reach(row, mask) for name, mask in masks.items()})

    def json_lines(self, file: File, text: TextFile) -> Iterator[Values | Lost]:
        if b"\0" not in text.head:  # else reading says which encoding to name
            require_json_lines(file, text.head)
        for number, content in enumerate(text.lines(self._encoding, _is_cut_json), 1):
            place, line = f"{file.path}, line {number}", _as_line(content)
            if json_records.is_blank(line):
                continue
            row = json_records.parse(line)
            values = row.message if isinstance(row, Damage) else self._json_values(row, place)
            if isinstance(values, str):
                yield Lost(place, values, line.size)
            else:
                self.sound_bytes += line.size
                yield values

    def table(self, file: File, text: TextFile) -> Iterator[Values | Lost]:
        for line, size, cells in read_table(file.path, text.lines(self._encoding), self._columns):
            if isinstance(cells, str):
                yield Lost(f"{file.path}, line {line}", cells, size)
            else:
                self.sound_bytes += size
                yield {name: cell.encode() for name, cell in zip(self._columns, cells, strict=True)}

    def parquet(self, file: File, on_read: Callable[[int], None]) -> Iterator[Values | Lost]:
        from headrace.formats import parquet_columns, parquet_files

        source = parquet_files.open_parquet(file, buffer_size=parquet_files.STREAMING_BYTES)
        types = parquet_columns.column_types(source.schema_arrow)
        columns = Columns(tuple(self._columns), any(types.get(name) == "token ids" for name in self._columns))
        if fault := parquet_columns.fault_in(source.schema_arrow, columns):
            if parquet_columns.holds_examples(source.schema_arrow):
                raise SettingsError(f"{file.path} is a shard of a TFDS dataset. Give its folder as dataset_path.")
            found = listed([f"{each} ({kind})" for each, kind in types.items()])
            raise SettingsError(f"{file.path}: {fault[1]}. It has: {found}. Choose with --column.")
        masks, stored = mask_names(columns, types), parquet_columns.with_masks(source.schema_arrow, columns)
        for group, size in enumerate(parquet_files.group_bytes(source.metadata, list(stored.names))):
            left = rows = source.metadata.row_group(group).num_rows
            try:
                batches = parquet_columns.plain_batches(source, group, size, stored)
                for row in (row for batch in batches for row in batch.to_pylist()):
                    whole = {name: None if types[name] == "empty" else row[name] for name in columns.names}
                    values = _without_padding(whole, {name: row[mask] for name, mask in masks.items()})
                    yield Lost(file.path, values, size // rows) if isinstance(values, str) else values
                    left -= 1
                self.sound_bytes += size
            except parquet_files.DECODING_ERRORS as error:
                yield Lost(file.path, f"row group {group} is damaged ({str(error).splitlines()[0]})", size, left)
            on_read(file.size * (group + 1) // source.metadata.num_row_groups)

    def plain_text(self, file: File, text: TextFile) -> Iterator[Values | Lost]:
        if len(self._columns) != 1:
            raise SettingsError(f"{file.path} is plain text, which fills one column, not {list(self._columns)}.")
        unit = self._unit or ("file" if _CODE_NAME.fullmatch(file.name) else "line")
        documents = _text_documents(file.path, text.lines(self._encoding), unit)
        return ({self._columns[0]: each.encode()} for each in documents if each.strip())
