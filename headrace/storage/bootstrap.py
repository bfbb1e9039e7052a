"""Reads and writes single files of a bucket on a host that has not installed the job yet.

A host gets this file as text, and may run it with Python 3.10 and only the standard library:
`python3 bootstrap.py PATH` prints the file, and `python3 bootstrap.py PATH FILE` writes FILE there.
"""

import functools
import http.client
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

UV = "uv==0.13.15"
LOG = "install.log"
SECONDS_OF_AN_OUTAGE = 900


def run(command: list[str]) -> None:
    with open(LOG, "ab") as log:
        subprocess.run(command, stdout=log, stderr=log, check=True)


@functools.cache
def uv() -> str:
    if found := shutil.which("uv"):
        return found
    run([sys.executable, "-m", "pip", "install", "--upgrade", "--target", "tools", UV])
    return "tools/bin/uv"


def _install_the_client() -> None:
    """Of the job's bucket, which finds the host's credentials wherever its makers look for them."""
    if not os.path.exists("client"):
        pathlib.Path("client.txt").write_text(os.environ["HEADRACE_CLIENT"])
        options = ["--python", sys.executable, "--target", "client", "--requirements", "client.txt"]
        try:
            run([uv(), "pip", "install", *options])
        except subprocess.CalledProcessError:
            sys.exit(f"The bucket's client could not be installed: {pathlib.Path(LOG).read_text()[-300:]}")
    sys.path.insert(0, os.path.abspath("client"))


def _google_token() -> str:
    if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        _install_the_client()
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
            sys.exit("The pod has no Google credentials. docs/buckets.md tells how to give it a key.")
        raise
    return str(json.load(answer)["access_token"])


def _ask_google(url: str, content: bytes | None) -> bytes:
    """It waits out errors that may pass, but not a refusal."""
    deadline = time.monotonic() + SECONDS_OF_AN_OUTAGE
    while True:
        try:
            headers = {"Authorization": f"Bearer {_google_token()}", "Content-Type": "text/plain"}
            return bytes(urllib.request.urlopen(urllib.request.Request(url, content, headers), timeout=120).read())
        except (OSError, http.client.HTTPException) as error:
            status = error.code if isinstance(error, urllib.error.HTTPError) else 503
            if (status < 500 and status not in (408, 429)) or time.monotonic() > deadline:
                raise
        time.sleep(5)


def _on_cloud_storage(bucket: str, name: str, content: bytes | None) -> bytes | None:
    server = os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com"
    objects, name = f"storage/v1/b/{urllib.parse.quote(bucket, safe='')}/o", urllib.parse.quote(name, safe="")
    try:
        if content is None:
            return _ask_google(f"{server}/download/{objects}/{name}?alt=media", None)
        return _ask_google(f"{server}/upload/{objects}?uploadType=media&name={name}", content)
    except urllib.error.HTTPError as error:  # only the body says why
        if error.code == 404 and content is None:
            return None
        sys.exit(f"{error}: {' '.join(error.read().decode(errors='replace').split())[:300]}")


def _on_s3(bucket: str, name: str, content: bytes | None) -> bytes | None:
    _install_the_client()
    import boto3
    from botocore import config, exceptions

    try:
        client = boto3.client("s3", config=config.Config(retries={"mode": "standard", "max_attempts": 20}))
        if content is None:
            return bytes(client.get_object(Bucket=bucket, Key=name)["Body"].read())
        client.put_object(Bucket=bucket, Key=name, Body=content)
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        if "NoSuchKey" not in str(error):
            sys.exit(f"S3 cannot be used: {error}. docs/buckets.md tells how to give the hosts credentials.")
    return None


def transfer(path: str, content: bytes | None = None) -> bytes | None:
    """Writes a file. Without `content` it reads one, and gives None if that is absent."""
    scheme, _, bucket, name = path.split("/", 3)
    return {"gs:": _on_cloud_storage, "s3:": _on_s3}[scheme](bucket, name, content)


if __name__ == "__main__":
    if sys.argv[2:]:
        transfer(sys.argv[1], pathlib.Path(sys.argv[2]).read_bytes())
    else:
        sys.stdout.buffer.write(transfer(sys.argv[1]) or sys.exit(f"{sys.argv[1]} is gone."))
