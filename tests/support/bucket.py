"""The storage emulator as a real process, behind a proxy that adds what it lacks: paging, preconditions and faults."""

import contextlib
import http.client
import http.server
import json
import pathlib
import subprocess
import sys
import threading
import urllib.parse

from tests.support.commands import free_port, is_listening, wait_for

PAGE_SIZE = 1000
# At each write it would save its whole index, for a restart that never comes, and so get slower with every test.
_EMULATOR = """
from gcp_storage_emulator import __main__, storage
storage.Storage._write_config_to_file = lambda self: None
__main__.main()
"""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _forward(self, method, path, body=None, headers=None):
        with (
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream,
            self.server.one_at_a_time,
        ):
            upstream.request(method, path, body, headers or {})
            response = upstream.getresponse()
            return response.status, dict(response.getheaders()), response.read()

    def _answer(self, body):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        with self.server.one_at_a_time:
            if self.command == "POST" and "ifGenerationMatch" in query and "upload_id" not in query:
                name = query.get("name") or json.loads(body.split(b"\r\n\r\n")[1].split(b"\r\n")[0])["name"]
                bucket = url.path.split("/b/")[1].split("/")[0]
                status, _, found = self._forward("GET", f"/storage/v1/b/{bucket}/o/{urllib.parse.quote(name, safe='')}")
                if query["ifGenerationMatch"] != (json.loads(found)["generation"] if status == 200 else "0"):
                    return 412, {}, b'{"error": {"code": 412, "message": "precondition"}}'
            status, headers, content = self._forward(self.command, self.path, body, dict(self.headers))
        if self.command == "GET" and url.path.endswith("/o") and status == 200:
            page, start = json.loads(content), int(query.get("pageToken", 0))
            items = page.get("items", [])
            page |= {"items": items[start : start + PAGE_SIZE], "prefixes": [] if start else page.get("prefixes", [])}
            page |= {"nextPageToken": str(start + PAGE_SIZE)} if start + PAGE_SIZE < len(items) else {}
            content = json.dumps(page).encode()
        return status, headers, content

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = (self.command, urllib.parse.unquote(self.path), self.headers.get("Range"))
        self.server.requests.append(request)
        fault = self.server.fault(*request)
        if fault == "reset":
            self.close_connection = True
            return
        if isinstance(fault, int):
            status, headers, content = fault, {}, json.dumps({"error": {"code": fault, "message": "refused"}}).encode()
        else:
            status, headers, content = self._answer(body)
            content = fault(content) if fault else content
        self.send_response(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "connection", "server", "date"):
                self.send_header(name, value.replace(f":{self.server.upstream}/", f":{self.server.server_port}/"))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve


class Emulator(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.one_at_a_time, self.requests = free_port(), threading.RLock(), []
        self.heal()
        command = [
            sys.executable,
            "-c",
            _EMULATOR,
            "start",
            "-H",
            "127.0.0.1",
            "--port",
            str(self.upstream),
            "-q",
            "-M",
        ]
        self._process = subprocess.Popen(
            [*command, "--default-bucket", "bucket"], cwd=folder, stderr=subprocess.DEVNULL
        )
        wait_for(lambda: is_listening(self.upstream))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    @property
    def environment(self):
        url = f"http://127.0.0.1:{self.server_port}"
        names = ("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT", "TENSORSTORE_GCS_HTTP_URL")
        return dict.fromkeys(names, url) | {"TENSORSTORE_GCS_HTTP_VERSION": "1.1", "FSSPEC_GCS": '{"token":"anon"}'}

    def heal(self):
        self.fault = lambda method, path, byte_range: None

    def fail_once(self, fault, when):
        """`fault` is a status, "reset", or a function that spoils the body. Returns the requests that were hit."""
        hits, lock = [], threading.Lock()

        def decide(*request):
            with lock:
                return None if hits or not when(*request) else hits.append(request) or fault

        self.fault = decide
        return hits

    def put(self, path, content):
        name = urllib.parse.quote(path.removeprefix("gs://bucket/"), safe="")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream)) as upstream, self.one_at_a_time:
            headers = {"Content-Type": "application/octet-stream"}
            upstream.request("POST", f"/upload/storage/v1/b/bucket/o?uploadType=media&name={name}", content, headers)
            assert upstream.getresponse().status == 200

    def upload(self, folder, prefix):
        for path in pathlib.Path(folder).rglob("*"):
            if path.is_file():  # the emulator cannot take an empty body
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes() or b" ")

    def stop(self):
        self.shutdown()
        self.server_close()
        self._process.kill()
        self._process.wait()
