"""Documents that are a file each. A shard is a bundle of a few hundred, so that many small files cost little.

The shard's own file is a list of its members, in the cache. It is read through a pack, which holds their texts and then
an index. A new pack takes the unchanged files from earlier ones, so each version of a file is read once.
A position is a member's number.
"""

import contextlib
import functools
import hashlib
import json
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from headrace import storage
from headrace.cache import Cache, CacheEntry, DamagedCacheError, verified, verifying_reader
from headrace.errors import DataError
from headrace.formats.document_text import UnreadableDocumentError, stored_bytes, text_of
from headrace.formats.frames import CHUNK_BYTES
from headrace.formats.interface import (
    Columns,
    Damage,
    Documents,
    Fields,
    Layout,
    OptionalColumns,
    RecordFormat,
    ShardReader,
    Span,
)
from headrace.meter import note_share
from headrace.parallel import IO_THREADS, map_in_threads
from headrace.schema import Stored
from headrace.storage import File

TEXT = "text"
_VERSION = 1  # raised when the same file gives another text
_LIST, _EARLIER = "files.json", "earlier.json"
_INDEX_SIZE_BYTES = 8
_END_RECORDS = 8


class Member(NamedTuple):
    path: str
    size: int
    stamp: str
    change_time: int | None

    @property
    def file(self) -> File:
        return File(self.path, self.size, self.stamp)


class PackedMember(NamedTuple):
    member: Member
    sha256: str  # of the file as it is stored
    offset: int
    length: int
    damage: Sequence[str]  # its kind and its message, if the file gives no text


class _Pack(Stored):
    layout: Layout


def _entry_of(bundle: str) -> CacheEntry:
    return CacheEntry(bundle.rpartition("/")[0])


def is_bundle(path: str) -> bool:
    return path.split("/")[-3::2] == ["documents", _LIST]


def _layout_if_packed(bundle: str) -> Layout | None:
    pack = _entry_of(bundle).load(_Pack)
    return pack.layout if pack and pack.layout.file == storage.stat(pack.layout.file.path) else None


def is_packed(bundle: str) -> bool:
    return storage.stat(_entry_of(bundle).path("result.json")) is not None


def write_bundle(members: Sequence[Member], cache: Cache, earlier: Iterable[str] = ()) -> File:
    """`earlier` are bundles that may hold some of the same files."""
    entry = cache.entry("documents", _VERSION, json.dumps(members))
    content = json.dumps(members, indent=0).encode()
    if storage.read_from(path := entry.path(_LIST), 0) != content:  # a new stamp would look like new data
        storage.write(entry.path(_EARLIER), json.dumps([*earlier]).encode())
        storage.write(path, content)
    file = storage.stat(path)
    assert file is not None
    return file


@functools.lru_cache(8)
def members_of(bundle: str) -> list[Member]:
    return [*map(Member._make, json.loads(storage.read(verified(bundle))))]


def place_of(path: str, record: int) -> tuple[str, int]:
    """A record of a shard, as a person would look it up: a bundle's is a file of its own."""
    return (members_of(path)[record].path, 0) if is_bundle(path) else (path, record)


@functools.lru_cache(1024)
def index_of(pack: File) -> list[PackedMember]:
    read = verifying_reader(pack)
    size = int.from_bytes(read(pack.size - _INDEX_SIZE_BYTES, _INDEX_SIZE_BYTES))
    rows = json.loads(read(pack.size - _INDEX_SIZE_BYTES - size, size))
    return [PackedMember(Member(*member), *rest) for member, *rest in rows]


def _earlier_texts(bundle: str) -> dict[Member, tuple[File, PackedMember]]:
    known: dict[Member, tuple[File, PackedMember]] = {}
    with contextlib.suppress(FileNotFoundError, ValueError, DamagedCacheError):  # then the files are read again
        for layout in filter(None, map(_layout_if_packed, json.loads(storage.read(_entry_of(bundle).path(_EARLIER))))):
            known |= {each.member: (layout.file, each) for each in index_of(layout.file) if not each.damage}
    return known


