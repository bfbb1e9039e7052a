"""The settings of a job's machines on Google Cloud, in a Kubernetes cluster or under Slurm."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from headrace.schema import Added, Options, Role

OWNER_LABEL = "managed-by"

_ResourceName = Annotated[str, Field(pattern=r"^[\w./:@-]*$")]
_KubernetesName = Annotated[str, Field(pattern=r"^([a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?)?$")]
_SET_BY_HEADRACE = re.compile(
    r"-[JNnaWDMHoe]|--(job-name|nodes|ntasks[\w-]*|array|wait|requeue|chdir|clusters|hold|output|error|export|wrap"
    r"|test-only)(=|$)"
)


def _as_typed(value: object) -> str:
    """YAML has made something of `true`, or of nothing."""
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


class CloudOptions(Options):
    """The machines, for every launcher but `local`."""

    project: Annotated[str, Role.EXECUTION | Role.PLACEMENT] = Field(default="", pattern=r"^[a-z0-9.:-]*$")
    """The Google Cloud project's id."""
    zones: Annotated[tuple[str, ...], Role.EXECUTION | Role.PLACEMENT] = ()
    """Tried in turn until one gives a slice. On Kubernetes the cluster decides."""
    provisioning_model: Annotated[Literal["on_demand", "spot", "reserved", "flex_start"], Role.EXECUTION] = "on_demand"
    """How the slice is paid for. `flex_start` waits for a discounted slice that lasts up to seven days."""
    reservation: Annotated[_ResourceName, Role.EXECUTION] = ""
    """The reservation's name. Compute Engine and Kubernetes need it for `reserved`."""
    network: Annotated[_ResourceName, Role.EXECUTION] = "default"
    """A VPC network's name, or its path in a shared VPC."""
    subnetwork: Annotated[_ResourceName, Role.EXECUTION] = ""
    """A subnetwork's name or path. Unset: the one named `default`, or on Compute Engine an auto network's own."""
    external_ips: Annotated[bool, Role.EXECUTION] = True
    """Without them, the hosts need Cloud NAT to install the job."""
    service_account: Annotated[_ResourceName, Role.EXECUTION] = ""
    """The account that the hosts run as: its address, or on Kubernetes its name. Unset: the default one."""
    host_secret: Annotated[_ResourceName, Role.EXECUTION, Added("")] = ""
    """A secret of Secret Manager or Kubernetes with variables for the hosts, such as [keys for S3](buckets.md)."""
    labels: Annotated[tuple[str, ...], Role.EXECUTION] = ()
    """Each as `key=value`."""
    runtime_version: Annotated[_ResourceName, Role.EXECUTION] = ""
    """The TPU runtime, or for Compute Engine an image's path. Unset: the one for the TPU's generation."""
    kube_context: Annotated[str, Role.EXECUTION | Role.PLACEMENT, Added("")] = ""
    """The cluster, as a context of your kubeconfig. Unset: the current one, or the cluster that the flow runs in."""
    namespace: Annotated[_KubernetesName, Role.EXECUTION | Role.PLACEMENT, Added("")] = ""
    """The Kubernetes namespace of the job. Unset: the context's."""
    queue: Annotated[_KubernetesName, Role.EXECUTION, Added("")] = ""
    """A Kueue LocalQueue in that namespace, in which the job waits for its turn."""
    image: Annotated[_ResourceName, Role.EXECUTION, Added("")] = ""
    """The pods' image, which needs `python3` with pip. Unset: the stock image of the flow's Python version."""
    node_selector: Annotated[tuple[str, ...], Role.EXECUTION, Added(())] = ()
    """Labels that the pods' nodes must have, each as `key=value`, such as one that names their kind of GPU."""
    pod_resources: Annotated[tuple[str, ...], Role.EXECUTION, Added(())] = ()
    """What each pod asks for beside its chips, such as `cpu=32,memory=256Gi`."""
    runtime_class: Annotated[_KubernetesName, Role.EXECUTION, Added("")] = ""
    """The pods' RuntimeClass: `nvidia` where that is not the cluster's default runtime, as in k3s."""
    partition: Annotated[str, Role.EXECUTION | Role.PLACEMENT, Added("")] = Field(default="", pattern=r"^[\w.,-]*$")
    """Slurm's partition. Unset: the default one."""
    slurm_options: Annotated[str, Role.EXECUTION, Added("")] = ""
    """More options for `sbatch`, as you would type them, such as `--account=ml --constraint=h100`."""
    chips_per_host: Annotated[int | None, Role.EXECUTION | Role.COMPILED | Role.PLACEMENT, Added(None)] = Field(
        default=None, gt=0
    )
    """The GPUs of each node, by default up to 8; or 4 where the eight chips of a v5e or v6e are on two machines."""
    disk_gb: Annotated[int | None, Role.EXECUTION, Added(None)] = Field(default=None, gt=0)
    """Each host's disk; not for `queued_resource`. Unset: 100 on Compute Engine, and none is asked of a cluster."""
    libtpu_flags: Annotated[str, Role.EXECUTION | Role.COMPILED, Added("none")] = ""
    """Flags for the TPU compiler, which add to and override those for the TPU's generation. `none` drops those."""
    zone_wait_seconds: Annotated[float, Role.EXECUTION] = Field(default=600, gt=0)
    """How long a request waits in one zone before the next is tried."""
    capacity_wait_seconds: Annotated[float, Role.EXECUTION] = Field(default=6 * 3600, gt=0)
    """How long an attempt waits in all zones together before the run fails."""
    max_chip_hours: Annotated[float | None, Role.EXECUTION] = Field(default=None, gt=0)
    """The run saves and stops once its attempts together have used so many. Unset: no limit."""
    max_slice_hours: Annotated[float, Role.EXECUTION] = Field(default=168, gt=0, le=2400)
    """After so long a slice saves and releases itself, and the run resumes on a new one."""
    unwatched_seconds: Annotated[float, Role.EXECUTION | Role.PLACEMENT] = Field(default=1800, gt=0)
    """How long a slice outlives its flow, so that a restarted one can attach. Then it saves and releases itself."""

    @pydantic.field_validator("zones")
    @classmethod
    def _are_zones(cls, zones: tuple[str, ...]) -> tuple[str, ...]:
        if wrong := next((zone for zone in zones if not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z][a-z0-9]*", zone)), None):
            raise ValueError(f"{wrong!r} is not a zone such as us-east5-a")
        return tuple(dict.fromkeys(filter(None, zones)))

    @pydantic.field_validator("libtpu_flags", mode="before")
    @classmethod
    def _are_flags(cls, flags: Any) -> Any:
        if not isinstance(flags, str | list | tuple):
            return flags
        text = flags if isinstance(flags, str) else " ".join(map(str, flags))
        words = [word.rstrip(",") for word in text.replace(",--", " --").split() if word != "\\"]
        if wrong := next((word for word in words if not word.startswith("--") and word != "none"), None):
            raise ValueError(f"{wrong!r} is not a flag such as --xla_tpu_scoped_vmem_limit_kib=65536")
        return " ".join(words)

    @pydantic.field_validator("slurm_options", "partition", mode="before")
    @classmethod
    def _accept_a_list(cls, words: Any, about: pydantic.ValidationInfo) -> Any:
        between = "," if about.field_name == "partition" else " "
        return between.join(map(str, words)) if isinstance(words, list | tuple) else words

    @pydantic.field_validator("slurm_options")
    @classmethod
    def _are_options(cls, options: str) -> str:
        words = shlex.split(options)
        if words and not words[0].startswith("-"):
            raise ValueError(f"{words[0]!r} is not an option such as --account=ml")
        if wrong := next((word for word in words if re.match(r"-p|--partition", word)), None):
            raise ValueError(f"give {wrong} as the setting partition, by which Headrace finds the nodes' limits")
        if wrong := next(filter(_SET_BY_HEADRACE.match, words), None):
            raise ValueError(f"Headrace sets {wrong} itself. For more nodes, set accelerator_type or hosts")
        if wrong := next((word for word in words if re.match(r"-G|--gpus", word)), None):
            raise ValueError(f"give the GPUs as accelerator_type or chips_per_host, and not as {wrong}")
        return options

    @pydantic.field_validator("node_selector", "pod_resources")
    @classmethod
    def _are_pairs(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        if wrong := next((label for label in labels if not re.fullmatch(r"[\w./-]+=[\w.-]*", label)), None):
            raise ValueError(f"{wrong!r} is not key=value")
        return labels

    @pydantic.field_validator("labels", "node_selector", "pod_resources", mode="before")
    @classmethod
    def _accept_a_mapping(cls, labels: Any) -> Any:
        return [f"{key}={_as_typed(value)}" for key, value in labels.items()] if isinstance(labels, dict) else labels

    @pydantic.field_validator("labels")
    @classmethod
    def _are_labels(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        for label in labels:
            if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", label):
                raise ValueError(f"{label!r} is not key=value in lower-case letters, digits, - and _")
            if label.startswith(f"{OWNER_LABEL}="):
                raise ValueError(f"{OWNER_LABEL} is the label by which Headrace finds its own slices")
        return labels

    @pydantic.model_validator(mode="after")
    def _check_reservation(self) -> Self:
        if self.reservation and self.provisioning_model != "reserved":
            raise ValueError("reservation is set, so set provisioning_model=reserved too")
        return self
