"""Two S3 servers that we did not write, behind the proxy: MinIO, which is a real one, and moto."""

import contextlib
import os
import pathlib
import uuid

import pytest

from tests.support.commands import wait_for
from tests.support.proxy import Handler, Proxy

_TOOLS = pathlib.Path(os.environ.get("HEADRACE_TOOLS") or pathlib.Path(__file__).parents[2] / ".tools")
_PROGRAMS = {"minio": _TOOLS / "minio/bin/minio", "moto": _TOOLS / "moto/bin/moto_server"}
_CODES = {403: "AccessDenied", 409: "ConditionalRequestConflict", 500: "InternalError", 503: "SlowDown"}
KEY, SECRET = "headrace", "a-secret-of-the-tests"


class _Handler(Handler):
    def answer(self, body):
        headers = {name: value for name, value in self.headers.items() if name not in ("Expect", *self.server.ignored)}
        return self.forward(self.command, self.path, body, headers)

    def refusal(self, status):
        if status == 400:  # as a web server gives it, before S3 sees the request
            return b"400 Bad Request"
        return f"<Error><Code>{_CODES[status]}</Code><Message>refused</Message></Error>".encode()


class S3Server(Proxy):
    def __init__(self, kind, folder):
        import boto3

        if not _PROGRAMS[kind].exists():
            pytest.skip(f"needs {kind}, which `make test-drills` installs")
        super().__init__(_Handler)
        self.environment = {"AWS_ENDPOINT_URL": self.url, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        if kind == "minio":
            self.one_at_a_time = contextlib.nullcontext()  # moto checks and then writes, so it stays one at a time
            own = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
            options = ["server", "--quiet", "--address", f"127.0.0.1:{self.upstream}", folder / "data"]
            self.start([_PROGRAMS[kind], *options], env=own | {"HOME": str(folder), "PATH": os.environ["PATH"]})
        else:
            self.start([_PROGRAMS[kind], "-H", "127.0.0.1", "-p", str(self.upstream)])
        self.client = boto3.Session(KEY, SECRET).client("s3", endpoint_url=f"http://127.0.0.1:{self.upstream}")
        wait_for(self._has_a_bucket, 60)

    def _has_a_bucket(self):
        with contextlib.suppress(self.client.exceptions.ClientError):  # MinIO listens before it is ready
            return self.client.create_bucket(Bucket="bucket")

    def heal(self):
        super().heal()
        self.ignored = ()  # headers

    @contextlib.contextmanager
    def in_use(self, monkeypatch):
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        self.root = f"s3://bucket/{uuid.uuid4().hex[:8]}"
        self.requests.clear()
        reconnect()
        try:
            yield self
        finally:
            self.heal()
            reconnect()

    def put(self, path, content):
        self.client.put_object(Bucket="bucket", Key=path.removeprefix("s3://bucket/"), Body=content)

    def upload(self, folder, prefix):
        for path in pathlib.Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())


def reconnect():
    """As a new process would, which reads the variables anew."""
    from headrace import storage
    from headrace.storage import s3

    s3._connect.cache_clear()
    storage._connect.cache_clear()
