"""Spikes, rollbacks and ruined models, in whole jobs."""

import json
import math
import pathlib
from unittest import mock

import pytest

from headrace.run_folder import RunFolder
from tests.support import corpus
from tests.support.commands import checkpoint_steps, headrace, metrics
from tests.support.in_process import headrace_in_process


@pytest.fixture(scope="module")
def in_order(micro, tmp_path_factory):
    """Settings for an epoch in file order: clean, and with two batches of noise and later thirteen."""
    folder, texts = tmp_path_factory.mktemp("order"), corpus.documents(1800, 5, mean_words=12)
    poisoned = [*texts[:300], *corpus.noise(16), *texts[300:600], *corpus.noise(104, 1), *texts[600:]]
    shared = {"enable_data_shuffling": False, "packing": False, "num_epoch": 1, "checkpoint_period": 20}
    return {
        name: micro
        | shared
        | {
            "grain_train_files": corpus.write_shard(folder / name, documents),
            "eval_sets": f"held={micro['dataset_path']}/*/*/*validation*",
        }
        for name, documents in (("clean", texts), ("poisoned", poisoned))
    }


@pytest.fixture(scope="module")
def poisoned(in_order):
    return headrace_in_process("train", "tiny", **in_order["poisoned"], run_name="poisoned")


def skipped(summary):
    return {line["step"]: line["skipped"] for line in metrics(summary["run_dir"]) if line["skipped"]}


@pytest.mark.drill
def test_a_poisoned_run_ends_like_the_clean_one_and_says_what_it_did(in_order, poisoned):
    clean, summary = headrace_in_process("train", "tiny", **in_order["clean"]).ok(), poisoned.ok()
    assert not skipped(clean) and not clean["rollbacks"] and not clean["stages"]["train"]["skipped_steps"]
    print(summary["evaluations"], clean["evaluations"])  # for the figure in docs/performance.md
    assert summary["evaluations"]["held"]["loss"] == pytest.approx(clean["evaluations"]["held"]["loss"], rel=0.01)

    (rollback,) = summary["rollbacks"]
    blamed = range(rollback["first_step"], rollback["last_step"] + 1)
    assert rollback["back_to"] == blamed[0] // 20 * 20 > 0 and len(blamed) == 12
    assert [step for step, why in skipped(summary).items() if why == "rollback"] == [*blamed]
    assert skipped(summary)[min(skipped(summary))] == "spike" and min(skipped(summary)) < rollback["back_to"]
    lines, counts = metrics(summary["run_dir"]), summary["stages"]["train"]
    assert [line["step"] for line in lines] == list(range(summary["steps"])) and counts["skipped_steps"] == len(
        skipped(summary)
    )
    assert counts["tokens"] == sum(line["total_weights"] for line in lines if not line["skipped"])
    told = f"passed over the batches of steps {blamed[0]} to {blamed[-1]}"
    assert told in poisoned.stderr and told in pathlib.Path(summary["run_dir"], "report.html").read_text()

    settings = f"{summary['run_dir']}/settings.yaml"
    shown = headrace_in_process("batches", settings, "--text", "--start", blamed[-1], steps=blamed[-1] + 1).ok()
    assert shown["batch_digests"] == [lines[blamed[-1]]["batch_digest"]] and len(shown["texts"]) == 8
    row, file = shown["texts"][0], in_order["poisoned"]["grain_train_files"]
    assert row["text"].strip() in corpus.noise(104, 1) and row["source"] == row["pieces"][0]["file"] == str(file)
    assert row["pieces"][0]["offset"] in corpus.record_offsets(file)


@pytest.mark.drill
def test_a_rollback_that_was_recorded_and_cut_off_is_made_by_the_restart(in_order, poisoned):
    settings = in_order["poisoned"] | {"run_name": "cut", "checkpoint_period": 5, "max_num_checkpoints_to_keep": -1}
    with mock.patch("tpu_jobs.training.recovery._remove_checkpoints_after", side_effect=OSError(5, "Power cut")):
        cut = headrace_in_process("train", "tiny", **settings).refused(1, "Power cut")
    assert max(checkpoint_steps(cut["run_dir"])) > cut["rollbacks"][0]["back_to"]
    summary = headrace_in_process("train", "tiny", **settings | {"checkpoint_period": 1000}).ok()
    assert summary["rollbacks"] == cut["rollbacks"] and skipped(summary) == skipped(poisoned.json)
    assert metrics(summary["run_dir"], "loss") == metrics(poisoned.json["run_dir"], "loss")


