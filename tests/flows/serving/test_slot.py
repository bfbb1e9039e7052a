"""A deployment's slot, and a server that is away."""

import functools
import json
import logging
import time
import uuid

import pytest
from prefect import flow_engine
from prefect.settings import PREFECT_API_URL, temporary_settings

import flows.definitions  # noqa: F401
from tests.support.commands import Started, free_port, metrics, wait_for
from tests.support.prefect_server import PrefectServer


def test_a_run_goes_on_and_keeps_trying_when_its_slot_cannot_be_renewed(server, caplog, monkeypatch):
    monkeypatch.setattr("flows.serving.slot._RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(logging.getLogger("flows.serving.slot"), "handlers", [caplog.handler])
    lease = flow_engine.maintain_concurrency_lease(uuid.uuid4(), 300, raise_on_lease_renewal_failure=True)
    with temporary_settings({PREFECT_API_URL: server.url}), caplog.at_level(logging.DEBUG, "flows.serving.slot"), lease:
        wait_for(lambda: caplog.text.count("slot was not renewed") > 10, 60)
    assert "410 Gone" in caplog.text


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_scheduled_run_outlasts_ten_minutes_without_its_server(micro, tmp_path):
    storage = "prefect.server.concurrency.lease_storage.filesystem"
    start_server = functools.partial(
        PrefectServer, tmp_path / "home", free_port(), PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE=storage
    )
    server, settings = start_server(), micro | {"base_output_directory": tmp_path, "steps": 3000, "cron": ""}
    try:
        with Started("serve", "tiny", **settings, env=server.environment) as serve:
            serve.wait_for(lambda: len(server.find("deployments")) == 7, 0.5)
            flow_run = server.start_run("retrain/scheduled")
            folder = wait_for(lambda: next(tmp_path.glob("default-*/metrics.jsonl"), None)).parent
            (trainer,) = (each for each in serve.family() if "tpu_jobs.trainer" in each.cmdline())
            server.stop()
            trainer.suspend()  # as if its steps were slow
            time.sleep(600)
            server = start_server()
            time.sleep(120)  # in which the server takes back the slots that have expired
            waiting = server.start_run("retrain/scheduled")
            wait_for(
                lambda: server.get(f"flow_runs/{waiting['id']}")["state_name"] == "AwaitingConcurrencySlot", pause=1
            )
            trainer.resume()
            assert server.ended(flow_run)["state_name"] == "Promoted"
    finally:
        server.stop()
    assert len(metrics(folder)) == 3000 and json.loads((folder / "summary.json").read_text())["attempts"] == 1
