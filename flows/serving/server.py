"""Prefect servers of our own, on loopback and SQLite: that of `serve` with its UI, and a command's temporary one."""

import atexit
import contextlib
import functools
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, Literal

import httpx
from prefect.settings import PREFECT_API_URL, PREFECT_UI_URL, get_current_settings, temporary_settings

from headrace.errors import HeadraceError, SettingsError
from headrace.parallel import repeating

log = logging.getLogger(__name__)

_API_URL = "http://127.0.0.1:{}/api"
_START_SECONDS, _STOP_SECONDS, _RESTART_PAUSE_SECONDS = 180, 15, 2


class _Server:
    def __init__(self, kind: Literal["server", "temporary"], port: int = 0) -> None:
        self.log_path = get_current_settings().home / "headrace-server.log"
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        # Bound here, so that nobody takes a free port in the seconds that the server needs to start.
        with socket.socket() as bound, open(self.log_path, "ab") as output:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(("127.0.0.1", port))
            self.url = _API_URL.format(bound.getsockname()[1])
            # Without a folder for it, Prefect writes the UI into its own package.
            environment = {"PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self.log_path.parent / f"ui-{port}")} | os.environ
            environment["PREFECT_API_URL"] = self.url
            command = [sys.executable, "-P", "-m", "flows.serving.server_process", kind, str(bound.fileno())]
            files: Any = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "pass_fds": [bound.fileno()]}
            # In a session of its own: Ctrl-C must not reach it before the runs have been cancelled.
            self.process = subprocess.Popen(command, env=environment, start_new_session=True, **files)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return
            time.sleep(0.2)
        raise HeadraceError(f"The Prefect server did not start. Its log is {self.log_path}")

    def stop(self) -> None:
        try:
            self.process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()


@contextlib.contextmanager
def own_server(port: int) -> Iterator[str]:
    """Gives the API's URL."""
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            url = _API_URL.format(port)
            fix = f"Give another --port, or if a Prefect server is there, set PREFECT_API_URL={url} to use it."
            raise SettingsError(f"Port {port} is in use. {fix}")
    server = _Server("server", port)

    def restart_if_ended() -> None:
        nonlocal server
        if server.process.poll() is not None:
            log.warning("%s", f"The Prefect server ended, and is started again. Its log is {server.log_path}")
            server = _Server("server", port)

    try:
        server.wait_until_ready()
        with repeating(_RESTART_PAUSE_SECONDS, restart_if_ended):
            yield server.url
    finally:
        server.stop()


@functools.cache
def _temporary_server() -> str:
    """It lasts as long as this process, since Prefect sends its last logs and events on exit."""
    server = _Server("temporary")
    atexit.register(server.stop)
    server.wait_until_ready()
    return server.url


@contextlib.contextmanager
def some_server() -> Iterator[None]:
    """The user's, or else a temporary one. The one that Prefect would start answers any web page."""
    settings = get_current_settings()
    url = settings.api.url or _temporary_server()
    ui_url = settings.ui_url or ""  # a temporary one has no UI
    with temporary_settings({PREFECT_API_URL: url, PREFECT_UI_URL: ui_url}):
        yield
