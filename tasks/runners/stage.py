"""What a stage is, and the record of those that a run has called."""

import dataclasses
import datetime
import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from configs.run_config import RunConfig
from headrace.parallel import FanOut

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Table(NamedTuple):
    """Cells are plain text; whoever shows them escapes them."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Description(NamedTuple):
    """A stage's result as people see it: in the log, the summary, its artifact and the report."""

    headline: str
    counts: dict[str, Any]
    cached: bool = False
    tables: Sequence[Table] = ()
    warnings: Sequence[str] = ()
    charts: Sequence[str] = ()  # SVG


@dataclasses.dataclass(frozen=True)
class Stage(Generic[Arguments, Result]):
    name: str
    run: Callable[Arguments, Result]
    describe: Callable[[Result], Description]
    # Raises if the result ends the run. It is called after `describe`, so that a refusal has its artifact too.
    judge: Callable[[Result], object] = lambda result: None


@dataclasses.dataclass
class StageRecord:
    seconds: float = 0.0
    attempts: int = 0
    description: Description | None = None

    def summary(self) -> dict[str, Any]:
        told = self.description or Description("", {})
        return {"seconds": round(self.seconds, 3), "attempts": self.attempts, "cached": told.cached} | told.counts


class StageRunner:
    """Calls stages as plain functions, and records them. The flows use a subclass that makes them Prefect tasks."""

    def __init__(self) -> None:
        self.records: dict[str, StageRecord] = {}
        self.fresh_name = f"{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S}-{os.urandom(3).hex()}"

    def __call__(self, stage: Stage[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        record, started = self.records.setdefault(stage.name, StageRecord()), time.perf_counter()
        record.attempts += 1
        try:
            result = stage.run(*args, **kwargs)
        finally:
            record.seconds += time.perf_counter() - started
        record.description = description = stage.describe(result)
        log.info(
            "%s",
            f"{stage.name}: {description.headline} ({'cached' if description.cached else f'{record.seconds:.1f} s'})",
        )
        for warning in description.warnings:
            log.warning("%s", warning)
        self.publish(stage.name, description)
        stage.judge(result)
        return result

    def fan_out(self, name: str, config: RunConfig) -> FanOut:
        """How a stage spreads its work on shards."""
        if config.compute.ray_address:
            log.warning("ray_address is used only under Prefect; this command works in local processes.")
        return FanOut()

    def name_run(self, run_name: str) -> None:
        """Shows the run under its folder's name, anywhere beyond the log."""

    def announce(self, event: str, details: dict[str, Any]) -> None:
        """Tells automations, where there are any."""

    def publish(self, name: str, description: Description) -> None:
        """Shows a stage's result anywhere beyond the log."""

    def show_progress(self, done: int, planned: int) -> None:
        """Shows how far training is, anywhere beyond the log."""
