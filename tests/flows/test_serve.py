"""`headrace serve` with its own server, used from a shell, by a schedule and in a browser."""

import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.commands import BIN, Started, free_port, metrics, wait_for
from tests.support.prefect_server import PrefectApi


@pytest.fixture(scope="module")
def served(micro, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    for name in ("tasks.py", "flows.py", "configs.py"):
        (folder / name).write_text("raise SystemExit('a module of the user was imported')")
    settings = micro | {"base_output_directory": "runs", "steps": 10, "cron": "0 3 29 2 *", "timezone": "Asia/Tokyo"}
    home = {"PREFECT_HOME": str(folder / "home")}
    with Started("serve", "tiny", "--port", port, **settings, cwd=folder, env=home) as command:
        api = PrefectApi(port)
        command.wait_for(lambda: api.is_up() and len(api.find("deployments")) == 4, 0.5)
        api.command, api.folder = command, folder
        yield api
        command.process.terminate()
        assert command.finish().code == 0 and not command.group() and not api.is_up()


@pytest.fixture(scope="module")
def page(served):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        page = browser.new_page(base_url=served.url.removesuffix("/api"), viewport={"width": 1300, "height": 900})
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        yield page
        browser.close()


def prefect(api, *arguments):
    done = subprocess.run(
        [BIN / "prefect", *arguments], env=os.environ | api.environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_run_from_the_shell_takes_serve_s_settings_and_its_own_overrides(served):
    overrides = json.dumps(["run_name=shell", "steps=4"])
    prefect(served, "deployment", "run", "train/ad-hoc", "-p", f"overrides={overrides}")
    (flow_run,) = wait_for(lambda: served.find("flow_runs", flow_runs={"name": {"any_": ["shell"]}}), pause=0.5)
    assert served.ended(flow_run)["state_name"] == "Completed" and len(metrics(served.folder / "runs/shell")) == 4
