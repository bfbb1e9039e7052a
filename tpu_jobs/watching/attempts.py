"""Runs a job to its end: one live attempt at a time, attached to if it exists, resumed if it is lost."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError, SettingsError, TransientError, counted
from tpu_jobs.launchers import launcher_for
from tpu_jobs.launchers.interface import Launcher
from tpu_jobs.protocol.history import Outcome, last_job, require_chip_hours_left
from tpu_jobs.protocol.job_folder import FolderActivity, JobFolder, retry_through_outage
from tpu_jobs.protocol.spec import ExitRecord, JobResult, JobSpec, placement_of
from tpu_jobs.watching.watcher import OnProgress, Stop, Watcher, is_about_to_be_killed, raise_if_interrupted

log = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 22.0  # Prefect kills a cancelled flow after 30, and the release must be asked for by then
_SECONDS_TO_SAVE_AT_LEISURE = 150.0  # a supervisor ends its trainer before that
_SECONDS_OF_SILENCE = 10


class Work(NamedTuple):
    spec: JobSpec
    finished: Callable[[], JobResult | None] = lambda: None
    """An earlier job's result, if nothing is left to do. It may refuse the work, and writes nothing."""
    prepare: Callable[[], None] = lambda: None
    """Readies the run's folder. Only called for an attempt that has claimed it, and has not started."""


class Cancelled(HeadraceError):
    def __init__(self) -> None:
        super().__init__("The run was cancelled. Run it again under the same run_name to resume.")


def _require_budget(config: RunConfig) -> None:
    launcher = launcher_for(config)
    if launcher.rents_slice and config.cloud.max_chip_hours:
        require_chip_hours_left(config, launcher.slice.chips)


def _release(job: JobFolder, launcher: Launcher, record: ExitRecord, interruption: BaseException | None) -> None:
    """A fault here is raised, so that a retry releases again; but not over a final ending, which it would undo."""

    released = functools.cache(lambda: launcher.release(job))  # so that waiting to record it is not billed

    def release() -> None:
        usage = released()
        with contextlib.suppress(OSError):  # a full disk must not hide the record that says so
            storage.create(job.outcome, Outcome.of(job, record, usage).model_dump_json(indent=1).encode())

    has_time = not interruption or (isinstance(interruption, Stop) and not is_about_to_be_killed())
    try:
        if not has_time or record.kind == "transient":  # for that, an outage has been waited for already
            release()
        else:
            retry_through_outage(release)
    except HeadraceError as error:
        if not interruption and record.kind not in ("settings", "data", "failed", "crashed"):
            raise
        log.warning("%s", f"The job's machines may not be released: {error} `headrace sweep` releases them.")


def _start(job: JobFolder, launcher: Launcher, prepare: Callable[[], None]) -> None:
    if not storage.stat(job.launch):
        prepare()
    launcher.submit(job)


def _let_it_save(job: JobFolder, watcher: Watcher, cause: BaseException) -> None:
    with contextlib.suppress(HeadraceError, OSError):
        storage.write(job.stop, b"")
        if isinstance(cause, Stop):
            watcher.wait_briefly(_SECONDS_TO_SAVE_AT_LEISURE, unless=is_about_to_be_killed)
        else:
            watcher.wait_briefly(_SECONDS_TO_SAVE)


def _follow(job: JobFolder, prepare: Callable[[], None], on_progress: OnProgress) -> ExitRecord:
    """Submits the attempt if nobody has, watches it, and releases it however that ends."""
    config = retry_through_outage(lambda: JobSpec.load(job.spec)).config
    launcher = launcher_for(config)
    watcher = Watcher(job, launcher, config.compute, on_progress)
    record = ExitRecord(kind="preempted", message="The run was cancelled.")
    interruption: BaseException | None = None
    with job.holding_lease():
        try:
            retry_through_outage(lambda: _start(job, launcher, prepare))
            record = watcher.wait()
        except Exception as error:
            record = ExitRecord.of_error(error)
            raise
        except BaseException as cause:  # cancelled or timed out: let the job save first
            interruption = cause
            try:
                _let_it_save(job, watcher, cause)
            except BaseException as signalled:
                interruption = signalled
                raise
            raise
        finally:
            try:
                _release(job, launcher, record, interruption)
            except Stop as stop:  # a button must not cut a release short
                _release(job, launcher, record, stop)
                raise
    with contextlib.suppress(TransientError):
        watcher.relay_log()  # what the job wrote while it was being released
    return record


