"""The storage emulator as a real process, behind a proxy that adds what it lacks: paging, preconditions and faults."""

import contextlib
import http.client
import json
import pathlib
import sys
import urllib.parse

from tests.support.proxy import Handler, Proxy

PAGE_SIZE = 1000
# At each write it would save its whole index, for a restart that never comes, and so get slower with every test.
_EMULATOR = """
from gcp_storage_emulator import __main__, storage
storage.Storage._write_config_to_file = lambda self: None
__main__.main()
"""


def _quoted(path):
    return urllib.parse.quote(path.removeprefix("gs://bucket/"), safe="")


class _Handler(Handler):
    def answer(self, body):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        with self.server.one_at_a_time:
            if self.command == "POST" and "ifGenerationMatch" in query and "upload_id" not in query:
                name = query.get("name") or json.loads(body.split(b"\r\n\r\n")[1].split(b"\r\n")[0])["name"]
                bucket = url.path.split("/b/")[1].split("/")[0]
                status, _, found = self.forward("GET", f"/storage/v1/b/{bucket}/o/{urllib.parse.quote(name, safe='')}")
                if query["ifGenerationMatch"] != (json.loads(found)["generation"] if status == 200 else "0"):
                    return 412, {}, b'{"error": {"code": 412, "message": "precondition"}}'
            status, headers, content = self.forward(self.command, self.path, body, dict(self.headers))
        if self.command == "GET" and url.path.endswith("/o") and status == 200:
            page, start = json.loads(content), int(query.get("pageToken", 0))
            items = page.get("items", [])
            page |= {"items": items[start : start + PAGE_SIZE], "prefixes": [] if start else page.get("prefixes", [])}
            page |= {"nextPageToken": str(start + PAGE_SIZE)} if start + PAGE_SIZE < len(items) else {}
            content = json.dumps(page).encode()
        return status, headers, content

    def refusal(self, status):
        return json.dumps({"error": {"code": status, "message": "refused"}}).encode()


class Emulator(Proxy):
    def __init__(self, folder):
        super().__init__(_Handler)
        options = ["-H", "127.0.0.1", "--port", str(self.upstream), "-q", "-M", "--default-bucket", "bucket"]
        self.start([sys.executable, "-c", _EMULATOR, "start", *options], cwd=folder)

    @property
    def environment(self):
        names = ("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT", "TENSORSTORE_GCS_HTTP_URL")
        return dict.fromkeys(names, self.url) | {
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "FSSPEC_GCS": '{"token":"anon"}',
        }

    def _past_the_proxy(self, method, path, content=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream)) as upstream, self.one_at_a_time:
            upstream.request(method, path, content, {"Content-Type": "application/octet-stream"})
            response = upstream.getresponse()
            assert response.status == 200
            return response.read()

    def put(self, path, content):
        self._past_the_proxy("POST", f"/upload/storage/v1/b/bucket/o?uploadType=media&name={_quoted(path)}", content)

    def remove(self, folder):
        listing = self._past_the_proxy("GET", f"/storage/v1/b/bucket/o?prefix={_quoted(folder)}/")
        for item in json.loads(listing).get("items", []):
            self._past_the_proxy("DELETE", f"/storage/v1/b/bucket/o/{_quoted(item['name'])}")

    def upload(self, folder, prefix):
        for path in pathlib.Path(folder).rglob("*"):
            if path.is_file():  # the emulator cannot take an empty body
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes() or b" ")
