"""`headrace run` against a real Prefect server."""

import html
import json
import pathlib
import shutil

import pytest

from headrace import storage
from tests.support import corpus
from tests.support.commands import Started, checkpoint_steps, free_port, headrace, metrics, wait_for
from tests.support.in_process import headrace_in_process

STAGES = ("discover", "validate", "tokenizer", "train")


@pytest.fixture(scope="module")
def settings(micro):
    return micro | {"tokenizer_path": "", "vocab_size": 512, "tokenizer_algorithm": "bpe", "steps": 10}


def test_four_tasks_with_artifacts_and_a_second_run_reuses_their_work(server, settings, tmp_path):
    # From a folder that holds the user's own modules of our names, and with relative paths.
    for name in ("tasks.py", "flows.py", "configs.py", "tpu_jobs.py"):
        (tmp_path / name).write_text("raise SystemExit('the user\\'s own module was imported')")
    local = settings | {"base_output_directory": "runs", "cache_dir": ""}
    first = headrace("run", "tiny", **local | {"sample_prompt": "The"}, cwd=tmp_path, env=server.environment).ok()
    flow_run = server.last_flow_run()
    assert flow_run["state_name"] == "Completed" and server.tasks(flow_run, 4) == dict.fromkeys(
        STAGES, ("Completed", 1)
    )
    assert {f"default-{stage}" for stage in STAGES} <= set(server.artifacts(flow_run))
    assert "completed step: 9" in server.logs(flow_run) and first["sample"].startswith("The")
    assert {"settings.yaml", "manifest.json", "checkpoints", "report.html"} < {
        path.name for path in pathlib.Path(first["run_dir"]).iterdir()
    }

    second = headrace("run", "tiny", **local, cwd=tmp_path, env=server.environment).ok()
    assert [second["stages"][stage]["cached"] for stage in STAGES] == [False, True, True, False]
    assert [server.tasks(server.last_flow_run(), 4)[stage][0] for stage in STAGES] == [
        "Completed",
        "Cached",
        "Cached",
        "Completed",
    ]
    assert second["run_dir"] != first["run_dir"] and second["eval_loss"] == first["eval_loss"]


def test_a_flipped_byte_ends_the_flow_before_training_with_no_retry(server, settings, tmp_path):
    data = shutil.copytree(settings["dataset_path"], tmp_path / "<b>[x](y)|")
    shard = next(data.glob("*/*/*train*00002-of*"))
    corpus.flip(shard, (offset := corpus.record_offsets(shard)[70]) + 30)
    answer = headrace("run", "tiny", **settings | {"dataset_path": data}, env=server.environment)
    summary, flow_run = answer.refused(3, f"{shard.name}, offset {offset}"), server.last_flow_run()
    assert summary["status"] == "failed" and len(answer.stderr.splitlines()) < 10
    assert server.tasks(flow_run, 2) == {"discover": ("Completed", 1), "validate": ("Failed", 1)}
    artifact, report = (
        server.artifacts(flow_run)["default-validate"],
        pathlib.Path(summary["run_dir"], "report.html").read_text(),
    )
    assert all(str(shard) in html.unescape(page) and "<b>" not in page for page in (artifact, report))
    logs, message = server.logs(flow_run, "Report:"), flow_run["state"]["message"]
    assert message.startswith(summary["error"]) and f"{summary['run_dir']}/report.html" in message
    assert logs.count(shard.name) == 1 and "Traceback" not in logs and "DataError" not in logs


