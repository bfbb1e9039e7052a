"""Slices as Jobs. Where Google's APIs have a zone, these have `context/namespace`."""

import functools
import time
from collections.abc import Iterator
from typing import Any

from configs.cloud import OWNER_LABEL
from tpu_jobs.launchers.cloud.failures import SliceStatus, classify
from tpu_jobs.launchers.cloud.slices import JOB_KEY, OWNER, LabelledSlice, SliceRequest
from tpu_jobs.launchers.kubernetes import manifests
from tpu_jobs.launchers.kubernetes.cluster import KUEUE_VERSIONS, Cluster, Refused

_SECONDS_FOR_THE_NODE = 600


def _said(*sources: dict[str, Any] | None) -> Iterator[str]:
    for source in sources:
        if source and source.get("reason"):
            message = " ".join(source.get("message", "").split())[-400:]
            yield f"{source['reason']}: {message}" if message else source["reason"]


def _conditions(status: dict[str, Any], **wanted: str) -> list[dict[str, Any]]:
    return [each for each in status.get("conditions", ()) if wanted.get(each["type"]) == each["status"]]


def _said_of_pod(pod: dict[str, Any]) -> Iterator[str]:
    status = pod["status"]
    yield from _said(status, *_conditions(status, DisruptionTarget="True", PodScheduled="False"))
    for container in status.get("containerStatuses", ()):
        yield from _said(container["state"].get("terminated"), container["state"].get("waiting"))


class KubernetesJobs:
    def __init__(self) -> None:
        self._cluster = functools.cache(Cluster)
        self._retried_since: dict[str, float] = {}

    def requests(self, wanted: SliceRequest) -> list[dict[str, Any]]:
        bodies = manifests.job(wanted), manifests.service(wanted, "(the Job's)")
        return [{"type": body["kind"], "body": body} for body in bodies]

    def create(self, wanted: SliceRequest) -> SliceStatus:
        cluster = self._cluster(wanted.zone)
        # The Job first: the service needs an owner, or it would stay behind if this process died.
        if job := cluster.create("jobs", manifests.job(wanted)):
            cluster.create("services", manifests.service(wanted, job["metadata"]["uid"]))
        return SliceStatus("waiting", "requested")

    def _pods(self, name: str, zone: str) -> list[Any]:
        return self._cluster(zone).items("pods", labelSelector=f"{manifests.SLICE_LABEL}={name}")

    def _without_all_its_pods(self, wanted: SliceRequest) -> SliceStatus:
        about = f"involvedObject.name={wanted.name},reason=FailedCreate"
        events = self._cluster(wanted.zone).items("events", fieldSelector=about)
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return (
            classify("pod_creation", latest["message"]) if latest else SliceStatus("waiting", "its pods are being made")
        )

    def _in_the_queue(self, zone: str, job_uid: str) -> SliceStatus:
        """Kueue says why on a Workload that it makes for the Job."""
        cluster = self._cluster(zone)
        selector = f"kueue.x-k8s.io/job-uid={job_uid}"
        paths = (cluster.path("workloads", group=group) for group in KUEUE_VERSIONS)
        try:
            found = next(filter(None, (cluster.find("GET", path, labelSelector=selector) for path in paths)), None)
        except Refused:
            return SliceStatus("waiting", "it is queued, and you may not list workloads to see why")
        if not found:
            return SliceStatus("waiting", "it is queued, and the cluster seems to have no Kueue")
        statuses = (each.get("status", {}) for each in found["items"])
        unmet = [each for status in statuses for each in _conditions(status, QuotaReserved="False", Admitted="False")]
        return classify("workload", *_said(*unmet))

    def status(self, wanted: SliceRequest) -> SliceStatus:
        cluster = self._cluster(wanted.zone)
        # The pods first: a Job that is read later knows what has become of one that is missing.
        pods = self._pods(wanted.name, wanted.zone)
        job = cluster.find("GET", cluster.path("jobs", wanted.name))
        if not job or job["metadata"].get("deletionTimestamp") or _conditions(job["status"], Complete="True"):
            return SliceStatus("absent")
        if job["spec"].get("suspend"):
            if pods or wanted.job.hosts_have_reported():
                return SliceStatus("preempted", "Kueue suspended it")
            return self._in_the_queue(wanted.zone, job["metadata"]["uid"])
        failure = _conditions(job["status"], FailureTarget="True", Failed="True")
        seen = classify("pod", *_said(*failure), *(words for pod in pods for words in _said_of_pod(pod)))
        if seen.state == "node_retries":
            seconds = time.monotonic() - self._retried_since.setdefault(wanted.name, time.monotonic())
            return seen._replace(state="failed" if seconds > _SECONDS_FOR_THE_NODE else "starting")
        if seen.state not in ("waiting", "starting"):
            return seen
        if failure or any(pod["status"]["phase"] == "Failed" for pod in pods):
            return SliceStatus("lost", "a pod failed")
        started = sum(pod["status"]["phase"] in ("Running", "Succeeded") for pod in pods)
        if started >= wanted.tpu.hosts:
            return SliceStatus("running")
        if len(pods) < wanted.tpu.hosts:
            seen = self._without_all_its_pods(wanted)
        # Part of a slice is paid for too, so it may not wait for as long as a request that has nothing.
        return seen._replace(state="starting") if started and seen.state == "waiting" else seen

    def delete(self, name: str, zone: str) -> bool:
        cluster = self._cluster(zone)
        # In the foreground the Job stays until its pods have gone, so a sweep still finds what is left.
        job = cluster.find("DELETE", cluster.path("jobs", name), {"propagationPolicy": "Foreground"})
        service = cluster.find("DELETE", cluster.path("services", name))
        return not job and not service and not self._pods(name, zone)

    def list_slices(self, zone: str) -> list[LabelledSlice]:
        jobs = (each["metadata"] for each in self._cluster(zone).items("jobs", labelSelector=f"{OWNER_LABEL}={OWNER}"))
        return [
            LabelledSlice(each["name"], zone, path)
            for each in jobs
            if (path := each.get("annotations", {}).get(JOB_KEY))
        ]
