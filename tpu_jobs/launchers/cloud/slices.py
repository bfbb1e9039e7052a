"""What is asked of either API for one slice in one zone, and what it answers."""

import importlib.resources
import json
import os
import re
import time
import uuid
from typing import Any, NamedTuple, Protocol, Self

from configs.cloud import OWNER_LABEL, CloudOptions
from configs.run_config import RunConfig
from headrace import storage
from headrace.schema import Stored
from tpu_jobs.accelerators import Slice
from tpu_jobs.bundle import pinned
from tpu_jobs.launchers.cloud.failures import SliceStatus
from tpu_jobs.protocol.history import slice_seconds
from tpu_jobs.protocol.job_folder import JobFolder

OWNER = "headrace"
JOB_KEY = "headrace-job"
SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
SECONDS_TO_BOOT = 600
BOOT_DISK_GB = 100  # what the Cloud TPU API gives a host
_SECONDS_TO_SAVE = 120


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def is_ours(name: str) -> bool:
    return bool(re.fullmatch(rf"{OWNER}-[0-9a-f]{{12}}-\d+-[\w.]+", name))


def script(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(f"{name}.sh").read_text()


def secret_path(options: CloudOptions) -> str:
    """In Secret Manager."""
    name = options.host_secret
    return name if "/" in name else f"projects/{options.project}/secrets/{name}"


def grace_seconds(options: CloudOptions) -> float:
    """How long a machine waits, once its job has ended or been told to, before it releases itself."""
    return min(_SECONDS_TO_SAVE, options.unwatched_seconds)


class SliceRequest(NamedTuple):
    name: str
    zone: str
    job: JobFolder
    tpu: Slice
    options: CloudOptions
    deadline_seconds: int

    @property
    def labels(self) -> dict[str, str]:
        return dict(label.split("=") for label in self.options.labels) | {OWNER_LABEL: OWNER}

    def request_id(self, purpose: str) -> str:
        """The same for every repeat of a request, so that the service carries it out once."""
        return str(uuid.UUID(bytes=uuid.uuid5(uuid.NAMESPACE_URL, f"{self.name}/{purpose}").bytes, version=4))

    def for_hosts(self, defaults: dict[str, str]) -> dict[str, str]:
        """What a host needs to find its job. `defaults` are variables that its image or secret may set otherwise.
        A `JAX_PLATFORMS` there makes a device that does not start an error, where JAX would fall back to the CPU."""
        return {
            JOB_KEY: self.job.path,
            "headrace-hosts": str(self.tpu.hosts),
            "headrace-unwatched-seconds": f"{self.options.unwatched_seconds:f}",
            "headrace-bootstrap": storage.bootstrap_program(),
            "headrace-client": pinned(storage.backend_of(self.job.path).bootstrap_package),
            "headrace-defaults": json.dumps(storage.public_variables() | defaults),
        }

    def metadata(self, release_url: str, secrets_endpoint: str) -> dict[str, str]:
        secret = f"{secrets_endpoint}/v1/{secret_path(self.options)}/versions/latest:access"
        return self.for_hosts({}) | {
            "headrace-secret-url": secret if self.options.host_secret else "none",
            "startup-script": script("startup"),
            "shutdown-script": script("shutdown"),
            "headrace-release-url": release_url,
            "headrace-deadline-seconds": str(self.deadline_seconds),
            "headrace-grace-seconds": f"{grace_seconds(self.options):f}",
        }


class LabelledSlice(NamedTuple):
    """A slice that carries Headrace's label."""

    name: str
    zone: str
    job: str  # empty if the service does not say
    stray: bool = False  # this and its reason are the sweep's verdict
    reason: str = ""


class Provisioner(Protocol):
    def requests(self, wanted: SliceRequest) -> list[dict[str, Any]]:
        """What `create` sends, each as its `type` and `body`. Contacts nothing."""

    def create(self, wanted: SliceRequest) -> SliceStatus:
        """Safe to call again for the same request."""

    def status(self, wanted: SliceRequest) -> SliceStatus: ...

    def delete(self, name: str, zone: str) -> bool:
        """Asks for the slice and all its parts to be deleted. True once nothing is left."""

    def list_slices(self, zone: str) -> list[LabelledSlice]: ...


class Launch(Stored):
    """`launch.json` of a cloud job. It is written before each request, so whoever comes later knows what may exist."""

    token: str
    zones: tuple[str, ...]
    deadline_seconds: int
    submitted_at: float
    turn: int = 0
    """Counts the requests, which go round the zones."""
    due_at: float
    """When this turn's request is, or was, to be sent."""
    requested: bool = False
    withdrawing: bool = False
    refusals: dict[str, tuple[str, str]] = {}
    """Each zone's last: its kind and its words."""
    starting_since: float | None = None
    running_since: float | None = None
    held_until: float | None = None
    """When the slice was last seen running."""

    @classmethod
    def first(cls, config: RunConfig, zones: tuple[str, ...], chips: int, chip_hours_used: float) -> Self:
        now = time.time()
        seconds = slice_seconds(config, chips, chip_hours_used)
        token = os.urandom(6).hex()
        return cls(token=token, zones=zones, deadline_seconds=seconds, submitted_at=now, due_at=now)

    @property
    def zone(self) -> str:
        return self.zones[self.turn % len(self.zones)]

    @property
    def name(self) -> str:
        return f"{OWNER}-{self.token}-{self.turn}-{re.split('[-/]', self.zone)[-1][:16]}"

    def next_turn(self, round_pause_seconds: float) -> Self:
        turn = self.turn + 1
        due_at = time.time() + (0 if turn % len(self.zones) else round_pause_seconds)
        return self.replace(turn=turn, due_at=due_at, requested=False, withdrawing=False, starting_since=None)

    def slice_request(self, config: RunConfig, job: JobFolder, devices: Slice) -> SliceRequest:
        return SliceRequest(self.name, self.zone, job, devices, config.cloud, self.deadline_seconds)
