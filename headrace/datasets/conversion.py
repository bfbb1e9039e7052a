"""Reads text, JSON Lines and Parquet files as records, for `headrace convert`."""

import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, Literal

from headrace import storage
from headrace.datasets.writing import Record
from headrace.errors import DataError, SettingsError, listed
from headrace.formats import format_by_signature
from headrace.limits import MAX_RECORD_BYTES, TOO_INFLATED, inflates_too_far
from headrace.storage import File
from headrace.storage.range_file import RangeFile

DocumentUnit = Literal["line", "paragraph", "file"]
InputFormat = Literal["text", "jsonl", "parquet"]

_BUFFER_BYTES = 4 << 20
_JSON_NAME = re.compile(r".*\.(jsonl?|ndjson|jsonlines)(-[\w-]+)?(\.gz)?", re.IGNORECASE)
_TABLE_NAME = re.compile(r".*\.(csv|tsv)(\.gz)?", re.IGNORECASE)


def _lines(file: File, stream: IO[bytes], encoding: str) -> Iterator[tuple[int, str]]:
    # Undecodable bytes are kept as surrogates, so that the error can name their line.
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    total = 0
    for number in itertools.count(1):
        try:
            line = text.readline(MAX_RECORD_BYTES + 1)
            line.encode()
        except UnicodeError as error:
            raise DataError(
                f"{file.path}, line {number:,}: not {encoding.removesuffix('-sig')} text. "
                "Name its encoding with --encoding, such as cp1252 or utf-16."
            ) from error
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"{file.path} is cut off or damaged after line {number - 1:,}: {error}") from error
        if len(line) > MAX_RECORD_BYTES:
            raise DataError(f"{file.path}, line {number:,}: over the limit of {MAX_RECORD_BYTES:,} bytes.")
        if inflates_too_far(total := total + len(line), file.size):
            raise DataError(f"{file.path} {TOO_INFLATED}.")
        if "\0" in line:
            raise DataError(f"{file.path}, line {number:,}: a NUL byte. If this is text, try --encoding utf-16-le.")
        if not line:
            return
        yield number, line


def _joined(file: File, lines: Iterator[str]) -> str:
    document = bytearray()
    for line in lines:
        document += line.encode()
        if len(document) > MAX_RECORD_BYTES:
            raise DataError(
                f"{file.path}: a document is over the limit of {MAX_RECORD_BYTES:,} bytes. Try --document line."
            )
    return document.decode()


def _text_documents(file: File, lines: Iterator[str], unit: DocumentUnit) -> Iterator[str]:
    if unit == "file":
        yield _joined(file, lines)
    elif unit == "line":
        yield from (line.removesuffix("\n") for line in lines)
    else:
        yield from (_joined(file, group).removesuffix("\n") for _, group in itertools.groupby(lines, str.isspace))


def _json_value(where: str, name: str, row: dict[str, Any]) -> bytes | list[int]:
    if name not in row:
        raise SettingsError(f"{where} has no key {name!r}. It has: {listed(list(row))}. Choose with --column.")
    value = row[name]
    if isinstance(value, list) and all(type(each) is int and abs(each) < 1 << 63 for each in value):
        return value
    if not isinstance(value, str):
        raise DataError(f"{where}: {name!r} is {json.dumps(value)[:40]}, which is neither text nor token ids.")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"{where}: {name!r} holds half of a surrogate pair, which is no text.") from error


def _json_records(file: File, lines: Iterator[tuple[int, str]], columns: Sequence[str]) -> Iterator[Record]:
    for number, line in lines:
        where = f"{file.path}, line {number:,}"
        if not (line := line.removeprefix("\ufeff").strip()):  # files joined with `cat` keep each one's mark
            continue
        try:
            row = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{where} is not JSON ({error}). JSON Lines holds one object on each line.") from error
        if not isinstance(row, dict):
            raise DataError(f"{where} is not a JSON object. JSON Lines holds one object on each line.")
        yield {name: _json_value(where, name, row) for name in columns}


def _parquet_records(file: File, columns: Sequence[str]) -> Iterator[Record]:
    from headrace.formats import parquet

    source = parquet.open_parquet(file, buffer_size=_BUFFER_BYTES)
    types = {field.name: parquet.type_of(field.type) for field in source.schema_arrow}
    for name in columns:
        if types.get(name) not in ("text", "token ids"):
            found = listed([f"{each} ({kind})" for each, kind in types.items()])
            raise SettingsError(f"{file.path} has no column {name!r} of text or ids. It has: {found}. Use --column.")
    try:
        for batch in source.iter_batches(256, columns=list(columns)):
            values = [parquet.column_values(batch[name], types[name] == "token ids") for name in columns]
            for row in zip(*values, strict=True):
                yield {name: v if isinstance(v, bytes) else v.tolist() for name, v in zip(columns, row, strict=True)}
    except parquet.DECODING_ERRORS as error:
        raise DataError(f"{file.path} is damaged: {error}") from error


def _detect_format(file: File, head: bytes) -> InputFormat:
    if format_by_signature(head) == "parquet" or file.name.lower().endswith(".parquet"):
        return "parquet"
    if _TABLE_NAME.fullmatch(file.name):
        raise SettingsError(f"{file.path} is a table. Save it as JSON Lines or Parquet, or pass --format text.")
    if _JSON_NAME.fullmatch(file.name):
        return "jsonl"
    if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"[^"\n]*"\s*:', head):
        raise SettingsError(f"{file.path} starts like JSON Lines but is not named so. Pass --format jsonl or text.")
    return "text"


def _file_records(
    file: File, columns: Sequence[str], input_format: InputFormat | None, unit: DocumentUnit, encoding: str
) -> Iterator[Record]:
    stream: Any = io.BufferedReader(RangeFile(storage.range_reader(file), file.size), _BUFFER_BYTES)
    head = stream.peek(1)[:256]
    if head.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)
        with contextlib.suppress(zlib.error):  # reported with its line number when the file is read
            head = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(stream.fileobj.peek(1), 256)
    input_format = input_format or _detect_format(file, head)
    if input_format == "parquet":
        return _parquet_records(file, columns)
    lines = _lines(file, stream, encoding)
    if input_format == "jsonl":
        return _json_records(file, lines, columns)
    if len(columns) != 1:
        raise SettingsError(f"{file.path} is plain text, which fills one column, not {list(columns)}.")
    documents = _text_documents(file, (line for _, line in lines), unit)
    return ({columns[0]: text.encode()} for text in documents if text.strip())


def read_records(
    files: Sequence[File], columns: Sequence[str], input_format: InputFormat | None, unit: DocumentUnit, encoding: str
) -> Iterator[Record]:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError as error:
        raise SettingsError(f"--encoding {encoding} is not a text encoding that Python knows.") from error
    first: list[type] = []
    for file in files:
        for record in _file_records(file, columns, input_format, unit, encoding):
            kinds = [type(value) for value in record.values()]
            if kinds != (first := first or kinds):
                raise DataError(f"{file.path}: a column holds text in some records and token ids in others.")
            yield record
