"""What a stage is, and the runner that calls and records it."""

import contextlib
import contextvars
import dataclasses
import datetime
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

from configs.run_config import RunConfig
from headrace.meter import Listener, Reached
from headrace.parallel import FanOut
from tasks.reports.description import Description, StageRecord
from tasks.reports.summary import RunSummary
from tasks.runners.progress import Progress, terminal_progress
from tasks.tracking.tracking import Tracking

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_RUNNER: contextvars.ContextVar["StageRunner"] = contextvars.ContextVar("runner")


@dataclasses.dataclass(frozen=True)
class Stage(Generic[Arguments, Result]):
    """It is called like its function, and runs under the current runner."""

    name: str
    function: Callable[Arguments, tuple[Result, Description]]
    require: Callable[[Result], object] | None

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return current_runner().run(self, *args, **kwargs)


def stage(
    name: str, require: Callable[[Any], object] | None = None
) -> Callable[[Callable[Arguments, tuple[Result, Description]]], Stage[Arguments, Result]]:
    """For a function that returns its result and a description of it. Its callers get only the result.
    `require` raises if the result ends the run. It comes last, so that a refusal has its artifact too."""
    return lambda function: Stage(name, function, require)


class StageRunner:
    """Calls stages as plain functions, and records them. The flows use a subclass that makes them Prefect tasks."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config  # the stages add the run's name and its starting model
        self.is_named = False
        self.records: dict[str, StageRecord] = {}
        self.fresh_name = f"{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S}-{os.urandom(3).hex()}"
        self.followed_jobs: set[str] = set()  # the attempts that this run has watched, over all its retries
        self.tracking = Tracking()
        self.on_named: Callable[[], None] = lambda: None
        self._listener: Listener = lambda _: None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _RUNNER.set(self)
        try:
            yield
        finally:
            _RUNNER.reset(token)

    def run(self, stage: Stage[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        record = self.records.setdefault(stage.name, StageRecord())
        started = time.perf_counter()
        record.attempts += 1
        record.is_unfinished = True
        try:
            with terminal_progress(stage.name, self._publish_progress) as listener:
                self._listener = listener
                result, description = stage.function(*args, **kwargs)
        finally:
            record.seconds += time.perf_counter() - started
        record.description = description
        took = "cached" if description.cached else f"{record.seconds:.1f} s"
        log.info("%s", f"{stage.name}: {description.headline} ({took})")
        for warning in description.warnings:
            log.warning("%s", warning)
        self.publish(stage.name, description)
        if stage.require:
            stage.require(result)
        record.is_unfinished = False
        return result

    def fan_out(self, name: str, config: RunConfig) -> FanOut:
        """How a stage spreads its work on shards."""
        if config.compute.ray_address:
            log.warning("ray_address is used only under Prefect; this command works in local processes.")
        return FanOut()

    def new_name(self, prefix: str, config: RunConfig) -> str:
        """For a run that was given no `run_name`, or that trains nothing and has a `prefix` for that."""
        return prefix + (config.output.run_name or self.fresh_name)

    def name_run(self, run_name: str) -> None:
        self.config = self.config.replace(run_name=run_name)
        self.is_named = True

    def announce(self, event: str, details: dict[str, Any]) -> None:
        """Tells automations, where there are any."""

    def publish(self, name: str, description: Description) -> None:
        """Shows a stage's result anywhere beyond the log."""

    def show_page(self, name: str, description: Description) -> None:
        """Shows something that is no stage's result, where there is a place for it."""

    def show_summary(self, summary: RunSummary) -> None:
        """Shows how the run has ended, where there is a place for it."""

    def show_progress(self, done: int, total: int, unit: str) -> None:
        """How far the running stage's job is. Unlike a meter, a job that resumes may go back."""
        if total:
            self._listener(Reached("", done, total, unit))

    def _publish_progress(self, progress: Progress) -> None:
        """Shows it anywhere beyond the log."""


def current_runner() -> StageRunner:
    return _RUNNER.get(None) or StageRunner(RunConfig())


def named(config: RunConfig, run_name: str = "", prefix: str = "") -> RunConfig:
    """Gives the run its name: `prefix`, and then `run_name` or a new one."""
    runner = current_runner()
    if prefix or not run_name:
        run_name = runner.new_name(prefix, config.replace(run_name=run_name))
    runner.name_run(run_name)
    runner.on_named()
    return config.replace(run_name=run_name)
