"""Each patch still has its target in Prefect, and reaches no other flow."""

import functools
import inspect
import json
import time

import prefect
import pytest
from prefect import flow_engine
from prefect._flow_run_suspension import mark_flow_run_suspension_requested
from prefect.concurrency._leases import maintain_concurrency_lease
from prefect.context import FlowRunContext
from prefect.runner import _cancel_finalizer
from prefect.runner._state_proposer import StateProposer
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Pending, Suspended

from flows import definitions
from flows.serving import prefect_patches
from tests.support.commands import Started, free_port, metrics, wait_for
from tests.support.prefect_server import PrefectServer


@pytest.fixture
def client(server):
    with temporary_settings({PREFECT_API_URL: server.url}), prefect.get_client(sync_client=True) as client:
        yield client


def test_importing_the_flows_patches_nothing():
    assert flow_engine.maintain_concurrency_lease is maintain_concurrency_lease
    assert all(prefect_patches.outlast_server_outages in flow.on_running_hooks for flow in definitions.FLOWS)


def test_a_run_goes_on_and_keeps_trying_when_its_lease_cannot_be_renewed(server, client, monkeypatch):
    renew, answers = prefect_patches._renew, []

    def noted(lease_id):
        try:
            answers.append(renew(lease_id))
        except Exception as error:
            answers.append(error.response.status_code)
            raise

    monkeypatch.setattr(prefect_patches, "_RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(prefect_patches, "_renew", noted)

    @prefect.flow(on_running=[prefect_patches.outlast_server_outages])
    def limited():
        assert flow_engine.maintain_concurrency_lease is maintain_concurrency_lease
        wait_for(lambda: None in answers, 60)
        lease_id = FlowRunContext.get().flow_run.state.state_details.deployment_concurrency_lease_id
        client.release_concurrency_slots_with_lease(lease_id)
        wait_for(lambda: answers.count(410) > 10, 60)

    deployment_id = client.create_deployment(client.create_flow(limited), "limited", concurrency_limit=1)
    flow_run = client.create_flow_run_from_deployment(deployment_id)
    flow_run.state = client.set_flow_run_state(flow_run.id, Pending()).state
    assert flow_engine.run_flow(limited, flow_run=flow_run, return_type="state").is_completed()


def test_a_suspension_does_not_end_a_run_that_ignores_it(client):
    @prefect.flow
    def suspended():
        context = FlowRunContext.get()
        prefect_patches.ignore_suspension(context)
        assert mark_flow_run_suspension_requested(context.flow_run.id, Suspended())
        return prefect.task(lambda: "went on")()

    assert suspended() == "went on"


def test_a_runner_cancels_through_the_method_that_is_patched_for_a_while():
    assert "state_proposer.propose_cancelled(" in inspect.getsource(_cancel_finalizer)
    original = StateProposer.propose_cancelled
    with prefect_patches.keeping_cancelled_states():
        assert StateProposer.propose_cancelled is not original
    assert StateProposer.propose_cancelled is original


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
            serve.wait_for(server.has_all_deployments, 0.5)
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
