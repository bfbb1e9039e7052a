import contextlib
import os
import signal
import subprocess

import httpx

from tests.support.commands import BIN, free_port, wait_for


class PrefectServer:
    def __init__(self, home):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/api"
        self.environment = {"PREFECT_API_URL": self.url}
        settings = {"PREFECT_HOME": str(home), "PREFECT_SERVER_UI_ENABLED": "false"}
        command = [BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
        self._process = subprocess.Popen(
            command,
            env=os.environ | self.environment | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        wait_for(self._is_up)

    def _is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health").is_success

    def find(self, kind, **body):
        return httpx.post(f"{self.url}/{kind}/filter", json=body, timeout=60).raise_for_status().json()

    def last_flow_run(self):
        return self.find("flow_runs", sort="START_TIME_DESC", limit=1)[0]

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

    def logs(self, flow_run):
        return "\n".join(
            each["message"] for each in self.find("logs", logs={"flow_run_id": {"any_": [flow_run["id"]]}})
        )

    def stop(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
