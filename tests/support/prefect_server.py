import contextlib
import datetime
import os
import pathlib
import signal
import subprocess

import httpx
import pytest
import websockets
import yaml
from websockets.sync.client import connect

from tests.support.commands import BIN, free_port, wait_for


class PrefectApi:
    def __init__(self, port, login=None):
        self.url, self._login = f"http://127.0.0.1:{port}/api", login
        self.environment = {"PREFECT_API_URL": self.url} | (
            {"PREFECT_API_AUTH_STRING": ":".join(login)} if login else {}
        )

    def is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health").is_success

    def has_all_deployments(self):
        wanted = yaml.safe_load((pathlib.Path(__file__).parents[2] / "prefect.yaml").read_text())["deployments"]
        return self.is_up() and len(self.find("deployments")) == len(wanted)

    def find(self, kind, **body):
        return self.post(f"{kind}/filter", **body)

    def _ask(self, method, path, body=None):
        def answered():  # 503 is the server's word for a locked SQLite file, and its own client asks again too
            answer = httpx.request(method, f"{self.url}/{path}", json=body, timeout=60, auth=self._login)
            return answer.status_code != 503 and answer

        answer = wait_for(answered, 60, 0.5).raise_for_status()
        return answer.json() if answer.content else None

    def get(self, path):
        return self._ask("GET", path)

    def post(self, path, **body):
        return self._ask("POST", path, body)

    def assert_refuses_other_sites(self):
        for headers in ({"origin": "https://other.example"}, {"host": "other.example"}):
            for method, path in (("GET", "health"), ("OPTIONS", "flows/"), ("POST", "flows/")):
                answer = httpx.request(method, f"{self.url}/{path}", json={"name": "foreign"}, headers=headers)
                assert answer.status_code == 403 and "access-control-allow-origin" not in answer.headers
        assert not self.find("flows", flows={"name": {"any_": ["foreign"]}})
        events = {"uri": f"ws{self.url.removeprefix('http')}/events/out", "subprotocols": ["prefect"], "proxy": None}
        with connect(**events, origin=self.url.removesuffix("/api")) as own:
            assert own.subprotocol == "prefect"
        with pytest.raises(websockets.InvalidStatus, match="403"), connect(**events, origin="https://other.example"):
            pass

    def command_line(self, *arguments, cwd=None, **variables):
        environment = os.environ | self.environment | variables
        done = subprocess.run([BIN / "prefect", *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def start_run(self, deployment, *overrides, name=None, **fields):
        id, named = self.get(f"deployments/name/{deployment}")["id"], {"name": name} if name else {}
        return self.post(f"deployments/{id}/create_flow_run", parameters={"overrides": overrides, **fields}, **named)

    def state(self, flow_run):
        return self.get(f"flow_runs/{flow_run['id']}")["state"]

    def pause(self, flow_run):
        """As the UI does."""
        timeout = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=300)).isoformat()
        details = {"pause_timeout": timeout, "pause_reschedule": True}
        state = {"type": "PAUSED", "name": "Suspended", "state_details": details}
        self.post(f"flow_runs/{flow_run['id']}/set_state", state=state, force=True)

    def has_saved_for_a_pause(self, flow_run):
        return lambda: "holds no machines" in (self.state(flow_run)["message"] or "")

    def delete(self, flow_run):
        self._ask("DELETE", f"flow_runs/{flow_run['id']}")

    def run_named(self, name):
        return wait_for(lambda: self.find("flow_runs", flow_runs={"name": {"any_": [name]}}), pause=0.5)[0]

    def ended(self, flow_run):
        def final():
            now = self.get(f"flow_runs/{flow_run['id']}")
            return now["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and now

        return wait_for(final, pause=0.5)

    def last_flow_run(self):
        """Not one that a schedule has put in the future: the tests share a server, and some leave schedules on it."""
        begun = {"state": {"type": {"not_any_": ["SCHEDULED"]}}}
        return self.find("flow_runs", flow_runs=begun, sort="START_TIME_DESC", limit=1)[0]

    def tasks(self, flow_run, count):
        """Each task's last state and attempts. Task states reach the server some time after the flow's."""

        def settled():
            runs = self.find("task_runs", flow_runs={"id": {"any_": [flow_run["id"]]}})
            done = len(runs) >= count and all(run["state_type"] in ("COMPLETED", "FAILED", "CRASHED") for run in runs)
            return done and {run["name"]: (run["state_name"], run["run_count"]) for run in runs}

        return wait_for(settled, 90, 0.5)

    def artifacts(self, flow_run):
        return {
            each["key"]: each["data"]
            for each in self.find("artifacts", artifacts={"flow_run_id": {"any_": [flow_run["id"]]}})
        }

    def logs(self, flow_run, until=""):
        def all_pages():
            lines, of_run = [], {"flow_run_id": {"any_": [flow_run["id"]]}}
            while page := self.find("logs", logs=of_run, offset=len(lines)):
                lines += [each["message"] for each in page]
            return until in (text := "\n".join(lines)) and text

        return wait_for(all_pages, 60, 0.5)

    def events(self, name):
        found = wait_for(lambda: self.find("events", filter={"event": {"name": [name]}})["events"], 60, 0.5)
        return [event["payload"] for event in found]


class PrefectServer(PrefectApi):
    def __init__(self, home, port=None, login=None, **settings):
        super().__init__(port := port or free_port(), login)
        settings = {"PREFECT_HOME": str(home), "PREFECT_SERVER_UI_ENABLED": "false"} | settings
        command = [BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
        self._process = subprocess.Popen(
            command,
            env=os.environ | self.environment | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        wait_for(self.is_up)

    def stop(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
