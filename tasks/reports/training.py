"""A job's curves, scores and attempts, as its folder tells them."""

import collections
import json
from collections.abc import Iterator, Mapping
from typing import Any

from configs.run_config import RunConfig
from headrace import storage
from headrace.datasets.manifest import EVAL, Manifest
from headrace.datasets.options import parse_mixture
from headrace.run_folder import LineTail, RunFolder, stream_lines
from tasks.reports.charts import Curve, Points, line_chart
from tasks.reports.description import Table, duration
from tasks.reports.summary import RunSummary, eval_data_of
from tpu_jobs.progress import Rollbacks
from tpu_jobs.protocol.history import outcomes
from tpu_jobs.protocol.job_folder import JobFolder

_SET_COLUMNS = {
    "loss": "Loss",
    "bits_per_byte": "Bits per byte",
    "exact_match": "Exact match",
    "start_loss": "Loss before training",
    "loss_change": "Change",
    "difference": "Difference",
    "interval": "95% interval",
    "documents": "Documents",
    "tokens": "Tokens",
    "data": "Data",
}


def attempts_table(config: RunConfig) -> Table:
    rows = []
    for attempt, each in outcomes(config.run_folder).items():
        ending, note = str(each.record.kind), each.record.message
        # To the job, a request to stop looks like a preemption notice.
        if ending == "preempted" and storage.stat(JobFolder.of_attempt(config.run_folder, attempt).stop):
            ending, note = "cancelled", "Somebody cancelled or paused it."
        rows.append((attempt, each.place, duration(each.seconds), f"{each.chip_hours:.3f}", ending, note))
    return Table(("Attempt", "Where", "Time", "Chip-hours", "Ended", "Note"), rows, topic="attempts")


def rollbacks(config: RunConfig) -> list[str]:
    return [each.describe() for each in Rollbacks.of_run(config.run_folder).made]


def measured_on(summary: RunSummary) -> dict[str, str]:
    """The data behind each of the summary's `evaluations`."""
    if not summary.steps:  # it has only scored
        return dict(summary.stages.get("evaluate", {}).get("data", {}))
    folder = RunFolder(summary.run_dir)
    data = eval_data_of(folder)
    for name in summary.evaluations.keys() - data.keys():
        added = storage.read_from(f"{folder.scores}/{summary.steps}/evaluations/{name}.json", 0)
        if added:
            data[name] = json.loads(added)["of"]
    return data


def sets_table(sets: dict[str, dict[str, Any]], data: Mapping[str, str] = {}) -> Table:
    sets = {name: figures | {"data": data.get(name)} for name, figures in sets.items()}

    def shown(key: str, value: Any) -> Any:
        if key == "interval" and value:
            return "{:+.4f} to {:+.4f}".format(*value)
        if not isinstance(value, float):
            return value
        return f"{value:+.4f}" if key in ("difference", "loss_change") else f"{value:.4f}"

    keys = [key for key in _SET_COLUMNS if any(figures.get(key) is not None for figures in sets.values())]
    rows = [[name, *(shown(key, figures.get(key)) for key in keys)] for name, figures in sets.items()]
    return Table(["Set", *(_SET_COLUMNS[key] for key in keys)], rows, topic="sets")


def source_names(config: RunConfig) -> list[str]:
    files = config.data.grain_train_files
    if not files:
        return [f"{config.data.dataset_path} ({config.data.train_split})"]
    names = [part.pattern for part in parse_mixture(files)]
    is_retraining = len(names) > 1 and config.output.run_name and storage.stat(config.run_folder.retraining)
    read = Manifest.load_if_present(config.run_folder.manifest) if is_retraining else None
    if not read:
        return names
    return [names[at if each.part is None else each.part] for at, each in enumerate(read.train.sources)]


def _source_parts(line: dict[str, Any]) -> Iterator[tuple[int, float, int]]:
    """The number, loss and tokens of each source that had a part in an update."""
    if not line.get("skipped"):
        parts = enumerate(zip(line.get("source_losses", ()), line.get("source_tokens", ()), strict=False))
        yield from ((source, loss, tokens) for source, (loss, tokens) in parts if loss is not None)


def mixture_figures(config: RunConfig) -> list[dict[str, Any]]:
    """For each source: its tokens, and its loss over the last tenth of the steps that it was in."""
    names = source_names(config)
    if len(names) == 1:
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


def training_curve(folder: RunFolder, most_points: int, first_step: int = 0) -> Points:
    curve = Curve(most_points)
    for line in stream_lines(folder.metrics):
        if line["step"] >= first_step and not line.get("skipped"):
            curve.add(line["step"], line["loss"])
    return curve.points


def evaluation_curves(folder: RunFolder) -> dict[str, Curve]:
    sets: dict[str, Curve] = collections.defaultdict(Curve)
    for line in stream_lines(folder.evaluations):  # a starting model is scored at step -1
        sets[line.get("set", EVAL)].add(max(line["step"], 0), line["loss"])
    return sets


class LiveLoss:
    """The loss curve of a job that is running. Each look reads only the new steps."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._tail = LineTail(folder.metrics)
        self._curve = Curve()
        self._restarts = 0

    def charts(self) -> list[str]:
        while lines := self._tail.read():
            if self._restarts != self._tail.restarts:
                self._curve, self._restarts = Curve(), self._tail.restarts
            for line in lines:
                self._curve.add(line["step"], None if line.get("skipped") else line["loss"])
        series = {"training": self._curve.points, "evaluation": evaluation_curves(self._folder)[EVAL].points}
        return [line_chart("Loss", series)] if self._curve.points else []


def curves(config: RunConfig) -> list[str]:
    sets = evaluation_curves(config.run_folder)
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
