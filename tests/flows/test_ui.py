"""An assistant's nights as a colleague sees them in a browser, from the form to the report."""

import html
import json
import re
import uuid

import httpx
import pytest
import yaml
from playwright.sync_api import expect

from tests.support.assistant import Assistant, exchanges, write_task
from tests.support.browser import PHONE, WIDE, browser_page, open_form, submit
from tests.support.commands import Started, free_port, wait_for
from tests.support.prefect_server import PrefectApi

pytestmark = pytest.mark.drill


@pytest.fixture(scope="module")
def served(micro, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ui"), free_port()
    assistant = Assistant(folder, micro)
    assistant.deliver(500, exchanges(600, 0))
    write_task(folder / "tasks", exchanges(40, seed=9))
    settings = {key: str(value) for key, value in assistant.settings.items()}
    (folder / "model.yaml").write_text(yaml.safe_dump(settings | {"preset": "tiny", "model_name": "help", "cron": ""}))
    home = {"PREFECT_HOME": str(folder / "home")}
    with Started("serve", "model.yaml", "--port", port, cwd=folder, env=home) as command:
        api = PrefectApi(port)
        command.wait_for(api.has_all_deployments, 0.5)
        api.assistant, api.folder = assistant, folder
        yield api


@pytest.fixture(scope="module")
def page(served):
    with browser_page(served) as page:
        yield page


@pytest.fixture(scope="module")
def nights(served, page):
    """By their outcome."""
    judged = {"eval_tasks": "triage", "eval_task_path": "tasks", "publish_to": "served"}
    first = served.ended(served.start_run("retrain/scheduled", name="typed", more=judged))
    idle = served.ended(served.start_run("retrain/scheduled", more=judged))
    served.assistant.deliver(100, exchanges(3000, 1, {"class": "no", "module": "yes"}))
    open_form(page, served, "retrain/scheduled")
    page.get_by_role("tab", name="LoRA, tasks, redaction, publishing").click()
    for name, value in judged.items():
        page.get_by_label(f"{name} (Optional)", exact=True).fill(value)
    submit(page)
    second = served.ended(served.find("flow_runs", sort="EXPECTED_START_TIME_DESC")[0])
    return {each["state_name"]: each for each in (first, idle, second)}


def report_url(flow_run):
    return re.search(r"Open the report: (\S+)", flow_run["state"]["message"])[1]


def test_a_night_from_the_form_is_rejected_by_its_task_and_told_apart_in_the_list(served, page, nights):
    assert [*nights] == ["Promoted", "Skipped", "Rejected"]
    assert re.search("surely worse (.*; and )?on the task triage", nights["Rejected"]["state"]["message"])
    assert nights["Promoted"]["name"] in (served.folder / "served/current.json").read_text()
    page.goto("/v2/runs")
    colours = set()
    for outcome, night in nights.items():
        expect(page.get_by_role("link", name=night["name"], exact=True)).to_be_visible()
        colours.add(page.get_by_text(outcome, exact=True).evaluate("badge => getComputedStyle(badge).color"))
    assert len(colours) == 3


def test_its_report_and_its_history_open_by_their_links_and_fit_any_screen(served, page, nights):
    rejected, champion = nights["Rejected"], nights["Promoted"]["name"]

    def follow(text):
        page.goto(f"/v2/runs/flow-run/{rejected['id']}?tab=Artifacts")
        page.get_by_text("help-summary").click()
        page.get_by_role("link", name=text).click()

    def fits():
        page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
        for size in (PHONE, WIDE):
            page.set_viewport_size(size)
            assert page.locator("html, .wide").evaluate_all("all => all.every(x => x.scrollWidth <= x.clientWidth)")

    follow("Open the report")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{rejected['name']}: rejected")
    fits()
    follow("Open the model's history")
    expect(page.get_by_text(f"The champion is {champion}")).to_be_visible()
    fits()
    page.get_by_role("link", name=champion).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{champion}: promoted")
    page.goto("about:blank")
    assert re.search(
        rf"\|\s*{rejected['name']}\s*\|\s*rejected", html.unescape(served.artifacts(rejected)["help-history"])
    )


def test_nothing_but_those_pages_is_shown(served, nights):
    url = report_url(nights["Promoted"])
    root, name, _ = url.rsplit("/", 2)
    assert "sandbox" in httpx.get(url).raise_for_status().headers["content-security-policy"]
    (served.folder / "report.html").write_text("<!doctype html>outside the runs")
    (served.folder / "runs/linked").mkdir()
    (served.folder / "runs/linked/report.html").symlink_to(served.folder / "model.yaml")
    others = [f"{name}/summary.json", f"{name}/", "", ".registry/help/registry.json", "absent/report.html"]
    others += ["%2e%2e/report.html", f"{name}%2f..%2f../report.html", "linked/report.html", "a%00/report.html"]
    assert {httpx.get(f"{root}/{each}").status_code for each in others} == {404}
    assert httpx.get(url.replace(nights["Promoted"]["id"], str(uuid.uuid4()))).status_code == 404
    assert httpx.get(url, headers={"host": "other.example"}).status_code == 403


def test_retry_leaves_a_rejected_night_what_it_was(served, nights):
    night = nights["Rejected"]
    httpx.patch(f"{served.url}/flow_runs/{night['id']}", json={"empirical_policy": {"retries": 5}}).raise_for_status()
    served.post(f"flow_runs/{night['id']}/set_state", state={"type": "SCHEDULED", "name": "AwaitingRetry"}, force=True)
    again = served.ended(night)
    assert (again["run_count"], again["state_name"], again["state_type"]) == (2, "Rejected", "FAILED")
    assert "Traceback" not in served.logs(night, "Retry changes nothing")


def test_an_evaluation_names_and_scores_both_models(served, nights):
    other = served.folder / "runs" / nights["Rejected"]["name"]
    message = served.ended(served.start_run("evaluate/ad-hoc", against=str(other)))["state"]["message"]
    summary = json.loads(next(served.folder.glob("runs/evaluate-*/summary.json")).read_text())
    mine, theirs = (each := summary["evaluations"]["eval"])["bits_per_byte"], each["against"]["bits_per_byte"]
    assert f"{mine:.3f} bits per byte, against {theirs:.3f} for {other}/checkpoints/" in message
    assert f"{theirs:.4f}" in next(served.folder.glob("runs/evaluate-*/report.html")).read_text()


def test_a_curation_says_where_it_wrote_has_tables_and_speaks_of_fields(served):
    asked = {"data": "docs", "quality_filters": ["gopher_repetition"], "to": "clean", "removed": "gone.jsonl"}
    deployment = f"deployments/{served.get('deployments/name/curate/ad-hoc')['id']}/create_flow_run"
    refused, done = [served.post(deployment, parameters=asked | more) for more in ({}, {"name": "docs"})]
    assert "needs both `to`, a folder, and `name`" in served.ended(refused)["state"]["message"]
    message = served.ended(done)["state"]["message"]
    assert f"written to {served.folder}/clean/docs/1.0.0" in message and f"{served.folder}/gone.jsonl" in message
    page = html.unescape(wait_for(lambda: served.artifacts(done).get("help-curate")))
    assert re.search(r"^\|\s*gopher_repetition\.top_2_gram\s*\|\s*\d+", page, re.MULTILINE) and "\n- " not in page
