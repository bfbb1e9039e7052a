"""Stands in for the kubelets of a namespace's pods: runs their own commands, and reports as a kubelet does."""

import base64
import json
import os
import re
import signal
import subprocess
import threading
import time

from tests.support.cloud.machines import Machine
from tests.support.cloud.resources import TICK

# As containerd words it.
_NOT_FOUND = 'rpc error: code = NotFound desc = failed to pull and unpack image "{0}": {0}: not found'


def _expanded(text, variables):
    """`$(NAME)` is a variable that is defined, and `$$` a dollar."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def _field(pod, path):
    if found := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path):
        return pod["metadata"][found[1]][found[2]]
    return {"status.podIP": pod["status"]["podIP"]}[path]


def _value(pod, name):
    return next(each["value"] for each in pod["spec"]["containers"][0]["env"] if each["name"] == name)


class Container(Machine):
    def __init__(self, home, pod, environment):
        super().__init__(home, {}, environment | {"TMPDIR": str(home)}, pod["status"]["podIP"])
        for name in {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"} - {*environment}:
            del self._environment[name]
        if _value(pod, "HEADRACE_JOB").startswith("s3://"):
            assert "127.0.0.1" in json.loads(_value(pod, "HEADRACE_DEFAULTS"))["AWS_ENDPOINT_URL"]
            del self._environment["AWS_ENDPOINT_URL"]  # the pod brings the test's own
        self.name, self.kill_at, self.reason = pod["metadata"]["name"], None, None
        (spec,), variables = pod["spec"]["containers"], {}
        for each in spec["env"]:
            source = each.get("valueFrom")
            value = _field(pod, source["fieldRef"]["fieldPath"]) if source else _expanded(each["value"], variables)
            variables[each["name"]] = value
        self.index, command = int(variables["JOB_COMPLETION_INDEX"]), [_expanded(w, variables) for w in spec["command"]]
        with open(home / "console", "ab") as console:
            self.process = subprocess.Popen(
                command, env=self._environment | variables, stdout=console, stderr=console, start_new_session=True
            )
        self._scripts.append(self.process)

    def terminate(self, grace_seconds):
        if not self.kill_at:
            self.kill_at = time.monotonic() + grace_seconds
            self.process.terminate()

    def run_out_of_memory(self):
        self.reason = "OOMKilled"
        self.signal(signal.SIGKILL)


class Kubelet:
    def __init__(self, plane, namespace, folder, environment):
        self._plane, self._pods, self._folder = plane, f"/api/v1/namespaces/{namespace}/pods", folder
        self.environment, self.containers, self.missing_images = environment, [], set()
        self.runs_commands, self._by_uid, self._stopped = True, {}, threading.Event()
        self._thread = threading.Thread(target=self._keep_going, daemon=True)
        self._thread.start()

    def _keep_going(self):
        while not self._stopped.wait(TICK):
            for pod in self._plane.ask("GET", self._pods)["items"]:
                if pod["spec"].get("nodeName"):
                    self._look_after(pod)

    def _report(self, pod, phase, state, **status):
        (spec,) = pod["spec"]["containers"]
        container = {"name": spec["name"], "image": spec["image"], "imageID": "", "ready": False, "restartCount": 0}
        status |= {"phase": phase, "containerStatuses": [container | {"state": state}]}
        self._plane.ask("PATCH", f"{self._pods}/{pod['metadata']['name']}/status", {"status": status}, True)

    def _secrets_of(self, pod):
        variables = {}
        for source in (each["secretRef"] for each in pod["spec"]["containers"][0].get("envFrom", ())):
            path = self._pods.replace("/pods", f"/secrets/{source['name']}")
            variables |= self._plane.ask("GET", path, gone_is_fine=source.get("optional")).get("data", {})
        return {name: base64.b64decode(value).decode() for name, value in variables.items()}

    def _start(self, pod):
        if (image := pod["spec"]["containers"][0]["image"]) in self.missing_images:
            return self._report(
                pod, "Pending", {"waiting": {"reason": "ErrImagePull", "message": _NOT_FOUND.format(image)}}
            )
        pod["status"]["podIP"] = address = "127." + ".".join(str(byte % 250 + 2) for byte in os.urandom(3))
        if not self.runs_commands:
            pod["spec"]["containers"][0]["command"] = ["sleep", "600"]
        container = Container(self._folder / pod["metadata"]["uid"], pod, self.environment | self._secrets_of(pod))
        container.started_at, self._by_uid[pod["metadata"]["uid"]] = time.monotonic(), container
        self.containers.append(container)
        self._report(pod, "Running", {"running": {}}, podIP=address)

    def _look_after(self, pod):
        container, metadata, spec = self._by_uid.get(pod["metadata"]["uid"]), pod["metadata"], pod["spec"]
        is_deleted, has_ended = metadata.get("deletionTimestamp"), pod["status"]["phase"] in ("Succeeded", "Failed")
        if is_deleted and has_ended:
            self._plane.ask("DELETE", f"{self._pods}/{metadata['name']}", {"gracePeriodSeconds": 0}, True)
        elif not container and is_deleted:
            self._report(pod, "Failed", {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}})
        elif not container:
            self._start(pod)
        elif not has_ended:
            is_late = time.monotonic() - container.started_at > spec.get("activeDeadlineSeconds", float("inf"))
            if is_deleted or is_late:
                container.terminate(spec["terminationGracePeriodSeconds"])
            if container.process.poll() is not None or time.monotonic() > (container.kill_at or float("inf")):
                container.power_off()
                code = container.process.returncode
                ended = {"exitCode": code if code >= 0 else 128 - code}
                ended["reason"] = container.reason or ("Error" if code else "Completed")
                if code and spec["containers"][0]["terminationMessagePolicy"] == "FallbackToLogsOnError":
                    ended["message"] = (container.home / "console").read_text()[-2048:]
                why = {
                    "reason": "DeadlineExceeded",
                    "message": "Pod was active on the node longer than the specified deadline",
                }
                phase = "Failed" if code or is_late else "Succeeded"
                self._report(pod, phase, {"terminated": ended}, **(why if is_late else {}))

    def stop(self):
        self._stopped.set()
        self._thread.join()
        for container in self.containers:
            container.power_off()
