import json

import pytest

import headrace
from headrace import CheckOptions, DataError, SettingsError
from tests.support import corpus

CARD = """---
license: odc-by
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/part-*}
  - {split: dev, path: [en/extra.jsonl]}
- config_name: no
  data_files: no/*.jsonl
- config_name: de
  data_dir: de
- config_name: absent
  data_files: absent/*
---
# A dataset
"""


def lay(folder, *names):
    """Each file holds its own name."""
    for name in names:
        corpus.write_shard(folder / name, [name], "jsonl" if ".json" in name.lower() else "parquet")
    return folder


def discover(**options):
    return headrace.discover(headrace.DataOptions(**options))


def names(split, folder):
    return split and [shard.file.path.removeprefix(f"{folder}/") for shard in split.shards]


LAYOUTS = {
    "hub": (
        ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
        ["data/validation-00000-of-00001.parquet"],
        ["data/test-00000-of-00001.parquet"],
    ),
    "converted by the hub": (
        ["default/train/0000.parquet"],
        ["default/validation/0000.parquet"],
        ["default/test/0000.parquet"],
    ),
    "plain names": (["train.jsonl"], ["dev.jsonl"], ["test.jsonl"]),
    "c4": (["en/c4-train.00000-of-00001.json.gz"], ["en/c4-validation.00000-of-00001.json.gz"], []),
    "pile": (["train/00.jsonl.zst", "train/01.jsonl.zst"], ["val.jsonl.zst"], ["test.jsonl.zst"]),
    "unnamed": (["00.jsonl", "01.jsonl"], ["valid.jsonl"], ["eval_set.jsonl"]),
    "hive": (["lang=de/year=2024/part-0.parquet", "lang=en/year=2023/part-0.parquet"], [], []),
    "hive splits": (["split=train/day=1/a.parquet"], ["split=val/day=1/a.parquet"], ["split=test/day=1/a.parquet"]),
    "dclm": (["global-shard_01_of_10/local-shard_0_of_10/shard_00000000_processed.jsonl.zst"], [], []),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_means_the_splits_that_hugging_face_finds(tmp_path, cache_dir, layout):
    train, validation, test = LAYOUTS[layout]
    folder = lay(tmp_path / "d", *train, *validation, *test)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# A dataset")
    if layout not in ("unnamed", "hive splits"):  # there it trains on nothing, or on everything
        from datasets.data_files import DataFilesDict, get_data_patterns

        theirs = DataFilesDict.from_patterns(get_data_patterns(str(folder)), str(folder))
        assert sorted(theirs["train"]) == [str(folder / name) for name in train]
    manifest = discover(dataset_path=folder)
    assert (names(manifest.train, folder), names(manifest.eval, folder)) == (train, validation or None)
    assert not manifest.notes and corpus.texts_of(manifest.train, cache_dir) == train
    as_files = discover(grain_train_files=folder, grain_eval_files=folder)
    assert (names(as_files.train, folder), names(as_files.eval, folder)) == (train, validation or train)
    assert all(name in as_files.notes[0] for name in validation + test)
    if test:
        assert names(discover(dataset_path=folder, eval_split="test").eval, folder) == test


def test_the_readme_declares_configs_and_splits(tmp_path):
    folder = lay(
        tmp_path, "en/part-0.jsonl", "en/extra.jsonl", "en/other.jsonl", "no/a.jsonl", "de/train.jsonl", "de/test.jsonl"
    )
    (folder / "README.md").write_bytes(("\ufeff" + CARD).replace("\n", "\r\n").encode())
    manifest = discover(dataset_path=folder)
    assert (names(manifest.train, folder), names(manifest.eval, folder)) == (["en/part-0.jsonl"], ["en/extra.jsonl"])
    assert names(discover(dataset_path=folder, dataset_name="no").train, folder) == ["no/a.jsonl"]
    assert names(discover(dataset_path=folder.parent, dataset_name=f"{folder.name}/de").train, folder) == [
        "de/train.jsonl"
    ]
    with pytest.raises(SettingsError, match="no config 'fr'.*en, no, de, absent"):
        discover(dataset_path=folder, dataset_name="fr")
    with pytest.raises(SettingsError, match=r"No data matches .*absent/\*.*de/, en/, no/"):
        discover(dataset_path=folder, dataset_name="absent")
    (folder / "README.md").write_text(CARD.replace("[en/extra.jsonl]", "[en/extra.jsonl, en/gone.jsonl]"))
    with pytest.raises(DataError, match="missing.*gone.jsonl"):
        discover(dataset_path=folder)
    (folder / "README.md").write_text(CARD.replace("  default: true\n", ""))
    with pytest.raises(SettingsError, match="several configs"):
        discover(dataset_path=folder)


def test_configs_and_versions_without_a_readme_are_not_merged(tmp_path):
    folder = lay(tmp_path / "d", "de/train/0000.parquet", "en/train/0000.parquet")
    with pytest.raises(SettingsError, match="one of: de, en"):
        discover(dataset_path=folder)
    assert names(discover(dataset_path=folder, dataset_name="en").train, folder) == ["en/train/0000.parquet"]
    with pytest.raises(SettingsError, match="several versions: 1.0.0, 2.0.0"):
        discover(grain_train_files=lay(tmp_path / "v", "1.0.0/a.parquet", "2.0.0/a.parquet"))


def test_other_split_names_can_be_chosen(tmp_path):
    folder = lay(
        tmp_path, *(f"data/{split}-00000-of-00001.parquet" for split in ("train", "train_gen", "unsupervised"))
    )
    manifest = discover(dataset_path=folder, train_split="train_gen+unsupervised")
    assert [name[5:-23] for name in names(manifest.train, folder)] == ["train_gen", "unsupervised"]
    assert "unsupervised" in discover(dataset_path=folder).notes[0]


@pytest.mark.parametrize(
    ("train", "others"),
    [
        (["biology.jsonl"], ["software-testing.jsonl"]),
        (["law/a.jsonl"], ["web-dev/a.jsonl"]),
        (["train-00000-of-00001.parquet"], ["train_small-00000-of-00001.parquet"]),
        (["train.parquet"], ["train_small.parquet"]),
        (["a.json", "b.json"], ["backup/a.json"]),
        (["000000_0"], ["backup/000000_0"]),
    ],
)
def test_what_a_folder_keeps_out_of_training_on_doubtful_grounds_is_named(tmp_path, train, others):
    manifest = discover(dataset_path=(folder := lay(tmp_path, *train, *others)))
    assert names(manifest.train, folder) == train and others[0].split("/")[0] in manifest.notes[0]


@pytest.mark.parametrize(
    "files",
    [
        ["traindata.jsonl", "testdata.jsonl", "valdata.jsonl"],
        ["shards/0.jsonl", "testdata/0.jsonl", "evals/0.jsonl"],
        ["training_data/train.jsonl", "training_data/test.jsonl", "training_data/valid.jsonl"],
    ],
)
def test_more_names_of_held_out_data(tmp_path, files):
    assert names(discover(dataset_path=lay(tmp_path, *files)).train, tmp_path) == files[:1]


def test_a_files_name_is_a_split_as_in_the_first_release_and_all_takes_each_shard_once(tmp_path):
    folder = lay(tmp_path / "a", "wiki.parquet", "books.parquet")
    manifest = discover(dataset_path=folder, train_split="wiki", eval_split="books")
    assert [names(split, folder) for _, split in manifest.splits()] == [["wiki.parquet"], ["books.parquet"]]
    folder = lay(tmp_path / "b", *(f"{split}-00000-of-00001.parquet" for split in ("train_gen", "train_sft", "valid")))
    assert len(discover(dataset_path=folder, train_split="all").train.shards) == 3


def test_a_part_that_the_readme_declares_and_that_is_not_there_is_named(tmp_path):
    folder = lay(tmp_path, "en/a.parquet")
    (folder / "README.md").write_text("---\nconfigs:\n- {config_name: all, data_files: [en/*, de/**/*.parquet]}\n---")
    (note,) = discover(dataset_path=folder).notes
    assert "de/**/*.parquet" in note and "en/" not in note


def test_one_shard_in_two_compressions_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="both a.jsonl.zst and a.jsonl.gz"):
        discover(dataset_path=lay(tmp_path, "a.jsonl.gz", "a.jsonl.zst"))


