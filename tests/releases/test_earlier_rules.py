"""What an earlier release began goes on from its files and its place in them, and is read rightly from there."""

import contextlib
import json
import pathlib
from unittest import mock

import pytest

from headrace.datasets import shard_reading, tuning_splits
from headrace.datasets.manifest import Manifest
from tests.releases import deliveries
from tests.support import chat, corpus
from tests.support.commands import contents, metrics
from tests.support.in_process import headrace_in_process
from tpu_jobs.run_record import Correction, RunRecord
from tpu_jobs.training.pipelines import Pipelines

RECORDED = json.loads(pathlib.Path(__file__).with_name("deliveries-1.json").read_text())
IDS = {"train_data_columns": "input_ids", "tokenize_train_data": False}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deliveries")
    return folder, deliveries.write(folder)


def going_on(written, case):
    folder, options = written
    batches = iter(deliveries.builder(folder, options[case], order_version=1).build())
    batches.set_state(RECORDED[case]["state"])
    return batches


@pytest.mark.parametrize("case", ["a rewritten shard", "a tiny source"])
def test_a_saved_state_keeps_its_place_in_version_1_of_the_order(written, case):
    # With the `</s>` that the first release took for a token, the rows are the same to the last id.
    with mock.patch("headrace.tokenizers.huggingface._spellings", return_value={}):
        assert deliveries.digests(going_on(written, case)) == RECORDED[case]["next"]
    assert deliveries.digests(going_on(written, case)) != RECORDED[case]["next"]


def test_a_saved_state_goes_on_without_the_padding(written):
    batches = going_on(written, "padded ids")
    assert batches.get_state()["lanes"] == RECORDED["padded ids"]["state"]["lanes"]
    batch = next(batches)
    assert batch["targets"][batch["targets_segmentation"] > 0].min() > 0


@contextlib.contextmanager
def stamped_as(rules):
    with (
        mock.patch("tasks.stages.discover.data_rules", return_value=rules),
        mock.patch("headrace.pipeline.batches.RULES", rules),
        mock.patch("headrace.validation.validate.RULES", rules),
        mock.patch.object(shard_reading, "_CACHE_VERSION", "an earlier one"),
    ):
        yield


@contextlib.contextmanager
def as_0_1_0():
    """A folder means all files in it, and padding is trained on."""
    plan = Pipelines.plan
    with (
        stamped_as(1),
        mock.patch("headrace.datasets.file_patterns.is_folder", return_value=False),
        mock.patch.object(shard_reading, "mask_names", return_value={}),
        mock.patch.object(shard_reading, "MaskedColumns", shard_reading.Columns),
        mock.patch.object(Pipelines, "plan", lambda *given: plan(*given).replace(order_version=1)),
    ):
        yield


@contextlib.contextmanager
def as_0_2_0():
    """Only the named columns are read."""
    with (
        stamped_as(2),
        mock.patch.object(tuning_splits, "label_names", return_value=[]),
        mock.patch.object(shard_reading, "MaskedColumns", shard_reading.Columns),
        mock.patch.object(shard_reading, "meanings_of_a_conversation", return_value={}),
    ):
        yield


def unnamed(stored):
    """0.2.0 did not store which columns were named."""
    return {"named_columns": None} if "named_columns" in stored else {}


def correction(run):
    return RunRecord.load(run / "run.json").correction


def test_a_run_of_0_1_0_keeps_its_shards_and_loses_its_padding_and_so_does_its_branch(train, tmp_path):
    for split in ("train", "test"):
        rows = [{"input_ids": [at % 50 + 1] * 9 + [0] * 7, "attention_mask": [1] * 9 + [0] * 7} for at in range(200)]
        corpus.write_shard(tmp_path / f"data/{split}.parquet", rows, "parquet")
    data = IDS | {"grain_train_files": tmp_path / "data", "learning_rate_schedule_steps": 6}
    run, branch = tmp_path / "run", tmp_path / "branch"
    with as_0_1_0():
        train(**data, steps=3).ok()
    before = contents(run)
    assert train(**data, steps=3).ok()["stages"]["train"]["jobs"] == 0 and contents(run) == before

    train(**data, run_name="branch", steps=6, load_full_state_path=run).ok()
    for steps in (4, 6):
        assert train(**data, steps=steps).ok()["stages"]["discover"]["shards"] == 2
    assert correction(run) == correction(branch) == Correction(from_step=3, earlier_rules=1, documents_differ=True)
    assert [weights % 15 for weights in metrics(run, "total_weights")[:3]] == [0] * 3
    assert [weights % 8 for weights in metrics(run, "total_weights")[3:]] == [0] * 3
    shown = train("batches", "--start", 3, **data, steps=6).ok()["batch_digests"]
    assert metrics(run, "batch_digest")[3:] == metrics(branch, "batch_digest") == shown
    new = train("batches", **data, run_name="new", steps=-1).ok()
    assert (new["documents"], new["tokens"]) == (200, 200 * 8)


