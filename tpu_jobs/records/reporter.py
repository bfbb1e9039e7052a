"""A host's side of the job folder."""

import contextlib
import os
import signal
from typing import Any

from headrace import storage
from headrace.errors import TransientError
from headrace.storage.appending import GrowingFile
from tpu_jobs.records.clock import ChangeTimer
from tpu_jobs.records.job_folder import JobFolder
from tpu_jobs.records.spec import ExitRecord, Heartbeat

_TPU_LOG_BYTES = 1 << 20
_SECONDS_OF_A_HANG = 300


def _record_of_silent_exit(returncode: int) -> ExitRecord:
    if returncode == -signal.SIGTERM:
        return ExitRecord(kind="preempted", message="The job was told to stop.")
    if returncode == -signal.SIGKILL:
        return ExitRecord(kind="lost", message="The trainer was killed (SIGKILL), perhaps for lack of memory.")
    how = signal.Signals(-returncode).name if returncode < 0 else f"status {returncode}"
    return ExitRecord(kind="crashed", message=f"The trainer ended with {how}.")


def _tpu_logs() -> bytes:
    """The end of each of libtpu's own logs, which would go with the machine."""
    files = storage.list_folder(os.environ.get("TPU_LOG_DIR", "/tmp/tpu_logs")).files
    ends = ((file.name, storage.read_from(file.path, max(file.size - _TPU_LOG_BYTES, 0))) for file in files)
    return b"".join(f"\n==> {name}\n".encode() + end for name, end in ends)


class Reporter:
    def __init__(self, job: str, host: int, lease_seconds: float, has_tpu: bool) -> None:
        self._job, self._host, self._lease_seconds, self._has_tpu = JobFolder(job), host, lease_seconds, has_tpu
        self._log = GrowingFile(self._job.log(host))
        self._lease, self._was_quiet = ChangeTimer(), False

    def log(self, content: bytes) -> None:
        with contextlib.suppress(TransientError):  # the lines are kept, and go with the next upload
            self._log.append(content)

    def _keep_tpu_logs(self) -> None:
        if self._has_tpu and (content := _tpu_logs()):
            storage.write(self._job.tpu_log(self._host), content)

    def beat(self, heartbeat: Heartbeat) -> bool:
        """Whether somebody has asked the job to save and end."""
        with contextlib.suppress(TransientError):
            heartbeat.save(self._job.heartbeat(self._host))
            self._log.publish_if_due()
            is_quiet = heartbeat.quiet_seconds > _SECONDS_OF_A_HANG
            if is_quiet and not self._was_quiet:  # a hung job is ended from outside, with no last word
                self._keep_tpu_logs()
            self._was_quiet = is_quiet
            if self._job.is_stopped():
                return True
            self._lease.observe(storage.stat(self._job.lease))
        return False

    def is_abandoned(self) -> bool:
        return self._lease.seconds > self._lease_seconds

    def excuse_the_watcher(self) -> None:
        """After an outage, in which it could not renew its lease."""
        self._lease.restart()

    def finish(self, reported: dict[str, Any] | None, returncode: int) -> None:
        record = ExitRecord.model_validate(reported) if reported else _record_of_silent_exit(returncode)
        with contextlib.suppress(TransientError):
            self._log.close()
            if record.kind in ("crashed", "lost"):
                self._keep_tpu_logs()
        record.save(self._job.exit(self._host))
