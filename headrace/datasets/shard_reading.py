"""Reads a shard as its split means it: with nested names resolved, ids decoded, conversations in one form, private
values replaced, and padding, forgotten documents and the other side of a holdout left out."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace import storage
from headrace.cache import Cache
from headrace.datasets.manifest import DataKind, RawIds, Shard, Source, Split, privacy_marks
from headrace.datasets.tuning_columns import Meanings, meanings_of_a_conversation, meanings_of_a_pair
from headrace.datasets.tuning_records import Record, ShapeError, read_conversation, read_pair
from headrace.formats import DOCUMENTS, FORMATS, format_for
from headrace.formats.conversations import MalformedError
from headrace.formats.documents import place_of
from headrace.formats.hashing import are_held_out, document_hashes
from headrace.formats.interface import (
    LABELS,
    Columns,
    Damage,
    Documents,
    FileFormat,
    Integers,
    Layout,
    MaskedColumns,
    OptionalColumns,
    UnreadableShardError,
    is_labelled,
    label_names,
    mask_names,
)
from headrace.limits import MAX_RECORD_BYTES
from headrace.meter import note_share
from headrace.privacy.bans import are_banned, read_ban
from headrace.privacy.finding import Kind
from headrace.privacy.redaction import redacted
from headrace.storage import File

_CACHE_VERSION = 2  # raised when a file that is read in the same way gives other documents
_IGNORED_LABEL = -100


def require_downloaded(file: File) -> None:
    if storage.is_pointer(file):
        raise UnreadableShardError(file.path, Damage("not_downloaded", None, 0, storage.NOT_DOWNLOADED, 0))


def lay_out(file: File, file_format: FileFormat, cache: Cache, columns: Columns | None) -> Layout:
    """Without `columns`, it gives the blocks of version 1 of the data order."""
    require_downloaded(file)
    return format_for(file_format).lay_out(file, cache, columns)


def _meanings(split: Split) -> Meanings:
    """Of the columns that are read of tuning data. Empty for any other."""
    columns, named = split.columns.names, split.named_columns
    if split.columns.token_ids or split.kind == "text":
        return {}
    if split.kind == "pairs":
        return meanings_of_a_pair(columns if named is None else named)
    # Our own copies hold the whole conversation under the split's column.
    by_place = dict(zip(columns, ("messages", "tools"), strict=False))
    return meanings_of_a_conversation(columns[:1] if named is None else named) | by_place


class Reading(NamedTuple):
    """How one source is read: all that decides which documents a file of it gives."""

    format: FileFormat
    kind: DataKind
    columns: Columns
    may_be_padded: bool
    raw_ids: tuple[RawIds, ...]
    holdout_fraction: float
    is_held_out: bool
    meanings: Meanings
    redact: tuple[Kind, ...] = ()
    ban: str = ""

    @classmethod
    def of(cls, source: Source, split: Split) -> "Reading":
        split = split.only_text() if source.text_column else split
        return cls(
            format=source.format,
            kind=split.kind,
            columns=split.columns,
            may_be_padded=split.columns.token_ids and not split.tokenized_by,
            raw_ids=source.raw_ids,
            holdout_fraction=split.holdout_fraction,
            is_held_out=split.is_held_out,
            meanings=_meanings(split),
            redact=source.redact,
            ban=source.ban,
        )

    @property
    def stored_columns(self) -> Columns:
        if self.meanings:
            return OptionalColumns(tuple(self.meanings), token_ids=False)
        return MaskedColumns(*self.columns) if self.may_be_padded else self.columns

    @property
    def layout_columns(self) -> Columns | None:
        return self.stored_columns if self.format in FORMATS and FORMATS[self.format].by_columns else None

    @property
    def _more_columns(self) -> list[object]:
        if self.may_be_padded:
            return ["all masks"]
        return [self.meanings] if len(self.meanings) > len(self.columns.names) else []

    @property
    def cache_key(self) -> list[object]:
        how = [self.format, self.columns, _CACHE_VERSION, self.may_be_padded, self.raw_ids]
        return [*how, self.holdout_fraction, self.is_held_out, *self._more_columns, *self.privacy_marks]

    @property
    def cache_marks(self) -> list[object]:
        """For cache keys, beside format and columns. Empty for plain text in rows, whose stored keys have none."""
        is_other = self.layout_columns or self.may_be_padded or self.holdout_fraction
        marks: list[object] = [_CACHE_VERSION, self.raw_ids, self.holdout_fraction] if is_other else []
        marks += ["conversations"] if self.kind == "conversations" else []
        return [*marks, *self._more_columns, *self.privacy_marks]

    @property
    def privacy_marks(self) -> list[object]:
        return privacy_marks(self.redact, self.ban)

    def without_forgotten(self, documents: Documents) -> Documents:
        if not self.ban:
            return documents
        is_banned = are_banned(documents, self.columns.token_ids, read_ban(self.ban))
        kept = documents.only(~is_banned)
        kept.forgotten = [*documents.forgotten, *map(int, itertools.compress(documents.positions, is_banned))]
        return kept

    def made_private(self, documents: Documents) -> Documents:
        """The registry may know a forgotten document only as it was redacted, so the ban is asked twice."""
        documents = self.without_forgotten(documents)
        if not self.redact:
            return documents
        counts = documents.redacted
        documents.columns = [[redacted(each, self.redact, counts) for each in column] for column in documents.columns]
        return self.without_forgotten(documents)


def _from_bytes(content: bytes, stored: RawIds) -> Integers:
    if stored.compressed:
        stream = zlib.decompressobj()
        content = stream.decompress(content, MAX_RECORD_BYTES)
        if not stream.eof:
            raise ValueError("it is cut off, or over the limit")
    return np.frombuffer(content, np.dtype(stored.dtype).newbyteorder("<")).astype(np.int64)


class _Stored(NamedTuple):
    """How a shard holds the wanted columns. Their masks come after them."""

    columns: Columns
    raw: list[RawIds]  # for each of them, or for none
    masks: dict[int, int]  # from a column's place to its mask's
    labels: tuple[int, ...] = ()  # the places of those that tell the targets


def _targets(ids: Integers, labels: dict[str, Integers]) -> Integers:
    """1 on the ids that are targets."""
    is_target = np.ones(len(ids), bool)
    for name, values in labels.items():
        counts = values != (_IGNORED_LABEL if name == LABELS else 0)
        if not len(values) or (name == LABELS and counts.all()):  # they may be anything, and leave nothing out
            continue
        if len(values) != len(ids):
            raise ValueError(f"the record has {len(ids):,} ids but {len(values):,} entries in {name!r}")
        if name == LABELS and (values != ids)[counts].any():
            raise ValueError(
                f"the record's {name!r} are other ids than its own. Leave them unshifted, as transformers does"
            )
        is_target &= counts
    return is_target.astype(np.int64)


class OpenShard:
    def __init__(self, shard: Shard, reading: Reading) -> None:
        assert shard.layout is not None
        self._reader, self._span, self._reading = format_for(reading.format).open(shard.layout), shard.span, reading

    def column_types(self) -> dict[str, str]:
        return self._reader.column_types(self._span)

    @functools.cached_property
    def _stored(self) -> _Stored:
        columns = self._reading.stored_columns
        if not self._reading.may_be_padded and not any("." in name for name in columns.names):
            return _Stored(columns, [], {})
        known = {each.column: each for each in self._reading.raw_ids}
        types = {name: "token ids" if name in known else kind for name, kind in self.column_types().items()}
        # TFDS joins the names of nested features with a slash.
        slashed = {name: name.replace(".", "/") for name in columns.names if name not in types}
        names = [slashed[name] if slashed.get(name) in types else name for name in columns.names]
        masks = mask_names(columns._replace(names=tuple(names)), types) if self._reading.may_be_padded else {}
        labels: tuple[int, ...] = ()
        if is_labelled(columns):
            names = [names[0], *label_names(types)]
            labels = tuple(range(1, len(names)))
        places = {names.index(name): len(names) + at for at, name in enumerate(masks)}
        names += masks.values()
        raw = [known[name] for name in names] if known.keys() >= {*names} else []
        return _Stored(type(columns)(tuple(names), columns.token_ids and not raw), raw, places, labels)

    @property
    def stored_names(self) -> tuple[str, ...]:
        """The wanted columns as the shard names them, and then their masks."""
        return self._stored.columns.names

    def _tuning_record(self, position: int, values: Sequence[bytes | None]) -> Record | Damage:
        reading = self._reading
        by_name = dict(zip(reading.meanings, values, strict=True))
        count = len(reading.columns.names)
        size = sum(len(each or b"") for each in values)
        try:
            if reading.kind == "conversations":
                return read_conversation(by_name, reading.meanings, tools_apart=count == 2)
            return read_pair(by_name, reading.meanings, with_prompt=count == 3)
        except ShapeError as error:
            return Damage("unknown_shape", position, size, str(error))
        except MalformedError as error:
            return Damage("malformed_conversation", position, size, f"the conversation is malformed: {error}")

    def _ids(self, values: Sequence[Any]) -> list[Integers]:
        stored, names = self._stored, self._stored.columns.names
        try:
            values = [*map(_from_bytes, values, stored.raw)] if stored.raw else list(values)
        except (ValueError, zlib.error) as error:
            raise ValueError(f"the record does not hold the ids that features.json describes ({error})") from error
        kept = values[: len(self._reading.columns.names)]
        labelled = is_labelled(self._reading.columns)
        if labelled:
            kept = [values[0], _targets(values[0], {names[at]: values[at] for at in stored.labels})]
        for column, mask in stored.masks.items():
            if len(values[mask]) != len(values[column]):
                lengths = f"{len(values[column]):,} ids but {len(values[mask]):,} entries"
                raise ValueError(f"the record has {lengths} in {names[mask]!r}")
            for at in (0, 1) if labelled else (column,):
                kept[at] = kept[at][values[mask] != 0]
        return kept

    def _record(self, position: int, values: Sequence[Any]) -> list[Any] | Damage:
        if self._reading.meanings:
            record = self._tuning_record(position, values)
            return record if isinstance(record, Damage) else record.documents
        try:
            return self._ids(values)
        except ValueError as error:
            return Damage("wrong_type", position, sum(map(len, values)), str(error))

    def records_at_ends(self) -> list[Record]:
        """The sound records at the ends of a shard of tuning data."""
        ends = self._reader.read_ends(self._span, self._stored.columns)
        records = (self._tuning_record(0, values) for values in zip(*ends.columns, strict=True))
        return [each for each in records if isinstance(each, Record)]

    def _finished(self, documents: Documents) -> Documents:
        reading = self._reading
        if self._stored.raw or self._stored.masks or reading.meanings or is_labelled(reading.columns):
            records = zip(documents.positions, *documents.columns, strict=True)
            documents = Documents([[] for _ in reading.columns.names], [], documents.damage)
            for position, *values in records:
                documents.add(int(position), self._record(int(position), values))
        documents = reading.made_private(documents)
        if not reading.holdout_fraction:
            return documents
        held_out = are_held_out(document_hashes(documents, reading.columns.token_ids), reading.holdout_fraction)
        return documents.only(held_out == reading.is_held_out)

    def _noted(self, documents: Documents) -> Documents:
        if documents:
            note_share((int(documents.positions[0]) - self._span.start) / (self._span.stop - self._span.start))
        return documents

    def read_blocks(self, blocks: range, block_bytes: int) -> Documents:
        return self._finished(self._reader.read_blocks(self._span, blocks, block_bytes, self._stored.columns))

    def read_all(self, packed: bool = False) -> Iterator[Documents]:
        packed = packed and not self._reading.meanings and not self._reading.redact  # each record is parsed anyway
        read: Callable[..., Iterator[Documents]] = self._reader.read_packed if packed else self._reader.read_all
        return map(self._finished, map(self._noted, read(self._span, self._stored.columns)))

    def read_ends(self) -> Documents:
        return self._finished(self._reader.read_ends(self._span, self._stored.columns))


def describe_damage(damage: Damage, shard: Shard, file_format: FileFormat) -> str:
    assert shard.layout is not None
    if file_format == DOCUMENTS:
        return f"{place_of(shard.file.path, damage.offset or 0)[0]}: {damage.message}"
    lines = format_for(file_format).lines_at(shard.layout, [damage.offset or 0])
    unit = "record" if shard.layout.of_array else "line"
    return damage.describe(shard.file.path, lines.get(damage.offset or 0), unit)
