"""A host's side of the job folder."""

import contextlib
import signal
import time
from typing import Any

from headrace import storage
from headrace.errors import TransientError
from headrace.storage.appending import GrowingFile
from tpu_jobs.records.clock import ChangeTimer
from tpu_jobs.records.job_folder import JobFolder
from tpu_jobs.records.spec import ExitRecord, Heartbeat


def _record_of_silent_exit(returncode: int) -> ExitRecord:
    if returncode == -signal.SIGTERM:
        return ExitRecord(kind="preempted", message="The job was told to stop.")
    if returncode == -signal.SIGKILL:
        return ExitRecord(kind="lost", message="The trainer was killed (SIGKILL), perhaps for lack of memory.")
    how = signal.Signals(-returncode).name if returncode < 0 else f"status {returncode}"
    return ExitRecord(kind="crashed", message=f"The trainer ended with {how}.")


class Reporter:
    def __init__(self, job: str, host: int, lease_seconds: float) -> None:
        self._job, self._host, self._lease_seconds = JobFolder(job), host, lease_seconds
        self._log = GrowingFile(self._job.log(host))
        self._lease, self._started_at = ChangeTimer(), time.monotonic()

    def log(self, content: bytes) -> None:
        with contextlib.suppress(TransientError):  # the lines are kept, and go with the next upload
            self._log.append(content)

    def beat(self, quiet_seconds: float, steps_done: int, steps_planned: int) -> bool:
        """Whether the job should save and end: somebody asked, or nobody has watched it for too long."""
        steps = {"steps_done": steps_done, "steps_planned": steps_planned}
        heartbeat = Heartbeat(seconds=time.monotonic() - self._started_at, quiet_seconds=quiet_seconds, **steps)
        with contextlib.suppress(TransientError):
            heartbeat.save(self._job.heartbeat(self._host))
            self._log.publish_if_due()
            if self._job.is_stopped():
                return True
            self._lease.observe(storage.stat(self._job.lease))
        return self._lease.seconds > self._lease_seconds

    def finish(self, reported: dict[str, Any] | None, returncode: int) -> None:
        with contextlib.suppress(TransientError):
            self._log.close()
        record = ExitRecord.model_validate(reported) if reported else _record_of_silent_exit(returncode)
        record.save(self._job.exit(self._host))