def test_a_run_of_0_2_0_obeys_its_labels_and_is_never_scored_on_what_it_trained_on(train, tmp_path):
    rows = [{"input_ids": [at % 50, at // 50, 6, 7, 8], "labels": [-100] * 4 + [8]} for at in range(900)]
    data = IDS | {"grain_train_files": chat.write_lines(tmp_path / "a.jsonl", rows), "holdout_fraction": 0.1}
    data |= {"packing": False}
    run = tmp_path / "run"
    with as_0_2_0():
        assert train(**data, steps=2).ok()["eval_loss"]
    assert train(**data, steps=2).ok()["stages"]["train"]["jobs"] == 0
    headrace_in_process("evaluate", run).refused(2, "holds out documents that it has trained on")
    moved = chat.write_lines(tmp_path / "moved.jsonl", rows)
    headrace_in_process("evaluate", run, grain_train_files=moved).refused(2, "holds out documents that it has")
    for steps in (3, 4):
        resumed = train(**data, steps=steps)
        assert resumed.ok()["eval_loss"] is None and "are not scored" in resumed.stderr
    size = resumed.json["stages"]["train"]["documents"] // 4
    assert metrics(run, "total_weights") == [4 * size, 4 * size, size, size]
    assert correction(run) == Correction(from_step=2, earlier_rules=2, documents_differ=True)

    chat.write_lines(tmp_path / "a.jsonl", rows[::-1])
    train(**data, steps=5).refused(3, "holds other records")


@pytest.mark.drill
def test_its_epochs_are_not_guessed_once_more_columns_of_parquet_are_read(train, tmp_path):
    rows = [{"input_ids": [at % 50, at // 50, 6, 7, 8], "labels": [-100] * 4 + [8]} for at in range(900)]
    data = IDS | {"grain_train_files": corpus.write_shard(tmp_path / "a.parquet", rows, "parquet"), "packing": False}
    with as_0_2_0():
        train(**data, steps=2, num_epoch=3).ok()
    train(**data, steps=4, num_epoch=3).refused(3, "does not tell how many epochs are left")
    assert train(**data, steps=4).ok()["steps"] == 4


@pytest.mark.drill
def test_a_run_without_checkpoints_has_no_files_to_keep(train, tmp_path):
    corpus.write_shard(tmp_path / "a.tfrecord", corpus.documents(50))
    data = {"grain_train_files": tmp_path / "*.tfrecord", "enable_checkpointing": False, "steps": 1}
    with as_0_2_0():
        train(**data).ok()
    corpus.write_shard(tmp_path / "b.tfrecord", corpus.documents(50, 1))
    stages = train(**data).ok()["stages"]
    assert (stages["discover"]["shards"], stages["train"]["jobs"]) == (2, 1)


@pytest.mark.drill
@pytest.mark.parametrize("beside", [{}, {"system": "Be brief."}], ids=["alone", "with a system column"])
def test_a_chat_run_of_0_2_0_gets_the_columns_that_it_did_not_name(train, tmp_path, beside):
    rows = [{"messages": chat.turns(str(at), "b")} | beside for at in range(60)]
    data = {"grain_train_files": chat.write_lines(tmp_path / "a.jsonl", rows), "train_data_columns": "messages"}
    data |= {"tokenizer_path": chat.write_tokenizer(tmp_path / "tokenizer", chat.stock("rewriting")), "use_sft": True}
    data |= {"holdout_fraction": 0.2, "max_target_length": 128, "global_batch_size": 2}
    run = tmp_path / "run"
    with as_0_2_0():
        train(**data, steps=2).ok()
    stored = json.loads((run / "manifest.json").read_text(), object_hook=lambda each: each | unnamed(each))
    (run / "manifest.json").write_text(json.dumps(stored))
    if not beside:
        assert "evaluate" not in train(**data, steps=2).ok()["stages"]
    held_out = Manifest.load(run / "manifest.json").eval.records
    if not beside:
        assert headrace_in_process("evaluate", run).ok()["sets"]["eval"]["documents"] == held_out
    resumed = train(**data, steps=4).ok()
    assert correction(run) == Correction(from_step=2, earlier_rules=2, documents_differ=bool(beside))
    assert (resumed["eval_loss"] is None) == bool(beside)
    shown = train("batches", "--start", 2, "--text", **data, steps=3).ok()["texts"]
    assert ("Be brief." in shown[0]["text"]) == bool(beside)
