import random

import numpy as np
import pytest

import headrace
from headrace.formats import examples
from headrace.formats.interface import Columns
from tests.support import corpus


def discover(pattern, **options):
    return headrace.discover(headrace.DataOptions(grain_train_files=pattern, **options))


@pytest.mark.parametrize(
    ("file_format", "compression", "name"),
    [
        ("tfrecord", "", "a.tfrecord"),
        ("tfrecord", "", "not-compressed.gz"),
        ("tfrecord", "GZIP", "a.tfrecord"),
        ("tfrecord", "GZIP", "a.tfrecord.gz"),
        ("tfrecord", "ZLIB", "a.tfrecord"),
        ("arrayrecord", "", "no-suffix"),
        ("parquet", "", "no-suffix"),
        ("jsonl", "", "a.jsonl"),
        ("jsonl", "", "a.NDJSON.bz2"),
        ("jsonl", "", "c4-train.00000-of-00001.json.gz"),
        ("jsonl", "", "a.Jsonl.zst"),
        ("jsonl", "", "a.jsonl.xz"),
    ],
)
def test_every_format_gives_the_same_records(tmp_path, cache_dir, file_format, compression, name):
    texts = corpus.documents(300)
    split = discover(corpus.write_shard(tmp_path / name, texts, file_format, compression)).train
    assert split.format == file_format
    assert corpus.texts_of(split, cache_dir) == texts


def test_gzip_members_joined_with_cat_are_all_read(tmp_path, cache_dir):
    parts = [corpus.documents(200, seed) for seed in range(2)]
    shards = [corpus.write_shard(tmp_path / f"part{at}", part, compression="GZIP") for at, part in enumerate(parts)]
    (tmp_path / "joined.gz").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    assert corpus.texts_of(discover(tmp_path / "joined.gz").train, cache_dir) == parts[0] + parts[1]


@pytest.mark.parametrize("length", [0x9C78, 0x088B1F])
def test_a_length_that_looks_like_a_signature_is_still_plain(tmp_path, length):
    size = next(n for n in range(length - 40, length) if len(corpus.example("x" * n)) == length)
    assert [
        len(each["text"][0]) for each in headrace.read_examples(corpus.write_shard(tmp_path / "a", ["x" * size]))
    ] == [size]


def test_long_arrays_of_ids_are_written_as_tensorflow_reads_them():
    import tensorflow as tf

    features = {"b": np.random.default_rng(0).integers(0, 1 << 17, 600_000), "a": np.arange(3), "none": np.arange(0)}
    parsed = tf.train.Example.FromString(examples.serialize_ids(features)).features.feature
    assert {name: list(parsed[name].int64_list.value) for name in parsed} == {
        k: v.tolist() for k, v in features.items()
    }


@pytest.mark.parametrize("largest", [100, 1 << 14, 1 << 21, 1 << 28, 1 << 40])
def test_token_ids_decode_as_tensorflow_wrote_them(largest):
    rng = random.Random(largest)
    records = [[rng.randrange(largest) >> rng.randrange(20) for _ in range(rng.randrange(1, 50))] for _ in range(50)]
    for extra in ([], [[]], [[-1, 5]]):
        payloads = [corpus.example({"ids": ids}) for ids in records + extra]
        found = examples.extract(payloads, list(range(len(payloads))), [], Columns(("ids",), True))
        assert [ids.tolist() for ids in found.columns[0]] == records + extra


def test_unpacked_integers_are_read_too():
    feature = b"\x1a\x05\x08\x07\x08\xac\x02"  # int64_list with one tag for each value
    entry = b"\x0a\x03ids\x12" + bytes([len(feature)]) + feature
    payload = b"\x0a" + bytes([len(entry) + 2]) + b"\x0a" + bytes([len(entry)]) + entry
    assert examples.extract([payload], [0], [], Columns(("ids",), True)).columns[0][0].tolist() == [7, 300]
