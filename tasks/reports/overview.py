"""What a reader asks first of a run: how it ended, what was trained on what, when, at what cost, and how good it is."""

import datetime
import math
from collections.abc import Sequence
from typing import Any

from headrace.datasets.manifest import EVAL, Manifest
from headrace.errors import counted
from headrace.registry import now
from headrace.run_folder import RunFolder
from tasks.reports.description import duration, minute, rounded
from tasks.reports.summary import RunSummary
from tasks.reports.training import measured_on
from tpu_jobs.protocol.history import outcomes
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import Heartbeat
from tpu_jobs.run_record import RunRecord

Fact = tuple[str, str]

_DECISIONS = {
    "promoted": "Promoted to champion",
    "rejected": "Rejected, so this model is not used",
    "undecided": "Undecided, so this model is not used",
    "rolled_back": "Promoted, and rolled back since",
    "withdrawn": "Withdrawn, as it was taught documents that had to be forgotten",
}


def ending(summary: RunSummary) -> str:
    """How it ended, and why."""
    if summary.status in ("failed", "cancelled"):
        saved = f" It has {counted(summary.steps, 'step')} saved." if summary.steps else ""
        return f"{summary.error}{saved}"
    if summary.promotion:
        return f"{_DECISIONS[summary.promotion]}: {(summary.reason or '').rstrip('.')}."
    if summary.reason:
        return summary.reason
    why = ", at the end of the data" if summary.stopped_by == "end_of_data" else ""
    return f"Completed after {counted(summary.steps, 'step')}{why}." if summary.steps else "Completed."


def _score(figures: dict[str, Any], other: str) -> str:
    key, name = ("bits_per_byte", "bits per byte") if figures["bits_per_byte"] else ("loss", "loss")
    text = f"{figures[key]:.3f} {name}"
    start = figures.get(f"start_{key}")
    if start:
        change = figures[key] / start - 1
        text += f", {abs(change):.1%} {'worse' if change > 0 else 'better'} than its starting model's {start:.3f}"
    elif figures.get("against", {}).get(key):
        text += f", against {figures['against'][key]:.3f} for {other}"
    if "exact_match" in figures:
        text += f"; {figures['exact_match']:.1%} answered exactly"
    return text + (f"; loss {figures['loss']:.3f}" if key != "loss" else "")


def _metrics(of_a_task: dict[str, Any]) -> str:
    figures = {name: value for name, value in of_a_task.items() if isinstance(value, int | float)}
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items() if not name.endswith("_stderr"))


def scores(summary: RunSummary) -> list[Fact]:
    sets = summary.evaluations
    other = summary.stages.get("evaluate", {}).get("against", "the other model")
    found = []
    if not sets and summary.eval_loss is not None:  # of the first release
        sets = {EVAL: {"loss": summary.eval_loss, "bits_per_byte": summary.eval_bits_per_byte}}
    data = measured_on(summary) if sets else {}
    for name, figures in sets.items():
        text = _score(figures, other) + (f"; measured on {data[name]}" if name in data else "")
        found.append((f"On {'held-out data' if name == EVAL else name}", text))
    if summary.gate_bits_per_byte:
        found.append(("On the gate set", f"{summary.gate_bits_per_byte:.3f} bits per byte"))
    for task, metrics in summary.tasks.items():
        beside = f", against {_metrics(metrics['against'])} for {other}" if "against" in metrics else ""
        found.append((f"On {task}", _metrics(metrics) + beside))
    if not found and summary.train_loss is not None:
        found.append(("Training loss", f"{summary.train_loss:.3f}; there was no held-out data to score it on"))
    return found


def whereabouts(summary: RunSummary) -> list[Fact]:
    return [("Folder", summary.run_dir), ("Report", RunFolder(summary.run_dir).report)]


def in_short(summary: RunSummary, links: Sequence[Fact] = ()) -> str:
    """For the state of a flow run, which the UI shows without its line breaks."""
    facts = [*links, *scores(summary), *whereabouts(summary)]
    return "\n• ".join([ending(summary), *(f"{label}: {text}" for label, text in facts)])


def _model(summary: RunSummary, record: RunRecord) -> str:
    is_chat = record.settings["use_sft"] or "long_conversations" in summary.stages["train"]
    shape, settings = record.architecture, record.settings
    start = settings["load_full_state_path"] or settings["load_parameters_path"]
    how = "tuned on preferences" if settings["use_dpo"] else "tuned for chat" if is_chat else "trained"
    how += f" with adapters of rank {shape.lora_rank}" if shape.lora_rank else ""
    size = f"{rounded(summary.weights or 0)} weights in {counted(shape.base_num_decoder_layers, 'layer')}"
    return f"{size} ({shape.family}), {how} from {start or 'new weights'}"


def _data(summary: RunSummary, manifest: Manifest) -> str:
    trained = summary.stages.get("train", {})
    if "tokens" not in trained:
        return manifest.train.name
    amount = f"{rounded(trained['tokens'])} tokens of {counted(trained['documents'], 'document')}"
    return f"{amount} ({manifest.train.name})"


def _when(summary: RunSummary, folder: RunFolder) -> str:
    """From the first start, however often it was resumed."""
    started = summary.started_at
    beats = (Heartbeat.load_if_present(job.heartbeat(0)) for job in JobFolder.all_of(folder))
    first = next((beat.started_at for beat in beats if beat and beat.started_at), None)
    if first:
        started = min(started, datetime.datetime.fromtimestamp(first, datetime.UTC).isoformat())
    start, end = minute(started), minute(now())
    return f"{start} UTC" if start == end else f"{start} to {end.removeprefix(start[:11])} UTC"


def _cost(summary: RunSummary, folder: RunFolder) -> str:
    places = ", ".join(dict.fromkeys(each.place for each in outcomes(folder).values()))
    held = f"{duration(sum(summary.paid_seconds.values()))} ({places})"
    held += f" in {summary.attempts} attempts" if summary.attempts > 1 else ""
    paid = f"{summary.chip_hours:,.2f} chip-hours" if summary.chip_hours else "no chip-hours"
    return f"{held}, {paid}; {summary.goodput or 0:.0%} of the time went into steps that were kept"


def overview(summary: RunSummary) -> list[Fact]:
    folder = RunFolder(summary.run_dir)
    facts = []
    # A call that was refused for its name must not describe the run that has it.
    record = RunRecord.load_if_present(folder.record) if "train" in summary.stages else None
    if record:
        facts += [("Model", _model(summary, record)), ("Data", _data(summary, Manifest.load(folder.manifest)))]
    facts.append(("When", _when(summary, folder)))
    if summary.attempts:
        facts.append(("Cost", _cost(summary, folder)))
    elif summary.chip_hours:
        facts.append(("Cost", f"{summary.chip_hours:,.2f} chip-hours"))
    facts += scores(summary)
    if record and summary.train_loss and not (record.settings["load_parameters_path"] or record.settings["use_dpo"]):
        guessing = math.log(record.architecture.vocab_size)
        facts.append(("For scale", f"guessing has a loss of {guessing:.3f}, and lower is better"))
    return facts
