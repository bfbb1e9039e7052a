"""A job's curves and attempts, as its folder tells them."""

from typing import Any

from configs.run_config import RunConfig
from headrace.datasets.manifest import EVAL
from headrace.stores.run_folder import read_lines
from tasks.reports.charts import line_chart
from tasks.reports.description import Table
from tpu_jobs.records.history import outcomes


def attempts_table(config: RunConfig) -> Table:
    rows = [
        (attempt, each.place, f"{each.seconds:,.0f}", f"{each.chip_hours:.3f}", each.record.kind, each.record.message)
        for attempt, each in outcomes(config.run_folder).items()
    ]
    return Table(("Attempt", "Where", "Seconds", "Chip-hours", "Ended", ""), rows)


def curves(config: RunConfig) -> list[str]:
    steps, evaluations = read_lines(config.run_folder.metrics), read_lines(config.run_folder.evaluations)
    evaluations = [line for line in evaluations if line.get("set", EVAL) == EVAL]

    def series(lines: list[dict[str, Any]], name: str) -> list[tuple[float, float]]:
        return [(line["step"], line[name]) for line in lines]

    losses = {"training": series(steps, "loss"), "evaluation": series(evaluations, "loss")}
    speed = {"": series(steps, "tokens_per_second")}
    return [line_chart("Loss", losses), line_chart("Tokens a second", speed, from_zero=True)] if steps else []
