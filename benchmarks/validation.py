"""Checking checksums and parsing, against tf.data; and full validation."""

import glob
import resource
from collections.abc import Iterator

import headrace
from benchmarks.data import Corpus
from benchmarks.measuring import Figure, Measures, measure, medians, timed
from headrace.cache import Cache
from headrace.formats import format_for

_ROUNDS = 9


def with_tf_data(pattern: str) -> Measures:
    import tensorflow as tf

    features, measures = {"text": tf.io.FixedLenFeature([], tf.string)}, {}
    records = tf.data.TFRecordDataset(sorted(glob.glob(pattern)), buffer_size=256 << 10).batch(256)
    parsed = records.map(lambda batch: tf.io.parse_example(batch, features))
    with timed(measures):
        measures["records"] = int(parsed.reduce(0, lambda count, batch: count + tf.size(batch["text"])))
    return measures


def with_our_reader(pattern: str) -> Measures:
    split, records, measures = (
        headrace.discover(headrace.DataOptions(grain_train_files=pattern)).train,
        format_for("tfrecord"),
        {},
    )
    shards = [shard.replace(layout=records.lay_out(shard.file, Cache())) for shard in split.shards]
    next(records.open(shards[0].layout).read_packed(shards[0].span, split.columns))  # neither side's loading is timed
    with timed(measures):
        measures["records"] = sum(
            len(part) for each in shards for part in records.open(each.layout).read_packed(each.span, split.columns)
        )
    return measures


def full_validation(pattern: str, cache_dir: str) -> Measures:
    manifest, validate, measures = (
        headrace.discover(headrace.DataOptions(grain_train_files=pattern)),
        headrace.validate,
        {},
    )
    with timed(measures):
        measures["records"] = validate(manifest, cache_dir=cache_dir).records
    return measures | {
        "peak_mb": max(measures["peak_mb"], resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
    }


def run(corpus: Corpus) -> Iterator[Figure]:
    pattern, tenfold = corpus.shards(8, 128), corpus.linked(80)
    rounds = [
        (
            measure(with_tf_data, pattern, cores=1),
            measure(with_our_reader, pattern, cores=1),
            *(measure(full_validation, pattern, corpus.empty_folder("cache"), cores=cores) for cores in (1, 2)),
        )
        for _ in range(_ROUNDS)
    ]
    peer, reader, one, two = medians(rounds)
    assert peer["records"] == reader["records"] == one["records"] == two["records"]
    rates = f"{1074 / reader['cpu']:.0f} against {1074 / peer['cpu']:.0f} MB a CPU-second"
    yield Figure(
        "Checksums and parsing, bytes a CPU-second, over tf.data's",
        peer["cpu"] / reader["cpu"],
        at_least=1.5,
        detail=rates,
    )
    yield Figure(
        "Full validation, CPU time over tf.data's",
        one["cpu"] / peer["cpu"],
        at_most=1.2,
        detail="with loading the compiled loops",
    )
    yield Figure(
        "Full validation of 1 GiB, 2 cores over 1",
        one["wall"] / two["wall"],
        at_least=1.7,
        detail=f"{two['wall']:.1f} s",
    )
    one, large = (measure(full_validation, tenfold, corpus.empty_folder("cache"), cores=cores) for cores in (1, 2))
    yield Figure(
        "Full validation of 10 GiB, 2 cores over 1",
        one["wall"] / large["wall"],
        at_least=1.7,
        detail=f"{large['wall']:.1f} s",
    )
    yield Figure(
        "Peak MB of any process, at 10 GiB", large["peak_mb"], at_most=500, detail=f"{two['peak_mb']:.0f} at 1 GiB"
    )
