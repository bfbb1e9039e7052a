"""The hosts of a fake slice: local processes that really run the startup and shutdown scripts."""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import time

import psutil

from tests.support.offline import offline_variables


def write_replacements(folder, real_uv=None):
    """The two commands that a test cannot let a machine run as they are."""
    folder.mkdir()
    uv = f'exec "{sys.executable}" "{pathlib.Path(__file__).with_name("uv_stand_in.py")}" "{real_uv or ""}" "$@"'
    for name, line in {"uv": uv, "shutdown": 'touch "$HOME/shut-down"; kill -KILL 0'}.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)


class Machine:
    def __init__(self, home, metadata, environment, address):
        self.home, self.metadata, self.address, self.preempted = home, metadata, address, False
        self._environment = offline_variables() | environment | {"HEADRACE_HOME": str(home)}
        home.mkdir(parents=True)
        self._scripts = []

    def _run(self, name):
        (script := self.home / name).write_text(self.metadata[name])
        with open(self.home / "console", "ab") as console:
            self._scripts.append(
                subprocess.Popen(
                    ["bash", script], env=self._environment, stdout=console, stderr=console, start_new_session=True
                )
            )
        return self._scripts[-1]

    def boot(self):
        self._run("startup-script")

    def processes(self):
        sessions, found = {script.pid for script in self._scripts}, []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def signal(self, number):
        for script in self._scripts:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, number)

    def give_notice(self, runs_script):
        """Returns a function that says whether the machine still holds its shutdown up."""
        self.preempted = True
        if not runs_script:
            return (self.home / "job.pid").exists
        script = self._run("shutdown-script")
        return lambda: script.poll() is None

    def power_off(self):
        while self.processes():
            self.signal(signal.SIGKILL)
            time.sleep(0.01)
        for script in self._scripts:
            script.wait()
        self._scripts = []
