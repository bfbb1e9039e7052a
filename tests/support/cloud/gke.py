"""What GKE adds to Kubernetes, after its documentation and its users' logs: Kueue, Autopilot and federated tokens."""

import contextlib
import json
from unittest import mock

from tests.support import bucket
from tests.support.cloud.service import TOKEN
from tests.support.commands import wait_for

_KUEUE = "kueue.x-k8s.io"
_ADMISSION = "/apis/admissionregistration.k8s.io"
_NEEDS_UNIFORM_ACCESS = (
    "The type of authentication token used for this request requires that Uniform Bucket Level Access be enabled."
)


def install_kueue(plane, version="v1beta2"):
    """Only its kind Workload. `act_as_kueue` does what its controller would."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": _KUEUE, "scope": "Namespaced", "names": {"kind": "Workload", "plural": "workloads"}}
    spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    plane.ask("POST", definitions, {"metadata": {"name": f"workloads.{_KUEUE}"}, "spec": spec})
    wait_for(lambda: "items" in plane.ask("GET", f"/apis/{_KUEUE}/{version}/workloads", gone_is_fine=True), 60)


def act_as_kueue(cluster, covered=("google.com/tpu",), has_quota=True):
    """Admits the Job, or notes why not on its Workload. The queues that xpk makes cover only the TPUs."""
    (job,) = cluster.items("jobs")
    resources = job["spec"]["template"]["spec"]["containers"][0]["resources"]
    if uncovered := sorted({*resources.get("requests", ()), *resources.get("limits", ())} - {*covered}):
        why = f"resource {uncovered[0]} unavailable in ClusterQueue"
    elif not has_quota:
        why = "insufficient unused quota for google.com/tpu in flavor 1xv5p-16, 8 more needed"
    else:
        return cluster.suspend(False)
    condition = {"type": "QuotaReserved", "status": "False", "reason": "Pending"}
    condition["message"] = f"couldn't assign flavors to pod set main: {why}"
    metadata = {"name": f"job-{job['metadata']['name']}-5c2f1", "labels": {f"{_KUEUE}/job-uid": job["metadata"]["uid"]}}
    workload = {"apiVersion": f"{_KUEUE}/v1beta2", "kind": "Workload", "metadata": metadata}
    path = f"/apis/{_KUEUE}/v1beta2/namespaces/{cluster.namespace}/workloads"
    return cluster.plane.ask("POST", path, workload | {"status": {"conditions": [condition]}})


_POD = "object.spec.template"
_IS_KEPT = f"{_POD}.metadata.?annotations['cluster-autoscaler.kubernetes.io/safe-to-evict'].orValue('') == 'false'"
_DISK = f"{_POD}.spec.containers[0].resources.requests[?'ephemeral-storage'].orValue('1Gi')"
_RESOURCES = "/spec/template/spec/containers/0/resources"
_PATCHES = ", ".join(
    f"JSONPatch{{op: 'add', path: '{_RESOURCES}/{kind}/ephemeral-storage', value: {_DISK}}}"
    for kind in ("requests", "limits")
)


def act_as_autopilot(cluster):
    """In this namespace, a Job that may not be evicted may have no affinity to other pods. A container's request for
    disk, by default 1 GiB, is its limit too. The API server itself applies both rules."""
    rule = {"apiGroups": ["batch"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["jobs"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": cluster.namespace}}
    shared = {"matchConstraints": {"resourceRules": [rule], "namespaceSelector": here}}
    refusal = "GKE Warden rejected the request because it violates one or more constraints."
    check = {"expression": f"!({_IS_KEPT} && has({_POD}.spec.affinity))", "message": refusal}
    change = {"patchType": "JSONPatch", "jsonPatch": {"expression": f"[{_PATCHES}]"}}
    metadata, bound = {"name": cluster.namespace}, {"policyName": cluster.namespace}
    for kind, policy, binding in [
        ("v1/validating", {"validations": [check]}, bound | {"validationActions": ["Deny"]}),
        ("v1beta1/mutating", {"mutations": [change], "reinvocationPolicy": "Never"}, bound),
    ]:
        cluster.plane.ask(
            "POST", f"{_ADMISSION}/{kind}admissionpolicies", {"metadata": metadata, "spec": shared | policy}
        )
        cluster.plane.ask(
            "POST", f"{_ADMISSION}/{kind}admissionpolicybindings", {"metadata": metadata, "spec": binding}
        )
    container = {"name": "c", "image": "i", "resources": {"requests": {"cpu": "1"}, "limits": {"cpu": "1"}}}
    probe = {"metadata": {"name": "probe"}, "spec": {"template": {"spec": {"restartPolicy": "Never"}}}}
    probe["spec"]["template"]["spec"]["containers"] = [container]
    wait_for(lambda: "ephemeral-storage" in json.dumps(cluster.create("jobs?dryRun=All", probe)["spec"]), 60, 0.2)


@contextlib.contextmanager
def uniform_access(enabled):
    """`gcloud` leaves it off, and the bucket then refuses the pods' token, which is a `principal://` one."""
    usual = bucket._Handler.answer

    def answer(handler, body):
        if not enabled and handler.headers.get("Authorization") == f"Bearer {TOKEN}":
            error = {"code": 412, "message": _NEEDS_UNIFORM_ACCESS}
            error["errors"] = [{"message": _NEEDS_UNIFORM_ACCESS, "domain": "global", "reason": "conditionNotMet"}]
            return 412, {}, json.dumps({"error": error}, indent=2).encode()
        status, headers, content = usual(handler, body)
        if handler.path.partition("?")[0].endswith("/b/bucket"):
            access = {"iamConfiguration": {"uniformBucketLevelAccess": {"enabled": enabled}}}
            content = json.dumps(json.loads(content) | access).encode()
        return status, headers, content

    with mock.patch.object(bucket._Handler, "answer", answer):
        yield