@pytest.mark.drill
def test_the_whole_flow_in_a_bucket_with_a_transient_fault(server, settings, emulator):
    emulator.upload(settings["dataset_path"], f"{emulator.root}/data")
    spoiled = []

    def spoil_metadata_three_times(method, path, byte_range):
        if "dataset_info.json?alt=media" in path and len(spoiled) < 3:
            return spoiled.append(path) or (lambda content: content[::-1])

    emulator.fault = spoil_metadata_three_times
    in_bucket = settings | {
        "dataset_path": f"{emulator.root}/data",
        "base_output_directory": f"{emulator.root}/runs",
        "cache_dir": "",
    }
    summary = headrace("run", "tiny", **in_bucket, run_name="r", env=server.environment).ok()
    assert summary["stages"]["discover"]["attempts"] == server.tasks(server.last_flow_run(), 4)["discover"][1] == 2
    assert json.loads(storage.read(f"{summary['run_dir']}/summary.json")) == summary

    resumed = headrace("train", "tiny", **in_bucket | {"steps": 14}, run_name="r")
    assert "Resuming after step 9" in resumed.stderr and resumed.ok()["steps"] == 14
    digests = [
        json.loads(line)["batch_digest"] for line in storage.read(f"{summary['run_dir']}/metrics.jsonl").splitlines()
    ]
    assert digests == headrace_in_process("batches", "tiny", **settings | {"steps": 14}).ok()["batch_digests"]


@pytest.mark.drill
def test_a_terminated_flow_saves_and_leaves_no_process(server, settings):
    run_dir = settings["base_output_directory"] / "stopped"
    with Started("run", "tiny", **settings | {"steps": 10**6}, run_name="stopped", env=server.environment) as command:
        command.wait_for(lambda: metrics(run_dir))
        command.process.terminate()
        assert command.finish().refused(1)["status"] == "cancelled" and not command.group()
    assert json.loads((run_dir / "summary.json").read_text())["steps"] == len(metrics(run_dir))


@pytest.mark.drill
def test_a_run_that_no_runner_watches_is_paused_resumed_and_cancelled(server, settings):
    run_dir = settings["base_output_directory"] / "noticed"
    with Started("run", "tiny", **settings | {"steps": 10**6}, run_name="noticed", env=server.environment) as command:
        command.wait_for(lambda: metrics(run_dir))
        server.pause(flow_run := server.run_named("noticed"))
        command.wait_for(server.has_saved_for_a_pause(flow_run), 0.5)
        assert not command.trainers() and checkpoint_steps(run_dir)[-1] == (saved := len(metrics(run_dir)))
        server.post(f"flow_runs/{flow_run['id']}/resume")
        command.wait_for(lambda: len(metrics(run_dir)) > saved, 0.2)
        assert "default-summary" not in server.artifacts(flow_run) and server.events("headrace.run.resumed")
        server.post(f"flow_runs/{flow_run['id']}/set_state", state={"type": "CANCELLING"}, force=True)
        summary = command.finish().refused(1)
        assert (summary["status"], summary["steps"]) == ("cancelled", len(metrics(run_dir))) and not command.group()
    state, logs = server.ended(flow_run)["state"], server.logs(flow_run, "to resume")
    assert state["name"] == "Cancelled" and str(run_dir) in state["message"] and "Crash detected" not in logs
    assert metrics(run_dir, "step") == [*range(summary["steps"])]
    assert "preempted" not in (run_dir / "report.html").read_text()


@pytest.mark.drill
def test_an_absent_server_is_named(settings):
    headrace("run", "tiny", **settings, env={"PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api"}).refused(
        1, "No Prefect server answers"
    )


@pytest.mark.drill
def test_the_demo_needs_no_server_and_prints_a_sample(tmp_path):
    quick = {"steps": 12, "tokenizer_algorithm": "bpe", "validation_workers": 2}
    with Started("run", "demo", **quick, cwd=tmp_path, as_json=False) as command:
        code, printed, progress = command.finish()
        assert code == 0, progress
        wait_for(lambda: not command.group(), 10)  # multiprocessing's tracker ends just after its parent
    assert progress.count("temporary") == 1  # the workers share the flow's server
    assert "Finished in state" not in progress
    assert (
        "completed after 12 steps" in printed
        and "Sample:\n  Return the" in printed
        and "completed step: 11" in progress
    )
