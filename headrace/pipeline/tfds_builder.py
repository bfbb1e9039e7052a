"""The same pipeline over `tf.data`, for comparing before a move to Grain."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from headrace import storage
from headrace.cache import verified
from headrace.datasets.manifest import Manifest, Shard, Split
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.datasets.tuning_columns import in_pair_order
from headrace.errors import DataError, HeadraceError, SettingsError, listed
from headrace.formats.hashing import without
from headrace.formats.interface import Columns, Documents, is_labelled, mask_names
from headrace.formats.tfrecord import stream_frames
from headrace.permutation import shuffled_order
from headrace.pipeline.batches import OpenLane
from headrace.pipeline.builder import BaseBuilder
from headrace.pipeline.lanes import WindowStream
from headrace.pipeline.rows import RowMaker, Window
from headrace.pipeline.spec import PipelineSpec
from headrace.pipeline.tally import Tally
from headrace.schema import fingerprint
from headrace.storage import File

_SHUFFLE_BUFFER = 10_000
_WINDOW_DOCUMENTS = 1024
_RAISED: list[HeadraceError] = []  # on its way through TensorFlow, which keeps only the words of an error


def _payloads(files: list[File]) -> Iterator[bytes]:
    try:
        for file in files:
            for frames in stream_frames(file):
                if frames.damage:
                    raise DataError(frames.damage[0].describe(file.path))
                yield from frames.payloads
    except HeadraceError as error:
        _RAISED.append(error)
        raise


def _records(files: list[File]) -> tf.data.Dataset:
    if all(storage.is_native(file.path) for file in files):
        return tf.data.TFRecordDataset([verified(file.path) for file in files])
    return tf.data.Dataset.from_generator(lambda: _payloads(files), output_signature=tf.TensorSpec((), tf.string))


def _sliced_records(shard: Shard) -> tf.data.Dataset:
    assert shard.layout is not None
    records = _records([shard.layout.file])
    offsets = [offset for frames in stream_frames(shard.layout.file) for offset in frames.offsets]
    first, stop = (sum(offset < edge for offset in offsets) for edge in shard.span)
    return records.skip(first).take(stop - first)


def tf_dataset(manifest: Manifest, split: Split) -> tf.data.Dataset:
    """A validated split as TensorFlow itself reads it, for `dataset_type=tfds`."""
    if split.format != "tfrecord" or len(split.sources) > 1 or manifest.max_bad_fraction is not None:
        raise SettingsError(
            "dataset_type=tfds reads one TFRecord dataset, with on_bad_data=fail. Set dataset_type=grain."
        )
    if split.holdout_fraction or split.sources[0].raw_ids:
        raise SettingsError(
            "dataset_type=tfds reads no ids stored as bytes, and has no holdout_fraction. Set dataset_type=grain."
        )
    if split.privacy_marks:
        raise SettingsError("dataset_type=tfds can neither redact nor forget. Set dataset_type=grain.")
    tf.config.set_visible_devices([], "GPU")  # the accelerator is JAX's
    parts = []
    for sliced, group in itertools.groupby(split.shards, lambda shard: bool(shard.slice)):
        shards = list(group)
        files = [shard.layout.file for shard in shards if shard.layout]
        parts += [*map(_sliced_records, shards)] if sliced else [_records(files)]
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


class _Stream(WindowStream):
    """tf.data only reads forward, so going to any window but the next reads again from the start."""

    max_empty_windows = 1000

    def __init__(self, groups: tf.data.Dataset, rows: RowMaker, withheld: frozenset[int]) -> None:
        self._groups, self._rows, self._withheld = groups, rows, withheld
        self._iterator: Any = None
        self._next, self._end = -1, sys.maxsize

    def request(self, number: int) -> None:
        """tf.data prefetches by itself."""

    def get(self, number: int) -> Window | None:
        if number >= self._end:
            return None
        if number != self._next:
            self._iterator = iter(self._groups.skip(number).prefetch(2))
        try:
            group = next(self._iterator, None)
        except tf.errors.UnknownError as error:
            raise (_RAISED.pop() if _RAISED else error) from None
        except (tf.errors.DataLossError, tf.errors.InvalidArgumentError) as error:
            raise DataError(
                f"tf.data cannot read the data: {error.message}. `headrace validate` says where."
            ) from error
        self._next = number + 1
        if group is None:
            self._end = number
            return None
        columns = [list(column.numpy()) for column in group]
        first = number * _WINDOW_DOCUMENTS
        documents = Documents(columns, list(range(first, first + len(columns[0]))), [])
        documents = without(documents, self._withheld, self._rows.spec.columns.token_ids)
        window = self._rows.window_of([documents])
        window.outside_rows = window.outside_rows.plus(Tally.left_out_of(documents))
        seed = self._rows.spec.seed
        return window if seed is None else window.reordered(shuffled_order(len(window.rows), seed, number))

    def close(self) -> None:
        self._iterator = None


class _TfDataWindows:
    """One lane, which every host computes whole."""

    def __init__(self, dataset: tf.data.Dataset, rows: RowMaker, withheld: frozenset[int]) -> None:
        self.rows, self._withheld = rows, withheld
        self.lanes = 1
        self.weights = [1.0]
        self.identity = fingerprint("tf.data", rows.identity)
        self.data_marks: dict[str, str] = {}
        types = {name: _type_of(spec) for name, spec in dataset.element_spec.items()}
        masks = mask_names(rows.spec.columns, types)

        def column(record: dict[str, tf.Tensor], name: str) -> tf.Tensor:
            return (
                tf.boolean_mask(record[name], tf.cast(record[masks[name]], tf.bool)) if name in masks else record[name]
            )

        self._records = dataset.map(lambda record: tuple(column(record, name) for name in rows.spec.columns.names))

    def start(self, busy_lanes: int, cleanup: contextlib.ExitStack) -> OpenLane:
        spec = self.rows.spec

        def epoch(number: tf.Tensor) -> tf.data.Dataset:
            # Seeded by the epoch alone: tf.data's own reshuffling differs from one iterator to the next.
            if spec.seed is None:
                return self._records
            seed = spec.seed % (1 << 31) * 1_000_003 + number + 1
            return self._records.shuffle(_SHUFFLE_BUFFER, seed=seed, reshuffle_each_iteration=False)

        records = tf.data.Dataset.range(spec.epochs or 1 << 31).flat_map(epoch)
        stream = _Stream(records.ragged_batch(_WINDOW_DOCUMENTS), self.rows, self._withheld)
        cleanup.callback(stream.close)
        return lambda lane: [stream]

    def require_tolerable(self, tally: Tally) -> None:
        """tf.data stops at any damage."""


class TfdsPipelineBuilder(BaseBuilder):
    """`PipelineBuilder`'s methods over any `tf.data.Dataset` of dictionaries, such as `tfds.load` gives.

    Unshuffled and unpacked, both give equal batches. Unlike `PipelineBuilder`, this shuffles only within
    a buffer of 10,000 documents, tokenizes the whole global batch on every host, restores by reading again
    from the start, cannot skip damage or mix sources, and does not notice changed files.

    >>> import tensorflow as tf
    >>> dataset = tf.data.Dataset.from_tensor_slices({"ids": [[5, 6, 7], [8, 9, 10]]})
    >>> builder = headrace.TfdsPipelineBuilder(dataset, columns=["ids"]).with_shift().with_batching(1, length=4)
    >>> [batch["targets"].tolist() for batch in builder.build()]
    [[[6, 7, 9, 10]]]
    """

    def __init__(
        self,
        dataset: Any,
        columns: Sequence[str] | str = ("text",),
        *,
        host_index: int = 0,
        host_count: int = 1,
        use_dpo: bool = False,
        vocab_size: int | None = None,
    ) -> None:
        names = (columns,) if isinstance(columns, str) else in_pair_order(columns) if use_dpo else tuple(columns)
        specs = dataset.element_spec
        if not isinstance(specs, dict):
            raise SettingsError(f"The dataset's elements must be dictionaries of columns, not {specs}.")
        types = {name: _type_of(spec) for name, spec in specs.items()}
        if (kinds := {types.get(name) for name in names}) not in ({"text"}, {"token ids"}):
            found = listed([f"{name} ({kind})" for name, kind in types.items()])
            raise SettingsError(f"The dataset has no columns {list(names)} of text or of token ids. It has: {found}.")
        self._dataset, self._withheld = dataset, frozenset[int]()
        spec = PipelineSpec(Columns(names, "token ids" in kinds), host_index, host_count, vocab_size)
        super().__init__(spec, use_dpo)

    def _window_source(self) -> _TfDataWindows:
        rows = self._rows()
        if (self._spec.lanes or 1) > 1:
            raise SettingsError("tf.data is one stream, so it has one lane. Leave data_lanes unset.")
        return _TfDataWindows(self._dataset, rows, self._withheld)


def withholding(builder: TfdsPipelineBuilder, hashes: Sequence[int]) -> TfdsPipelineBuilder:
    """Leaves out these documents, which a manifest names and a `tf.data.Dataset` cannot. No part of the public API."""
    builder._withheld = frozenset(hashes)
    return builder


def _type_of(spec: tf.TypeSpec) -> str:
    if isinstance(spec, tf.TensorSpec) and spec.dtype == tf.string and spec.shape.rank in (0, None):
        return "text"
    if isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec) and spec.dtype.is_integer and spec.shape.rank in (1, None):
        return "token ids"
    return f"{spec.dtype.name}{spec.shape}" if hasattr(spec, "dtype") else "nested"
