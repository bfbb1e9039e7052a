"""Columns out of serialized Examples, and Examples out of columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from headrace.formats.interface import Columns, Damage, Documents
from headrace.formats.messages import Example, JoinedExamples, JoinedFeatures
from headrace.formats.varints import decode_varints

Values = list[bytes] | list[float] | list[int]


def feature_values(feature: Any) -> Values:
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []


def serialize(features: Mapping[str, bytes | Sequence[int]]) -> bytes:
    example = Example()
    for name, value in features.items():
        if isinstance(value, bytes):
            example.features.feature[name].bytes_list.value.append(value)
        else:
            example.features.feature[name].int64_list.SetInParent()
            example.features.feature[name].int64_list.value.extend(value)
    return bytes(example.SerializeToString(deterministic=True))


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


def _extract_regular(payloads: list[bytes], name: str, token_ids: bool) -> list[Any] | None:
    """The fast path, for when every record holds exactly what is wanted."""
    try:
        features = [example.feature[name] for example in JoinedExamples.FromString(b"".join(payloads)).features]
        joined = JoinedFeatures.FromString(b"".join(features))
    except DecodeError:
        return None
    values: list[bytes] = (joined.int64_list if token_ids else joined.bytes_list).value[:]
    # Joining hides where each record ends, so each must prove to have given one value, and its own.
    one_each = len(values) == len(features) == len(payloads) and all(payloads)
    if not one_each or not all(map(bytes.endswith, features, values)):
        return None
    return decode_varints(values) if token_ids else values


def _extract_one(payload: bytes, columns: Columns) -> list[Any] | tuple[str, str]:
    """The record's values, or the kind and description of its fault."""
    try:
        features = Example.FromString(payload).features.feature
    except DecodeError:
        return "not_an_example", "the record is not a tf.train.Example"
    wanted = "token ids" if columns.token_ids else "text"
    for name in columns.names:
        if name not in features:
            return "missing_column", f"the record has no column {name!r}"
        if (found := _type_of(features[name])) not in (wanted, "empty"):
            return "wrong_type", f"the record's column {name!r} holds {found}, not {wanted}"
    if columns.token_ids:
        return [np.array(features[name].int64_list.value, np.int64) for name in columns.names]
    return [b"".join(features[name].bytes_list.value) for name in columns.names]


def extract(payloads: list[bytes], positions: list[int], damage: list[Damage], columns: Columns) -> Documents:
    values = [_extract_regular(payloads, name, columns.token_ids) for name in columns.names]
    if None not in values:
        return Documents(values, positions, damage)  # type: ignore[arg-type]
    documents = Documents([[] for _ in columns.names], [], list(damage))
    for payload, position in zip(payloads, positions, strict=True):
        record = _extract_one(payload, columns)
        if isinstance(record, tuple):
            documents.damage.append(Damage(record[0], position, len(payload), record[1]))
            continue
        documents.positions.append(position)
        for column, value in zip(documents.columns, record, strict=True):
            column.append(value)
    return documents
