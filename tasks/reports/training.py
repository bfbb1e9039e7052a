"""A job's curves, scores and attempts, as its folder tells them."""

import math
import statistics
from typing import Any

from configs.run_config import RunConfig
from headrace.datasets.manifest import EVAL
from headrace.datasets.options import parse_mixture
from headrace.stores.run_folder import read_lines
from tasks.reports.charts import line_chart
from tasks.reports.description import Table
from tpu_jobs.records.health import Rollbacks
from tpu_jobs.records.history import outcomes

_SET_COLUMNS = {
    "loss": "Loss",
    "bits_per_byte": "Bits per byte",
    "start_loss": "Loss before training",
    "loss_change": "Change",
    "difference": "Difference",
    "interval": "95% interval",
    "documents": "Documents",
    "tokens": "Tokens",
}


def attempts_table(config: RunConfig) -> Table:
    rows = [
        (attempt, each.place, f"{each.seconds:,.0f}", f"{each.chip_hours:.3f}", each.record.kind, each.record.message)
        for attempt, each in outcomes(config.run_folder).items()
    ]
    return Table(("Attempt", "Where", "Seconds", "Chip-hours", "Ended", ""), rows)


def rollbacks(config: RunConfig) -> list[str]:
    return [each.describe() for each in Rollbacks.of_run(config.run_folder).made]


def sets_table(sets: dict[str, dict[str, Any]]) -> Table:
    def shown(key: str, value: Any) -> Any:
        if key == "interval" and value:
            return "{:+.4f} to {:+.4f}".format(*value)
        return (
            f"{value:{'+' if key in ('difference', 'loss_change') else ''}.4f}" if isinstance(value, float) else value
        )

    keys = [key for key in _SET_COLUMNS if any(figures.get(key) is not None for figures in sets.values())]
    rows = [[name, *(shown(key, figures.get(key)) for key in keys)] for name, figures in sets.items()]
    return Table(["Set", *(_SET_COLUMNS[key] for key in keys)], rows)


def source_names(config: RunConfig) -> list[str]:
    files = config.data.grain_train_files
    return (
        [part.pattern for part in parse_mixture(files)]
        if files
        else [f"{config.data.dataset_path} ({config.data.train_split})"]
    )


def _source_series(steps: list[dict[str, Any]], source: int) -> list[tuple[int, float, int]]:
    """The step, loss and tokens of each update that the source had a part in."""
    mixed = (line for line in steps if "source_losses" in line and not line.get("skipped"))
    points = ((line["step"], line["source_losses"][source], line["source_tokens"][source]) for line in mixed)
    return [point for point in points if point[1] is not None]


def mixture_figures(config: RunConfig, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each source: its tokens, and its loss over the last tenth of the steps that it was in."""
    figures, names = [], source_names(config)
    for source, name in enumerate(names if len(names) > 1 else ()):
        points = _source_series(steps, source)
        last = points[-math.ceil(len(points) / 10) :]
        loss = statistics.fmean([each[1] for each in last], [each[2] or 1 for each in last]) if last else None
        figures.append({"source": name, "tokens": sum(each[2] for each in points), "loss": loss})
    return figures


def curves(config: RunConfig, steps: list[dict[str, Any]]) -> list[str]:
    """`steps` are the lines of `metrics.jsonl`."""
    sets: dict[str, list[tuple[float, float]]] = {}
    for line in read_lines(config.run_folder.evaluations):  # a starting model is scored at step -1
        sets.setdefault(line.get("set", EVAL), []).append((max(line["step"], 0), line["loss"]))
    trained = [(line["step"], line["loss"]) for line in steps if not line.get("skipped")]
    if not trained:
        return []
    charts = [line_chart("Loss", {"training": trained, "evaluation": sets.pop(EVAL, [])})]
    charts += [line_chart(f"Loss on {name}", {"": points}) for name, points in sets.items()]
    for source in range(len(source_names(config))):
        if points := [point[:2] for point in _source_series(steps, source)]:
            charts.append(line_chart(f"Training loss of source {source + 1}", {"": points}))
    speed = [(line["step"], line["tokens_per_second"]) for line in steps]
    return [*charts, line_chart("Tokens a second", {"": speed}, from_zero=True)]
