"""What a cluster is asked for: an Indexed Job with a pod for each host, and a headless service that names them."""

import importlib.resources
import math
import sys
from typing import Any

from headrace.errors import SettingsError
from tpu_jobs.launchers.cloud.slices import JOB_KEY, SECONDS_TO_BOOT, SliceRequest, grace_seconds

SLICE_LABEL = "headrace-slice"
_NODE_POOL, _SPOT = "cloud.google.com/gke-nodepool", "cloud.google.com/gke-spot"
_SECONDS_KEPT_AFTER_THE_END = 600  # for a flow that comes back to read why it ended
_SECRET_FOLDER = "/var/run/headrace"


def pod_script() -> str:
    return importlib.resources.files(__package__).joinpath("pod.py").read_text()


def _pairs(words: tuple[str, ...]) -> dict[str, str]:
    return dict(word.split("=") for word in words)


def resource_of(wanted: SliceRequest) -> str:
    return "nvidia.com/gpu" if wanted.tpu.has_gpus else "google.com/tpu"


def node_labels(wanted: SliceRequest) -> dict[str, str]:
    options = wanted.options
    if options.provisioning_model == "reserved" and not options.reservation:
        raise SettingsError("provisioning_model=reserved on Kubernetes needs the name as `reservation`.")
    payment = {
        "on_demand": {},
        "spot": {_SPOT: "true"},
        "flex_start": {"cloud.google.com/gke-flex-start": "true"},
        "reserved": {"cloud.google.com/reservation-name": options.reservation},
    }
    chosen = payment[options.provisioning_model] | _pairs(options.node_selector)
    if wanted.tpu.has_gpus:  # clusters have no common label for the kind of card
        return chosen
    return chosen | {
        "cloud.google.com/gke-tpu-accelerator": wanted.tpu.generation.gke_name,
        "cloud.google.com/gke-tpu-topology": wanted.tpu.topology,
    }


def _secret(wanted: SliceRequest) -> tuple[str, bool]:
    """Its name, and whether the namespace may lack it."""
    return wanted.options.host_secret or "headrace", not wanted.options.host_secret


def _volumes(wanted: SliceRequest) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each with its folder. NCCL needs far more shared memory than a container's 64 MB."""
    name, _ = _secret(wanted)  # if it is missing, `envFrom` says so, and a volume would only wait
    secret = {"credentials": (_SECRET_FOLDER, {"secret": {"secretName": name, "optional": True}})}
    return secret | ({"shared-memory": ("/dev/shm", {"emptyDir": {"medium": "Memory"}})} if wanted.tpu.has_gpus else {})


