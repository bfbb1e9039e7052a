"""The order of the stages, written once: for the flows, and for the commands that run without Prefect."""

import logging

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError
from tasks import tokenizer
from tasks.discover import DISCOVER
from tasks.fit import COMPILE
from tasks.pretokenize import PRETOKENIZE
from tasks.report import render_report
from tasks.stage import StageRunner
from tasks.summary import RunSummary
from tasks.train import TRAIN, PreparedData, Trained
from tasks.validate import VALIDATE
from tpu_jobs.launching.attempts import Cancelled

log = logging.getLogger(__name__)


def prepare_data(config: RunConfig, call: StageRunner) -> PreparedData:
    manifest = call(DISCOVER, config)
    checked = call(VALIDATE, config, manifest).manifest
    report = call(tokenizer.TOKENIZER, config, checked).report if tokenizer.is_needed(config, checked) else None
    to_read = call(PRETOKENIZE, config, checked, report).manifest if report and config.pipeline.pretokenize else checked
    return PreparedData(checked, to_read, report)


def _train(config: RunConfig, call: StageRunner) -> Trained:
    if config.compute.accelerator_type:
        call(COMPILE, config)
    return call(TRAIN, config, prepare_data(config, call), call.show_progress)


class Run:
    """One pass through the stages. However it ends, `summary` says so, and the run's folder has it and a report."""

    def __init__(self, config: RunConfig, call: StageRunner) -> None:
        self._config, self._call = config, call
        self._folder = config.run_folder
        self.summary = RunSummary(
            status="failed", run_name=config.output.run_name, run_dir=self._folder.path, stages={}
        )

    def _conclude(self, save: bool = True, **fields: object) -> None:
        stages = {name: record.summary() for name, record in self._call.records.items()}
        self.summary = self.summary.replace(stages=stages, **fields)
        if save:
            self.summary.save(self._folder.summary)
            storage.write(self._folder.report, render_report(self._config, self.summary, self._call.records).encode())

    def _record_failure(self, error: BaseException) -> None:
        cancelled = isinstance(error, Cancelled) or not isinstance(error, Exception)
        message = str(Cancelled() if cancelled else error if isinstance(error, HeadraceError) else repr(error))
        self._conclude(save=False, status="cancelled" if cancelled else "failed", error=message)
        try:
            # A call that was refused before it started a job leaves a finished run's summary alone.
            earlier = RunSummary.load_if_present(self._folder.summary)
            untouched = earlier and earlier.status == "completed"
            self._conclude(save=not untouched, steps=max(self._folder.checkpoint_steps(), default=0))
        except (HeadraceError, OSError) as problem:
            log.debug("The summary could not be written: %s", problem)

    def execute(self) -> RunSummary:
        try:
            result = _train(self._config, self._call).result
        except BaseException as error:
            self._record_failure(error)
            error.summary = self.summary  # type: ignore[attr-defined]
            raise
        evaluation = result.evaluation or {}
        self._conclude(
            status="completed",
            eval_loss=evaluation.get("loss"),
            eval_bits_per_byte=evaluation.get("bits_per_byte"),
            **result.model_dump(include={"steps", "stopped_by", "train_loss", "sample"}),
        )
        return self.summary