@pytest.mark.drill
def test_two_hosts_skip_and_go_back_alike_and_save_by_the_clock(in_order, poisoned):
    changes = {"hosts": 2, "global_batch_size": 8, "checkpoint_period": 10**6, "max_num_checkpoints_to_keep": -1}
    summary = headrace("train", "tiny", **in_order["poisoned"] | changes, checkpoint_seconds=1).ok()
    assert skipped(summary) == skipped(poisoned.json) and len(checkpoint_steps(summary["run_dir"])) > 1
    assert summary["train_loss"] == pytest.approx(poisoned.json["train_loss"], rel=1e-2)


@pytest.mark.drill
def test_past_max_rollbacks_the_run_fails_and_can_be_told_to_take_the_data_as_it_is(in_order):
    settings = in_order["poisoned"] | {"run_name": "strict"}
    failed = headrace_in_process("train", "tiny", **settings, max_rollbacks=0)
    failed.refused(1, "max_rollbacks=0", "far above", "checkpoint of step", "--text", "skip_step_on_spikes=false")
    summary = headrace_in_process("train", "tiny", **settings, skip_step_on_spikes=False).ok()
    assert max(skipped(summary)) < failed.json["steps"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"learning_rate": 30}, "where guessing gives 6.238"),
        ({"learning_rate": 50, "steps": 40}, "diverged"),  # the weights collapse, or on some CPUs overflow
        ({"learning_rate": 1e15, "steps": 1}, "diverged"),
        ({"learning_rate": 1e30, "steps": 12}, "diverged"),
    ],
)
def test_a_ruined_model_fails_and_is_not_kept(train, tmp_path, changes, words):
    assert train(**changes).refused(1, words)["status"] == "failed" and not checkpoint_steps(tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "failed"


@pytest.mark.drill
def test_a_sound_checkpoint_outlives_ruined_ones_and_a_lower_rate_goes_on_from_it(train, tmp_path):
    every_step = {"checkpoint_period": 1, "max_num_checkpoints_to_keep": 1, "learning_rate_schedule_steps": 30}
    train(**every_step, steps=4).ok()
    train(**every_step, steps=30, learning_rate=1e30).refused(1, "NaN", "checkpoint of step 4 is kept")
    text = (tmp_path / "run/metrics.jsonl").read_text()
    assert checkpoint_steps(tmp_path / "run") == [4] and "not_finite" in text and "NaN" not in text
    summary = train(**every_step | {"checkpoint_period": 100}, steps=30).ok()
    assert not summary["rollbacks"] and not skipped(summary) and summary["train_loss"] < math.log(512) - 0.3
    assert RunFolder(summary["run_dir"]).checkpoint_steps() == [30]


@pytest.mark.drill
def test_a_run_that_undoes_its_starting_model_fails(train):
    start = train(steps=150, learning_rate=0.02, run_name="start").ok()["run_dir"]
    train(load_parameters_path=start, learning_rate=0.5, steps=9).refused(1, "ruined the model", "starting weights")


@pytest.mark.drill
def test_a_first_candidate_that_is_worse_than_its_starting_model_is_not_promoted(train, tmp_path):
    start = train(steps=30).ok()["run_dir"]
    other = corpus.write_shard(tmp_path / "noise", corpus.noise(200))
    held_out = f"{train('discover', eval_split='auto').ok()['eval']['files'][0]['path']}"
    data = {"grain_train_files": other, "grain_eval_files": held_out}
    summary = train("retrain", load_parameters_path=start, **data).ok()
    assert summary["promotion"] == "rejected" and "the model that it started from" in summary["reason"]
    assert summary["evaluations"]["eval"]["loss_change"] > 0
    assert "of guessing" in train("retrain", **data, steps=30).ok()["reason"]


@pytest.mark.drill
def test_a_run_that_skipped_most_of_its_steps_fails(train, tmp_path):
    data = corpus.write_shard(tmp_path / "data", [*(text[:80] for text in corpus.documents(120)), *corpus.noise(160)])
    in_order = {"grain_train_files": data, "enable_data_shuffling": False, "packing": False, "learning_rate": 0.02}
    train(
        **in_order, steps=-1, load_parameters_path=train(steps=40, learning_rate=0.02, run_name="start").ok()["run_dir"]
    ).refused(1, "steps were skipped")
