"""Follows or stops a run from any machine that sees its folder."""

import logging
import time
from collections.abc import Iterator

from headrace import storage
from headrace.errors import SettingsError
from headrace.run_folder import RunFolder
from tpu_jobs.protocol.history import Outcome, last_job
from tpu_jobs.protocol.job_folder import FolderActivity, JobFolder
from tpu_jobs.watching.attempts import release_unwatched

log = logging.getLogger(__name__)

_SECONDS_OF_SILENCE = 20
_SECONDS_FOR_THE_NEXT_ATTEMPT = 120


def _last_job(run: RunFolder) -> JobFolder:
    if job := last_job(run):
        return job
    raise SettingsError(f"{run.path} has no job: it is no run's folder, or the run has not reached training.")


def cancel(run: RunFolder) -> bool:
    """Has the job save and end, and returns once its machines are released. False if it had already ended."""
    job = _last_job(run)
    if storage.stat(job.outcome) and storage.stat(run.summary):
        return False
    storage.write(job.stop, b"")
    latest = _last_job(run)
    if latest.path != job.path:  # the flow began another attempt just now
        job = latest
        storage.write(job.stop, b"")
    log.info("Asked the job to save and stop.")
    activity = FolderActivity(job)
    # Releasing is the watcher's work, so that cancelling needs no right but to write the folder.
    while not storage.stat(job.outcome):
        if activity.idle_seconds() > _SECONDS_OF_SILENCE:
            release_unwatched(job)
        time.sleep(0.5)
    return True


def _may_write_more(run: RunFolder, job: JobFolder, activity: FolderActivity) -> bool:
    outcome = Outcome.load_if_present(job.outcome)
    if not outcome:
        return activity.idle_seconds() < _SECONDS_OF_SILENCE
    resumable = outcome.record.kind in ("preempted", "lost", "transient") and not storage.stat(job.stop)
    return resumable and not storage.stat(run.summary) and activity.idle_seconds() < _SECONDS_FOR_THE_NEXT_ATTEMPT


def log_lines(run: RunFolder, host: int, follow: bool) -> Iterator[str]:
    """One host's log of every attempt, and then, with `follow`, what it adds until the run ends."""
    _last_job(run)
    job = JobFolder.all_of(run)[0]
    while True:
        yield f"Attempt {job.attempt}"
        following = JobFolder.of_attempt(run, job.attempt + 1)
        activity = FolderActivity(job)
        offset = 0
        last_look = False
        while not last_look:
            last_look = not follow or bool(storage.stat(following.spec)) or not _may_write_more(run, job, activity)
            lines, offset = job.log_from(host, offset)
            yield from lines
            time.sleep(0 if last_look else 1)
        if outcome := Outcome.load_if_present(job.outcome):
            yield f"Attempt {job.attempt} ended as {outcome.record.kind}. {outcome.record.message}".strip()
        if not storage.stat(following.spec):
            return
        job = following
