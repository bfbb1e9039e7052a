"""One pass through some stages. However it ends, its folder gets a summary and a report."""

import contextlib
import logging
import time
from collections.abc import Callable

from configs.run_config import RunConfig
from flows.serving import alerts
from headrace import storage
from headrace.datasets.manifest import EVAL
from headrace.errors import HeadraceError, in_words
from headrace.registry import now
from headrace.run_folder import RunFolder
from headrace.schema import Role, fingerprint
from tasks.reports.description import StageRecord
from tasks.reports.report import render_report
from tasks.reports.summary import RunSummary, SummaryFields, attach_summary, eval_data_of
from tasks.runners import cache_use
from tasks.runners.stage import StageRunner
from tasks.starting.ownership import owning
from tpu_jobs.model.weight_specs import weight_count
from tpu_jobs.progress import Rollbacks
from tpu_jobs.protocol.history import OutOfChipHours, cost_of, last_job
from tpu_jobs.protocol.spec import Diverged, placement_of
from tpu_jobs.run_record import RunRecord
from tpu_jobs.watching.attempts import Cancelled
from tpu_jobs.watching.watcher import Pause, Stop

log = logging.getLogger(__name__)

Chain = Callable[[RunConfig], SummaryFields]
_SECONDS_FOR_A_LIVE_FLOW = 3
_STOPPED_BY: dict[type, str] = {OutOfChipHours: "max_chip_hours", Diverged: "divergence", Pause: "pause"}


class Run:
    def __init__(self, runner: StageRunner) -> None:
        self._runner = runner
        self._started_at = now()
        self._held = contextlib.ExitStack()
        self._is_shut_out = False  # the folder is another command's

    def _take_folder(self) -> None:
        config = self._runner.config
        start = self._runner.fresh_name
        work = fingerprint(config.settings_with(Role.TRAINED_MODEL | Role.OUTPUTS))
        self._held.close()
        self._is_shut_out = True
        earlier = self._held.enter_context(owning(config.run_folder.path, work, start))
        if earlier and earlier.start != start:
            summary = RunSummary.load_if_present(config.run_folder.summary)
            if summary and summary.status == "cancelled":  # whoever stopped it wants no new slice to be rented
                raise Cancelled
        self._is_shut_out = False

    def _require_name(self) -> None:
        runner = self._runner
        if not runner.is_named:  # a retraining run is named after its work, and this one found none
            runner.name_run(f"{runner.config.output.model_name}-{runner.fresh_name}")

    def _summary(self, fields: SummaryFields) -> RunSummary:
        self._require_name()
        runner = self._runner
        model_name = runner.config.output.model_name
        fields = fields | {"run_name": runner.config.output.run_name, "run_dir": runner.config.run_folder.path}
        stages = {name: record.summary() for name, record in runner.records.items()}
        return RunSummary(model_name=model_name, started_at=self._started_at, stages=stages, **fields)

    def _may_write(self, summary: RunSummary) -> bool:
        """A call that had no job, as one that is refused or finds the run finished, leaves its record alone."""
        folder = self._runner.config.run_folder
        if self._is_shut_out:
            return False
        job = last_job(folder)
        if not job or job.path in self._runner.followed_jobs:
            return True
        earlier = RunSummary.load_if_present(folder.summary)  # the flow may have died after its job had finished
        if not earlier and storage.stat(job.stop) and storage.stat(job.outcome):  # it was resumed after a pause
            return True
        return summary.status == "completed" and not (earlier and earlier.status == "completed")

    def _cost(self, summary: RunSummary) -> SummaryFields:
        return cost_of(self._runner.config.run_folder, summary.steps)

    def _saved(self, summary: RunSummary) -> RunSummary:
        config = self._runner.config
        rollbacks = Rollbacks.of_run(config.run_folder).made
        record = RunRecord.load_if_present(config.run_folder.record)
        summary = summary.replace(weights=weight_count(record.architecture) if record else summary.weights)
        summary = summary.replace(rollbacks=rollbacks, **self._cost(summary))
        if summary.eval_loss is not None:
            summary = summary.replace(eval_data=eval_data_of(config.run_folder).get(EVAL))
        if self._may_write(summary):
            storage.write(config.run_folder.report, render_report(config, summary, self._runner.records).encode())
            summary.save(config.run_folder.summary)
        return summary

    def failure(self, error: BaseException) -> RunSummary:
        cancelled = isinstance(error, Cancelled) or not isinstance(error, Exception)
        if self._is_shut_out and not isinstance(error, Exception):
            message = "This start was stopped while it waited. The command that was already running goes on."
        elif isinstance(error, Stop | HeadraceError):
            message = str(error)
        elif cancelled:
            message = str(Cancelled())
        else:
            message = in_words(error) or f"Unexpected {type(error).__name__}: {error}"
        stopped_by = None if self._is_shut_out else _STOPPED_BY.get(type(error))
        status = "cancelled" if cancelled else "failed"
        summary = self._summary({"status": status, "error": message, "stopped_by": stopped_by})
        try:
            return self._saved(summary.replace(steps=RunFolder(summary.run_dir).steps_saved()))
        except (HeadraceError, OSError) as problem:
            log.debug("The summary could not be written: %s", problem)
            return summary

    def _announce(self, summary: RunSummary) -> None:
        if summary.stopped_by == "pause":
            details = summary.model_dump(include={"run_name", "run_dir", "model_name", "steps"})
            self._runner.announce("run.paused", details)
            return
        details = summary.without_stages()
        self._runner.announce(f"run.{summary.status}", details)
        if summary.promotion:
            self._runner.announce(f"model.{summary.promotion}", details)
        self._afterwards(summary)

    def _afterwards(self, summary: RunSummary) -> None:
        """What must not change how the run has ended."""
        alerts.send(self._runner.config, summary, is_retraining=False)

    def _conclude(self, summary: RunSummary) -> None:
        self._runner.show_summary(summary)
        if self._is_shut_out and summary.status == "cancelled":  # which is not true of the run
            return
        self._announce(summary)
        if summary.stopped_by == "pause":  # a tracker would not hear that the pause has been cancelled
            summary = summary.replace(error=None, stopped_by=None)
        quotes = self._runner.config.output.report_text
        self._runner.tracking.finish(summary if quotes else summary.replace(sample=None))

    def execute(self, chain: Chain) -> RunSummary:
        """An error that ends the run is raised again, and carries the summary."""
        self._runner.on_named = self._take_folder
        with self._held:
            return self._execute(chain)

    def _execute(self, chain: Chain) -> RunSummary:
        try:
            with self._runner.in_use(), cache_use.noted(self._runner):
                try:
                    summary = self._saved(self._summary({"status": "completed"} | chain(self._runner.config)))
                finally:
                    self._require_name()
        except BaseException as error:
            summary = self.failure(error)
            attach_summary(error, summary)
            self._conclude(summary)
            raise
        self._conclude(summary)
        return summary


def record_cancellation(folder: RunFolder) -> int:
    """For a run whose flow is gone; a live one writes a fuller summary itself. Returns the steps saved."""
    steps = folder.steps_saved()
    time.sleep(0 if storage.stat(folder.summary) else _SECONDS_FOR_A_LIVE_FLOW)
    job = last_job(folder)
    if job and not storage.stat(folder.summary):
        base, _, name = folder.path.rpartition("/")
        runner = StageRunner(placement_of(job).replace(base_output_directory=base))
        runner.name_run(name)
        runner.records["train"] = StageRecord()
        runner.followed_jobs.add(job.path)
        Run(runner).failure(Cancelled())
    return steps
