"""Follows one attempt through its folder until it ends, whatever launched it, or until the run is stopped."""

import contextvars
import logging
import time
from collections.abc import Callable

from configs.groups import ComputeOptions
from headrace import storage
from tpu_jobs.launchers.interface import Launcher
from tpu_jobs.protocol.history import Outcome
from tpu_jobs.protocol.job_folder import ERROR_LINE, ChangeTimer, JobFolder, now, retry_through_outage
from tpu_jobs.protocol.spec import ExitKind, ExitRecord, Heartbeat, JobSpec

log = logging.getLogger(__name__)

OnProgress = Callable[[int, int], None]  # steps done, steps planned

_LONGEST_LOOK_SECONDS = 30  # of the time between two looks at the folder, no more counts as a host's silence
# When one host is lost or fails, the others fail or crash for lack of it. The first kind here is the likeliest cause.
_CAUSES_FIRST: tuple[ExitKind, ...] = ("data", "settings", "lost", "preempted", "failed", "transient", "crashed")
_MAY_BE_EFFECTS = ("failed", "transient", "crashed")
_CRASH_LOG_LINES = 25


class Stop(BaseException):
    """Like Ctrl-C, but nobody is about to kill the process, so the job has all the time that it needs to save."""


class Pause(Stop):
    """The run is meant to go on later."""


class Interruption:
    """For runs that are not in the main thread, where signals never arrive."""

    cause: BaseException | None = None


_NEVER = Interruption()
INTERRUPTED = contextvars.ContextVar("interrupted", default=_NEVER)


def raise_if_interrupted() -> None:
    cause = INTERRUPTED.get().cause
    if cause:
        raise type(cause)(*cause.args) if isinstance(cause, Stop) else KeyboardInterrupt


def is_about_to_be_killed() -> bool:
    """Whether a signal has followed a `Stop`."""
    cause = INTERRUPTED.get().cause
    return cause is not None and not isinstance(cause, Stop)


def _has_done_a_step(job: JobFolder, host: int) -> bool:
    heartbeat = Heartbeat.load_if_present(job.heartbeat(host))
    return bool(heartbeat and heartbeat.steps_done)


