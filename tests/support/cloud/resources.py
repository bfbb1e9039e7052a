"""The documented state machines of queued resources, instances and managed instance groups."""

import threading
import time

TICK = 0.2


class Refused(Exception):
    def __init__(self, code, message):
        self.code, self.message = code, message


class Resource:
    """Lives on a thread of its own, from its creation until it is deleted."""

    STATES = ("CREATING", "WAITING", "STARTING", "RUNNING", "STOPPING", "STOPPED", "DELETING")

    def __init__(self, cloud, path, body):
        self.cloud, self.path, self.body = cloud, path, body
        self.name, self.zone = path.split("/")[-1], path.split("/")[-3]
        self.stage, self.machines, self.notice_seconds = 0, [], None
        self._deleted = threading.Event()
        threading.Thread(target=self._live, daemon=True).start()

    hosts, metadata = 0, {}

    @property
    def state(self):
        return self.STATES[6 if self._deleted.is_set() else self.stage]

    def _wait(self, stage, condition=lambda: True):
        """False once it is being deleted."""
        self.stage = stage
        while not self._deleted.wait(TICK):
            if condition():
                return True
        return False

    def _live(self):
        if self._wait(0) and self._wait(1, lambda: self.zone not in self.cloud.without_capacity) and self._wait(2):
            self.machines = self.cloud.boot(self) if "startup-script" in self.metadata else []
            if self._wait(3, lambda: self.notice_seconds is not None):
                self.stage, deadline = 4, time.monotonic() + self.notice_seconds
                notices = [machine.give_notice() for machine in self.machines] if self.notice_seconds else []
                while time.monotonic() < deadline and any(notice.poll() is None for notice in notices):
                    time.sleep(TICK)
                self._power_off()
                self._wait(5, lambda: False)
        self._power_off()
        time.sleep(TICK)
        del self.cloud.resources[self.path]

    def _power_off(self):
        for machine in self.machines:
            machine.power_off()

    def preempt(self, notice_seconds=30):
        self.notice_seconds = notice_seconds

    def delete(self, query):
        self._deleted.set()

    def view(self):
        return self.body


class QueuedResource(Resource):
    STATES = ("CREATING", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE", "SUSPENDING", "SUSPENDED", "DELETING")

    @property
    def _node(self):
        return self.body["tpu"]["nodeSpec"][0]["node"]

    @property
    def hosts(self):
        return {"v5litepod-4": 1, "v5p-8": 1, "v5p-16": 2}[self._node["acceleratorType"]]

    @property
    def metadata(self):
        return self._node.get("metadata", {})

    def delete(self, query):
        if self.state in ("CREATING", "PROVISIONING", "SUSPENDING") or (
            self.state == "ACTIVE" and "force" not in query
        ):
            raise Refused(400, f"DeleteQueuedResource is not supported when state is {self.state}")
        super().delete(query)

    def view(self):
        initiator = {"stateInitiator": "SERVICE"} if self.state.startswith("SUSPEND") else {}
        return self.body | {"name": self.path.removeprefix("/v2/"), "state": {"state": self.state} | initiator}


def _metadata_of(properties):
    return {item["key"]: item["value"] for item in properties.get("metadata", {}).get("items", [])}


class Instance(Resource):
    STATES = ("PROVISIONING", "PROVISIONING", "STAGING", "RUNNING", "STOPPING", "TERMINATED", "STOPPING")
    hosts = 1

    @property
    def metadata(self):
        return _metadata_of(self.body)

    def view(self):
        return self.body | {"status": self.state}


class GroupPart(Resource):
    """An instance template or a workload policy."""

    def delete(self, query):
        if any(isinstance(each, Group) and self in each.parts for each in [*self.cloud.resources.values()]):
            raise Refused(400, f"The resource '{self.path}' is already being used")
        super().delete(query)


class Group(Resource):
    STATES = ("PENDING", "PENDING", "STAGING", "RUNNING", "STOPPING", "TERMINATED", "STOPPING")

    def __init__(self, cloud, path, body):
        names = body["instanceTemplate"], body["resourcePolicies"]["workloadPolicy"]
        self.parts = [cloud.resources.get(f"/compute/v1/{name}") for name in names]
        if None in self.parts:
            raise Refused(404, f"One of {names} was not found")
        if body.get("targetSizePolicy") != {"mode": "BULK"}:
            raise Refused(400, "A group with a TPU topology needs the bulk mode")
        self.hosts, self.metadata = body["targetSize"], _metadata_of(self.parts[0].body["properties"])
        super().__init__(cloud, path, body)

    def members(self):
        return [{"name": f"{self.name}-{at}", "instanceStatus": self.state} for at in range(self.hosts)]
