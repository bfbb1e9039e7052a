"""The README of an exported model: where it came from, what it was trained on, and how it scored."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from headrace import model_files
from headrace.datasets.manifest import EVAL, Manifest
from headrace.run_folder import stream_lines
from tasks.reports.lineage import Ancestor, ancestors_of
from tasks.reports.summary import RunSummary
from tpu_jobs.huggingface.sources import SavedRun, split_checkpoint
from tpu_jobs.model.architecture import ADAPTER_FIELDS
from tpu_jobs.model.weight_specs import weight_count
from tpu_jobs.progress import Progress

_SETTINGS = ("opt_type", "learning_rate", "lr_schedule_type", "max_target_length", "dtype")


def _code(text: object) -> str:
    """A name or a path stays text, whatever it holds."""
    plain = " ".join(str(text).replace("|", "\\|").split())
    fence = "`" * (max(map(len, re.findall("`+", plain)), default=0) + 1)
    return f"{fence} {plain} {fence}" if "`" in plain else f"`{plain}`"


def _table(header: list[str], rows: Iterable[list[Any]]) -> str:
    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (header, ["---"] * len(header), *rows))


def _name(location: str) -> str:
    """Without the folders above it, which are private, and without a pattern below it."""
    parts = [part for part in location.split("/") if part and not re.search(r"[*?{@]", part)]
    return parts[-1] if parts else "data"


def _model_name(location: str) -> str:
    return location if model_files.on_hub(location) else _name(split_checkpoint(location)[0].path)


def _data_name(name: str) -> str:
    """Of a split: a path, or those of a mixture. A TFDS name is no path."""
    return ", ".join(_name(each) if re.search(r"(^|\s)/|\w://", each) else each for each in name.split(";"))


def _records(run: Ancestor) -> int | None:
    if not run.candidate:
        return Manifest.load(run.folder.manifest).train.records
    effort = run.candidate.effort
    return effort.new_documents + effort.replayed_documents if effort else None


def _training(run: Ancestor) -> list[Any]:
    settings = run.lineage.settings
    kind = "chat tuning" if settings.get("use_sft") else "DPO" if settings["use_dpo"] else "next token"
    data = _code(_data_name(run.lineage.data))
    return [_code(run.run_name), kind, data, _records(run), _code(run.lineage.data_fingerprint)]


def _scores(run: SavedRun) -> Iterator[str]:
    summary = RunSummary.load_if_present(run.folder.summary)
    final = summary if summary and summary.status == "completed" and summary.steps == run.step else None
    at_step = (line for line in stream_lines(run.folder.evaluations) if line["step"] == run.step - 1)
    sets = {line.get("set", EVAL): line for line in at_step} | (final.evaluations if final else {})
    keys = "loss", "bits_per_byte", "start_loss"
    rows = [[_code(name), *map(figures.get, keys)] for name, figures in sets.items()]
    if rows:
        yield _table(["Held-out set", "Loss", "Bits per byte", "Loss before this run"], rows)
    tasks = final.tasks.items() if final else ()
    rows = [[_code(task), _code(name), value] for task, metrics in tasks for name, value in metrics.items()]
    if rows:
        yield _table(["Task", "Metric", "Value"], rows)


def model_card(run: SavedRun) -> str:
    line, start = ancestors_of(run.checkpoint)
    shape = run.record.architecture
    head: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["headrace"]}
    if start and model_files.on_hub(start):
        head["base_model"] = start
    tokens = Progress.of_checkpoint(run.folder, run.step).tally.get("tokens", 0)
    values = {key: run.record.settings[key] for key in _SETTINGS}
    values |= shape.model_dump(include=ADAPTER_FIELDS, exclude_none=True)
    settings = ", ".join(_code(f"{key}={value}") for key, value in values.items())
    origin = _code(_model_name(start)) if start else "new weights"
    blocks = [
        f"---\n{yaml.safe_dump(head, sort_keys=False)}---",
        f"# {_code(run.folder.path.rpartition('/')[2])}",
        f"A {shape.family} model of {weight_count(shape):,} weights, trained with Headrace for {run.step:,} steps on "
        f"{tokens:,} target tokens, with {settings}.",
        "## Lineage and data",
        f"It started from {origin}, and was trained by these runs in turn.",
        _table(["Run", "Objective", "Data", "Records", "Fingerprint"], map(_training, reversed(line))),
        "## Scores",
        *([*_scores(run)] or ["This checkpoint has not been scored."]),
    ]
    return "\n\n".join(blocks) + "\n"
