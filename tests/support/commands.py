"""Runs the installed `headrace` command."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

BIN = pathlib.Path(sys.executable).parent


class Result(NamedTuple):
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def ok(self):
        assert self.code == 0, self.stderr[-3000:]
        return self.json

    def refused(self, code, *words):
        assert self.code == code, self.stderr[-3000:]
        assert "Traceback" not in self.stderr, self.stderr[self.stderr.index("Traceback") - 300 :][:6000]
        for word in words:
            assert str(word) in self.json["error"]
        return self.json


def command_words(arguments, settings, as_json):
    words = [*map(str, arguments), *(f"{key}={value}" for key, value in settings.items())]
    return [*words, "--json"] if as_json else words


class Started:
    """A command in the background, in a process group of its own."""

    def __init__(self, *arguments, as_json=True, cwd=None, env=None, program=BIN / "headrace", **settings):
        self._streams = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        self.process = subprocess.Popen(
            [program, *command_words(arguments, settings, as_json)],
            stdout=self._streams[0],
            stderr=self._streams[1],
            cwd=cwd,
            env=os.environ | (env or {}),
            start_new_session=True,
        )

    def finish(self, seconds=400):
        try:
            code = self.process.wait(seconds)
        except BaseException:
            self.kill_all()
            raise
        return Result(code, *((stream.seek(0), stream.read())[1] for stream in self._streams))

    def group(self):
        """The live processes that this command started, itself included."""
        members = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return members

    def family(self):
        """Like `group`, with the descendants that have sessions of their own."""
        members = []
        for process in {*self.group(), *psutil.Process(self.process.pid).children(recursive=True)}:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return members

    def trainers(self):
        return sorted((p for p in self.group() if "tpu_jobs.trainer" in p.cmdline()), key=lambda p: p.cmdline()[-3:])

    def kill_all(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, 9)
        self.process.wait()
        wait_for(lambda: not self.group())

    def wait_for(self, condition, pause=0.005):
        def met():
            assert (found := condition()) or self.process.poll() is None, self.finish().stderr[-3000:]
            return found

        return wait_for(met, pause=pause)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()


def headrace(*arguments, **settings):
    return Started(*arguments, **settings).finish()


_KILLED_AT_WRITE = """if True:
    import os, signal, sys
    left = int(sys.argv[1])
    def count(event, arguments):
        global left
        is_a_write = event in ("os.rename", "os.symlink", "os.remove", "os.rmdir", "os.mkdir")
        if is_a_write and sys.argv[2] in str(arguments):
            left -= 1
            print("write", file=sys.stderr)
            if not left:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(count)
    from flows.cli import app
    from flows.cli.output import run_command
    sys.exit(run_command(app, sys.argv[3:]))
"""


def killed_at_write(number, *arguments, within="", **settings):
    """SIGKILL before that change to a path that holds `within`. It prints "write" for each, and 0 lets it finish."""
    return headrace("-Bc", _KILLED_AT_WRITE, number, within, *arguments, program=sys.executable, **settings)


def wait_for(condition, seconds=300, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def metrics(run_dir, name=None):
    path = pathlib.Path(run_dir) / "metrics.jsonl"
    lines = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [line[name] for line in lines] if name else lines


def contents(folder):
    """Every file under it, to see that nothing was written."""
    return {path: path.read_bytes() for path in pathlib.Path(folder).rglob("*") if path.is_file()}


def checkpoint_steps(run_dir):
    return sorted(int(path.name) for path in pathlib.Path(run_dir).glob("checkpoints/*") if path.name.isdigit())
