"""Against a real server, with the minute of silence shortened to nothing."""

import prefect
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from configs.loader import load_config
from flows.definitions import sweep
from flows.serving import liveness
from flows.serving.buttons import Buttons
from tests.support.commands import wait_for


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setattr(liveness, "_SECONDS_OF_SILENCE", 0)
    with temporary_settings({PREFECT_API_URL: server.url}), prefect.get_client(sync_client=True) as client:
        yield client


def test_only_a_silent_run_of_ours_is_ended_and_not_across_an_outage(server, client, monkeypatch):
    flow_id = server.post("flows/", name="watched")["id"]
    dead, cancelling, alive, foreign = runs = [
        server.post("flow_runs/", flow_id=flow_id, state={"type": kind})
        for kind in ("RUNNING", "CANCELLING", "RUNNING", "RUNNING")
    ]
    for each in (dead, cancelling, alive):
        client.update_flow_run_labels(each["id"], {"headrace.alive-at": 1})
    (finder := liveness.DeadRunFinder()).look(client)
    with monkeypatch.context() as outage, pytest.raises(ZeroDivisionError):
        outage.setattr(client, "read_flow_runs", lambda **_: 1 / 0)
        finder.look(client)
    assert finder.look(client) == []

    liveness.send_heartbeat(client, alive["id"])
    assert dead["id"] in [str(each.id) for each in finder.look(client)]
    assert [server.state(each)["name"] for each in runs] == ["Crashed", "Cancelled", "Running", "Running"]
    for each in (alive, foreign):
        server.delete(each)


def test_cancelling_a_dead_run_stops_the_job_that_has_outlived_it(server, client, tmp_path):
    (job := tmp_path / "jobs/0001").mkdir(parents=True)
    (job / "spec.json").write_text("{}")
    labels = {"headrace.alive-at": 1, "headrace.folder": str(tmp_path)}
    flow_id = server.post("flows/", name="outlived")["id"]
    run = server.post("flow_runs/", flow_id=flow_id, state={"type": "CANCELLING"}, labels=labels)
    finder = liveness.DeadRunFinder()
    for _ in range(2):
        finder.end_dead_runs()
    assert server.state(run)["name"] == "Cancelled" and (job / "stop").exists()


def test_a_run_that_was_taken_for_dead_says_that_it_runs(server, client):
    @prefect.flow
    def cut_off():
        with Buttons().obeyed():
            me, crashed = {"id": prefect.runtime.flow_run.id}, {"type": "CRASHED", "message": liveness.DIED}
            server.post(f"flow_runs/{me['id']}/set_state", state=crashed, force=True)
            return wait_for(lambda: server.state(me)["name"] == "Running", 60, 0.2)

    assert cut_off()


def test_a_refused_sign_of_life_is_sent_again_at_the_next_look(server, client, monkeypatch):
    send_heartbeat, refusals = liveness.send_heartbeat, [OSError("503")]

    def refused_once(*arguments):
        if refusals:
            raise refusals.pop()
        send_heartbeat(*arguments)

    monkeypatch.setattr(liveness, "send_heartbeat", refused_once)
    monkeypatch.setattr(liveness, "HEARTBEAT_SECONDS", 3600)

    @prefect.flow
    def refused():
        with Buttons().obeyed():
            me = f"flow_runs/{prefect.runtime.flow_run.id}"
            return wait_for(lambda: "headrace.alive-at" in server.get(me)["labels"], 30, 0.2)

    assert refused() and not refusals


def test_a_sweep_waits_out_the_silence_and_ends_a_dead_run(server, client, monkeypatch):
    monkeypatch.setattr(liveness, "_SECONDS_OF_SILENCE", 1)
    monkeypatch.setattr(liveness, "HEARTBEAT_SECONDS", 0.2)
    flow_id = server.post("flows/", name="on a pool")["id"]
    dead = server.post("flow_runs/", flow_id=flow_id, state={"type": "RUNNING"}, labels={"headrace.alive-at": 1})
    state = sweep(config=load_config(["demo"]), return_state=True)
    assert state.name == "Skipped"
    assert server.logs({"id": str(state.state_details.flow_run_id)}, until="no slices to sweep")
    assert (server.state(dead)["name"], server.state(dead)["message"]) == ("Crashed", liveness.DIED)
