import json
import pathlib
import signal
import threading

import pytest

from flows.tuning import side_by_side
from tests.support import corpus
from tests.support.commands import Started, checkpoint_steps, contents, headrace, metrics, wait_for

HELD_OUT = {"eval_split": "validation"}


def by_rate(summary, key):
    return {trial["settings"]["learning_rate"]: trial[key] for trial in summary["trials"]}


@pytest.mark.drill
def test_trials_are_ranked_a_diverged_one_is_a_result_and_none_is_repeated(train, tmp_path):
    first = train("tune", "--vary", "learning_rate=1e-4,1e15,1e-2", run_name="", **HELD_OUT)
    ranked = first.ok()
    assert [*by_rate(ranked, "status").items()] == [(1e-2, "completed"), (1e-4, "completed"), (1e15, "diverged")]
    assert ranked["best"] == ranked["trials"][0] and "edge" not in first.stderr
    assert first.stderr.count("\nvalidate:") == first.stderr.count("\ntokenizer:") == 1
    alone = train(learning_rate=1e-2, **HELD_OUT).ok()
    assert ranked["best"]["score"] == alone["eval_bits_per_byte"]
    report = pathlib.Path(ranked["run_dir"], "report.html").read_text()
    assert report.count("<svg") == 1 and report.count("<polyline") == 2 and "learning_rate=0.0001" in report

    before = [contents(trial["run_dir"]) for trial in ranked["trials"]]
    wider = train("tune", "--vary", "learning_rate=1e15,0.0001,1e-3,1e-2", run_name="", **HELD_OUT).ok()
    assert by_rate(wider, "cached") == {1e-2: True, 1e-3: False, 1e-4: True, 1e15: True}
    assert [contents(trial["run_dir"]) for trial in ranked["trials"]] == before

    shown = train("tune", "--vary", "learning_rate=1e-4,1e-3", run_name="", as_json=False, **HELD_OUT)
    assert "0.001, is the highest that was tried" in shown.stderr
    assert [line.split()[:2] for line in shown.stdout.splitlines()[1:3]] == [["1", "0.001"], ["2", "0.0001"]]


@pytest.mark.drill
def test_it_does_not_end_green_without_a_fair_answer(train, tmp_path):
    diverged = train("tune", "--vary", "learning_rate=1e15,1e16", steps=2).refused(1, "Every trial diverged")
    assert diverged["best"] is None and len(diverged["trials"]) == 2

    broken = train("tune", "--vary", "ici_tensor_parallelism=1,3", run_name="mesh", steps=2)
    assert [each["status"] for each in broken.refused(1, "1 of 2 trials", "cannot cover")["trials"]] == [
        "completed",
        "failed",
    ]
    assert "ranked by training loss" in broken.stderr
    assert json.loads((tmp_path / "mesh/summary.json").read_text())["status"] == "failed"

    few = corpus.write_shard(tmp_path / "few", corpus.documents(3))
    train("tune", "--vary", "learning_rate=1e-3,1e-2", run_name="", grain_train_files=few).refused(2, "by heart")

    before, other = contents(tmp_path / "mesh"), corpus.write_shard(tmp_path / "other", corpus.documents(50, 3))
    changed = {"run_name": "mesh", "steps": 2, "grain_eval_files": other}
    train("tune", "--vary", "ici_tensor_parallelism=1", **changed).refused(2, "had other data")
    train("tune", "--vary", "ici_tensor_parallelism=1", run_name="mesh", steps=4).refused(2, "steps was 2")
    assert contents(tmp_path / "mesh") == before
    train("tune", "--vary", "special_tokens_in_text=spell,parse").refused(2, "Give held-out data")
    train("tune", "--vary", "global_batch_size=4,8", eval_steps=1, **HELD_OUT).refused(2, "different documents")
    train("tune", "--vary", "dpo_beta=0.1,0.5").refused(2, "dpo_beta scales the loss")
    train("tune", "--vary", "holdout_fraction=0.1,0.2").refused(2, "different held-out data")
    train("tune", "--vary", "steps=2", run_name="mesh-ici_tensor_parallelism-1").refused(2, "holds a training run")


