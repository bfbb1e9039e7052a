"""Runs in each pod: installs the job and becomes its supervisor. It starts with only the standard library."""

import functools
import http.client
import json
import os
import pathlib
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request

UV = "uv==0.13.15"
SECONDS_OF_AN_OUTAGE = 900


@functools.cache
def uv() -> str:
    if found := shutil.which("uv"):
        return found
    run([sys.executable, "-m", "pip", "install", "--upgrade", "--target", "tools", UV])
    return "tools/bin/uv"


def run(command: list[str]) -> None:
    with open("setup.log", "ab") as log:
        subprocess.run(command, stdout=log, stderr=log, check=True)


@functools.cache
def install_the_client() -> None:
    """Of the job's bucket, which finds the pod's credentials wherever its makers look for them."""
    pathlib.Path("client.txt").write_text(os.environ["HEADRACE_CLIENT"])
    try:
        run([uv(), "pip", "install", "--python", sys.executable, "--target", "client", "--requirements", "client.txt"])
    except subprocess.CalledProcessError:
        sys.exit(f"The bucket's client could not be installed: {pathlib.Path('setup.log').read_text()[-300:]}")
    sys.path.insert(0, os.path.abspath("client"))


def _token() -> str:
    if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        install_the_client()
        import google.auth.transport.requests

        credentials, _ = google.auth.default(["https://www.googleapis.com/auth/devstorage.read_write"])
        credentials.refresh(google.auth.transport.requests.Request())  # type: ignore[no-untyped-call]
        return str(credentials.token)
    server = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    path = "computeMetadata/v1/instance/service-accounts/default/token"
    asked = urllib.request.Request(f"http://{server}/{path}", headers={"Metadata-Flavor": "Google"})
    try:
        answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked, timeout=60)
    except urllib.error.URLError as error:
        if getattr(error.reason, "errno", None) == socket.EAI_NONAME:  # only Google's own machines know that name
            sys.exit("The pod has no Google credentials. docs/kubernetes.md tells how to give it a key.")
        raise
    return str(json.load(answer)["access_token"])


def _send(url: str, content: bytes | None) -> bytes:
    headers = {"Authorization": f"Bearer {_token()}", "Content-Type": "text/plain"}
    return bytes(urllib.request.urlopen(urllib.request.Request(url, content, headers), timeout=120).read())


def _patiently(url: str, content: bytes | None = None) -> bytes:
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


def _on_cloud_storage(name: str, content: bytes | None) -> bytes | None:
    try:
        if content is None:
            return _patiently(os.environ["HEADRACE_CODE_URL"].replace("code.tar.gz?", f"{name}?"))
        return _patiently(os.environ["HEADRACE_UPLOAD_URL"] + name, content)
    except urllib.error.HTTPError as error:  # only the body says why
        if error.code == 404 and content is None:
            return None
        sys.exit(f"{error}: {' '.join(error.read().decode(errors='replace').split())[:300]}")


def _on_s3(name: str, content: bytes | None) -> bytes | None:
    install_the_client()
    import boto3
    from botocore import config, exceptions

    bucket, _, folder = os.environ["HEADRACE_JOB"].removeprefix("s3://").partition("/")
    place = {"Bucket": bucket, "Key": f"{folder}/{name}"}
    try:
        client = boto3.client("s3", config=config.Config(retries={"mode": "standard", "max_attempts": 20}))
        if content is None:
            return bytes(client.get_object(**place)["Body"].read())
        client.put_object(**place, Body=content)
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        if "NoSuchKey" not in str(error):
            sys.exit(f"S3 cannot be used: {error}. docs/kubernetes.md tells how to give the pods credentials.")
    return None


def transfer(name: str, content: bytes | None = None) -> bytes | None:
    """Writes a file of the job's folder. Without `content` it reads one, and gives None if that is absent."""
    return (_on_s3 if os.environ["HEADRACE_JOB"].startswith("s3://") else _on_cloud_storage)(name, content)


def own_file(suffix: str) -> str:
    return f"host-{os.environ['JOB_COMPLETION_INDEX']}.{suffix}"


def install() -> None:
    pathlib.Path("code.tar.gz").write_bytes(transfer("code.tar.gz") or sys.exit("The job's code is gone."))
    shutil.unpack_archive("code.tar.gz", "code")
    run([uv(), "venv", "--clear", "--python", pathlib.Path("code/python-version").read_text(), "venv"])
    run([uv(), "pip", "install", "--python", "venv", "--compile-bytecode", "--requirements", "code/requirements.txt"])


def is_installed() -> bool:
    for _ in range(2):
        try:
            install()
            return True
        except subprocess.CalledProcessError:
            pass
    transfer(own_file("log"), pathlib.Path("setup.log").read_bytes())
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
