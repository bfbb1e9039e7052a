import random

import pytest

import headrace
from headrace.formats import examples, parquet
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


def test_a_huge_row_group_is_rewritten_once_and_the_source_is_untouched(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr(parquet, "HUGE_GROUP_BYTES", 100_000)
    texts = corpus.documents(3000)
    path = corpus.write_shard(tmp_path / "a.parquet", texts, "parquet", row_group_size=10**6)
    before = path.read_bytes()
    split = headrace.validate(discover(path), cache_dir=cache_dir).require_ok().train
    layout = split.shards[0].layout
    assert layout.row_groups > 3 and layout.file.path.startswith(cache_dir)
    assert corpus.texts_of(split, cache_dir) == texts and path.read_bytes() == before
    quick = headrace.validate(discover(path), headrace.CheckOptions(validation="quick"), cache_dir=cache_dir)
    assert quick.manifest.train.shards[0].layout.file == layout.file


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
