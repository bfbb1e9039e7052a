"""A job's curves, scores and attempts, as its folder tells them."""

import collections
from collections.abc import Iterator
from typing import Any

from configs.run_config import RunConfig
from headrace import storage
from headrace.datasets.manifest import EVAL, Manifest
from headrace.datasets.options import parse_mixture
from headrace.stores.run_folder import stream_lines
from tasks.reports.charts import Curve, line_chart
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
    if not files:
        return [f"{config.data.dataset_path} ({config.data.train_split})"]
    names = [part.pattern for part in parse_mixture(files)]
    is_retraining = len(names) > 1 and config.output.run_name and storage.stat(config.run_folder.retraining)
    if not is_retraining or not (read := Manifest.load_if_present(config.run_folder.manifest)):
        return names
    return [names[at if each.part is None else each.part] for at, each in enumerate(read.train.sources)]


def _source_parts(line: dict[str, Any]) -> Iterator[tuple[int, float, int]]:
    """The number, loss and tokens of each source that had a part in an update."""
    if not line.get("skipped"):
        parts = enumerate(zip(line.get("source_losses", ()), line.get("source_tokens", ()), strict=False))
        yield from ((source, loss, tokens) for source, (loss, tokens) in parts if loss is not None)


def mixture_figures(config: RunConfig) -> list[dict[str, Any]]:
    """For each source: its tokens, and its loss over the last tenth of the steps that it was in."""
    if len(names := source_names(config)) == 1:
        return []

    def parts() -> Iterator[tuple[int, float, int]]:
        return (part for line in stream_lines(config.run_folder.metrics) for part in _source_parts(line))

    steps = collections.Counter(source for source, _, _ in parts())
    seen, tokens, weights, sums = ([0.0] * len(names) for _ in range(4))
    for source, loss, count in parts():
        seen[source] += 1
        tokens[source] += count
        if steps[source] - seen[source] < steps[source] / 10:
            weights[source] += count or 1
            sums[source] += loss * (count or 1)
    return [
        {"source": name, "tokens": int(tokens[at]), "loss": sums[at] / weights[at] if weights[at] else None}
        for at, name in enumerate(names)
    ]


def curves(config: RunConfig) -> list[str]:
    sets: dict[str, Curve] = collections.defaultdict(Curve)
    for line in stream_lines(config.run_folder.evaluations):  # a starting model is scored at step -1
        sets[line.get("set", EVAL)].add(max(line["step"], 0), line["loss"])
    trained, speed = Curve(), Curve()
    sources: dict[int, Curve] = collections.defaultdict(Curve)
    for line in stream_lines(config.run_folder.metrics):
        speed.add(line["step"], line["tokens_per_second"])
        if not line.get("skipped"):
            trained.add(line["step"], line["loss"])
        for source, loss, _ in _source_parts(line):
            sources[source].add(line["step"], loss)
    if not trained.points:
        return []
    charts = [line_chart("Loss", {"training": trained.points, "evaluation": sets.pop(EVAL, Curve()).points})]
    charts += [line_chart(f"Loss on {name}", {"": each.points}) for name, each in sets.items() if each.points]
    charts += [line_chart(f"Training loss of source {at + 1}", {"": sources[at].points}) for at in sorted(sources)]
    return [*charts, line_chart("Tokens a second", {"": speed.points}, from_zero=True)]
