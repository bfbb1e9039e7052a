"""`headrace serve` with its own server, used from a shell, by a schedule and in a browser."""

import contextlib
import html
import itertools
import json
import os
import re
import shutil
import signal
import sqlite3
import threading

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from tests.support import corpus
from tests.support.browser import PHONE, WIDE, browser_page, open_form, press, submit
from tests.support.commands import Started, free_port, headrace, metrics, wait_for
from tests.support.prefect_server import PrefectApi
from tests.support.webhook import Webhook

pytestmark = pytest.mark.drill


@pytest.fixture(scope="module")
def webhook():
    with Webhook() as webhook:
        yield webhook


def with_a_damaged_shard(dataset, folder):
    """By more than max_bad_fraction of that shard, and less than that of all four."""
    shard = next(shutil.copytree(dataset, folder).rglob("*-train.tfrecord-00002-*"))
    offsets = corpus.record_offsets(shard)
    corpus.flip(
        shard, next(at for at, end in itertools.pairwise(offsets) if 0.015 < (end - at) / offsets[-1] < 0.03) + 50
    )
    return {"dataset_path": folder, "on_bad_data": "skip"}


@pytest.fixture(scope="module")
def served(micro, tmp_path_factory, webhook):
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    for name in ("tasks.py", "flows.py", "configs.py"):
        (folder / name).write_text("raise SystemExit('a module of the user was imported')")
    settings = micro | {"base_output_directory": "runs", "steps": 10, "cron": "* * * * *", "timezone": "Asia/Tokyo"}
    settings |= with_a_damaged_shard(micro["dataset_path"], folder / "data") | {"alert_block": "custom-webhook/team"}
    home = {"PREFECT_HOME": str(folder / "home")}
    (folder / "model.yaml").write_text("preset: tiny\nreport_text: true\n")
    home["PREFECT_UI_URL"] = "https://prefect.example.com"
    with Started("serve", "model.yaml", "--port", port, **settings, cwd=folder, env=home) as command:
        api = PrefectApi(port)
        command.wait_for(api.has_all_deployments, 0.5)
        api.command, api.folder = command, folder
        webhook.save_block(api.url, "team")
        yield api
        command.process.terminate()
        assert command.finish().code == 0 and not command.group() and not api.is_up()


@pytest.fixture(scope="module")
def page(served):
    with browser_page(served) as page:
        yield page


@pytest.fixture(scope="module", autouse=True)
def orphan(served, micro):
    """A run with no runner, killed outright. It is made first, since noticing that takes a minute."""
    with Started("run", "tiny", **micro, run_name="orphan", steps=10**6, env=served.environment):
        flow_run = served.run_named("orphan")
        wait_for(lambda: "headrace.alive-at" in served.get(f"flow_runs/{flow_run['id']}")["labels"], pause=0.2)
    return flow_run


def test_a_run_from_the_shell_takes_serve_s_settings_and_its_own_overrides(served):
    overrides = json.dumps(["run_name=shell", "steps=4"])
    served.command_line("deployment", "run", "train/ad-hoc", "-p", f"overrides={overrides}")
    assert (
        served.ended(served.run_named("shell"))["state_name"] == "Completed"
        and len(metrics(served.folder / "runs/shell")) == 4
    )


def test_the_curate_deployment_writes_where_serve_was_started(served):
    overrides = f"overrides={json.dumps(['quality_filters=gopher_quality', 'max_removed_fraction=1'])}"
    parameters = (word for each in (overrides, "to=clean", "name=docs", "removed=gone.jsonl") for word in ("-p", each))
    served.command_line("deployment", "run", "curate/ad-hoc", *parameters)
    (flow_run,) = served.find("flow_runs", flows={"name": {"any_": ["curate"]}})
    assert served.ended(flow_run)["state_name"] == "Completed", served.logs(flow_run)
    removed = json.loads(next(served.folder.glob("runs/curate-*/summary.json")).read_text())["stages"]["curate"][
        "removed"
    ]
    assert len((served.folder / "gone.jsonl").read_text().splitlines()) == sum(removed.values()) > 0
    assert (served.folder / "clean/docs/1.0.0/dataset_info.json").exists()
    artifacts = served.artifacts(flow_run)
    assert artifacts["default-curate-progress"] == 100 and "under 50 words" in artifacts["default-curate"]
    assert "Its start" in artifacts["default-curate"]


