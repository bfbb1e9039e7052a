"""Makes each stage a Prefect task, with retries for transient faults, an artifact and Prefect's logs."""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from typing import Any
from uuid import UUID

import prefect
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.events import emit_event
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.states import Completed

from configs.run_config import RunConfig
from headrace.errors import HeadraceError, TransientError
from headrace.parallel import FanOut
from tasks.reports.description import Description
from tasks.reports.rendering import to_markdown
from tasks.runners.fan_out import map_in_tasks
from tasks.runners.progress_artifact import ProgressArtifact, server_may_fail
from tasks.runners.stage import Arguments, Result, Stage, StageRunner

log = logging.getLogger(__name__)

_RETRY_SECONDS = (2.0, 8.0, 32.0, 128.0, 300.0)  # Prefect repeats the last
_WORKER_START_SECONDS = 3.0


def _is_transient(task: Any, task_run: Any, state: State[Any]) -> bool:
    if transient := isinstance(state.data, TransientError):
        log.warning("%s", f"{task.name} failed, and may be tried again: {state.data}")
    return transient


def _without_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], HeadraceError):
        record.exc_info = None
    return True


@contextlib.contextmanager
def logs_in_prefect() -> Iterator[None]:
    """Sends our own log lines to the run's page, and keeps expected errors short there."""
    handler, loggers = APILogHandler(), [logging.getLogger(name) for name in ("headrace", "tpu_jobs", "tasks", "flows")]
    for name in ("prefect.task_runs", "prefect.flow_runs"):
        logging.getLogger(name).addFilter(_without_traceback)
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def emit(event: str, model_name: str, details: dict[str, Any]) -> None:
    resource = {"prefect.resource.id": f"headrace.model.{model_name}", "prefect.resource.name": model_name}
    emit_event(f"headrace.{event}", resource, payload=details)


class PrefectRunner(StageRunner):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        # It follows from the flow run, so a retry resumes the same folder.
        self.fresh_name = f"{flow_run.scheduled_start_time:%Y%m%d-%H%M%S}-{str(flow_run.id)[-6:]}"
        self._key = re.sub(r"[^a-z0-9]+", "-", config.output.model_name.lower()).strip("-") or "model"
        self._previous: list[State[Any]] = []
        self._progress = self._progress_of("train")

    def _progress_of(self, stage: str) -> ProgressArtifact:
        if stage in ("train", "evaluate"):  # as the first release named it
            return ProgressArtifact(f"{self._key}-progress", "Training")
        return ProgressArtifact(f"{self._key}-{stage}-progress", stage.capitalize())

    def run(self, stage: Stage[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call, results = functools.partial(super().run, stage, *args, **kwargs), []
        errors: list[BaseException] = []
        self._progress = self._progress_of(stage.name)

        # Arguments and results bypass Prefect, which would walk through each of 10,000 shards to find futures.
        def attempt() -> State[Any]:
            self._progress.attach()
            try:
                results.append(call())
            except BaseException as error:
                errors.append(error)
                raise
            return Completed(name="Cached" if self.records[stage.name].summary()["cached"] else "Completed")

        task = prefect.Task(
            attempt,
            name=stage.name,
            task_run_name=stage.name,
            retries=self.config.compute.max_retries,
            retry_delay_seconds=[*_RETRY_SECONDS[: self.config.compute.max_retries]] or None,
            retry_condition_fn=_is_transient,
            cache_policy=NO_CACHE,  # ours is shared by machines, and keyed by content
            persist_result=False,
        )
        state: Any = task(wait_for=self._previous, return_state=True)
        if not state.is_completed():
            unexplained = f"Prefect ended {stage.name} as {state.name}: {state.message}"
            raise errors[-1] if errors else HeadraceError(unexplained)
        self._previous = [state]
        return results[-1]

    def fan_out(self, name: str, config: RunConfig) -> FanOut:
        asked_for = config.compute.ray_address or (config.checks.validation_workers or 1) > 1
        return FanOut(functools.partial(map_in_tasks, name, config), 0 if asked_for else _WORKER_START_SECONDS)

    def name_run(self, run_name: str) -> None:
        super().name_run(run_name)
        with server_may_fail("the run's name"), prefect.get_client(sync_client=True) as client:
            client.set_flow_run_name(UUID(flow_run.id), run_name)

    def announce(self, event: str, details: dict[str, Any]) -> None:
        emit(event, self.config.output.model_name, details)

    def publish(self, name: str, description: Description) -> None:
        self._progress.finish()
        metrics = self.records[name].summary()
        # Examples are the dataset's text, which an event would pass on to whatever an automation notifies.
        self.announce("stage.finished", {"stage": name} | {key: metrics[key] for key in metrics if key != "examples"})
        self._create_artifact(name, to_markdown(description, metrics))

    def show_page(self, name: str, description: Description) -> None:
        self._create_artifact(name, to_markdown(description, description.counts))

    def _create_artifact(self, name: str, page: str) -> None:
        with server_may_fail("an artifact"):
            create_markdown_artifact(page, key=f"{self._key}-{name}", description=name.capitalize())

    def show_progress(self, done: int, planned: int) -> None:
        self._progress.show(min(100.0, 100 * done / planned))
