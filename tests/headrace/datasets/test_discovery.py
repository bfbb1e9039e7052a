import json
import shutil

import pytest

import headrace
from headrace import DataError, SettingsError
from headrace.datasets.tfds_folder import TfdsFolder
from headrace.storage import File, Listing, stat
from tests.support import corpus

TEXTS = corpus.documents(16)


def discover(**options):
    return headrace.discover(headrace.DataOptions(**options))


def names(split):
    return [shard.file.name for shard in split.shards]


def folder_of(split):
    return split.shards[0].file.path.rpartition("/")[0]


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "my data [1]"
    for version in ("3.0.1", "3.9.0", "3.10.0", "2.0.0"):
        corpus.write_dataset(
            root / "wiki/2023.zh-min" / version, {"train": TEXTS, "validation": TEXTS[:4]}, 2, name="wiki"
        )
    corpus.write_dataset(root / "wiki/2023.zh-min/4.0.0", {"train": TEXTS}, 2, name="wiki", metadata=False)
    return root


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("wiki/2023.zh-min:3.0.1", "3.0.1"),
        (" wiki/2023.zh-min : 3.0.1 ", "3.0.1"),
        ("wiki/2023.zh-min/3.0.1/", "3.0.1"),
        ("wiki/2023.zh-min", "3.10.0"),
        ("wiki:2.*.*", "2.0.0"),
        ("wiki:3.*.*", "3.10.0"),
        ("wiki:4.0.0", "4.0.0"),
        ("wiki", "3.10.0"),
        ("", "3.10.0"),
    ],
)
def test_names_resolve_to_one_version(root, name, version):
    manifest = discover(dataset_path=f" {root}/ ", dataset_name=name, train_split=" train ")
    assert {shard.file.path.rsplit("/", 2)[1] for shard in manifest.train.shards} == {version}
    assert (manifest.eval is None) == (version == "4.0.0")


def test_a_path_may_point_at_the_version_itself(root):
    assert discover(dataset_path=root / "wiki/2023.zh-min/3.0.1").train.records == 16


def test_an_unfinished_newest_version_is_passed_over_aloud(root):
    next((root / "wiki/2023.zh-min/3.10.0").glob("*train*00001*")).unlink()
    manifest = discover(dataset_path=root)
    assert folder_of(manifest.train).endswith("3.9.0")
    assert (
        "4.0.0: it has no dataset_info.json" in manifest.notes[0] and "3.10.0: shards are missing" in manifest.notes[1]
    )


def test_several_configs_need_a_default_or_a_name(root):
    corpus.write_dataset(root / "wiki/en/1.0.0", {"train": TEXTS}, name="wiki")
    with pytest.raises(SettingsError, match="wiki/2023.zh-min, wiki/en"):
        discover(dataset_path=root, dataset_name="wiki")
    (root / "wiki/.config").mkdir()
    (root / "wiki/.config/metadata.json").write_text('{"default_config_name": "en"}')
    assert folder_of(discover(dataset_path=root, dataset_name="wiki").train).endswith("en/1.0.0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset_name": "c4"}, "It holds: wiki"),
        ({"dataset_name": "wiki/en"}, "It holds: 2023.zh-min"),
        ({"dataset_name": "wiki:9.0.0"}, "It has: 4.0.0, 3.10.0, 3.9.0"),
        ({"dataset_name": "wiki:3.0"}, "three numbers"),
        ({"train_split": "test"}, "It has: train, validation"),
        ({"eval_split": "test"}, "It has: train, validation"),
        ({"train_split": "train[50%]"}, r"train\[:50%\]"),
        ({"train_split": "train[:17]"}, "past the 16 records"),
        ({"train_split": "train[5:5]"}, "selects no records"),
        ({"train_split": "train[:1%"}, "Cannot read"),
        ({"train_split": "all[:5]"}, "cannot be sliced"),
        ({"grain_file_type": "parquet"}, "stored as tfrecord"),
    ],
)
def test_anything_absent_lists_what_exists(root, options, message):
    with pytest.raises(SettingsError, match=message):
        discover(dataset_path=root, **options)


def test_a_missing_path_lists_its_neighbours(root):
    with pytest.raises(SettingsError, match=r"does not exist.*my data \[1\]"):
        discover(dataset_path=root.parent / "typo")