def test_the_schedule_retrains_in_its_time_zone_and_tells_of_the_damaged_shard(served, webhook):
    deployment = served.get("deployments/name/retrain/scheduled")
    (schedule,) = deployment["schedules"]
    assert (schedule["schedule"]["cron"], schedule["schedule"]["timezone"]) == ("* * * * *", "Asia/Tokyo")
    begun = {"state": {"type": {"not_any_": ["SCHEDULED"]}}, "deployment_id": {"any_": [deployment["id"]]}}
    first = wait_for(lambda: served.find("flow_runs", flow_runs=begun, sort="EXPECTED_START_TIME_ASC"), pause=0.5)[0]
    served.post(f"deployments/{deployment['id']}/pause_deployment")
    assert first["auto_scheduled"] and served.ended(first)["state_name"] == "Promoted"
    (message,) = webhook.news()
    assert "quarantine" in message["subject"] and "tfrecord-00002" in message["body"]
    assert f"https://prefect.example.com/runs/flow-run/{first['id']}" in message["body"]

    promoted = served.state(first)
    served.post(f"flow_runs/{first['id']}/set_state", state={"type": "SCHEDULED", "name": "AwaitingRetry"}, force=True)
    retried = served.ended(first)
    assert (retried["run_count"], retried["state_name"]) == (2, "Promoted")
    assert retried["state"]["message"] == promoted["message"]


def test_other_web_pages_are_refused_and_the_proxy_is_not(served):
    served.assert_refuses_other_sites()
    through_the_proxy = {"host": "prefect.example.com", "origin": "https://prefect.example.com"}
    assert httpx.post(f"{served.url}/flows/filter", headers=through_the_proxy).is_success


def test_an_edit_of_the_file_reaches_the_next_run_and_the_schedules(served, webhook):
    file = served.folder / "model.yaml"
    before, sweep = file.read_text(), "deployments/name/sweep/scheduled"
    try:
        file.write_text(f"{before}max_bad_fraction: 1e-9\nproject: p\nzones: us-east5-a\nsweep_cron: 0 0 29 2 *\n")
        assert "max_bad_fraction=1e-09" in served.ended(served.start_run("check-data/ad-hoc"))["state"]["message"]
        (schedule,) = wait_for(lambda: served.get(sweep)["schedules"], 60, 0.5)
        assert schedule["active"] and schedule["schedule"]["cron"] == "0 0 29 2 *"
        file.write_text("steps: [")
        assert f"{file}, line 1" in served.ended(served.start_run("check-data/ad-hoc"))["state"]["message"]
        assert served.ended(served.start_run("sweep/scheduled"))["state_name"] == "Skipped"
    finally:
        file.write_text(before)
    wait_for(lambda: not served.get(sweep)["schedules"], 60, 0.5)
    assert len(webhook.news()) == 2
    headrace("serve", "model_name=other", env=served.environment).refused(2, "--suffix")


def test_a_second_run_of_a_name_is_cancelled_alone_and_a_cancelled_pause_says_so(served):
    folder, endless = served.folder / "runs/twice", ("steps=1000000", "checkpoint_period=1000000")
    first = served.start_run("train/ad-hoc", *endless, name="twice")
    wait_for(lambda: metrics(folder), pause=0.5)
    second = served.start_run("train/ad-hoc", *endless, name="twice")
    wait_for(lambda: served.state(second)["type"] == "RUNNING", pause=0.5)
    served.logs(second, "Waiting for")
    served.post(f"flow_runs/{second['id']}/set_state", state={"type": "CANCELLING"})
    assert served.ended(second)["state_name"] == "Cancelled" and served.logs(second, "goes on")
    steps = len(metrics(folder))
    wait_for(lambda: len(metrics(folder)) > steps, pause=0.5)
    assert served.state(first)["name"] == "Running" and not (folder / "jobs/0001/stop").exists()

    served.pause(first)
    wait_for(served.has_saved_for_a_pause(first), pause=0.5)
    served.post(f"flow_runs/{first['id']}/set_state", state={"type": "CANCELLING"})
    wait_for(lambda: "was cancelled" in (served.state(first)["message"] or ""), 90, 0.5)
    records = [(folder / name).read_text() for name in ("summary.json", "report.html")]
    for text in (*records, served.artifacts(first)["default-summary"]):
        assert "was cancelled" in text and "is paused" not in text
    (event,) = served.events("headrace.run.cancelled")
    assert (event["run_name"], event["steps"]) == ("twice", len(metrics(folder)))