class Watcher:
    def __init__(self, job: JobFolder, launcher: Launcher, options: ComputeOptions, on_progress: OnProgress) -> None:
        self._job = job
        self._launcher = launcher
        self._on_progress = on_progress
        self._stall_seconds = options.stall_timeout_seconds
        self._silence_seconds = options.heartbeat_timeout_seconds
        self._interval = 1.0 if storage.has_latency(job.path) else 0.1
        self._seconds_for_the_cause = 20.0 if storage.has_latency(job.path) else 5.0
        self._exits: dict[int, ExitRecord] = {}
        self._heartbeats: dict[int, ChangeTimer] = {}
        self._log_offset = 0
        self._detail = ""
        self._looked_at = time.monotonic()
        self._first_failure_at: float | None = None
        self._last_heartbeat: Heartbeat | None = None

    def relay_log(self) -> None:
        lines, self._log_offset = self._job.log_from(0, self._log_offset)
        for line in lines:
            if not line.startswith(ERROR_LINE):  # the run itself ends with it
                log.info("%s", line)

    def _hung(self, files: dict[str, storage.File]) -> ExitRecord | None:
        for host in range(self._launcher.hosts):
            file = files.get(self._job.heartbeat(host))
            timer = self._heartbeats.setdefault(host, ChangeTimer())
            timer.observe(file)
            # Before its first heartbeat a host may still be installing.
            limit = min(self._silence_seconds, self._stall_seconds) if file else self._stall_seconds
            if host not in self._exits and timer.seconds > limit:
                if self._launcher.remote and not self._job.hosts_have_reported():
                    return self._launcher.never_reported(self._job)
                return ExitRecord(kind="lost", message=f"Host {host} has sent no heartbeat for {limit:g} seconds.")
        # The hosts step together, so the first one's progress is everyone's.
        heartbeat = Heartbeat.load(self._job.heartbeat(0)) if self._job.heartbeat(0) in files else None
        if heartbeat and heartbeat != self._last_heartbeat and heartbeat.steps_planned:
            self._on_progress(heartbeat.steps_done, heartbeat.steps_planned)
        self._last_heartbeat = heartbeat
        if heartbeat and heartbeat.quiet_seconds > self._stall_seconds:
            return ExitRecord(kind="lost", message=f"The job has made no progress for {self._stall_seconds:g} seconds.")
        return None

    def _silent_host(self, seconds: float) -> int | None:
        silent = {host for host, timer in self._heartbeats.items() if timer.seconds >= seconds}
        return min(silent - set(self._exits), default=None)

    def _with_log(self, host: int, record: ExitRecord) -> ExitRecord:
        if host > 0:
            last_lines = self._job.log_from(host, 0)[0][-_CRASH_LOG_LINES:]
            log.info("%s", "\n".join(f"host {host}: {line}" for line in last_lines))
        return record.replace(message=f"{record.message} Its log is {self._job.log(max(host, 0))}.")

    def _is_the_hardware(self, host: int, record: ExitRecord) -> bool:
        """Faults of links, power and memory come in many words. What tells them is that the same job has worked."""
        if not record.is_device_failure:
            return False
        own = JobSpec.load(self._job.spec).without_speedups()
        stepped = (each for each in (self._job, *self._job.earlier()) if _has_done_a_step(each, host))
        latest = next(stepped, None)
        return latest is not None and JobSpec.load(latest.spec).without_speedups() == own

    def _exit_record(self, ended: ExitRecord | None) -> ExitRecord | None:
        """`ended` is what the launcher or the heartbeats say, if they say that the job is over."""
        everyone = len(self._exits) == self._launcher.hosts
        failures = [(host, record) for host, record in self._exits.items() if record.kind != "completed"]
        if everyone and not failures:
            return self._exits[0]
        if ended and (not everyone or ended.kind == "preempted"):
            failures.insert(0, (-1, ended))
        if not failures:
            return None
        # A host that has lost another fails as a device does, so an error in our own code is the likelier cause.
        host, record = min(failures, key=lambda each: (_CAUSES_FIRST.index(each[1].kind), each[1].is_device_failure))
        if record.kind not in _MAY_BE_EFFECTS or host < 0:
            return record
        # At least one more look, which asks the launcher afresh.
        first_look = not self._first_failure_at
        self._first_failure_at = self._first_failure_at or now()
        waited = now() - self._first_failure_at
        if first_look or (not everyone and waited < self._seconds_for_the_cause):
            return None
        # On one machine, a full disk silences the other hosts too.
        silent = self._silent_host(waited / 2)
        if silent is not None and (self._launcher.remote or record.kind == "crashed"):
            return ExitRecord(kind="lost", message=f"Host {silent} has gone silent.")
        if record.kind != "crashed":
            return record
        return self._with_log(host, record.replace(kind="lost") if self._is_the_hardware(host, record) else record)

    def poll(self) -> ExitRecord | None:
        # The launcher first: a job that it calls ended has written all that it ever will.
        status = self._launcher.poll(self._job, fresh=bool(self._exits))
        files = {file.path: file for file in storage.list_folder(self._job.path).files}
        for timer in self._heartbeats.values():  # in an outage the hosts could not write either
            timer.leave_out(max(time.monotonic() - self._looked_at - _LONGEST_LOOK_SECONDS, 0))
        self._looked_at = time.monotonic()
        for host in range(self._launcher.hosts):
            if host not in self._exits and self._job.exit(host) in files:
                self._exits[host] = self._launcher.explain(self._job, host, ExitRecord.load(self._job.exit(host)))
        if status.detail and status.detail != self._detail:
            log.info("%s", f"The job is {status.state}: {status.detail}.")
        self._detail = status.detail
        self.relay_log()
        if self._job.outcome in files:  # another flow watches too, and was faster
            return Outcome.load(self._job.outcome).record
        if self._job.stop in files and self._job.heartbeat(0) not in files:
            return ExitRecord(kind="preempted", message="The job was told to stop before it had started.")
        if status.state == "waiting":
            self._heartbeats.clear()
        return self._exit_record(status.exit_record or (self._hung(files) if status.state != "waiting" else None))

    def wait(self) -> ExitRecord:
        """The job's end. Outlasts an outage of storage or of the launcher's service."""

        def look() -> ExitRecord | None:
            raise_if_interrupted()
            return self.poll()

        while not (record := retry_through_outage(look)):
            time.sleep(self._interval)
        return record

    def wait_briefly(self, seconds: float, unless: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not unless() and not self.poll():
            time.sleep(self._interval)
