"""Parsed records straight from TFRecord files, without TensorFlow."""

import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from headrace import storage
from headrace.datasets.file_patterns import match_files
from headrace.errors import DataError
from headrace.formats.examples import Values, feature_values
from headrace.formats.protos import Example, SequenceExample
from headrace.formats.tfrecord import stream_frames

log = logging.getLogger(__name__)


class ParsedSequenceExample(NamedTuple):
    """A `tf.train.SequenceExample`, as lists of plain values."""

    context: dict[str, Values]
    feature_lists: dict[str, list[Values]]


def _features(features: Any) -> dict[str, Values]:
    return {name: feature_values(features.feature[name]) for name in sorted(features.feature)}


def _messages(pattern: str | os.PathLike[str], kind: Any) -> Iterator[Any]:
    for file in match_files(storage.absolute(os.fspath(pattern)), log.warning)[0]:
        for payloads, offsets, damage in stream_frames(file):
            for payload, offset in zip(payloads, offsets, strict=True):
                try:
                    yield kind.FromString(payload)
                except DecodeError as error:
                    message = f"{file.path}, offset {offset}: the record is not a tf.train.{kind.DESCRIPTOR.name}"
                    raise DataError(message) from error
            if damage:
                raise DataError(damage[0].describe(file.path))


def read_examples(pattern: str | os.PathLike[str]) -> Iterator[dict[str, Values]]:
    """Yields each `tf.train.Example` of the matching files as `{feature: [values]}`.

    Files may be plain, gzip or zlib, on disk or in a bucket. Values are bytes, floats or integers.
    Damage raises `DataError` with the file and offset, after the records before it.

    >>> shard = headrace.discover(headrace.DataOptions(dataset_path="builtin:python")).train.shards[0]
    >>> list(next(headrace.read_examples(shard.file.path)))
    ['text']
    """
    for example in _messages(pattern, Example):
        yield _features(example.features)


def read_sequence_examples(pattern: str | os.PathLike[str]) -> Iterator[ParsedSequenceExample]:
    """Yields each `tf.train.SequenceExample` as `(context, feature_lists)`; an Example has only context.

    >>> shard = headrace.discover(headrace.DataOptions(dataset_path="builtin:python")).train.shards[0]
    >>> context, feature_lists = next(headrace.read_sequence_examples(shard.file.path))
    >>> list(context), feature_lists
    (['text'], {})
    """
    for example in _messages(pattern, SequenceExample):
        lists = example.feature_lists.feature_list
        steps = {name: [feature_values(step) for step in lists[name].feature] for name in sorted(lists)}
        yield ParsedSequenceExample(_features(example.context), steps)