def _container(wanted: SliceRequest) -> dict[str, Any]:
    for_gpus = {"JAX_PLATFORMS": "cuda,cpu", "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}  # GKE has the driver there
    given = wanted.for_hosts(for_gpus if wanted.tpu.has_gpus else {"JAX_PLATFORMS": "tpu,cpu"})
    secret, is_optional = _secret(wanted)
    if wanted.tpu.has_gpus:  # what CUDA's own images say, so that the runtime mounts the driver
        given["NVIDIA_DRIVER_CAPABILITIES"] = "compute,utility"
    # Kubernetes would take `$(...)` in a run's name for a variable.
    variables: list[dict[str, Any]] = [
        {"name": key.upper().replace("-", "_"), "value": value.replace("$", "$$")} for key, value in given.items()
    ]
    variables.append({"name": "HEADRACE_ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
    resources = _pairs(wanted.options.pod_resources) | {resource_of(wanted): str(wanted.tpu.chips_per_host)}
    # Kueue admits nothing that asks for a resource which its queue does not cover, and few TPU queues cover disk.
    disk = {"ephemeral-storage": f"{wanted.options.disk_gb}Gi"} if wanted.options.disk_gb else {}
    return {
        "name": "host",
        "image": wanted.options.image or f"python:{sys.version_info.major}.{sys.version_info.minor}-slim",
        "command": ["python3", "-c", pod_script()],
        "env": variables,
        "envFrom": [{"secretRef": {"name": secret, "optional": is_optional}}],
        "volumeMounts": [{"name": name, "mountPath": folder} for name, (folder, _) in _volumes(wanted).items()],
        "resources": {"requests": resources | disk, "limits": resources},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _has_affinity(wanted: SliceRequest) -> bool:
    return wanted.tpu.hosts > 1 and not wanted.tpu.has_gpus


def _on_one_slice(name: str) -> dict[str, Any]:
    """A node pool is one slice. Without this, two jobs could each take half of two pools, and neither would run."""

    def pools_with(*expressions: dict[str, Any]) -> dict[str, Any]:
        term = {"labelSelector": {"matchExpressions": [*expressions]}, "topologyKey": _NODE_POOL}
        return {"requiredDuringSchedulingIgnoredDuringExecution": [term]}

    own, any_job = {"key": SLICE_LABEL, "values": [name]}, {"key": SLICE_LABEL, "operator": "Exists"}
    return {
        "podAffinity": pools_with(own | {"operator": "In"}),
        "podAntiAffinity": pools_with(any_job, own | {"operator": "NotIn"}),
    }


def _pod(wanted: SliceRequest) -> dict[str, Any]:
    account, selector = wanted.options.service_account, node_labels(wanted)
    if "@" in account:
        raise SettingsError(f"service_account={account}: on Kubernetes, name a ServiceAccount of the namespace.")
    # Nodes that are set aside for some work usually have a taint and a label of one name.
    tolerated = [resource_of(wanted), _SPOT, *_pairs(wanted.options.node_selector)]
    pod = {
        "restartPolicy": "Never",
        "subdomain": wanted.name,
        "nodeSelector": selector,
        "tolerations": [{"key": key, "operator": "Exists"} for key in tolerated],
        "serviceAccountName": account or "default",
        "automountServiceAccountToken": False,
        "activeDeadlineSeconds": wanted.deadline_seconds,
        "terminationGracePeriodSeconds": math.ceil(grace_seconds(wanted.options)),
        "containers": [_container(wanted)],
        "volumes": [{"name": name} | source for name, (_, source) in _volumes(wanted).items()],
    }
    pod |= {"runtimeClassName": wanted.options.runtime_class} if wanted.options.runtime_class else {}
    return pod | ({"affinity": _on_one_slice(wanted.name)} if _has_affinity(wanted) else {})


def job(wanted: SliceRequest) -> dict[str, Any]:
    options, labels = wanted.options, wanted.labels | {SLICE_LABEL: wanted.name}
    queue = {"kueue.x-k8s.io/queue-name": options.queue} if options.queue else {}
    # The Job's condition then still tells of an eviction when the pod is long gone.
    eviction = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    # The autoscaler must not take a running job's node. Autopilot refuses this beside spot nodes, or a pod's affinity.
    kept = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    annotations = {} if options.provisioning_model == "spot" or _has_affinity(wanted) else kept
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": wanted.name, "labels": labels | queue, "annotations": {JOB_KEY: wanted.job.path}},
        "spec": {
            "completionMode": "Indexed",
            "completions": wanted.tpu.hosts,
            "parallelism": wanted.tpu.hosts,
            "backoffLimit": 0,  # one host cannot rejoin a running job; the watcher replaces the whole slice
            "podFailurePolicy": {"rules": [eviction]},
            "suspend": bool(options.queue),  # until Kueue admits it
            # It counts the wait for nodes too. A pod's own deadline counts from its start.
            "activeDeadlineSeconds": math.ceil(options.capacity_wait_seconds)
            + SECONDS_TO_BOOT
            + wanted.deadline_seconds,
            "ttlSecondsAfterFinished": _SECONDS_KEPT_AFTER_THE_END,
            "template": {"metadata": {"labels": labels, "annotations": annotations}, "spec": _pod(wanted)},
        },
    }


def service(wanted: SliceRequest, job_uid: str) -> dict[str, Any]:
    """GKE tells libtpu its peers by these names. The Job owns it, so it goes with the Job."""
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": wanted.name, "uid": job_uid}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": wanted.name, "labels": wanted.labels, "ownerReferences": [owner]},
        "spec": {"clusterIP": "None", "selector": {SLICE_LABEL: wanted.name}, "publishNotReadyAddresses": True},
    }