@pytest.mark.drill
def test_no_trial_trains_on_what_ranks_it(train, tmp_path):
    texts = corpus.documents(90)
    data = {"grain_train_files": corpus.write_shard(tmp_path / "all", texts), "steps": -1}
    data["grain_eval_files"] = corpus.write_shard(tmp_path / "some", texts[:7])
    (trial,) = train("tune", "--vary", "learning_rate=1e-3", run_name="", **data).ok()["trials"]
    assert json.loads(pathlib.Path(trial["run_dir"], "summary.json").read_text())["stages"]["train"]["documents"] == 83


def test_no_more_than_the_limit_run_at_once():
    running, most, pair = set(), [], threading.Barrier(2, timeout=60)

    def call(name):
        running.add(name)
        pair.wait()  # fewer at once would never get past this
        most.append(len(running))
        running.remove(name)
        return name.upper()

    calls = {name: lambda name=name: call(name) for name in "abcdef"}
    assert side_by_side(calls, 2) == {name: name.upper() for name in "abcdef"} and max(most) == 2


@pytest.mark.drill
@pytest.mark.parametrize("how", ["ctrl-c", "cancel"])
def test_a_stop_saves_the_running_trials_and_a_restart_finishes_them_as_subflows(micro, server, tmp_path, how):
    settings = micro | {"base_output_directory": tmp_path, "run_name": "grid", "steps": 1000, "model_name": "tuned"}
    command = ("tune", "tiny", "--vary", "learning_rate=1e-3,1e-2,1e15", "--at-once", 2)
    folders = [tmp_path / f"grid-learning_rate-{rate}" for rate in (0.001, 0.01)]
    with Started(*command, **settings, checkpoint_period=10) as started:
        started.wait_for(lambda: all(checkpoint_steps(each) for each in folders), 0.05)
        if how == "ctrl-c":
            started.process.send_signal(signal.SIGINT)
        else:
            assert headrace("cancel", tmp_path / "grid").ok()["cancelled"]
        assert started.finish().refused(1)["status"] == "cancelled" and not started.group()
    assert sorted(tmp_path.glob("grid-*")) == folders  # the third never began
    assert all(checkpoint_steps(each)[-1] == len(metrics(each)) for each in folders)
    if how == "cancel":
        return

    ranked = headrace(*command, **settings, checkpoint_period=100, env=server.environment).ok()
    assert by_rate(ranked, "status") == {1e-3: "completed", 1e-2: "completed", 1e15: "diverged"}
    assert all(metrics(each, "step") == [*range(1000)] for each in folders)
    parent = server.run_named("grid")
    trials = server.find("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [parent["id"]]}})
    assert sorted(each["state_name"] for each in trials) == ["Completed", "Completed", "Diverged"]
    assert {each["name"] for each in trials} == {each["run_name"] for each in ranked["trials"]}
    assert "data:image/svg" in server.artifacts(parent)["tuned-rank"]


@pytest.mark.drill
def test_a_pause_of_one_trial_saves_them_all_and_ctrl_c_then_ends_the_tuning_as_cancelled(micro, server, tmp_path):
    settings = micro | {"base_output_directory": tmp_path, "run_name": "paused", "steps": 10**6}
    folders = [tmp_path / f"paused-learning_rate-{rate}" for rate in (0.001, 0.002)]
    command = ("tune", "tiny", "--vary", "learning_rate=1e-3,2e-3", "--at-once", 2)
    with Started(*command, **settings, env=server.environment) as started:
        started.wait_for(lambda: all(map(metrics, folders)), 0.2)
        server.pause(server.run_named(folders[0].name))
        started.wait_for(server.has_saved_for_a_pause(tuning := server.run_named("paused")), 0.5)
        assert not started.trainers() and all(checkpoint_steps(each)[-1] == len(metrics(each)) for each in folders)
        started.process.send_signal(signal.SIGINT)
        assert started.finish().refused(1, "to resume")["status"] == "cancelled"
    assert server.state(tuning)["name"] == "Cancelled"
    for event in ("headrace.run.paused", "headrace.run.cancelled"):
        wait_for(lambda event=event: "paused" in [each["run_name"] for each in server.events(event)], 60, 0.5)
    for folder in (tmp_path / "paused", *folders):
        assert not any("Resume" in (folder / name).read_text() for name in ("summary.json", "report.html"))