def test_a_run_whose_process_is_killed_is_told_of(served, webhook):
    flow_run = served.start_run("train/ad-hoc", "run_name=killed", "steps=1000000")
    wait_for(lambda: metrics(served.folder / "runs/killed"))
    for process in served.command.family():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.environ().get("PREFECT__FLOW_RUN_ID") == flow_run["id"]:
                process.kill()
    (message,) = wait_for(webhook.news, 90, 0.5)
    assert "ended unexpectedly" in message["body"] and flow_run["id"] in message["body"]


def test_a_click_that_finds_the_database_busy_is_carried_out_once(served):
    """The UI sends its request once, unlike Prefect's client."""
    deployment = served.get("deployments/name/train/ad-hoc")["id"]
    later = {
        "name": "busy",
        "state": {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}},
    }

    def while_another_writes(method, path, body=None):
        other = sqlite3.connect(served.folder / "home/prefect.db", timeout=60, check_same_thread=False)
        other.execute("BEGIN IMMEDIATE")
        threading.Timer(1, other.close).start()
        return httpx.request(method, f"{served.url}/{path}", json=body, timeout=60)

    made = while_another_writes("POST", f"deployments/{deployment}/create_flow_run", later).raise_for_status().json()
    assert [each["id"] for each in served.find("flow_runs", flow_runs={"name": {"any_": ["busy"]}})] == [made["id"]]
    while_another_writes("DELETE", f"flow_runs/{made['id']}").raise_for_status()
    assert while_another_writes("DELETE", f"flow_runs/{made['id']}").status_code == 404


def test_each_form_is_short_and_has_its_fields_on_the_first_screen(served, page):
    others = (f"{each}/ad-hoc" for each in ("train", "check-data", "curate", "evaluate", "export", "tune"))
    for name in ("retrain/scheduled", *others):
        open_form(page, served, name)
        assert page.get_by_role("button", name="Submit").bounding_box()["y"] < 2 * WIDE["height"]
        for field in page.locator("form fieldset").locator("input, textarea, [role=combobox]").all():
            assert field.bounding_box()["y"] < WIDE["height"]
        for tab in page.get_by_role("tab", name="LoRA").all():
            assert tab.bounding_box()["y"] < WIDE["height"], name
    page.goto("about:blank")


def test_a_run_from_the_form_is_named_validated_and_shows_its_artifacts(served, page):
    open_form(page, served, "train/ad-hoc")
    page.locator("input[name=name]").fill("first/try")
    page.get_by_label("steps (Optional)", exact=True).fill("7")
    page.get_by_label("learning_rate (Optional)", exact=True).fill("2e-3")
    page.get_by_role("tab", name="Show every setting").click()
    expect(page.get_by_label("base_emb_dim")).to_have_value("32")  # as it is served
    page.get_by_label("sample_prompt").fill(markup := "<img src=x> **a** [b](c)")
    page.get_by_label("max_target_length").fill("1")
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("input:invalid")).to_be_focused()
    assert "2" in page.get_by_label("max_target_length").evaluate("field => field.validationMessage")
    page.get_by_label("max_target_length").fill("64")
    submit(page)
    state = served.ended(flow_run := served.run_named("first-try"))["state"]
    folder = served.folder / "runs/first-try"
    assert state["name"] == "Completed" and max(metrics(folder, "learning_rate")) == pytest.approx(2e-3, rel=0.1)
    for text in ("Completed after 7 steps", "bits per byte", f"{folder}/report.html"):
        assert text in state["message"] and text in html.unescape(served.artifacts(flow_run)["default-summary"])

    page.goto(f"/v2/runs/flow-run/{flow_run['id']}?tab=Artifacts")
    for stage in ("discover", "validate", "tokenizer", "progress", "summary"):
        expect(page.get_by_text(f"default-{stage}")).to_be_visible()
    page.get_by_text("default-train").click()
    expect(page.get_by_role("img", name="chart").first).to_be_visible()
    expect(page.get_by_text(markup)).to_be_visible()

    page.set_viewport_size(PHONE)
    for path in (folder / "report.html", served.folder / "runs/.registry/default/history.html"):
        page.goto(path.as_uri())
        page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
        assert page.locator("html, .wide").evaluate_all("all => all.every(x => x.scrollWidth <= x.clientWidth)")
    page.set_viewport_size(WIDE)
    page.goto("about:blank")


