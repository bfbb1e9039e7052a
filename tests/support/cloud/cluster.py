"""A namespace of the real control plane, with TPU or GPU nodes and exactly the permissions that the docs list."""

import re
import sys
import uuid

import yaml

from tests.support.cloud.control_plane import ROOT
from tests.support.cloud.kubelet import Kubelet
from tests.support.commands import wait_for

_GROUPS = {"jobs": "apis/batch/v1", "roles": "apis/rbac.authorization.k8s.io/v1"}
_GROUPS["rolebindings"] = _GROUPS["roles"]


def documented_role():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    return next(each for each in map(yaml.safe_load, blocks) if each.get("kind") == "Role")


class TpuCluster:
    def __init__(self, plane, folder, cloud):
        self.plane, self.namespace, self._nodes = plane, f"team-{uuid.uuid4().hex[:6]}", []
        plane.ask("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        self.create("roles", role := documented_role())
        binding = {"roleRef": {"kind": "Role", "name": role["metadata"]["name"]}, "metadata": {"name": "headrace"}}
        self.create("rolebindings", binding | {"subjects": [{"kind": "User", "name": "headrace"}]})
        wait_for(lambda: self.items("serviceaccounts"), 120)
        self.kubeconfig = plane.write_kubeconfig(folder / "kubeconfig", "headrace", self.namespace)
        (folder / "bin/python3").symlink_to(sys._base_executable)  # as in a stock image, with none of our packages
        metadata = {"GCE_METADATA_HOST": f"127.0.0.1:{cloud.server_port}/machines/0"}
        self.kubelet = Kubelet(plane, self.namespace, folder / "pods", cloud.machine_environment | metadata)

    def path(self, kind):
        return f"/{_GROUPS.get(kind.partition('?')[0], 'api/v1')}/namespaces/{self.namespace}/{kind}"

    def create(self, kind, body):
        return self.plane.ask("POST", self.path(kind), body)

    def items(self, kind):
        return self.plane.ask("GET", self.path(kind))["items"]

    def add_slice(self, hosts=2, topology="2x2x2", accelerator="tpu-v5p-slice"):
        """A node pool with four chips a node, labelled and tainted as GKE does."""
        pool = f"pool-{uuid.uuid4().hex[:6]}"
        labels = {"gke-tpu-accelerator": accelerator, "gke-tpu-topology": topology, "gke-nodepool": pool}
        for host in range(hosts):
            self._add_node(
                f"{pool}-{host}", "google.com/tpu", 4, {f"cloud.google.com/{k}": v for k, v in labels.items()}
            )

    def add_gpu_node(self, gpus, product="NVIDIA-H100"):
        return self._add_node(
            f"gpu-{uuid.uuid4().hex[:6]}", "nvidia.com/gpu", gpus, {"nvidia.com/gpu.product": product}
        )

    def _add_node(self, name, resource, count, labels):
        room = {"cpu": "200", "memory": "400Gi", "ephemeral-storage": "90Gi", "pods": "10", resource: str(count)}
        node = {"metadata": {"name": name, "labels": labels}, "status": {"capacity": room, "allocatable": room}}
        self.plane.ask("POST", "/api/v1/nodes", node)
        taint = {"key": resource, "value": "present", "effect": "NoSchedule"}
        self.plane.ask("PATCH", path := f"/api/v1/nodes/{name}", {"spec": {"taints": [taint]}})
        self._nodes.append(path)
        return name

    def evict(self, container):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": container.name}}
        self.create(f"pods/{container.name}/eviction", eviction)

    def suspend(self, is_suspended):
        """As Kueue admits a job, and takes it back."""
        (job,) = self.items("jobs")
        self.plane.ask("PATCH", f"{self.path('jobs')}/{job['metadata']['name']}", {"spec": {"suspend": is_suspended}})

    def is_empty(self):
        objects = [each for kind in ("jobs", "pods", "services") for each in self.items(kind)]
        return not objects and not any(each.processes() for each in self.kubelet.containers)

    def stop(self):
        self.plane.ask("DELETE", self.path("jobs"), {"propagationPolicy": "Background"})
        self.kubelet.stop()
        for node in self._nodes:
            self.plane.ask("DELETE", node)