def test_evaluation_can_be_another_dataset_or_none(root):
    corpus.write_dataset(root / "held_out/1.0.0", {"test": TEXTS[:8]}, name="held_out")
    assert (
        discover(dataset_path=root, dataset_name="wiki", eval_dataset_name="held_out", eval_split="test").eval.records
        == 8
    )
    assert discover(dataset_path=root, dataset_name="wiki", eval_split="none").eval is None


@pytest.mark.parametrize("metadata", [True, False])
def test_a_split_never_matches_a_longer_name(tmp_path, metadata):
    splits = {"train": TEXTS, "train_extra": TEXTS, "extra-train": TEXTS}
    paths = corpus.write_dataset(tmp_path, splits, 2, metadata=metadata)
    for split in splits:
        assert names(discover(dataset_path=tmp_path, train_split=split).train) == [path.name for path in paths[split]]


def test_two_formats_with_other_prefixes_share_a_folder(tmp_path):
    corpus.write_dataset(tmp_path, {"train": TEXTS}, 2, "arrayrecord", name="other", metadata=False)
    corpus.write_dataset(tmp_path, {"train": TEXTS}, 2, name="__builder")
    assert names(discover(dataset_path=tmp_path).train)[0] == "__builder-train.tfrecord-00000-of-00002"
    assert names(discover(dataset_path=tmp_path, grain_file_type="array_record").train)[0].startswith("other-")
    with pytest.raises(SettingsError, match="arrayrecord and tfrecord"):
        discover(grain_train_files=tmp_path / "*train*")
    assert len(discover(grain_train_files=tmp_path / "*train*", grain_file_type="arrayrecord").train.shards) == 2


def test_old_metadata_has_only_a_shard_count(tmp_path, cache_dir):
    corpus.write_dataset(tmp_path, {"train": TEXTS}, 2)
    (tmp_path / "dataset_info.json").write_text('{"name": "corpus", "splits": [{"name": "train", "numShards": "2"}]}')
    assert discover(dataset_path=tmp_path).train.records is None
    assert (
        corpus.texts_of(discover(dataset_path=tmp_path, train_split="train[25%:75%]").train, cache_dir) == TEXTS[4:12]
    )


def test_a_file_template_may_use_folders(tmp_path, cache_dir):
    for at in range(2):
        corpus.write_shard(tmp_path / f"train/part.{at:05d}", TEXTS[8 * at : 8 * at + 8])
    split = {"name": "train", "shardLengths": ["8", "8"], "filepathTemplate": "{SPLIT}/part.{SHARD_INDEX}"}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"name": "x", "splits": [split]}))
    manifest = discover(dataset_path=tmp_path)
    assert corpus.texts_of(manifest.train, cache_dir) == TEXTS and not manifest.notes


@pytest.mark.parametrize("content", ['{"splits": [', '{"splits": [{"name": "train", "shardLengths": ["x"]}]}'])
def test_broken_metadata_is_named(tmp_path, content):
    (tmp_path / "dataset_info.json").write_text(content)
    with pytest.raises(DataError, match="dataset_info.json"):
        discover(dataset_path=tmp_path)


@pytest.mark.parametrize("how", ["metadata", "names", "pattern"])
def test_a_missing_shard_is_named(tmp_path, how):
    gone = corpus.write_dataset(tmp_path, {"train": TEXTS}, 8, metadata=how == "metadata")["train"][5]
    gone.unlink()
    with pytest.raises(DataError, match=gone.name):
        discover(**{"grain_train_files": tmp_path / "*train*"} if how == "pattern" else {"dataset_path": tmp_path})
    assert len(discover(grain_train_files=tmp_path / "*-0000[0-3]-of-00008").train.shards) == 4
    assert len(discover(dataset_path=tmp_path, train_split="train[:5shard]").train.shards) == 5


@pytest.mark.parametrize("how", ["metadata", "names", "pattern", "folder"])
def test_leftovers_are_ignored_and_said_so(tmp_path, how):
    paths = corpus.write_dataset(tmp_path, {"train": TEXTS}, 2, metadata=how != "names")["train"]
    leftovers = [f"{paths[0].name}.tmp", f".{paths[0].name}.crc", f"{paths[1].name}_.gstmp", "_SUCCESS"]
    for name in leftovers:
        shutil.copy(paths[0], tmp_path / name)
    (tmp_path / "corpus-train.tfrecord-logs").mkdir()
    options = {"pattern": {"grain_train_files": tmp_path / "*"}, "folder": {"grain_train_files": tmp_path}}
    manifest = discover(**options.get(how, {"dataset_path": tmp_path}))
    assert names(manifest.train) == [path.name for path in paths]
    assert all(name in manifest.notes[0] for name in [*leftovers, "tfrecord-logs/"])


