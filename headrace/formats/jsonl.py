"""JSON Lines shards, plain or compressed. A block is a byte range, and owns the lines that start in it.

A JSON array is read through a copy in that form.
"""

import codecs
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from headrace import storage
from headrace.cache import Cache, verifying_reader
from headrace.formats import format_by_signature, json_records
from headrace.formats.compression import Inflater, has_signature, inflate_to, seekable_copy
from headrace.formats.frames import CHUNK_BYTES
from headrace.formats.interface import (
    END_BYTES,
    Columns,
    Damage,
    Documents,
    Fields,
    Layout,
    RecordFormat,
    ShardReader,
    Span,
    UnreadableShardError,
)
from headrace.formats.json_records import Line, line_numbers, scan_lines
from headrace.limits import MAX_JSON_ARRAY_BYTES
from headrace.meter import followed
from headrace.storage import File, ReadRange

_HEAD_BYTES = 4096
_ARRAY = re.compile(rb'(\xef\xbb\xbf)?\s*\[\s*[\[{\]"]')
_INDENTED = re.compile(rb'(\xef\xbb\xbf)?\s*\{[ \t]*[\r\n]\s*"')


def _unreadable(file: File, message: str) -> UnreadableShardError:
    return UnreadableShardError(file.path, Damage("not_jsonl", None, 0, message, 0))


def require_json_lines(file: File, head: bytes) -> None:
    if other := format_by_signature(head):
        fix = f"It is {other}: give it that suffix."
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0", b"\0{")):
        fix = "It is UTF-16: save it as UTF-8, or use `headrace convert --encoding utf-16`."
    elif _ARRAY.match(head) or _INDENTED.match(head):
        fix = "It is an array or is indented, and JSON Lines holds one object on each line, as `jq -c` writes them."
    else:
        return
    raise _unreadable(file, f"not JSON Lines. {fix}")


class _Opened(NamedTuple):
    read: ReadRange  # of the inflated bytes
    is_compressed: bool
    is_array: bool


def _opened(file: File) -> _Opened:
    read = followed(verifying_reader(file), file.size)
    head = read(0, _HEAD_BYTES)
    compressed = has_signature(head)
    if compressed:
        read = Inflater(file).read
        head = read(0, _HEAD_BYTES)
    is_array = bool(_ARRAY.match(head))
    if not is_array:
        require_json_lines(file, head)
    return _Opened(read, compressed, is_array)


def _array_as_lines(file: File) -> Iterator[bytes]:
    read, content = _opened(file).read, bytearray()
    while max(file.size, len(content)) <= MAX_JSON_ARRAY_BYTES and (more := read(len(content), CHUNK_BYTES)):
        content += more
    if max(file.size, len(content)) > MAX_JSON_ARRAY_BYTES:
        limit = f"a JSON array over the limit of {MAX_JSON_ARRAY_BYTES >> 20:,} MiB"
        raise _unreadable(file, f"{limit}. Save it as JSON Lines, such as with `jq -c '.[]'`.")
    try:
        for record in json_records.loads(content):
            yield json.dumps(record, ensure_ascii=False).encode() + b"\n"
    except ValueError as error:
        raise _unreadable(file, f"not a whole JSON array: {error}") from error


def _copy_array(file: File, scratch: str) -> None:
    with open(scratch, "wb") as out:
        out.writelines(_array_as_lines(file))


def _lines_reader(file: File) -> ReadRange:
    if not (opened := _opened(file)).is_array:
        return opened.read
    lines = b"".join(_array_as_lines(file))
    return lambda start, size: lines[start : start + size]


class JsonLinesReader(ShardReader):
    def __init__(self, layout: Layout) -> None:
        self._read = verifying_reader(layout.file)
        self._chunk = 8 * CHUNK_BYTES if storage.has_latency(layout.file.path) else CHUNK_BYTES

    def _scan(self, span: Span, start: int, stop: int) -> Iterator[list[Line]]:
        return scan_lines(self._read, start, stop, aligned=start == span.start, chunk=self._chunk)

    def _lines(self, span: Span, start: int, stop: int) -> list[Line]:
        return [line for lines in self._scan(span, start, stop) for line in lines if not json_records.is_blank(line)]

    def read_blocks(self, span: Span, blocks: range, block_bytes: int, columns: Columns) -> Documents:
        return json_records.extract(self._lines(span, *span.bytes_of(blocks, block_bytes)), columns)

    def read_all(self, span: Span, columns: Columns) -> Iterator[Documents]:
        return (json_records.extract(lines, columns) for lines in self._scan(span, *span))

    def read_ends(self, span: Span, columns: Columns) -> Documents:
        if span.is_covered_by_ends:
            return json_records.extract(self._lines(span, *span), columns)
        floor = span.start + END_BYTES
        head = self._lines(span, span.start, floor)
        tail: list[Line] = []
        stop, reach = span.stop, END_BYTES
        while not tail and stop > floor:  # the last line may be long
            start = max(stop - reach, floor)
            tail = self._lines(span, start, stop)
            stop, reach = start, min(3 * reach, self._chunk)
        return json_records.extract(head + tail, columns)

    def column_types(self, span: Span) -> dict[str, str]:
        chunks = scan_lines(self._read, *span, aligned=True, chunk=END_BYTES)
        rows = map(json_records.parse, itertools.chain.from_iterable(chunks))
        return next((json_records.column_types(row) for row in rows if isinstance(row, dict)), {})


class Format(RecordFormat):
    open = JsonLinesReader

    def lay_out(self, file: File, cache: Cache, columns: Columns | None = None) -> Layout:
        opened, lost = _opened(file), None
        if opened.is_array or opened.is_compressed:
            file, lost = seekable_copy(file, cache, "jsonl", _copy_array if opened.is_array else inflate_to)
        return Layout(file=file, extent=file.size, data_bytes=file.size, lost=lost, of_array=opened.is_array)

    def read_fields(self, file: File, layout: Layout, span: Span, names: Sequence[str]) -> Iterator[Fields]:
        chunks = scan_lines(verifying_reader(layout.file), *span, aligned=True, chunk=CHUNK_BYTES)
        for line in itertools.chain.from_iterable(chunks):
            if isinstance(row := json_records.parse(line), dict):
                values = {name: json_records.reach(row, name) for name in names}
                yield line.offset, {name: value for name, value in values.items() if value is not json_records.ABSENT}

    def count_records(self, file: File) -> int:
        return self.positions(file, [])[1]

    def positions(self, file: File, records: Sequence[int]) -> tuple[list[int], int]:
        found: dict[int, int] = {}
        count = end = 0
        for lines in scan_lines(_lines_reader(file), 0, sys.maxsize, aligned=True, chunk=CHUNK_BYTES):
            offsets = [line.offset for line in lines if not json_records.is_blank(line)]
            found |= {number: offsets[number - count] for number in records if 0 <= number - count < len(offsets)}
            count, end = count + len(offsets), lines[-1].offset + lines[-1].size
        return [found.get(number, end) for number in records], count

    def count_blocks(self, layout: Layout, span: Span, block_bytes: int) -> int:
        return span.count_byte_blocks(block_bytes)

    def lines_at(self, layout: Layout, positions: Iterable[int]) -> dict[int, int]:
        return line_numbers(verifying_reader(layout.file), positions)
