"""Tells from a job's folder alone whether anybody is there: a job and its watcher each write every few seconds."""

import time

from headrace import storage
from tpu_jobs.records.clock import ChangeTimer
from tpu_jobs.records.job_folder import JobFolder


class FolderActivity:
    def __init__(self, job: JobFolder) -> None:
        self._job, self._timer = job, ChangeTimer()
        self._has_changed()

    def _has_changed(self) -> bool:
        return self._timer.observe(storage.list_folder(self._job.path))

    def idle_seconds(self) -> float:
        self._has_changed()
        return self._timer.seconds

    def changes_within(self, seconds: float) -> bool:
        while self._timer.seconds < seconds:
            time.sleep(1)
            if self._has_changed():
                return True
        return False
