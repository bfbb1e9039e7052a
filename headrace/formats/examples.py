"""Columns out of serialized Examples, and Examples out of columns."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from headrace.formats.interface import (
    Columns,
    Damage,
    Documents,
    Fields,
    Integers,
    OptionalColumns,
    unread_mask_fault,
    unread_masks,
)
from headrace.formats.protos import Example, Feature, Int64List, JoinedExamples, ShallowExample

# A varint holds 7 bits a byte, lowest first, and all bytes but its last have the top bit set.
_LAST, _BEFORE = np.divmod(np.arange(1 << 16, dtype=np.int32), 1 << 8)
# An id's value by its last byte and the one before, which settles all ids below 16,384.
_BY_LAST_TWO = np.where(_BEFORE >= 0x80, _LAST << 7 | _BEFORE & 0x7F, _LAST)
_LONGEST = 4
Values = list[bytes] | list[float] | list[int]
_TEXTS = ("text", "empty")
_IDS_AT_ONCE = 1 << 18
_JOINED_BYTES = 16 << 20  # joining makes several copies


def encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + encode_varint(value >> 7)


def decode_varints(packed: list[bytes]) -> list[Integers] | None:
    """The ids of many records in a few array operations. None unless all are plain, of at most 28 bits."""
    if not all(each and each[-1] < 0x80 for each in packed):
        return None
    padded = b"".join([bytes(_LONGEST), *packed])
    content = np.frombuffer(padded, np.uint8)
    continues = content >= 0x80
    ends = (~continues[_LONGEST:]).nonzero()[0]
    pairs = np.ndarray(len(padded) - _LONGEST, "<u2", padded, _LONGEST - 1, (1,))
    ids = _BY_LAST_TWO.take(np.ascontiguousarray(pairs).take(ends))
    two_before = continues[_LONGEST - 1 : -1] & continues[_LONGEST - 2 : -2]
    if two_before.any():
        longer = two_before.take(ends).nonzero()[0]
        for back in range(2, _LONGEST):
            ids[longer] = ids[longer] << 7 | content[ends[longer] + _LONGEST - back] & 0x7F
            longer = longer[continues[ends[longer] + _LONGEST - back - 1]]
        if len(longer):
            return None
    bounds = [0, *ends.searchsorted([*itertools.accumulate(map(len, packed))]).tolist()]
    return [ids[start:stop] for start, stop in itertools.pairwise(bounds)]


def feature_values(feature: Any) -> Values:
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []


def _single_value(feature: Any) -> Any:
    values = feature_values(feature)
    if len(values) != 1:
        return values or None
    return np.float32(values[0]) if isinstance(values[0], float) else values[0]


def fields_of(payloads: Iterable[bytes], positions: Iterable[int], names: Sequence[str]) -> Iterator[Fields]:
    for payload, position in zip(payloads, positions, strict=True):
        try:
            unparsed = ShallowExample.FromString(payload).features.feature
            # TFDS joins the names of nested features with a slash.
            keys = {name: key for name in names for key in (name.replace(".", "/"), name) if key in unparsed}
            yield position, {name: _single_value(Feature.FromString(unparsed[key])) for name, key in keys.items()}
        except DecodeError:
            continue


def serialize(features: Mapping[str, bytes | Sequence[int]]) -> bytes:
    example = Example()
    for name, value in features.items():
        if isinstance(value, bytes):
            example.features.feature[name].bytes_list.value.append(value)
        else:
            example.features.feature[name].int64_list.SetInParent()
            example.features.feature[name].int64_list.value.extend(value)
    return bytes(example.SerializeToString(deterministic=True))


def _nested(tags: bytes, size: int) -> bytes:
    """What stands before `size` bytes that are the content of these fields, each inside the last."""
    start = b""
    for tag in reversed(tags):
        start = bytes([tag]) + encode_varint(size + len(start)) + start
    return start


@functools.lru_cache(1 << 16)
def _before_text(name: str, size: int) -> bytes:
    entry = _nested(b"\x0a", len(name.encode())) + name.encode() + _nested(b"\x12\x0a\x0a", size)
    return _nested(b"\x0a\x0a", len(entry) + size) + entry


def serialize_text(name: str, text: bytes) -> bytes:
    """What `serialize` gives for one text, several times as fast."""
    return _before_text(name, len(text)) + text


def serialize_ids(features: Mapping[str, Integers]) -> bytes:
    """What `serialize` gives for arrays of ids, without a Python integer for each id of a long one."""
    if max(map(len, features.values())) <= _IDS_AT_ONCE:
        return serialize({name: ids.tolist() for name, ids in features.items()})
    parts: list[bytes] = []
    for name, ids in sorted(features.items()):
        lists = (Int64List(value=ids[at : at + _IDS_AT_ONCE].tolist()) for at in range(0, len(ids), _IDS_AT_ONCE))
        fields = (each.SerializeToString() for each in lists)
        packed = [each[len(_wrapping(b"\x0a", len(each))) :] for each in fields]
        size = sum(map(len, packed))
        start = _nested(b"\x0a", len(name.encode())) + name.encode() + _nested(b"\x12\x1a\x0a", size)
        parts += [_nested(b"\x0a", len(start) + size), start, *packed]
    return b"".join([_nested(b"\x0a", sum(map(len, parts))), *parts])


def _type_of(feature: Any) -> str:
    kind = feature.WhichOneof("kind")
    if kind == "bytes_list":
        return "text" if len(feature.bytes_list.value) <= 1 else "list of texts"
    return {"int64_list": "token ids", "float_list": "floats", None: "empty"}[kind]


def column_types(payload: bytes) -> dict[str, str]:
    try:
        features = Example.FromString(payload).features.feature
    except DecodeError:
        return {}
    return {name: _type_of(features[name]) for name in sorted(features)}


def _wrapping(tags: bytes, size: int) -> bytes:
    """How a message of `size` bytes starts if it is nothing but these fields, each inside the last."""
    start = b""
    for tag in tags:
        lengths = (encode_varint(size - len(start) - 1 - width) for width in range(1, min(size - len(start), 6)))
        length = next((each for width, each in enumerate(lengths, 1) if len(each) == width), None)
        if length is None:
            return bytes(size + 1)  # no message of this size starts so
        start += bytes([tag]) + length
    return start


_ONLY_FEATURES, _ONE_TEXT, _PACKED_IDS = (
    functools.lru_cache(1 << 16)(functools.partial(_wrapping, tags)) for tags in (b"\x0a", b"\x0a\x0a", b"\x1a\x0a")
)


def _extract_regular(payloads: list[bytes], columns: Columns) -> list[list[Any]] | None:
    """The fast path, for when every record holds exactly what is wanted. It parses them all in one call."""
    # Joining hides where each record ends, so each must first prove to be one whole field.
    if not all(map(bytes.startswith, payloads, map(_ONLY_FEATURES, map(len, payloads)))):
        return None
    try:
        records = JoinedExamples.FromString(b"".join(payloads)).features
    except DecodeError:
        return None
    if any(name in record.feature for name in unread_masks(columns) for record in records):
        return None
    found = []
    for name in columns.names:
        features = [record.feature[name] for record in records]
        starts = [*map(_PACKED_IDS if columns.token_ids else _ONE_TEXT, map(len, features))]
        if not all(map(bytes.startswith, features, starts)):
            return None
        texts = [*map(bytes.removeprefix, features, starts)]
        if (values := decode_varints(texts) if columns.token_ids else texts) is None:
            return None
        found.append(values)
    return found


def _extract_one(payload: bytes, columns: Columns, unread: list[str]) -> list[Any] | tuple[str, str]:
    """The record's values, or the kind and description of its fault."""
    try:
        unparsed = ShallowExample.FromString(payload).features.feature
        features = {name: Feature.FromString(unparsed[name]) for name in (*columns.names, *unread) if name in unparsed}
    except DecodeError:
        return "not_an_example", "the record is not a tf.train.Example"
    wanted = "token ids" if columns.token_ids else "text"
    if isinstance(columns, OptionalColumns):
        texts = {name: b"".join(each.bytes_list.value) for name, each in features.items() if _type_of(each) in _TEXTS}
        return [texts.get(name) for name in columns.names]
    for name in unread:
        if name in features and features[name].int64_list.value:
            return unread_mask_fault(name)
    for name in columns.names:
        if name not in features:
            return "missing_column", f"the record has no column {name!r}"
        if (found := _type_of(features[name])) not in (wanted, "empty"):
            return "wrong_type", f"the record's column {name!r} holds {found}, not {wanted}"
    if columns.token_ids:
        return [np.array(features[name].int64_list.value, np.int64) for name in columns.names]
    return [b"".join(features[name].bytes_list.value) for name in columns.names]


def extract(payloads: list[bytes], positions: list[int], damage: list[Damage], columns: Columns) -> Documents:
    if max(map(len, payloads), default=0) < _JOINED_BYTES and (values := _extract_regular(payloads, columns)):
        return Documents(values, positions, damage)
    documents, unread = Documents([[] for _ in columns.names], [], list(damage)), unread_masks(columns)
    for payload, position in zip(payloads, positions, strict=True):
        record = _extract_one(payload, columns, unread)
        documents.add(
            position, Damage(record[0], position, len(payload), record[1]) if isinstance(record, tuple) else record
        )
    return documents
