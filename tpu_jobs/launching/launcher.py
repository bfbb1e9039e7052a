"""What the watcher needs from any way of running a job."""

from typing import Literal, NamedTuple, Protocol

from tpu_jobs.launching.job_folder import JobFolder
from tpu_jobs.spec import ExitRecord


class Status(NamedTuple):
    state: Literal["waiting", "running", "unknown", "ended"]
    detail: str = ""
    ending: ExitRecord | None = None  # why it ended, for when the hosts could not say


class Usage(NamedTuple):
    """What an attempt held, as far as its launcher saw."""

    place: str = "local"
    seconds: float = 0.0
    chips: int = 0  # that are paid for by the hour


class Launcher(Protocol):
    hosts: int

    def submit(self, job: JobFolder) -> None:
        """Starts the job, unless this attempt is already started."""

    def poll(self, job: JobFolder, fresh: bool = False) -> Status:
        """Starts nothing, unless this launcher has submitted the job. Unless `fresh`, it may be seconds old."""

    def release(self, job: JobFolder) -> Usage:
        """Ends whatever still runs and gives the machines back. Safe to call again."""


def never_reported(job: JobFolder) -> ExitRecord:
    """Another slice would fare no better."""
    return ExitRecord(
        kind="failed",
        message=f"The slice ran, but its hosts never wrote to {job.path}. Check that their service account may read "
        "and write there, and that their network reaches Cloud Storage.",
    )
