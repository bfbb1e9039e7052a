"""A manifest's split as a `tf.data.Dataset`."""

import functools
import itertools
from typing import Any

import tensorflow as tf

from headrace.cache import verified
from headrace.datasets.manifest import Manifest, Shard, Split
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.errors import SettingsError
from headrace.formats.interface import is_labelled
from headrace.formats.tfrecord import stream_frames


def _shard_records(shard: Shard) -> Any:
    assert shard.layout is not None
    records = tf.data.TFRecordDataset(verified(shard.layout.file.path))
    if not shard.slice:
        return records
    offsets = [offset for frames in stream_frames(shard.layout.file) for offset in frames.offsets]
    first, stop = (sum(offset < edge for offset in offsets) for edge in shard.span)
    return records.skip(first).take(stop - first)


def tf_dataset(manifest: Manifest, split: Split) -> Any:
    """A validated split as TensorFlow itself reads it, for `dataset_type=tfds`."""
    if split.format != "tfrecord" or len(split.sources) > 1 or manifest.max_bad_fraction is not None:
        raise SettingsError(
            "dataset_type=tfds reads one TFRecord dataset, with on_bad_data=fail. Set dataset_type=grain."
        )
    if split.holdout_fraction or split.sources[0].raw_ids:
        raise SettingsError(
            "dataset_type=tfds reads no ids stored as bytes, and has no holdout_fraction. Set dataset_type=grain."
        )
    tf.config.set_visible_devices([], "GPU")  # the accelerator is JAX's
    parts = []
    for sliced, group in itertools.groupby(split.shards, lambda shard: bool(shard.slice)):
        shards = list(group)
        paths = [verified(shard.layout.file.path) for shard in shards if shard.layout]
        parts += [*map(_shard_records, shards)] if sliced else [tf.data.TFRecordDataset(paths)]
    ids = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    text = tf.io.FixedLenFeature([], tf.string, "")
    reading = Reading.of(split.sources[0], split)
    first = OpenShard(next((shard for shard in split.shards if shard.data_bytes), split.shards[0]), reading)
    if is_labelled(split.columns) or reading.meanings.keys() & first.column_types().keys() - {*split.columns.names}:
        raise SettingsError(
            f"dataset_type=tfds reads only the columns {list(split.columns.names)} as they are, and this data has "
            "labels or more of a prompt. Set dataset_type=grain."
        )
    stored = split.columns.names if reading.meanings else first.stored_names
    features = dict.fromkeys(stored, ids if split.columns.token_ids else text)
    renamed = dict(zip(stored, split.columns.names, strict=False))
    records = functools.reduce(tf.data.Dataset.concatenate, parts)
    parsed = records.map(lambda record: tf.io.parse_single_example(record, features))
    return parsed.map(lambda record: {renamed.get(name, name): value for name, value in record.items()})