def test_a_shard_beside_its_own_compressed_copy_is_refused(tmp_path):
    corpus.write_shard(tmp_path / "a.tfrecord", TEXTS)
    corpus.write_shard(tmp_path / "a.tfrecord.gz", TEXTS, compression="GZIP")
    with pytest.raises(SettingsError, match="both"):
        discover(grain_train_files=tmp_path / "a*")


def test_patterns_cross_folders_in_natural_order_and_keep_metadata_counts(root):
    for name in ("x/part-10", "x/part-2"):
        corpus.write_shard(root / name, TEXTS)
    assert names(discover(grain_train_files=root / "**/part-*").train) == ["part-2", "part-10"]
    assert discover(grain_train_files=root / "wiki/*/3.0.1/*train*").train.records == 16


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"wiki/\*", "backslash"),
        ("wiki/nothing*", "holds: 2023.zh-min/"),
        ("a*,0.3;b*", "has no weight"),
        ("a*,0;b*,1", "above 0"),
    ],
)
def test_wrong_patterns_say_why(root, pattern, message):
    with pytest.raises(SettingsError, match=message):
        discover(grain_train_files=f"{root}/{pattern}")


def test_two_sets_of_one_name_a_broken_link_and_a_split_beside_a_pattern_are_refused(tmp_path):
    for shards in (1, 2):
        corpus.write_dataset(tmp_path, {"train": TEXTS}, shards)
    with pytest.raises(DataError, match="read twice"):
        discover(grain_train_files=tmp_path / "*train*")
    with pytest.raises(SettingsError, match="train_split"):
        discover(grain_train_files=tmp_path / "*2", train_split="train[:10%]")
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match="link to a file that is not there"):
        discover(grain_train_files=tmp_path / "l*")


def test_wildcards_stay_out_of_snapshots_and_unfinished_output(tmp_path):
    for folder in ("done", ".snapshot", "_temporary/0"):
        corpus.write_shard(tmp_path / folder / "a.tfrecord", TEXTS)
    manifest = discover(grain_train_files=tmp_path / "**/*.tfrecord")
    assert len(manifest.train.shards) == 1 and ".snapshot/, _temporary/" in manifest.notes[0]


@pytest.mark.parametrize(
    "name", ["train.tfrecord-00000-of-00001", "train-00000-of-00001-a09b74.parquet", "x-train.tfrecord.gz"]
)
def test_splits_by_common_file_names(tmp_path, name):
    (tmp_path / name).touch()
    assert names(discover(dataset_path=tmp_path).train) == [name]


def test_the_fingerprint_follows_content_not_the_path_alone(tmp_path):
    path = corpus.write_shard(tmp_path / "a", TEXTS)
    before = discover(grain_train_files=path).fingerprint
    assert discover(grain_train_files=path).fingerprint == before
    corpus.write_shard(path, TEXTS[::-1])
    assert discover(grain_train_files=path).fingerprint != before


def test_public_metadata_names_the_files_that_tfds_would_read(real_data):
    from tensorflow_datasets.core import naming

    infos = sorted((real_data / "tfds-metadata").rglob("dataset_info.json"))
    assert len(infos) > 5
    for path in infos:
        info = json.loads(path.read_text())
        for split in info["splits"]:
            template = naming.ShardedFileTemplate(
                path.parent,
                dataset_name=info["name"],
                split=split["name"],
                filetype_suffix=info.get("fileFormat", "tfrecord"),
            )
            expected = [
                *map(str, template.sharded_filepaths(len(split.get("shardLengths", [])) or int(split["numShards"])))
            ]
            listing = Listing([stat(str(path)), *(File(each, 1, "") for each in expected)], [])
            shards = TfdsFolder(str(path.parent), listing).split(split["name"], None).shards
            assert [shard.file.path for shard in shards] == expected


def test_the_c4_sample(real_data):
    manifest = discover(dataset_path=real_data / "tfds", dataset_name="c4/en")
    assert folder_of(manifest.train).endswith("3.0.1")
    assert (manifest.train.records, manifest.eval.records, len(manifest.train.shards)) == (1000, 200, 8)