def _pack(bundle: str) -> Layout:
    members, known = members_of(bundle), _earlier_texts(bundle)

    def read(member: Member) -> tuple[bytes, str, Sequence[str]]:
        if member in known:
            pack, packed = known[member]
            with contextlib.suppress(DataError, DamagedCacheError):
                return verifying_reader(pack)(packed.offset, packed.length), packed.sha256, ()
        try:
            content = stored_bytes(member.file)
            return text_of(member.file, content), hashlib.sha256(content).hexdigest(), ()
        except UnreadableDocumentError as error:
            return b"", "", error.args

    index: list[PackedMember] = []
    path = _entry_of(bundle).unused_path("texts", "pack")
    at_once = storage.threads_for(members[0].path, IO_THREADS // 2)
    with storage.writing(path) as scratch, open(scratch, "wb") as out:
        for first in range(0, len(members), at_once):
            note_share(first / len(members))
            some = members[first : first + at_once]
            for member, (text, sha256, damage) in zip(some, map_in_threads(read, some, at_once), strict=True):
                index.append(PackedMember(member, sha256, out.tell(), len(text), damage))
                out.write(text)
        data_bytes = out.tell() + sum(each.member.size for each in index if each.damage)
        out.write(out.write(json.dumps(index).encode()).to_bytes(_INDEX_SIZE_BYTES))
    layout = Layout.model_validate({"file": storage.stat(path), "extent": len(members), "data_bytes": data_bytes})
    _entry_of(bundle).save(_Pack(layout=layout))
    return layout


def _records_per_block(layout: Layout, block_bytes: int) -> int:
    return max(1, block_bytes * layout.extent // max(layout.data_bytes, 1))


class PackReader(ShardReader):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def _read(self, start: int, stop: int, columns: Columns) -> Documents:
        documents, packed = Documents.none_of(columns), index_of(self._layout.file)[start:stop]
        if not packed:
            return documents
        first = packed[0].offset
        content = verifying_reader(self._layout.file)(first, packed[-1].offset + packed[-1].length - first)
        is_readable = isinstance(columns, OptionalColumns) or (columns.are_one_text and columns.names[0] == TEXT)
        for position, each in enumerate(packed, start):
            text = content[each.offset - first : each.offset - first + each.length]
            if each.damage:
                documents.add(position, Damage(each.damage[0], position, each.member.size, each.damage[1]))
            elif is_readable:
                documents.add(position, [text if name == TEXT else None for name in columns.names])
            else:
                documents.add(position, Damage("missing_column", position, len(text), f"a document is only {TEXT!r}"))
        return documents

    def read_blocks(self, span: Span, blocks: range, block_bytes: int, columns: Columns) -> Documents:
        step = _records_per_block(self._layout, block_bytes)
        return self._read(span.start + blocks.start * step, min(span.start + blocks.stop * step, span.stop), columns)

    def read_all(self, span: Span, columns: Columns) -> Iterator[Documents]:
        step = _records_per_block(self._layout, CHUNK_BYTES)
        return (self._read(start, min(start + step, span.stop), columns) for start in range(*span, step))

    def read_ends(self, span: Span, columns: Columns) -> Documents:
        """And all damage between them, which the index knows."""
        head = min(span.start + _END_RECORDS, span.stop)
        tail = max(head, span.stop - _END_RECORDS)
        documents = self._read(span.start, head, columns)
        for damaged in (at for at in range(head, tail) if index_of(self._layout.file)[at].damage):
            documents.extend(self._read(damaged, damaged + 1, columns))
        documents.extend(self._read(tail, span.stop, columns))
        return documents

    def column_types(self, span: Span) -> dict[str, str]:
        return {TEXT: "text"}


def _fields(path: str) -> dict[str, Any]:
    """A folder like `customer=acme` is a column, as it is for shards."""
    *folders, name = path.split("/")
    parts = (urllib.parse.unquote(folder).partition("=") for folder in folders)
    return {key: value for key, sign, value in parts if sign} | {"path": path, "name": name}


class Format(RecordFormat):
    open = PackReader

    def lay_out(self, file: File, cache: Cache, columns: Columns | None = None) -> Layout:
        return _layout_if_packed(file.path) or _pack(file.path)

    def count_records(self, file: File) -> int:
        return len(members_of(file.path))

    def count_blocks(self, layout: Layout, span: Span, block_bytes: int) -> int:
        return -(-(span.stop - span.start) // _records_per_block(layout, block_bytes))

    def read_fields(self, file: File, layout: Layout, span: Span, names: Sequence[str]) -> Iterator[Fields]:
        for position, each in enumerate(index_of(layout.file)[span.start : span.stop], span.start):
            yield position, {name: value for name, value in _fields(each.member.path).items() if name in names}

    def field_names(self, file: File, layout: Layout, span: Span) -> list[str]:
        return [*_fields(members_of(file.path)[span.start].path)]
