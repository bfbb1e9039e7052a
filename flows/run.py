"""One pass through some stages. However it ends, its folder gets a summary and a report."""

import logging
import time
from collections.abc import Callable
from typing import Any

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError
from headrace.stores.registry import now
from headrace.stores.run_folder import RunFolder
from tasks.reports.report import render_report
from tasks.reports.summary import RunSummary
from tasks.runners.stage import StageRunner
from tpu_jobs.launchers.budget import OutOfChipHours
from tpu_jobs.records.history import cost_of, last_job
from tpu_jobs.records.spec import placement_of
from tpu_jobs.watching.attempts import Cancelled

log = logging.getLogger(__name__)

Ending = dict[str, Any]  # fields of the summary
_SECONDS_FOR_A_LIVE_FLOW = 3


class Run:
    def __init__(self, config: RunConfig, call: StageRunner) -> None:
        self.config, self.call = config, call
        self._started_at = now()
        self.followed: set[str] = set()  # the job's attempts that this run has watched
        self.rename(config.output.run_name or call.fresh_name)

    def rename(self, run_name: str) -> None:
        self.config = self.config.replace(run_name=run_name)
        self.call.name_run(run_name)

    def _summary(self, ending: Ending) -> RunSummary:
        return RunSummary(
            run_name=self.config.output.run_name,
            run_dir=self.config.run_folder.path,
            model_name=self.config.output.model_name,
            started_at=self._started_at,
            stages={name: record.summary() for name, record in self.call.records.items()},
            **ending,
        )

    def _saved(self, summary: RunSummary) -> RunSummary:
        folder = self.config.run_folder
        summary = summary.replace(**cost_of(folder, summary.steps)._asdict())
        storage.write(folder.report, render_report(self.config, summary, self.call.records).encode())
        summary.save(folder.summary)
        return summary

    def _must_leave_folder_alone(self) -> bool:
        """A call that was refused before it had a job says nothing about a finished run, or a live one."""
        folder = self.config.run_folder
        earlier, job = RunSummary.load_if_present(folder.summary), last_job(folder)
        live = job and job.path not in self.followed and not storage.stat(job.outcome)
        return bool(live or (earlier and earlier.status == "completed"))

    def failure(self, error: BaseException) -> RunSummary:
        cancelled = isinstance(error, Cancelled) or not isinstance(error, Exception)
        summary = self._summary(
            {
                "status": "cancelled" if cancelled else "failed",
                "error": str(Cancelled() if cancelled else error if isinstance(error, HeadraceError) else repr(error)),
                "stopped_by": "max_chip_hours" if isinstance(error, OutOfChipHours) else None,
            }
        )
        try:
            summary = summary.replace(steps=max(self.config.run_folder.checkpoint_steps(), default=0))
            return summary if self._must_leave_folder_alone() else self._saved(summary)
        except (HeadraceError, OSError) as problem:
            log.debug("The summary could not be written: %s", problem)
            return summary

    def _announce(self, summary: RunSummary) -> None:
        details = summary.model_dump(mode="json", exclude={"stages", "sample", "format_version"})
        self.call.announce(f"run.{summary.status}", details)
        if summary.promotion:
            self.call.announce(f"model.{summary.promotion}", details)

    def execute(self, stages: Callable[["Run"], Ending]) -> RunSummary:
        """An error that ends the run is raised again, and carries the summary."""
        try:
            summary = self._saved(self._summary({"status": "completed"} | stages(self)))
        except BaseException as error:
            error.summary = summary = self.failure(error)  # type: ignore[attr-defined]
            self._announce(summary)
            raise
        self._announce(summary)
        return summary


def record_cancellation(folder: RunFolder) -> int:
    """For a run whose flow is gone; a live one writes a fuller summary itself. Returns the steps saved."""
    steps = max(folder.checkpoint_steps(), default=0)
    time.sleep(0 if storage.stat(folder.summary) else _SECONDS_FOR_A_LIVE_FLOW)
    if not storage.stat(folder.summary) and (job := last_job(folder)):
        base, _, name = folder.path.rpartition("/")
        config = placement_of(job).replace(base_output_directory=base, run_name=name)
        Run(config, StageRunner()).failure(Cancelled())
    return steps
