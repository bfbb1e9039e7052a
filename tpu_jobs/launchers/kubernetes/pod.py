"""Runs in each pod: installs the job and becomes its supervisor. It starts with only the standard library."""

import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import types
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.storage import bootstrap
else:  # nothing of ours is installed yet
    bootstrap = types.ModuleType("bootstrap")
    exec(os.environ.pop("HEADRACE_BOOTSTRAP"), vars(bootstrap))


def transfer(name: str, content: bytes | None = None) -> bytes | None:
    """A file of the job's folder."""
    return bootstrap.transfer(f"{os.environ['HEADRACE_JOB']}/{name}", content)


def own_file(suffix: str) -> str:
    return f"host-{os.environ['JOB_COMPLETION_INDEX']}.{suffix}"


def install() -> None:
    pathlib.Path("code.tar.gz").write_bytes(transfer("code.tar.gz") or sys.exit("The job's code is gone."))
    shutil.unpack_archive("code.tar.gz", "code")
    uv = bootstrap.uv()
    bootstrap.run([uv, "venv", "--clear", "--python", pathlib.Path("code/python-version").read_text(), "venv"])
    options = ["--python", "venv", "--compile-bytecode", "--requirements", "code/requirements.txt"]
    bootstrap.run([uv, "pip", "install", *options])


def is_installed() -> bool:
    for _ in range(2):
        try:
            install()
            return True
        except subprocess.CalledProcessError:
            pass
    transfer(own_file("log"), pathlib.Path(bootstrap.LOG).read_bytes())
    record = {"format_version": 1, "kind": "crashed", "message": "A host could not install the job."}
    transfer(own_file("exit.json"), json.dumps(record).encode())
    return False


def become_the_supervisor(home: str) -> None:
    given = {"host": "JOB_COMPLETION_INDEX", "hosts": "HEADRACE_HOSTS", "address": "HEADRACE_ADDRESS"}
    given["lease-seconds"] = "HEADRACE_UNWATCHED_SECONDS"
    options = [f"--{name}={os.environ[variable]}" for name, variable in given.items()]
    os.environ.update(PYTHONPATH=f"{home}/code", TPU_LOG_DIR=f"{home}/tpu-logs")
    for folder in ("tpu-logs", "empty"):
        os.mkdir(folder)
    os.chdir("empty")
    python = f"{home}/venv/bin/python"
    os.execv(python, [python, "-P", "-m", "tpu_jobs.host", os.environ["HEADRACE_JOB"], *options])


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # a container's first process has no default handler
    home = os.environ["HOME"] = tempfile.mkdtemp(prefix="headrace-")
    os.chdir(home)
    for name, value in json.loads(os.environ["HEADRACE_DEFAULTS"]).items():
        os.environ.setdefault(name, value)
    if transfer(own_file("started")):  # Kueue makes new pods for a job that it has suspended and admits again
        sys.exit("This host has run before, so the others have lost it.")
    transfer(own_file("started"), time.ctime().encode())
    if is_installed():
        become_the_supervisor(home)


if __name__ == "__main__":
    main()
