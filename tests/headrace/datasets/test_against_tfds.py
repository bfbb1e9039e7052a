"""tensorflow-datasets reads what `convert` writes, and selects the same records as we do."""

import random

import pytest

import headrace
from headrace.datasets.writing import writing_dataset
from tests.support import corpus

SPLITS = {
    "train": corpus.documents(1013, mean_words=9),
    "validation": corpus.documents(57, 1),
    "test": corpus.documents(3, 2),
}


def open_with_tfds(folder):
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    builder = tfds.builder_from_directory(folder)
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return lambda split: list(builder.as_dataset(split=split, read_config=in_order).as_numpy_iterator())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with writing_dataset(str(tmp_path_factory.mktemp("tfds")), "corpus/a.b-c:1.2.3", shard_bytes=15_000) as writer:
        for split, texts in SPLITS.items():
            writer.add_split(split, ({"text": text.encode()} for text in texts))
    assert len(writer.shard_lengths["train"]) > 4
    return writer.folder, open_with_tfds(writer.folder)


def random_split(seed):
    rng = random.Random(seed)
    unit, scale = rng.choice([("%", 100), ("", 1013), ("shard", 4)])
    start, stop = sorted(rng.sample(range(scale), 2))
    return f"train[{start}{unit}:{stop - scale if unit != 'shard' and seed % 2 else stop}{unit}]"


@pytest.mark.parametrize(
    "split",
    [
        *("train", "all", "train[:10%]", "train[:1_000]", "train[-5%:]+validation", "train[:2shard]", "train[1shard]"),
        *("train[-1shard]", "train[-2shard:]", "train[:2.5%]", "train[50%:] + test[:50%]", "train[:3]+train[:5]"),
        *map(random_split, range(10)),
    ],
)
def test_splits_select_what_tfds_selects(written, cache_dir, split):
    folder, read_with_tfds = written
    manifest = headrace.discover(headrace.DataOptions(dataset_path=folder, train_split=split))
    expected = [record["text"].decode() for record in read_with_tfds(split)]
    assert corpus.texts_of(manifest.train, cache_dir) == expected
    assert (
        manifest.train.records
        == headrace.validate(manifest, cache_dir=cache_dir).require_ok().train.records
        == len(expected)
    )


@pytest.mark.parametrize(("file_format", "compression"), [("tfrecord", "GZIP"), ("arrayrecord", ""), ("parquet", "")])
def test_slices_are_the_same_in_every_format(tmp_path, cache_dir, file_format, compression):
    corpus.write_dataset(tmp_path / "data", SPLITS, 3, file_format, compression=compression)
    manifest = headrace.discover(
        headrace.DataOptions(dataset_path=tmp_path / "data", train_split="train[100:900]+test[1:]")
    )
    checked = headrace.validate(manifest, cache_dir=cache_dir).require_ok()
    assert corpus.texts_of(checked.train, cache_dir) == SPLITS["train"][100:900] + SPLITS["test"][1:]


def test_tfds_reads_token_ids_too(tmp_path):
    with writing_dataset(str(tmp_path), "ids") as writer:
        writer.add_split("train", [{"ids": [1, 2, 3]}, {"ids": []}])
    assert [record["ids"].tolist() for record in open_with_tfds(writer.folder)("train")] == [[1, 2, 3], []]