def is_live(job: JobFolder) -> bool:
    if storage.stat(job.outcome):
        return False
    launcher = launcher_for(placement_of(job))
    exited = all(storage.stat(job.exit(host)) for host in range(launcher.hosts))
    state = "ended" if exited else launcher.poll(job).state
    return FolderActivity(job).changes_within(_SECONDS_OF_SILENCE) if state == "unknown" else state != "ended"


def release_unwatched(job: JobFolder) -> Outcome:
    """Releases an attempt that nobody watches, and records how it ended."""
    launcher = launcher_for(placement_of(job))
    usage = launcher.release(job)
    exits = [ExitRecord.load_if_present(job.exit(host)) for host in range(launcher.hosts)]
    record = exits[0] if exits[0] and all(exits) else ExitRecord(kind="lost", message="The job ended unwatched.")
    outcome = Outcome.of(job, record, usage)
    outcome.save(job.outcome)
    return outcome


def _wait_for_its_save(job: JobFolder) -> None:
    """A run may be resumed while the job of its pause is still saving."""
    deadline = time.monotonic() + _SECONDS_TO_SAVE_AT_LEISURE
    while is_live(job) and time.monotonic() < deadline:
        raise_if_interrupted()
        time.sleep(1)


def _next_job(work: Work, followed: set[str]) -> JobFolder | JobResult:
    spec = work.spec
    folder = spec.config.run_folder
    while True:
        last = last_job(folder)
        if last and last.path not in followed and storage.stat(last.stop):
            _wait_for_its_save(last)
        if last and is_live(last):
            if JobSpec.load(last.spec).work != spec.work:
                raise SettingsError(
                    f"{folder.path} has a live job with other settings or data. "
                    "Wait for it, stop it with `headrace cancel`, or choose another run_name."
                )
            log.info("%s", f"Attaching to the live job {last.path}.")
            return last
        if last and not storage.stat(last.outcome):
            release_unwatched(last)
        if result := work.finished():
            return result
        _require_budget(spec.config)
        if not followed:
            launcher_for(spec.config).check_model()
        raise_if_interrupted()
        job = JobFolder.of_attempt(folder, last.attempt + 1 if last else 1)
        if storage.create(job.spec, spec.model_dump_json(indent=1).encode()):
            if last and last.path in followed and storage.stat(last.stop):  # cancelled between two attempts
                storage.write(job.stop, b"")
            return job


def run_job(work: Work, on_progress: OnProgress, followed: set[str]) -> tuple[JobResult, int]:
    """The result, and the attempts that it took: none if an earlier job had done this work.
    `followed` collects the attempts that this command has watched, over all its retries."""
    config = work.spec.config
    if gpu_bytes := retry_through_outage(launcher_for(config).gpu_bytes):
        work = work._replace(spec=work.spec.replace(gpu_bytes=gpu_bytes))
    steps_saved = config.run_folder.steps_saved
    attempts = losses = device_failures = 0
    while True:
        job = retry_through_outage(functools.partial(_next_job, work, followed))
        if isinstance(job, JobResult):
            return job, attempts
        attempts += 1
        saved_before = retry_through_outage(steps_saved)
        followed.add(job.path)
        record = _follow(job, work.prepare, on_progress)
        if record.result:
            return record.result, attempts
        if retry_through_outage(functools.partial(storage.stat, job.stop)):
            raise Cancelled
        if retry_through_outage(steps_saved) > saved_before:
            losses = device_failures = 0
        losses += 1
        device_failures += record.is_device_failure
        is_lost = record.kind in ("preempted", "lost")
        may_resume = losses <= config.compute.max_preemptions
        # One such loss is likely the hardware's. What Headrace chose for speed must never be what ends a run.
        suspects_speedups = record.is_device_failure and (device_failures > 1 or not is_lost or not may_resume)
        if suspects_speedups and work.spec.safer() != work.spec:
            work = work._replace(spec=work.spec.safer())
            also = "plain attention" if work.spec.avoids_cudnn else "" if work.spec.gpu_bytes else "libtpu_flags=none"
            log.warning("%s", f"{record.message}\nTrying again with the safe plan{also and f' and {also}'}.")
            continue
        if not is_lost:
            raise record.error()
        retry_through_outage(lambda: _require_budget(config))
        if not may_resume:
            raise HeadraceError(
                f"{record.message} The job was lost {counted(losses, 'time')} with no new checkpoint in between, "
                f"over max_preemptions={config.compute.max_preemptions}. Run again to resume."
            )
        log.warning("%s", f"{record.message} Resuming from the last checkpoint.")
