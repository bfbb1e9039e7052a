"""Reads a shard as its split means it: with nested names resolved, ids decoded, conversations in one form, and
padding and the other side of a holdout left out."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace import storage
from headrace.cache import Cache
from headrace.datasets.manifest import FIRST_RULES, RawIds, Shard, Source, Split
from headrace.datasets.tuning_columns import PAIR, Meanings, meanings_of_a_conversation, meanings_of_a_pair
from headrace.datasets.tuning_records import Record, ShapeError, read_conversation, read_pair
from headrace.formats import FORMATS, format_for
from headrace.formats.conversations import MalformedError
from headrace.formats.hashing import are_held_out, document_hashes
from headrace.formats.interface import (
    LABELS,
    Columns,
    Damage,
    Documents,
    FileFormat,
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
from headrace.storage import File

_SECOND_RULES = 2  # later ones read text and ids in the same way, and so share what is cached of a file
_IGNORED_LABEL = -100


def require_downloaded(file: File) -> None:
    if storage.is_pointer(file):
        raise UnreadableShardError(file.path, Damage("not_downloaded", None, 0, storage.NOT_DOWNLOADED, 0))


def _meanings(split: Split) -> Meanings:
    """Of the columns that are read of tuning data. Empty for any other."""
    columns = split.columns.names
    if split.columns.token_ids or split.is_plain_text:
        return {}
    by_place = dict(
        zip(columns, ("messages", "tools") if split.holds_conversations else PAIR[-len(columns) :], strict=False)
    )
    if split.rules <= _SECOND_RULES:
        return by_place
    if not split.holds_conversations:
        return meanings_of_a_pair(columns if split.named_columns is None else split.named_columns)
    # Our own copies hold the whole conversation under the split's column.
    return meanings_of_a_conversation(columns[:1] if split.named_columns is None else split.named_columns) | by_place


class Reading(NamedTuple):
    """All that decides which documents a file gives."""

    format: FileFormat
    columns: Columns
    rules: int
    may_be_padded: bool
    raw_ids: tuple[RawIds, ...]
    holdout_fraction: float
    is_held_out: bool
    holds_conversations: bool
    meanings: Meanings
    knows_all_masks: bool

    @classmethod
    def of(cls, source: Source, split: Split) -> "Reading":
        padded = split.columns.token_ids and split.rules > FIRST_RULES and not split.tokenized_by
        return cls(
            format=source.format,
            columns=split.columns,
            rules=min(split.rules, _SECOND_RULES),
            may_be_padded=padded,
            raw_ids=source.raw_ids,
            holdout_fraction=split.holdout_fraction,
            is_held_out=split.is_held_out,
            holds_conversations=split.holds_conversations,
            meanings=_meanings(split),
            knows_all_masks=padded and split.rules > _SECOND_RULES,
        )

    @property
    def stored_columns(self) -> Columns:
        if self.meanings:
            return OptionalColumns(tuple(self.meanings), token_ids=False)
        return MaskedColumns(*self.columns) if self.knows_all_masks else self.columns

    @property
    def layout_columns(self) -> Columns | None:
        return self.stored_columns if self.rules > FIRST_RULES and FORMATS[self.format].by_columns else None

    @property
    def _more_columns(self) -> list[object]:
        if self.knows_all_masks:
            return ["all masks"]
        return [self.meanings] if len(self.meanings) > len(self.columns.names) else []

    @property
    def cache_key(self) -> list[object]:
        how = [self.format, self.columns, self.rules, self.may_be_padded, self.raw_ids]
        return [*how, self.holdout_fraction, self.is_held_out, *self._more_columns]

    @property
    def cache_marks(self) -> list[object]:
        """For cache keys, beside format and columns. Empty where the first release read the same."""
        is_other = self.layout_columns or self.may_be_padded or self.holdout_fraction
        marks: list[object] = [self.rules, self.raw_ids, self.holdout_fraction] if is_other else []
        return [*marks, *(["conversations"] if self.holds_conversations else []), *self._more_columns]

    def lay_out(self, file: File, cache: Cache) -> Layout:
        if self.rules > FIRST_RULES:
            require_downloaded(file)
        return format_for(self.format).lay_out(file, cache, self.layout_columns)


def _from_bytes(content: bytes, stored: RawIds) -> Any:
    if stored.compressed:
        content = (stream := zlib.decompressobj()).decompress(content, MAX_RECORD_BYTES)
        if not stream.eof:
            raise ValueError("it is cut off, or over the limit")
    return np.frombuffer(content, np.dtype(stored.dtype).newbyteorder("<")).astype(np.int64)


class _Stored(NamedTuple):
    """How a shard holds the wanted columns. Their masks come after them."""

    columns: Columns
    raw: list[RawIds]  # for each of them, or for none
    masks: dict[int, int]  # from a column's place to its mask's
    labels: tuple[int, ...] = ()  # the places of those that tell the targets


def _targets(ids: Any, labels: dict[str, Any]) -> Any:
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
        names = [
            other if name not in types and (other := name.replace(".", "/")) in types else name
            for name in columns.names
        ]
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
        reading, size = self._reading, sum(len(each or b"") for each in values)
        by_name, count = dict(zip(reading.meanings, values, strict=True)), len(reading.columns.names)
        try:
            if reading.holds_conversations:
                return read_conversation(by_name, reading.meanings, tools_apart=count == 2)
            return read_pair(by_name, reading.meanings, with_prompt=count == 3)
        except ShapeError as error:
            return Damage("unknown_shape", position, size, str(error))
        except MalformedError as error:
            return Damage("malformed_conversation", position, size, f"the conversation is malformed: {error}")

    def _ids(self, values: Sequence[Any]) -> list[Any]:
        stored, names = self._stored, self._stored.columns.names
        try:
            values = [*map(_from_bytes, values, stored.raw)] if stored.raw else list(values)
        except (ValueError, zlib.error) as error:
            raise ValueError(f"the record does not hold the ids that features.json describes ({error})") from error
        kept = values[: len(self._reading.columns.names)]
        if labelled := is_labelled(self._reading.columns):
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

    def shapes(self) -> list[str]:
        """Of the sound records at the ends of a shard of tuning data."""
        ends = self._reader.read_ends(self._span, self._stored.columns)
        records = (self._tuning_record(0, values) for values in zip(*ends.columns, strict=True))
        return [each.shape for each in records if isinstance(each, Record)]

    def _finished(self, documents: Documents) -> Documents:
        reading = self._reading
        if self._stored.raw or self._stored.masks or reading.meanings or is_labelled(reading.columns):
            records = zip(documents.positions, *documents.columns, strict=True)
            documents = Documents([[] for _ in reading.columns.names], [], documents.damage)
            for position, *values in records:
                documents.add(int(position), self._record(int(position), values))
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
        packed = packed and not self._reading.meanings  # each record is parsed anyway
        read: Callable[..., Iterator[Documents]] = self._reader.read_packed if packed else self._reader.read_all
        return map(self._finished, map(self._noted, read(self._span, self._stored.columns)))

    def read_ends(self) -> Documents:
        return self._finished(self._reader.read_ends(self._span, self._stored.columns))


def describe_damage(damage: Damage, shard: Shard, file_format: FileFormat) -> str:
    assert shard.layout is not None
    lines = format_for(file_format).lines_at(shard.layout, [damage.offset or 0])
    return damage.describe(
        shard.file.path, lines.get(damage.offset or 0), "record" if shard.layout.of_array else "line"
    )
