"""The Cloud TPU API, Compute Engine and the metadata server on one loopback port, for Google's real clients."""

import http.server
import json
import os
import threading
import urllib.parse

from tests.support.cloud.apis import GoogleApis
from tests.support.cloud.machines import Machine, write_replacements
from tests.support.cloud.resources import TICK, Group, Refused
from tests.support.commands import wait_for

TOKEN = "ya29.a-secret-token"


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve(self):
        url, cloud = urllib.parse.urlsplit(self.path), self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            if url.path == "/token":
                assert b"assertion=" in body
                code, answer = 200, cloud.metadata("/service-accounts/default/token")
            elif url.path.startswith("/machines/"):
                assert self.headers["Metadata-Flavor"] == "Google"
                code, answer = 200, cloud.metadata(url.path)
            else:
                cloud.requests.append((self.command, url.path, self.headers.get("Authorization")))
                with cloud.lock:
                    query = dict(urllib.parse.parse_qsl(url.query))
                    result = cloud.answer(self.command, url.path, query, json.loads(body or "{}"))
                code, answer = 200, json.dumps(result, indent=2)
        except Refused as refusal:
            code, answer = refusal.code, json.dumps({"error": {"code": refusal.code, "message": refusal.message}})
        self.send_response(code)
        self.send_header("Content-Length", str(len(answer.encode())))
        self.end_headers()
        self.wfile.write(answer.encode())

    do_GET = do_POST = do_DELETE = _serve


class FakeCloud(GoogleApis, http.server.ThreadingHTTPServer):
    def __init__(self, folder, linked_packages, storage_environment, real_uv=None):
        GoogleApis.__init__(self)
        http.server.ThreadingHTTPServer.__init__(self, ("127.0.0.1", 0), _Handler)
        self.worker_metadata_is_late, self.token_url = False, f"http://127.0.0.1:{self.server_port}/token"
        self.lock, self._folder = threading.Lock(), folder
        self.requests, self.machines, self._stopped = [], [], threading.Event()
        write_replacements(folder / "bin", real_uv)
        self.machine_environment = storage_environment | {
            "PATH": f"{folder / 'bin'}:/usr/bin:/bin",
            "LINKED_PACKAGES": str(linked_packages),
            "XLA_FLAGS": os.environ["XLA_FLAGS"],
        }
        for target in (lambda: self.serve_forever(poll_interval=0.05), self._keep_ticking):
            threading.Thread(target=target, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    @property
    def environment(self):
        url = f"http://127.0.0.1:{self.server_port}/"
        return {
            f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service}": url
            for service in ("TPU", "COMPUTE", "IAM", "CLOUDRESOURCEMANAGER", "SECRETMANAGER")
        }

    def _keep_ticking(self):
        while not self._stopped.wait(TICK):
            self.tick()

    def build(self, resource):
        # Each slice has a loopback address of its own, as the coordinator's port is fixed.
        address = "127." + ".".join(str(byte % 250 + 2) for byte in os.urandom(3))
        # A group lists bare names, which nothing here resolves.
        listed = "{name}-{host}" if isinstance(resource, Group) else "worker-{host}:{host}:{address}"
        workers = ",".join(listed.format(name=resource.name, host=at, address=address) for at in range(resource.hosts))
        for host in range(resource.hosts):
            number = len(self.machines)
            metadata = resource.metadata | {"agent-worker-number": str(host), "worker-network-endpoints": workers}
            server = {"GCE_METADATA_HOST": f"127.0.0.1:{self.server_port}/machines/{number}"}
            environment = self.machine_environment | server
            self.machines.append(Machine(self._folder / str(number), metadata, environment, address))
        return self.machines[-resource.hosts :]

    def metadata(self, path):
        if path.endswith("/service-accounts/default/token"):
            return json.dumps({"access_token": TOKEN, "expires_in": 3599, "token_type": "Bearer"})
        machine, key = self.machines[int(path.split("/")[2])], path.partition("/instance/")[2]
        values = {f"attributes/{name}": value for name, value in machine.metadata.items()}
        values |= {"network-interfaces/0/ip": machine.address, "preempted": "TRUE" if machine.preempted else "FALSE"}
        if key not in values or ("worker" in key and self.worker_metadata_is_late):
            raise Refused(404, "Not Found")
        return values[key]

    def is_empty(self):
        return not self.resources and not any(machine.processes() for machine in self.machines)

    def stop(self):
        for resource in [*self.resources.values()]:
            resource.deleted = True
        wait_for(self.is_empty, 60)
        self._stopped.set()
        self.shutdown()
        self.server_close()
