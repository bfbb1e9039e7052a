"""Runs a job in a Kubernetes cluster. Waiting, losing and releasing a slice go as they do with Google's own APIs."""

import functools
import math
from collections.abc import Iterator

from headrace import storage
from headrace.errors import HeadraceError, SettingsError
from tpu_jobs.launchers.cloud.launcher import CloudLauncher
from tpu_jobs.launchers.cloud.slices import Provisioner, SliceRequest
from tpu_jobs.launchers.interface import Check, DryRun, checked
from tpu_jobs.launchers.kubernetes import manifests
from tpu_jobs.launchers.kubernetes.cluster import KUEUE_VERSIONS, Cluster, Refused, place_of
from tpu_jobs.launchers.kubernetes.jobs import KubernetesJobs

_SECONDS_FOR_THE_OTHER_NODES = 900  # enough for an autoscaler
_NEEDED = {
    ("batch", "jobs"): ("create", "get", "list", "delete"),
    ("", "services"): ("create", "get", "delete"),
    ("", "pods"): ("list",),
    ("", "events"): ("list",),
}


def _require_permissions(cluster: Cluster) -> None:
    def is_allowed(group: str, resource: str, verb: str) -> bool:
        asked = {"namespace": cluster.namespace, "group": group, "resource": resource, "verb": verb}
        review = {"spec": {"resourceAttributes": asked}}
        answer = cluster.ask("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(answer["status"]["allowed"])

    needed = ((*kind, verb) for kind, verbs in _NEEDED.items() for verb in verbs)
    if missing := [f"{verb} {kind}" for group, kind, verb in needed if not is_allowed(group, kind, verb)]:
        raise HeadraceError(f"In the namespace {cluster.namespace}, you may not {', '.join(missing)}.")


def _exists(cluster: Cluster, name: str, kind: str, which: str, fix: str, *groups: str) -> Check:
    """A run itself needs no right to read these."""
    try:
        found = any(cluster.find("GET", cluster.path(kind, which, group)) for group in groups or [""])
    except Refused:
        return Check(name, None, f"It could not be checked, since you may not read {kind}.")
    return (
        Check(name, True) if found else Check(name, False, f"{cluster.namespace} has no {which} among its {kind}.", fix)
    )


def _nodes(cluster: Cluster, wanted: SliceRequest) -> Check:
    name = f"nodes for {wanted.tpu.name}"
    selector = ",".join(f"{key}={value}" for key, value in manifests.node_labels(wanted).items())
    try:
        nodes = cluster.ask("GET", "/api/v1/nodes", labelSelector=selector)["items"]
    except Refused:
        return Check(name, None, "It could not be checked, since you may not list nodes.")
    chips = wanted.tpu.chips_per_host
    sizes = [int(node["status"].get("allocatable", {}).get(manifests.resource_of(wanted), 0)) for node in nodes]
    found = sum(size // chips for size in sizes) if wanted.tpu.has_gpus else sizes.count(chips)
    other_size = max((size for size in sizes if size < chips or (size > chips and not wanted.tpu.has_gpus)), default=0)
    if found >= wanted.tpu.hosts:
        return Check(name, True)
    fix = "Unless the cluster adds them on demand, create such a node pool."
    if other_size:
        fix = f"Set chips_per_host={other_size} to use the nodes that have {other_size} chips."
    offer = f"{chips} chips and {selector}" if selector else f"{chips} of {manifests.resource_of(wanted)}"
    return Check(name, None, f"{found} of the {wanted.tpu.hosts} needed have {offer}.", fix)


def _diagnose(wanted: SliceRequest) -> Iterator[Check]:
    """Asks a cluster whether it would run a job, without creating anything."""
    cluster = Cluster(wanted.zone)
    account = wanted.options.service_account or "default"
    reached = checked("the cluster answers", lambda: cluster.ask("GET", "/apis"))
    yield reached
    if not reached.ok:
        return
    yield checked(
        "permissions", lambda: _require_permissions(cluster), "Have the Role in docs/kubernetes.md bound to you."
    )
    yield checked("the cluster accepts the Job", lambda: cluster.rehearse("jobs", manifests.job(wanted)))
    fix = f"kubectl create serviceaccount {account} --namespace {cluster.namespace}"
    yield _exists(cluster, "the pods' service account", "serviceaccounts", account, fix)
    if secret := wanted.options.host_secret:
        yield _exists(cluster, "host_secret", "secrets", secret, "Create it, as docs/buckets.md shows.")
    if queue := wanted.options.queue:
        fix = f"Set queue to one of `kubectl get localqueues --namespace {cluster.namespace}`, or leave it unset."
        yield _exists(cluster, "the queue", "localqueues", queue, fix, *KUEUE_VERSIONS)
    yield _nodes(cluster, wanted)
    unknown = "Only a pod tells whether the namespace admits it, its image can be pulled and it can use the bucket."
    yield Check("the pods", None, unknown)


class KubernetesLauncher(CloudLauncher):
    needed_settings = ("accelerator_type",)
    place_settings = ()
    reaches = storage.OBJECT_STORES
    _advice_without_capacity = "Check the cluster's nodes with `headrace doctor`, or run again later."

    @functools.cached_property
    def provisioner(self) -> Provisioner:
        return KubernetesJobs()

    def zones(self) -> tuple[str, ...]:
        return (place_of(self._options),)

    def _seconds_to_start(self) -> float:
        """GPU pods are scheduled one by one, and those that have a node hold cards that others could use."""
        if not self.slice.has_gpus:
            return super()._seconds_to_start()
        return min(_SECONDS_FOR_THE_OTHER_NODES, self._options.capacity_wait_seconds)

    def _pods_act_as_a_google_account(self) -> bool:
        cluster = Cluster(self.zones()[0])
        name = self._options.service_account or "default"
        try:
            account = cluster.ask("GET", cluster.path("serviceaccounts", name))
        except Refused:
            return False
        return "iam.gke.io/gcp-service-account" in account["metadata"].get("annotations", {})

    def _is_on_gke(self) -> bool:
        """Elsewhere, pods have a key in place of Workload Identity."""
        return not self.slice.has_gpus or "gke" in Cluster(self.zones()[0]).ask("GET", "/version")["gitVersion"]

    def check_bucket(self, bucket: str) -> None:
        if storage.refuses_workload_identity(bucket) and self._is_on_gke() and not self._pods_act_as_a_google_account():
            raise SettingsError(
                f"{bucket} has no uniform bucket-level access, so it refuses a pod's Workload Identity. "
                f"Run `gcloud storage buckets update {bucket} --uniform-bucket-level-access`, or link the pods' "
                "ServiceAccount to a Google one and have the Role in docs/kubernetes.md, which may read that link."
            )

    def disk_gb(self) -> float:
        """Autopilot turns a pod's request, or a default of its own, into a limit."""
        from kubernetes.utils import parse_quantity

        wanted = self.first_request(self.zones()[0])
        job = Cluster(wanted.zone).rehearse("jobs", manifests.job(wanted))
        host = next(each for each in job["spec"]["template"]["spec"]["containers"] if each["name"] == "host")
        limit = host["resources"]["limits"].get("ephemeral-storage")
        return float(parse_quantity(limit)) / (1 << 30) if limit else math.inf

    def diagnose(self) -> list[Check]:
        known = checked("a cluster is known", lambda: Cluster(self.zones()[0]))
        return [known, *_diagnose(self.first_request(self.zones()[0]))] if known.ok else [known]

    def dry_run(self) -> DryRun:
        context = self._options.kube_context or "the current context"
        namespace = self._options.namespace
        wanted = self.first_request(namespace or "default")
        destination = f"{namespace} in {context}" if namespace else context
        scripts = {"startup": manifests.pod_script(), "bootstrap": storage.bootstrap_program()}
        return DryRun(destination, self.provisioner.requests(wanted), scripts)
