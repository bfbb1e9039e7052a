"""Runs in each pod: installs the job and becomes its supervisor. It has only the standard library to do that with."""

import http.client
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request

UV = "uv==0.13.15"
SECONDS_OF_AN_OUTAGE = 900


def _send(url: str, content: bytes | None) -> bytes:
    server = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    path = "computeMetadata/v1/instance/service-accounts/default/token"
    asked = urllib.request.Request(f"http://{server}/{path}", headers={"Metadata-Flavor": "Google"})
    token = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked, timeout=60))
    headers = {"Authorization": f"Bearer {token['access_token']}", "Content-Type": "text/plain"}
    return bytes(urllib.request.urlopen(urllib.request.Request(url, content, headers), timeout=120).read())


def google(url: str, content: bytes | None = None) -> bytes:
    """It waits out errors that may pass, but not a refusal."""
    deadline = time.monotonic() + SECONDS_OF_AN_OUTAGE
    while True:
        try:
            return _send(url, content)
        except (OSError, http.client.HTTPException) as error:
            status = error.code if isinstance(error, urllib.error.HTTPError) else 503
            if (status < 500 and status not in (408, 429)) or time.monotonic() > deadline:
                raise
        time.sleep(5)


def upload(suffix: str, content: bytes) -> None:
    google(f"{os.environ['HEADRACE_UPLOAD_URL']}host-{os.environ['JOB_COMPLETION_INDEX']}.{suffix}", content)


def has_started_before() -> bool:
    """Kueue makes new pods for a job that it has suspended and admits again."""
    marker = f"host-{os.environ['JOB_COMPLETION_INDEX']}.started"
    try:
        google(os.environ["HEADRACE_CODE_URL"].replace("code.tar.gz?", f"{marker}?"))
    except urllib.error.HTTPError as error:
        if error.code != 404:
            raise
        return False
    return True


def install() -> None:
    pathlib.Path("code.tar.gz").write_bytes(google(os.environ["HEADRACE_CODE_URL"]))
    shutil.unpack_archive("code.tar.gz", "code")
    uv = shutil.which("uv")
    commands = [] if uv else [[sys.executable, "-m", "pip", "install", "--upgrade", "--target", "tools", UV]]
    uv, version = uv or "tools/bin/uv", pathlib.Path("code/python-version").read_text()
    commands.append([uv, "venv", "--clear", "--python", version, "venv"])
    commands.append(
        [uv, "pip", "install", "--python", "venv", "--compile-bytecode", "--requirements", "code/requirements.txt"]
    )
    with open("setup.log", "ab") as log:
        for command in commands:
            subprocess.run(command, stdout=log, stderr=log, check=True)


def is_installed() -> bool:
    for _ in range(2):
        try:
            install()
            return True
        except subprocess.CalledProcessError:
            pass
    upload("log", pathlib.Path("setup.log").read_bytes())
    record = {"format_version": 1, "kind": "crashed", "message": "A host could not install the job."}
    upload("exit.json", json.dumps(record).encode())
    return False


def become_the_supervisor(home: str) -> None:
    given = {"host": "JOB_COMPLETION_INDEX", "hosts": "HEADRACE_HOSTS", "address": "HEADRACE_ADDRESS"}
    given["lease-seconds"] = "HEADRACE_UNWATCHED_SECONDS"
    options = [f"--{name}={os.environ[variable]}" for name, variable in given.items()]
    # Naming the platform makes a TPU that does not start an error, where JAX would fall back to the CPU.
    os.environ.setdefault("JAX_PLATFORMS", "tpu,cpu")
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
    try:
        if has_started_before():
            sys.exit("This host has run before, so the others have lost it.")
        upload("started", time.ctime().encode())
        if is_installed():
            become_the_supervisor(home)
    except urllib.error.HTTPError as error:  # only the body says why
        sys.exit(f"{error}: {' '.join(error.read().decode(errors='replace').split())[:300]}")


if __name__ == "__main__":
    main()
