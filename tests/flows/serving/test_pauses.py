"""What becomes of a paused run's records. Against a real server, and with no process for the run, as under `serve`."""

import pathlib
import uuid

import prefect
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from configs.loader import load_config
from flows.run import Run
from flows.serving import pauses
from flows.serving.buttons import PAUSED
from tasks.reports.summary import RunSummary
from tasks.runners.stage import StageRunner
from tests.support.commands import wait_for
from tpu_jobs.watching.watcher import Pause


@pytest.mark.drill
@pytest.mark.parametrize("then", ["resumed", "cancelled", "deleted", "taken over"])
def test_the_records_follow_the_end_of_a_pause(server, tmp_path, then):
    def paused(config):
        raise Pause(PAUSED)

    def records():
        return [path.read_text() for path in folder.glob("*") if path.name in ("summary.json", "report.html")]

    with pytest.raises(Pause) as pause:
        Run(StageRunner(load_config([f"base_output_directory={tmp_path}"]))).execute(paused)
    summary, folder = pause.value.summary, pathlib.Path(pause.value.summary.run_dir)
    assert summary.stopped_by == "pause"
    flow_run = server.post("flow_runs/", flow_id=server.post("flows/", name="resting")["id"], state={"type": "RUNNING"})
    server.pause(flow_run)
    with temporary_settings({PREFECT_API_URL: server.url}), prefect.get_client(sync_client=True) as client:
        pauses.note_pause(client, uuid.UUID(flow_run["id"]), summary)
        pauses.settle_all()
        assert [PAUSED in text for text in records()] == [True, True]
        if then == "taken over":  # by a run of the same name, which is paused too
            summary.replace(started_at="2999").save(folder / "summary.json")
        state = {"type": "RUNNING" if then == "resumed" else "CANCELLED"}
        server.post(f"flow_runs/{flow_run['id']}/set_state", state=state, force=True)
        if then == "deleted":
            server.delete(flow_run)
        pauses.settle_all()
        assert not client.read_variable_by_name(f"headrace-paused-{flow_run['id']}")
    if then == "taken over":
        assert [PAUSED in text for text in records()] == [True, True]
        return
    if then != "resumed":
        assert RunSummary.load(folder / "summary.json").stopped_by is None
    is_cancelled = ["was cancelled" in text and PAUSED not in text for text in records()]
    assert is_cancelled == ([] if then == "resumed" else [True, True])
    event = f"headrace.run.{'resumed' if then == 'resumed' else 'cancelled'}"
    wait_for(lambda: summary.run_dir in [each["run_dir"] for each in server.events(event)], 60, 0.2)