def test_an_empty_config_lists_what_exists(tmp_path):
    corpus.write_dataset(tmp_path / "c4/en/1.0.0", {"train": ["a"]}, 1)
    (tmp_path / "c4/de").mkdir()
    with pytest.raises(SettingsError, match="de is empty.*: c4/en"):
        discover(dataset_path=tmp_path, dataset_name="c4/de")


def test_hugging_faces_metadata_and_stray_json_are_no_shards(tmp_path):
    folder = lay(tmp_path, "train-00000-of-00001.parquet")
    for name in ("dataset_infos.json", "dataset_info.json", "stats.json"):
        (folder / name).write_text(json.dumps({"splits": {"train": {"name": "train"}}}, indent=1))
    for options in ({"dataset_path": folder}, {"grain_train_files": folder}, {"grain_train_files": folder / "*"}):
        assert names(discover(**options).train, folder) == ["train-00000-of-00001.parquet"]


@pytest.mark.parametrize(
    "name",
    ["test-0", "c4-validation.0", "Valid_1", "a.dev", "eval", "heldout", "held_out", "holdout2", "testSet", "val/0"],
)
def test_a_pattern_that_takes_held_out_files_names_them(tmp_path, name):
    folder = lay(tmp_path / "test", "latest-contest.jsonl", "device.jsonl", f"{name}.jsonl")
    assert discover(grain_train_files=folder / "**").notes == (
        f"Training on {folder}/** includes files that are named like held-out data: {name}.jsonl.",
    )