def test_a_run_that_died_unseen_does_not_stay_running(served, orphan):
    state = served.ended(orphan)["state"]
    assert state["name"] == "Crashed" and "process has died" in state["message"]


def test_a_rollback_from_any_shell_changes_the_champion_in_the_ui(served):
    def latest(key):
        return html.unescape(served.get(f"artifacts/default-{key}/latest")["data"])

    night = json.loads(next(served.folder.glob("runs/default-*/retraining.json")).with_name("summary.json").read_text())
    for command, champion in ((["runs/shell"], "shell"), (["--rollback"], night["run_name"])):
        headrace("promote", *command, cwd=served.folder).ok()
        wait_for(lambda: all(f"The champion is {champion}," in latest(key) for key in ("promote", "history")), 60, 1)  # noqa: B023
        assert re.search(r"\]\(https://prefect.example.com/reports/\S+/history.html\)", latest("history"))


def test_runs_never_overlap_outlast_a_restart_of_the_server_and_are_cancelled_from_the_ui(served, page):
    long = served.start_run("retrain/scheduled", "model_name=long", "steps=1000000", "checkpoint_period=1000000")
    folder = wait_for(lambda: next(served.folder.glob("runs/long-*/metrics.jsonl"), None)).parent
    queued = served.start_run("retrain/scheduled")

    def state(flow_run):
        return served.get(f"flow_runs/{flow_run['id']}")["state_name"]

    wait_for(lambda: state(queued) == "AwaitingConcurrencySlot", pause=0.5)
    (server,) = (
        child for child in psutil.Process(served.command.process.pid).children() if "server" in child.cmdline()
    )
    server.kill()
    wait_for(lambda: not served.is_up())
    wait_for(served.is_up, pause=0.5)
    assert (state(long), state(queued)) == ("Running", "AwaitingConcurrencySlot") and any(
        "tpu_jobs.trainer" in each.cmdline() for each in served.command.family()
    )

    press(page, long, "Cancel")
    assert served.ended(long)["state_name"] == "Cancelled"
    wait_for(lambda: not any("tpu_jobs" in " ".join(each.cmdline()) for each in served.command.family()), 30)
    summary = json.loads(wait_for(lambda: next(folder.glob("summary.json"), None)).read_text())
    assert (summary["status"], summary["steps"]) == ("cancelled", len(metrics(folder)))
    assert served.ended(queued)["state_name"] == "Skipped"
    assert "Retry resumes" in (logs := served.logs(long, "Retry resumes")) and "Crash detected" not in logs
    wait_for(lambda: str(folder) in served.state(long)["message"], 60, 0.5)


def test_ctrl_c_cancels_a_live_run_in_good_order(served):
    served.start_run("train/ad-hoc", "run_name=live", "steps=1000000", "checkpoint_period=1000000")
    wait_for(lambda: metrics(served.folder / "runs/live"))
    os.killpg(served.command.process.pid, signal.SIGINT)
    assert served.command.finish().code == 0

    summary = json.loads((served.folder / "runs/live/summary.json").read_text())
    assert (summary["status"], summary["steps"]) == ("cancelled", len(metrics(summary["run_dir"])))
    with contextlib.closing(sqlite3.connect(served.folder / "home/prefect.db")) as database:
        assert database.execute("select state_name from flow_run where name = 'live'").fetchall() == [("Cancelled",)]
