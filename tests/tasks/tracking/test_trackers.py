"""Against a real MLflow server, and in W&B's offline mode."""

import contextlib
import json
import os
import pathlib
import signal
import struct
import subprocess
from unittest import mock

import httpx
import pytest

from configs.loader import load_config
from headrace.run_folder import LineTail
from tasks.tracking.services import MlflowRun, Point
from tests.support.commands import Started, checkpoint_steps, free_port, metrics, wait_for

MLFLOW = pathlib.Path(__file__).parents[3] / ".tools/mlflow/bin/mlflow"


class MlflowServer:
    def __init__(self, folder):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        store = f"--backend-store-uri=sqlite:///{folder}/mlflow.db"
        self._command = [MLFLOW, "server", store, "--host=127.0.0.1", f"--port={port}", "--workers=1"]
        self._folder = folder

    def _answers(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health").is_success

    @contextlib.contextmanager
    def running(self):
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        process = subprocess.Popen(self._command, cwd=self._folder, env=environment, start_new_session=True)
        try:
            wait_for(self._answers, pause=0.2)
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def runs(self, experiment):
        api = f"{self.url}/api/2.0/mlflow"
        found = httpx.get(f"{api}/experiments/get-by-name", params={"experiment_name": experiment}).json()
        ids = [found["experiment"]["experiment_id"]] if "experiment" in found else []
        return httpx.post(f"{api}/runs/search", json={"experiment_ids": ids}).json().get("runs", [])

    def history(self, run, name):
        asked = {"run_id": run["info"]["run_id"], "metric_key": name, "max_results": 25_000}
        found = httpx.get(f"{self.url}/api/2.0/mlflow/metrics/get-history", params=asked).json().get("metrics", [])
        return sorted((each["step"], each["value"]) for each in found)


def wandb_records(path):
    """A .wandb file is a LevelDB log of W&B's own messages, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(record)
            record = b""


def items(messages):
    return {each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in messages}


@pytest.mark.drill
def test_a_run_that_is_killed_cancelled_and_resumed_is_one_tracked_run_with_each_step_once(micro, tmp_path):
    if not MLFLOW.exists():
        pytest.skip("`make test-drills` installs MLflow's server")
    server, folder = MlflowServer(tmp_path), tmp_path / "run"
    settings = micro | {"base_output_directory": tmp_path, "run_name": "run", "model_name": "tracked"}
    settings |= {"trackers": "mlflow,wandb", "checkpoint_period": 10**6, "learning_rate_schedule_steps": 500}
    environment = {"MLFLOW_TRACKING_URI": server.url, "HOME": str(tmp_path)}

    def start(**changes):
        return Started("train", "tiny", **settings | changes, env=environment)

    def has_steps():
        return any(server.history(run, "train/loss") for run in server.runs("tracked"))

    with start(steps=10**6) as command:
        with server.running():
            command.wait_for(has_steps, 0.5)
            command.trainers()[0].kill()  # with no checkpoint, so the steps that were sent are trained again
        command.wait_for(lambda: (folder / "jobs/0002/host-0.log").exists())
        command.wait_for(lambda: "completed step: 20," in (folder / "jobs/0002/host-0.log").read_text(), 0.05)
        sent = json.loads((folder / "tracking/wandb.json").read_text())["last_steps"]["train"]
        command.wait_for(lambda: len(metrics(folder)) > sent, 0.2)
        command.process.terminate()
        stopped = command.finish()
    assert stopped.refused(1)["status"] == "cancelled" and "mlflow does not have all of this run" in stopped.stderr

    with server.running():
        summary = start(steps=(steps := checkpoint_steps(folder)[-1] + 400), eval_interval=200).finish().ok()
        (run,) = server.runs("tracked")
        assert server.history(run, "train/loss") == [*enumerate(metrics(folder, "loss"))]
        assert server.history(run, "summary/eval_loss") == [(steps, summary["eval_loss"])]
        assert server.history(run, "eval/loss")[-1] == (steps - 1, summary["eval_loss"])
    facts = {each["key"]: each["value"] for each in (*run["data"]["params"], *run["data"]["tags"])}
    assert (facts["steps"], facts["now/steps"], facts["summary/status"]) == ("1000000", str(steps), "completed")
    assert (run["info"]["run_name"], run["info"]["status"]) == ("run", "FINISHED")

    records = [each for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")) for each in wandb_records(path)]
    rows = [items(each.history.item) for each in records if each.HasField("history")]
    assert len({each.run.run_id for each in records if each.HasField("run")}) == 1
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == [
        *enumerate(metrics(folder, "loss"))
    ]
    assert [row["_step"] for row in rows] == [*range(len(rows))]
    told = items(item for each in records for item in (*each.summary.update, *each.config.update))
    assert (told["summary/eval_loss"], told["steps"]) == (summary["eval_loss"], steps)


@pytest.mark.drill
def test_a_request_that_mlflow_stored_only_in_part_repeats_no_step(tmp_path, monkeypatch):
    """MLflow commits a request's metrics before its tags, and may die between them."""
    if not MLFLOW.exists():
        pytest.skip("`make test-drills` installs MLflow's server")
    import mlflow

    server, log_batch = MlflowServer(tmp_path), mlflow.MlflowClient.log_batch
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    config = load_config(["tiny", f"base_output_directory={tmp_path}", "model_name=tracked", "run_name=run"])

    def points(steps, time):
        return [Point("train", step, time, {"train/loss": 9.0 - step}) for step in range(steps)]

    def dies(client, id, metrics=(), **_):
        log_batch(client, id, metrics)
        raise ConnectionError

    with server.running():
        first = MlflowRun(config, "id")
        with mock.patch.object(mlflow.MlflowClient, "log_batch", dies), pytest.raises(ConnectionError):
            first.send(points(2, time=1))
        MlflowRun(config, "id").send(points(4, time=2))  # trained again after a preemption
        (run,) = server.runs("tracked")
        assert server.history(run, "train/loss") == [(0, 9), (1, 8), (2, 7), (3, 6)]


def test_a_tracker_without_its_client_or_its_address_is_refused_before_any_work(train, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    assert train(trackers="mlflow").refused(2, "Set MLFLOW_TRACKING_URI")["stages"] == {}
    for relative in ("sqlite:///mlflow.db", "mlruns"):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", relative)
        train(trackers="mlflow").refused(2, "Give a full path")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    train(trackers="wandb").refused(2, "pip install 'headrace[wandb]'")


@pytest.mark.drill
def test_trackers_that_are_down_or_lack_a_key_neither_stop_a_run_nor_show_a_password(micro, tmp_path):
    nobody = f"127.0.0.1:{free_port()}"
    environment = {"MLFLOW_TRACKING_URI": f"http://me:hunter2@{nobody}", "HOME": str(tmp_path)}
    environment |= {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://{nobody}", "WANDB_API_KEY": ""}
    done = Started("train", "tiny", **micro, steps=5, trackers="mlflow,wandb", env=environment).finish()
    assert done.ok()["steps"] == 5 and "hunter2" not in done.stderr
    assert [done.stderr.count(f"{name} takes no metrics") for name in ("mlflow", "wandb")] == [1, 1]


def test_a_tail_gives_each_whole_line_once_and_starts_again_after_a_cut(tmp_path):
    tail = LineTail(str(path := tmp_path / "metrics.jsonl"))
    assert tail.read() == []
    path.write_text('{"step": 0}\n{"step": 1}\n{"st')
    assert (tail.read(), tail.read()) == ([{"step": 0}, {"step": 1}], [])
    path.write_text('{"step": 0}\n{"step": 1}\n{"step": 2, "try": 1}\n')
    assert (tail.read(), tail.restarts) == ([{"step": 2, "try": 1}], 0)
    path.write_text('{"step": 0}\n{"step": 1}\n{"step": 2, "try": 2}\n{"step": 3}\n')
    assert (len(tail.read()), tail.restarts) == (4, 1)
