"""The Cloud TPU API, Compute Engine and the metadata server on one loopback port, for Google's real clients."""

import http.server
import json
import os
import threading
import urllib.parse
import uuid

from tests.support.cloud.machines import Machine, write_replacements
from tests.support.cloud.resources import Group, GroupPart, Instance, QueuedResource, Refused
from tests.support.commands import wait_for

TOKEN = "ya29.a-secret-token"
_KINDS = {
    "queuedResources": QueuedResource,
    "instances": Instance,
    "instanceGroupManagers": Group,
    "instanceTemplates": GroupPart,
    "resourcePolicies": GroupPart,
}


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve(self):
        url, cloud = urllib.parse.urlsplit(self.path), self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            if url.path.startswith("/machines/"):
                assert self.headers["Metadata-Flavor"] == "Google"
                code, answer = 200, cloud.metadata(url.path)
            else:
                cloud.requests.append((self.command, url.path, self.headers.get("Authorization")))
                with cloud.lock:
                    result = cloud.answer(self.command, url.path, dict(urllib.parse.parse_qsl(url.query)), body)
                code, answer = 200, json.dumps(result)
        except Refused as refusal:
            code, answer = refusal.code, json.dumps({"error": {"code": refusal.code, "message": refusal.message}})
        self.send_response(code)
        self.send_header("Content-Length", str(len(answer.encode())))
        self.end_headers()
        self.wfile.write(answer.encode())

    do_GET = do_POST = do_DELETE = _serve


class FakeCloud(http.server.ThreadingHTTPServer):
    def __init__(self, folder, linked_packages, storage_environment, real_uv=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock, self._folder = threading.Lock(), folder
        self.resources, self.created, self.requests, self.machines, self._operations = {}, [], [], [], {}
        self.without_capacity, self.without_quota, self.disabled_apis = set(), set(), set()
        self.lose_next_answer = False
        write_replacements(folder / "bin", real_uv)
        self.machine_environment = storage_environment | {
            "PATH": f"{folder / 'bin'}:/usr/bin:/bin",
            "LINKED_PACKAGES": str(linked_packages),
            "XLA_FLAGS": os.environ["XLA_FLAGS"],
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    @property
    def environment(self):
        url = f"http://127.0.0.1:{self.server_port}/"
        return {f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service}": url for service in ("TPU", "COMPUTE")}

    def boot(self, resource):
        # Each slice has a loopback address of its own, as the coordinator's port is fixed.
        address = "127." + ".".join(str(byte % 250 + 2) for byte in os.urandom(3))
        workers = ",".join(f"worker-{host}:{host}:{address}" for host in range(resource.hosts))
        for host in range(resource.hosts):
            number = len(self.machines)
            metadata = resource.metadata | {"agent-worker-number": str(host), "worker-network-endpoints": workers}
            server = {"GCE_METADATA_HOST": f"127.0.0.1:{self.server_port}/machines/{number}"}
            self.machines.append(Machine(self._folder / str(number), metadata, self.machine_environment | server))
            self.machines[-1].boot()
        return self.machines[-resource.hosts :]

    def metadata(self, path):
        if path.endswith("/service-accounts/default/token"):
            return json.dumps({"access_token": TOKEN, "expires_in": 3599, "token_type": "Bearer"})
        return self.machines[int(path.split("/")[2])].metadata[path.partition("/instance/attributes/")[2]]

    def _operation(self, path, name=None, error=None):
        name = name or uuid.uuid4().hex
        if path.startswith("/v2/"):
            self._operations[name] = {"name": "/".join([*path.split("/")[2:6], "operations", name]), "done": True}
            return self._operations[name] | {"done": False}
        self._operations[name] = {"name": name, "status": "DONE"} | ({"error": {"errors": [error]}} if error else {})
        return {"name": name, "status": "RUNNING"}

    def create(self, collection, body, query=None):
        query = query or {}
        kind, zone = _KINDS[collection.split("/")[-1]], collection.split("/")[-2]
        path, request_id = f"{collection}/{query.get('queuedResourceId') or body['name']}", query.get("requestId")
        if request_id in self._operations:
            return self._operations[request_id]
        if path in self.resources:
            raise Refused(409, f"The resource '{path}' already exists")
        if zone in self.without_quota and kind is QueuedResource:
            raise Refused(429, f"Quota limit 'TPUV5PPerProjectPerZoneForTPUAPI' has been exceeded. Limit: 0 in {zone}.")
        if zone in self.without_quota:
            return self._operation(path, request_id, {"code": "QUOTA_EXCEEDED", "message": "Quota 'TPUS' exceeded."})
        if zone in self.without_capacity and kind is Instance:
            message = f"The zone '{zone}' does not have enough resources available to fulfill the request."
            return self._operation(path, request_id, {"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": message})
        self.resources[path] = kind(self, path, body)
        if kind is not GroupPart:
            self.created.append(self.resources[path])
        operation = self._operation(path, request_id)
        if self.lose_next_answer and kind is not GroupPart:
            self.lose_next_answer = False
            raise Refused(504, "Deadline exceeded")
        return operation

    def answer(self, method, path, query, body):
        parent, _, last = path.rpartition("/")
        if path.split("/")[1] in self.disabled_apis:
            raise Refused(403, "This API has not been used in the project before or it is disabled.")
        if last in _KINDS and method == "POST":
            return self.create(path, body, query)
        if last in _KINDS:  # one to a page, so that paging is used
            views = [each.view() for key, each in [*self.resources.items()] if key.startswith(f"{path}/")]
            at, key = int(query.get("pageToken") or 0), last if path.startswith("/v2/") else "items"
            return {key: views[at : at + 1]} | ({"nextPageToken": str(at + 1)} if at + 1 < len(views) else {})
        if parent.endswith("/operations"):
            return self._operations[last]
        if not (resource := self.resources.get(parent if last == "listManagedInstances" else path)):
            raise Refused(404, f"The resource '{path}' was not found")
        if method == "DELETE":
            resource.delete(query)
            return self._operation(path)
        return {"managedInstances": resource.members()} if last == "listManagedInstances" else resource.view()

    def is_empty(self):
        return not self.resources and not any(machine.processes() for machine in self.machines)

    def stop(self):
        for resource in [*self.resources.values()]:
            Instance.delete(resource, {})
        wait_for(self.is_empty, 60)
        self.shutdown()
        self.server_close()
