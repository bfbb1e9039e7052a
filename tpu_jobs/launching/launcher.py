"""What the watcher needs from any way of running a job."""

from typing import Literal, NamedTuple, Protocol

from configs.run_config import RunConfig
from tpu_jobs.launching.job_folder import JobFolder
from tpu_jobs.spec import ExitRecord


class Status(NamedTuple):
    state: Literal["waiting", "running", "unknown", "ended"]
    detail: str = ""
    ending: ExitRecord | None = None  # why it ended, for when the hosts could not say


class Launcher(Protocol):
    hosts: int

    def submit(self, job: JobFolder) -> None:
        """Starts the job, unless this attempt is already started."""

    def poll(self, job: JobFolder) -> Status: ...

    def release(self, job: JobFolder) -> None:
        """Ends whatever still runs and gives the machines back. Safe to call again."""


def launcher_for(config: RunConfig) -> Launcher:
    from tpu_jobs.launching.local import LocalLauncher

    return LocalLauncher(config.compute.hosts)