def test_a_partition_that_only_looks_held_out_is_trained_on_with_a_warning(tmp_path):
    manifest = discover(dataset_path=lay(tmp_path, "topic=law/0.parquet", "topic=test/0.parquet"))
    assert len(manifest.train.shards) == 2 and "topic=test/0.parquet" in manifest.notes[0]


def test_a_tfds_folder_given_as_files_means_its_train_split(tmp_path):
    paths = corpus.write_dataset(
        tmp_path, {split: ["a", "b"] for split in ("train", "validation", "test")}, 2, name="test_corpus"
    )
    manifest = discover(grain_train_files=tmp_path)
    assert names(manifest.train, tmp_path) == [path.name for path in paths["train"]] and manifest.train.records == 2
    assert len(manifest.notes) == 1 and paths["test"][0].name in manifest.notes[0]


@pytest.mark.parametrize(
    "scratch",
    [
        "_temporary/0",
        ".spark-staging-1",
        "_spark_metadata",
        "beam-temp-out-1f",
        ".temp-beam-1",
        ".cache/huggingface/download",
        "1.0.0.incompleteAB12",
        "__MACOSX",
    ],
)
def test_a_writers_temporary_folder_is_passed_over(tmp_path, scratch):
    folder = lay(tmp_path, "day=1/part-0.parquet", f"day=1/{scratch}/part-0.parquet")
    for options in ({"dataset_path": folder}, {"grain_train_files": folder / "**/*.parquet"}):
        manifest = discover(**options)
        assert names(manifest.train, folder) == ["day=1/part-0.parquet"] and scratch.split("/")[0] in manifest.notes[0]


def test_a_folder_is_read_once_however_many_links_lead_to_it(tmp_path):
    folder = lay(tmp_path / "d", "v2/a.parquet")
    (folder / "latest").symlink_to("v2")
    (folder / "v2/up").symlink_to("..")
    (folder / "elsewhere").symlink_to(lay(tmp_path / "disk2", "b.parquet"))
    for options in (
        {"dataset_path": folder},
        {"grain_train_files": folder / "**/*.parquet"},
        {"grain_train_files": folder / "*/*.parquet"},
    ):
        assert names(discover(**options).train, folder) == ["elsewhere/b.parquet", "v2/a.parquet"]


@pytest.mark.parametrize("mount_point_exists", [False, True])
@pytest.mark.parametrize("beside", ["disk1/a.parquet", "a.parquet"])
def test_a_link_to_a_folder_that_is_not_mounted_is_refused(tmp_path, mount_point_exists, beside):
    folder = lay(tmp_path / "d", beside)
    (folder / "day=2").symlink_to(tmp_path / "mnt")
    if mount_point_exists:
        (tmp_path / "mnt").mkdir()
    for options in (
        {"dataset_path": folder},
        {"grain_train_files": folder},
        {"grain_train_files": folder / "**/*.parquet"},
    ):
        with pytest.raises(DataError, match="day=2 is a link to"):
            discover(**options)


@pytest.mark.parametrize("file_format", ["parquet", "tfrecord", "jsonl"])
def test_lfs_pointers_are_refused_even_under_skip(tmp_path, cache_dir, file_format):
    corpus.write_shard(tmp_path / f"d/3.{file_format}", corpus.documents(500), file_format)
    for at in range(3):
        (tmp_path / f"d/{at}.{file_format}").write_text(corpus.LFS_POINTER)
    report = headrace.validate(
        discover(dataset_path=tmp_path / "d"), CheckOptions(on_bad_data="skip"), cache_dir=cache_dir
    )
    assert [each.kind for each in report.errors] == ["not_downloaded"] * 3
    with pytest.raises(DataError, match="git lfs pull"):
        report.require_ok()


def test_a_semicolon_in_the_working_folder_is_no_mixture(tmp_path, monkeypatch):
    monkeypatch.chdir(lay(tmp_path / "a;b", "x.jsonl", "y.jsonl"))
    for files, weights in (("x.*", [1]), ("x.*,0.3;y.*,0.7", [0.3, 0.7])):
        options = headrace.DataOptions(grain_train_files=files).with_absolute_paths()
        assert [source.weight for source in headrace.discover(options).train.sources] == weights
    with pytest.raises(SettingsError, match="no weight"):
        discover(grain_train_files="x.*;y.*")


def test_a_hub_folder_in_a_bucket(tmp_path, emulator):
    folder = lay(tmp_path, "en/part-0.jsonl", "en/extra.jsonl")
    (folder / "README.md").write_text(CARD)
    emulator.upload(folder, emulator.root)
    manifest = discover(dataset_path=emulator.root)
    assert [names(split, emulator.root) for _, split in manifest.splits()] == [["en/part-0.jsonl"], ["en/extra.jsonl"]]
