"""The buttons of a run's page, pressed while it trains on a slice of the fake cloud."""

import html

import pytest

from tests.support.browser import browser_page, open_form, press, submit
from tests.support.commands import Started, free_port, wait_for
from tests.support.prefect_server import PrefectApi

pytestmark = pytest.mark.drill

ENDLESS = {"steps": 10**6, "checkpoint_period": 10**6}


def test_pause_resume_cancel_retry_and_delete_in_a_browser(run, cloud, bucket_settings, digests, tmp_path):
    api = PrefectApi(port := free_port())
    settings = bucket_settings | ENDLESS | {"launcher": "queued_resource", "accelerator_type": "v5p-8"}
    settings |= {"cron": "", "sweep_cron": ""}
    home = {"PREFECT_HOME": str(tmp_path / "home")}
    with Started("serve", "tiny", "--port", port, **settings, env=home) as serve, browser_page(api) as page:

        def has_saved_and_left_nothing():
            wait_for(lambda: not any("PREFECT__FLOW_RUN_ID" in each.environ() for each in serve.family()), 90, 0.5)
            assert cloud.is_empty() and not any(machine.processes() for machine in cloud.machines)
            return run.summary()["steps"] == run.folder.steps_saved() == len(run.lines()) > 0

        serve.wait_for(api.has_all_deployments, 0.5)
        open_form(page, api, "train/ad-hoc")
        page.locator("input[name=name]").fill(run.name)
        submit(page)
        flow_run = api.run_named(run.name)
        live = wait_for(lambda: api.artifacts(flow_run).get("default-live"), pause=1)
        assert "data:image/svg" in live
        wait_for(lambda: " left" in html.unescape(api.artifacts(flow_run)["default-live"]), 60, 1)

        press(page, flow_run, "Pause")
        assert has_saved_and_left_nothing()
        paused = api.state(flow_run)
        assert (paused["name"], paused["state_details"]["pause_timeout"]) == ("Suspended", None)
        assert "press Resume" in paused["message"] and run.folder.path in paused["message"]

        press(page, flow_run, "Resume")
        serve.wait_for(run.training(2), 0.5)
        press(page, flow_run, "Cancel")
        assert has_saved_and_left_nothing() and api.ended(flow_run)["state_name"] == "Cancelled"

        press(page, flow_run, "Retry")
        serve.wait_for(run.training(3), 0.5)
        assert "Crash detected" not in api.logs(flow_run)
        press(page, flow_run, "Delete")
        assert has_saved_and_left_nothing() and "deleted" in run.summary()["error"]
        serve.process.terminate()
        assert serve.finish().code == 0
    assert [line["batch_digest"] for line in run.lines()] == digests(run.summary()["steps"])
