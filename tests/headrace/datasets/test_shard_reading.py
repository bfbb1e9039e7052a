import numpy as np
import pytest

import headrace
from headrace import PipelineBuilder, SettingsError
from tests.support import corpus
from tests.support.batches import pieces

PADDED = [
    {"input_ids": [5, 6, 7, 0, 0], "attention_mask": [1, 1, 1, 0, 0]},
    {"input_ids": [0, 0, 0, 8, 0], "attention_mask": [0, 0, 1, 1, 1]},
]
IDS = {"train_data_columns": ["input_ids"], "tokenize_train_data": False}


def checked(cache_dir, **options):
    return headrace.validate(headrace.discover(headrace.DataOptions(**options)), cache_dir=cache_dir)


def documents(builder):
    return [list(inputs) for inputs, _ in pieces(builder.with_batching(1, 64, pack=False).build())]


@pytest.mark.parametrize("file_format", [*corpus.FORMATS, "jsonl"])
def test_padding_is_left_out(tmp_path, cache_dir, file_format):
    path = corpus.write_shard(tmp_path / f"a.{file_format}", PADDED * 2500, file_format, row_group_size=5000)
    report = checked(cache_dir, grain_train_files=path, **IDS)
    assert report.statistics["train"].total_length == 6 * 2500
    first_order = PipelineBuilder(report.require_ok())
    for builder in (first_order, first_order.with_shuffling()):
        assert sorted(documents(builder)) == [[0, 8, 0]] * 2500 + [[5, 6, 7]] * 2500


def test_tf_data_leaves_padding_out_too(tmp_path, cache_dir):
    from headrace.pipeline.tfds_builder import tf_dataset

    manifest = checked(cache_dir, grain_train_files=corpus.write_shard(tmp_path / "a", PADDED), **IDS).require_ok()
    assert documents(headrace.TfdsPipelineBuilder(tf_dataset(manifest, manifest.train), "input_ids")) == [
        [5, 6, 7],
        [0, 8, 0],
    ]


def test_a_mask_of_another_length_is_damage(tmp_path, cache_dir):
    path = corpus.write_shard(tmp_path / "a.jsonl", [*PADDED, {"input_ids": [1, 2], "attention_mask": [1]}], "jsonl")
    assert "line 3: the record has 2 ids but 1 entries" in str(
        checked(cache_dir, grain_train_files=path, **IDS).errors[0]
    )


@pytest.mark.parametrize(
    ("file_format", "encoding"),
    [("parquet", "none"), ("parquet", "bytes"), ("tfrecord", "bytes"), ("tfrecord", "zlib")],
)
def test_what_tfds_itself_writes(tmp_path, cache_dir, file_format, encoding):
    import tensorflow_datasets as tfds

    texts = corpus.documents(20)
    ids = [[at, 100, 70_000] for at in range(20)]

    class Made(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        name = f"made_{file_format}_{encoding}"

        def _info(self):
            tensor = tfds.features.Tensor(shape=(None,), dtype=np.int32, encoding=encoding)
            features = tfds.features.FeaturesDict({"pair": {"en": tfds.features.Text()}, "input_ids": tensor})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((at, {"pair": {"en": texts[at]}, "input_ids": np.array(ids[at], np.int32)}) for at in range(20))

    Made(data_dir=tmp_path / "data", file_format=file_format).download_and_prepare()
    folder = tmp_path / f"data/{Made.name}/1.0.0"
    with pytest.raises(SettingsError, match=r"pair/en \(text\)"):
        checked(cache_dir, dataset_path=folder)
    manifest = checked(cache_dir, dataset_path=folder, train_data_columns=["pair.en"]).require_ok()
    assert corpus.texts_of(manifest.train, cache_dir) == texts
    with pytest.raises(SettingsError, match="tokenize_train_data=false"):
        checked(cache_dir, dataset_path=folder, train_data_columns=["input_ids"])
    for where in ({"dataset_path": folder}, {"grain_train_files": folder / "*-train*"}):
        assert documents(PipelineBuilder(checked(cache_dir, **where, **IDS).require_ok())) == ids
