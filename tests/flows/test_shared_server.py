"""A team's own Prefect server on PostgreSQL, with a password, set up by the commands of docs/operations.md."""

import html
import json
import pathlib
import re
import shutil

import httpx
import pytest
import yaml
from playwright.sync_api import expect
from prefect.workers.process import ProcessWorker

from tests.support.browser import browser_page, press
from tests.support.commands import BIN, Started, headrace, metrics, wait_for
from tests.support.postgres import postgres
from tests.support.prefect_server import PrefectServer

pytestmark = pytest.mark.drill

ROOT = pathlib.Path(__file__).parents[2]
LOGIN = "admin", "PASSWORD"
ENDLESS = "steps=1000000", "checkpoint_period=1000000"


@pytest.fixture(scope="module")
def team(micro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    (folder / "model.yaml").write_text(
        yaml.safe_dump({"preset": "tiny", "cron": ""} | {k: str(v) for k, v in micro.items()})
    )
    variables = dict(re.findall(r"^export (PREFECT_SERVER_\w+)=(\S+)", (ROOT / "docs/operations.md").read_text(), re.M))
    assert variables["PREFECT_SERVER_API_AUTH_STRING"] == ":".join(LOGIN)
    with postgres() as database:
        variables |= {"PREFECT_SERVER_DATABASE_CONNECTION_URL": database, "PREFECT_SERVER_UI_ENABLED": "true"}
        variables["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(folder / "ui")
        server = PrefectServer(folder / "home", login=LOGIN, **variables)
        server.folder, server.runs = folder, pathlib.Path(micro["base_output_directory"])
        try:
            # With the server's own port, as when both are left at 4200.
            port = httpx.URL(server.url).port
            with Started(
                "serve", folder / "model.yaml", "--port", port, "--suffix", "own", env=server.environment
            ) as serve:
                serve.wait_for(server.has_all_deployments, 0.5)
                yield server
                serve.process.terminate()
                assert serve.finish().code == 0 and not server.find("variables")
        finally:
            server.stop()
        assert not [*folder.glob("home/*.db")]


@pytest.fixture(scope="module")
def page(team):
    with browser_page(team) as page:
        page.goto("/v2/runs")
        page.locator("input[type=password]").fill(":".join(LOGIN))
        page.get_by_role("button", name="Login").click()
        expect(page.get_by_role("link", name="Deployments")).to_be_visible()
        yield page


def press_every_button(team, page, deployment, name):
    flow_run, folder = team.start_run(deployment, *ENDLESS, name=name), team.runs / name
    wait_for(lambda: metrics(folder), pause=0.5)
    press(page, flow_run, "Pause")
    wait_for(team.has_saved_for_a_pause(flow_run), pause=0.5)
    saved = len(metrics(folder))
    press(page, flow_run, "Resume")
    wait_for(lambda: len(metrics(folder)) > saved, pause=0.5)
    press(page, flow_run, "Cancel")
    assert team.ended(flow_run)["state_name"] == "Cancelled"
    summary = json.loads(wait_for(lambda: next(folder.glob("summary.json"), None)).read_text())
    assert (summary["status"], summary["attempts"]) == ("cancelled", 2)
    assert metrics(folder, "step") == [*range(summary["steps"])]

    def its_link():
        return re.search(r"report\]\((\S+)\)", html.unescape(team.artifacts(flow_run).get("default-summary", "")))

    url = wait_for(its_link, 60, 0.5)[1]
    assert [httpx.get(url, auth=each).status_code for each in (None, ("admin", "wrong"))] == [401, 401]
    assert httpx.get(url, auth=LOGIN).text == (folder / "report.html").read_text()


def test_without_the_password_serve_says_what_it_needs(team):
    headrace("serve", "tiny", env={"PREFECT_API_URL": team.url}).refused(1, "PREFECT_API_AUTH_STRING")


def test_serve_s_run_obeys_the_buttons_and_its_report_needs_the_password(team, page):
    press_every_button(team, page, "train/ad-hoc-own", "served")


def test_so_does_a_worker_s(team, page):
    shutil.copy(ROOT / "prefect.yaml", team.folder)
    template = ProcessWorker.get_default_base_job_template()
    team.post("work_pools/", name="headrace", type="process", base_job_template=template)  # the command calls GitHub
    config = {"HEADRACE_CONFIG": str(team.folder / "model.yaml")}
    team.command_line("--no-prompt", "deploy", "--all", cwd=team.folder, **config)
    for name in ("retrain", "sweep"):  # or a schedule might start one meanwhile
        team.post(f"deployments/{team.get(f'deployments/name/{name}/scheduled')['id']}/pause_deployment")
    often = team.environment | {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    with Started("worker", "start", "--pool", "headrace", program=BIN / "prefect", as_json=False, env=often):
        press_every_button(team, page, "train/ad-hoc", "pooled")
