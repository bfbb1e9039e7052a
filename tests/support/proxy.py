"""Stands before a storage server, and adds faults."""

import contextlib
import http.client
import http.server
import subprocess
import threading
import urllib.parse

from tests.support.commands import free_port, is_listening, wait_for


def spoil(content):
    return content[:3000] + bytes(byte ^ 0xFF for byte in content[3000:3010]) + content[3010:]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def forward(self, method, path, body=None, headers=None):
        with (
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream,
            self.server.one_at_a_time,
        ):
            upstream.request(method, path, body, headers or {})
            response = upstream.getresponse()
            return response.status, dict(response.getheaders()), response.read()

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = (self.command, urllib.parse.unquote(self.path), self.headers.get("Range"))
        self.server.requests.append(request)
        fault = self.server.fault(*request)
        if fault in ("reset", "lost"):
            if fault == "lost":
                self.answer(body)
                self.server.meanwhile()
            self.close_connection = True
            return
        if isinstance(fault, int):
            status, headers, content = fault, {}, self.refusal(fault)
        else:
            status, headers, content = self.answer(body)
            content = fault(content) if fault else content
        self.send_response(status)
        own = ("connection", "server", "date", "transfer-encoding", "content-length" * (self.command != "HEAD"))
        for name, value in headers.items():
            if name.lower() not in own:
                self.send_header(name, value.replace(f":{self.server.upstream}/", f":{self.server.server_port}/"))
        if self.command != "HEAD":
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _serve


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.upstream, self.one_at_a_time, self.requests = free_port(), threading.RLock(), []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.heal()

    def start(self, command, **how):
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **how)
        wait_for(lambda: is_listening(self.upstream))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    def heal(self):
        self.fault = lambda method, path, byte_range: None
        self.meanwhile = lambda: None  # while a client waits for an answer that is lost

    def fail_once(self, fault, when):
        """`fault` is a status, "reset", "lost" for a request that is carried out and not answered, or a function
        that spoils the body. Returns the requests that were hit."""
        hits, lock = [], threading.Lock()

        def decide(*request):
            with lock:
                return None if hits or not when(*request) else hits.append(request) or fault

        self.fault = decide
        return hits

    def stop(self):
        self.shutdown()
        self.server_close()
        self._process.kill()
        self._process.wait()
