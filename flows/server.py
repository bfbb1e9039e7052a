"""A Prefect server of our own, with its UI, on loopback and SQLite."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import httpx
from prefect.settings import get_current_settings

from headrace.errors import HeadraceError, SettingsError

log = logging.getLogger(__name__)

_START_SECONDS, _STOP_SECONDS, _RESTART_PAUSE_SECONDS = 180, 15, 2
# Prefect's own command, ending when its standard input does: then not even a killed `serve` leaves a server behind.
_UNTIL_INPUT_ENDS = """
import os, runpy, signal, threading
threading.Thread(target=lambda: (os.read(0, 1), os.killpg(0, signal.SIGTERM)), daemon=True).start()
runpy.run_module("prefect", run_name="__main__")
"""


class _Server:
    def __init__(self, port: int) -> None:
        self.api_url, self._port = f"http://127.0.0.1:{port}/api", port
        self._home = get_current_settings().home
        self._home.mkdir(parents=True, exist_ok=True)
        self._log_path = self._home / "headrace-server.log"
        self._stopping = threading.Event()
        self._process = self._start()

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-P", "-c", _UNTIL_INPUT_ENDS, "server", "start"]
        command += ["--host", "127.0.0.1", "--port", str(self._port)]
        # Without a folder for it, Prefect writes the UI into its own package.
        environment = {"PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self._home / f"ui-{self._port}")} | os.environ
        with open(self._log_path, "ab") as output:
            return subprocess.Popen(
                command,
                env=environment | {"PREFECT_API_URL": self.api_url},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C must not reach it before the runs have been cancelled
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(f"{self.api_url}/health", trust_env=False).is_success:
                    return
            time.sleep(0.2)
        raise HeadraceError(f"The Prefect server did not start. Its log is {self._log_path}")

    def keep_running(self) -> None:
        while not self._stopping.wait(_RESTART_PAUSE_SECONDS):
            if self._process.poll() is not None:
                log.warning("%s", f"The Prefect server ended, and is started again. Its log is {self._log_path}")
                self._process = self._start()

    def stop(self) -> None:
        self._stopping.set()
        try:
            self._process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()


def _require_free(port: int) -> None:
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise SettingsError(
                f"Port {port} is in use. Give another --port, or if a Prefect server is there, "
                f"set PREFECT_API_URL=http://127.0.0.1:{port}/api to use it."
            )


@contextlib.contextmanager
def own_server(port: int) -> Iterator[str]:
    """Gives the API's URL."""
    _require_free(port)
    server = _Server(port)
    try:
        server.wait_until_ready()
        threading.Thread(target=server.keep_running, daemon=True).start()
        yield server.api_url
    finally:
        server.stop()
