"""Supervises one host's trainer: keeps its log, heartbeat and exit record in the job's folder."""

import argparse
import contextlib
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from headrace import storage
from headrace.errors import TransientError
from headrace.storage.appending import GrowingFile
from tpu_jobs.protocol.job_folder import JOB_OUTAGE_TIMEOUT_SECONDS, SECONDS_OF_AN_OUTAGE, ChangeTimer, JobFolder
from tpu_jobs.protocol.spec import ExitRecord, Heartbeat

_BEAT_SECONDS = 1.0
_BUCKET_BEAT_SECONDS = 3.0
_SECONDS_TO_SAVE = 120
_SECONDS_OF_A_HANG = 300
_SECONDS_BETWEEN_HOSTS = 5  # another may reach its deadline first
_TPU_LOG_BYTES = 1 << 20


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


class Supervisor:
    def __init__(self, arguments: argparse.Namespace, trainer: "subprocess.Popen[bytes]", status: int) -> None:
        self._asked_at: float | None = None
        self._trainer, self._status = trainer, status
        self._started_at, self._started_by_wall_clock = time.monotonic(), time.time()
        signal.signal(signal.SIGTERM, lambda *_: self._ask_to_stop())
        storage.wait_out_outages(JOB_OUTAGE_TIMEOUT_SECONDS)
        self._job = JobFolder(arguments.job)
        self._host: int = arguments.host
        self._has_tpu = bool(arguments.address)
        self._log = GrowingFile(self._job.log(self._host))
        self._lease = ChangeTimer()
        self._lease_seconds: float = arguments.lease_seconds
        self._deadline: float = self._started_at + arguments.deadline_seconds
        self._beat_seconds = _BUCKET_BEAT_SECONDS if storage.has_latency(arguments.job) else _BEAT_SECONDS
        # What the trainer last said of each.
        self._messages: dict[str, Any] = {
            "steps_done": 0,
            "steps_planned": 0,
            "activity": "setup",
            "since": self._started_at,
        }
        self._spent: dict[str, float] = {}  # by activity, until the present one began
        self._progress = ChangeTimer()
        self._was_quiet = False

    def _ask_to_stop(self) -> None:
        self._asked_at = self._asked_at or time.monotonic()
        self._trainer.terminate()

    def _keep_tpu_logs(self) -> None:
        if self._has_tpu and (content := _tpu_logs()):
            storage.write(self._job.tpu_log(self._host), content)

    def _spent_until(self, now: float) -> dict[str, float]:
        activity = self._messages["activity"]
        return self._spent | {activity: self._spent.get(activity, 0) + now - self._messages["since"]}

    def _report(self) -> bool:
        """Whether somebody has asked the job to save and end."""
        heartbeat = Heartbeat(
            seconds=time.monotonic() - self._started_at,
            quiet_seconds=self._progress.seconds,
            steps_done=self._messages["steps_done"],
            steps_planned=self._messages["steps_planned"],
            started_at=self._started_by_wall_clock,
            spent=self._spent_until(time.monotonic()),
        )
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

    @contextlib.contextmanager
    def _excusing_an_outage(self) -> Iterator[None]:
        """While storage held this process up, it held up the trainer too, and the watcher could not renew its lease."""
        started = time.monotonic()
        yield
        if SECONDS_OF_AN_OUTAGE < time.monotonic() - started < JOB_OUTAGE_TIMEOUT_SECONDS:
            self._progress.restart()
            self._lease.restart()
            self._asked_at = self._asked_at and time.monotonic()

    def _beat(self) -> None:
        with self._excusing_an_outage():
            is_stopped = self._report()
        if is_stopped or self._lease.seconds > self._lease_seconds or time.monotonic() > self._deadline:
            self._ask_to_stop()
        if self._asked_at and time.monotonic() - self._asked_at > _SECONDS_TO_SAVE:
            self._trainer.kill()

    def _hear(self, message: dict[str, Any]) -> None:
        if "activity" in message:
            self._spent = self._spent_until(message["since"])
        self._messages |= message
        self._progress.restart()  # any message is progress

    def _relay(self) -> None:
        assert self._trainer.stdout is not None
        pipes = [self._trainer.stdout.fileno(), self._status]
        unfinished = b""
        beat_at = 0.0
        while pipes:
            for pipe in select.select(pipes, [], [], self._beat_seconds / 2)[0]:
                content = os.read(pipe, 1 << 16)
                if not content:
                    pipes.remove(pipe)
                elif pipe == self._status:
                    *lines, unfinished = (unfinished + content).split(b"\n")
                    for line in lines:
                        self._hear(json.loads(line))
                else:
                    # Lines that cannot be uploaded are kept, and go with the next upload.
                    with self._excusing_an_outage(), contextlib.suppress(TransientError):
                        self._log.append(content)
            if time.monotonic() - beat_at > self._beat_seconds:
                self._beat()
                beat_at = time.monotonic()

    def _finish(self, returncode: int) -> None:
        reported = self._messages.get("exit")
        record = ExitRecord.model_validate(reported) if reported else _record_of_silent_exit(returncode)
        if record.kind == "preempted" and time.monotonic() > self._deadline - _SECONDS_BETWEEN_HOSTS:
            record = record.replace(message="The job has reached its time limit.")
        with contextlib.suppress(TransientError):
            self._log.close()
            if record.kind in ("crashed", "lost"):
                self._keep_tpu_logs()
        record.save(self._job.exit(self._host))

    def run(self) -> None:
        try:
            self._relay()
            with contextlib.suppress(OSError):  # on a full disk, the exit record matters more
                self._report()
            self._finish(self._trainer.wait())
        finally:
            self._trainer.kill()
