"""`history.html`: one page about a model over all its nights."""

import contextlib
import logging
from collections.abc import Mapping
from typing import NamedTuple

from headrace import storage
from headrace.errors import HeadraceError, counted
from headrace.registry import Candidate, Quarantined, Records, Registry
from headrace.schema import DamagedFileError, Frozen, Stored
from tasks.reports.charts import line_chart
from tasks.reports.description import Description, Table, minute
from tasks.reports.report import render_page
from tasks.reports.summary import RunSummary

log = logging.getLogger(__name__)

_NIGHTS_IN_THE_ARTIFACT = 30
_LONGEST_REASON = 1000


class _OtherNight(Frozen):
    """One that gave no candidate, or several in a row that ended alike."""

    run_name: str
    started_at: str
    status: str
    reason: str
    chip_hours: dict[str, float]  # by run: a resumed one counts its earlier attempts too
    count: int = 1
    candidates_before: int


class _OtherNights(Stored):
    nights: tuple[_OtherNight, ...] = ()


def _other_nights(content: bytes | None) -> tuple[_OtherNight, ...]:
    with contextlib.suppress(DamagedFileError):  # only the page needs them
        return _OtherNights.parse(content, "").nights if content else ()
    return ()


def _note_night(registry: Registry, records: Records, summary: RunSummary) -> None:
    """Its folder may be pruned, and the registry holds only candidates."""
    night = _OtherNight(
        **summary.model_dump(include={"run_name", "started_at", "status"}),
        reason=(summary.reason or summary.error or "")[:_LONGEST_REASON],
        chip_hours={summary.run_name: summary.chip_hours} if summary.chip_hours else {},
        candidates_before=len(records.candidates),
    )

    def with_night(content: bytes | None) -> bytes:
        nights = list(_other_nights(content))
        alike = {"status", "reason", "candidates_before"}
        if nights and nights[-1].model_dump(include=alike) == night.model_dump(include=alike):
            last = nights[-1]
            nights[-1] = night.replace(count=last.count + 1, chip_hours=last.chip_hours | night.chip_hours)
        else:
            nights.append(night)
        return _OtherNights(nights=tuple(nights)).model_dump_json().encode()

    storage.update(registry.nights, with_night)


class _Row(NamedTuple):
    when: str
    run_name: str
    outcome: str
    figures: list[object]
    reason: str


def quarantine_table(held: Mapping[str, Quarantined]) -> Table:
    return Table(
        ("Shard", "Since (UTC)", "Why"), [(path, minute(each.since), each.explanation) for path, each in held.items()]
    )


def _score(candidate: Candidate, records: Records, name: str) -> str | None:
    """On the set as it is, or else as it last was for this candidate."""
    if score := candidate.score_on(records.gate_sets[name]):
        return f"{score:.4f}"
    earlier = [gate for gate in records.outgrown.get(name, ()) if candidate.score_on(gate)]
    return f"{candidate.score_on(earlier[-1]):.4f} (on {earlier[-1].documents:,})" if earlier else None


def _task_labels(records: Records) -> list[str]:
    return [*dict.fromkeys(score.label for each in records.candidates for score in each.task_scores)]


def _row(candidate: Candidate, records: Records, labels: list[str]) -> _Row:
    figures: list[object] = [_score(candidate, records, name) for name in records.gate_sets]
    figures += map({each.label: f"{each.value:.4f}" for each in candidate.task_scores}.get, labels)
    if effort := candidate.effort:
        figures += [effort.new_documents, effort.replayed_documents, effort.tokens]
        figures += [f"{effort.seconds / 60:,.1f}", f"{effort.chip_hours:,.2f}"]
    else:
        figures += [None] * 5
    when = minute(candidate.trained_at or candidate.decided_at)
    return _Row(when, candidate.run_name, records.standing(candidate), figures, candidate.reason)


def _rows(records: Records, others: tuple[_OtherNight, ...]) -> list[_Row]:
    """The latest first."""
    labels = _task_labels(records)
    placed = [((at, 1), _row(each, records, labels)) for at, each in enumerate(records.candidates)]
    for each in others:
        figures: list[object] = [None] * (len(records.gate_sets) + len(labels) + 4) + [
            f"{sum(each.chip_hours.values()):,.2f}" if each.chip_hours else None
        ]
        reason = each.reason if each.count == 1 else f"{each.count:,} times in a row: {each.reason}"
        placed.append(
            ((each.candidates_before, 0), _Row(minute(each.started_at), each.run_name, each.status, figures, reason))
        )
    return [row for _, row in sorted(placed, key=lambda each: each[0])][::-1]


def _charts(records: Records) -> list[str]:
    numbered = list(enumerate(records.candidates, 1))
    charts = []
    for name, gate in records.gate_sets.items():
        # Only these, since one ruined candidate would flatten the whole curve.
        promoted = [
            (at, score) for at, each in numbered if each.decision == "promoted" and (score := each.score_on(gate))
        ]
        if promoted:
            charts.append(line_chart(f"Bits per {gate.unit} on {name}", {"promoted": promoted}, unit="candidate"))
    on_tasks = [(at, score) for at, each in numbered if each.decision == "promoted" for score in each.task_scores]
    for label in _task_labels(records):
        if promoted := [(at, score.value) for at, score in on_tasks if score.label == label]:
            charts.append(line_chart(label, {"promoted": promoted}, unit="candidate"))
    if tokens := [(at, each.effort.tokens / 1e6) for at, each in numbered if each.effort]:
        charts.append(line_chart("Millions of tokens", {"trained on": tokens}, from_zero=True, unit="candidate"))
    return charts


def _write_page(registry: Registry, records: Records) -> Description:
    others = _other_nights(storage.read_from(registry.nights, 0))
    efforts = [each.effort for each in records.candidates if each.effort]
    rows = _rows(records, others)
    charts = _charts(records)
    held = quarantine_table(records.quarantined)
    champion = f"The champion is {records.champion.run_name}" if records.champion else "There is no champion yet"
    by_run = {name: hours for each in others for name, hours in each.chip_hours.items()}
    by_run |= {each.run_name: each.effort.chip_hours for each in records.candidates if each.effort}
    tokens = sum(each.tokens for each in efforts)
    headline = (
        f"{champion}, after {counted(len(records.candidates), 'candidate')}, {tokens:,} tokens and "
        f"{sum(by_run.values()):,.2f} chip-hours. In quarantine: {counted(len(held.rows), 'shard')}."
    )
    if records.backlog and records.backlog.documents:
        headline += f" Waiting after the last night: {counted(records.backlog.documents, 'document')}."
    scored_on = *records.gate_sets, *_task_labels(records)
    header = ("UTC", "Run", "Outcome", *scored_on, "New", "Replayed", "Tokens", "Minutes", "Chip-hours", "Why")
    kept = {*storage.list_folder(registry.base).folders}
    page = {"headline": headline, "charts": charts, "held": held, "header": header, "rows": rows, "kept": kept}
    storage.write(registry.history, render_page("history", **page, model=registry.model_name).encode())
    latest = Table((*header[:3], "Why"), [(*row[:3], row.reason) for row in rows[:_NIGHTS_IN_THE_ARTIFACT]])
    return Description(
        headline, {"page": registry.history}, tables=[held, latest] if held.rows else [latest], charts=charts
    )


def refresh(registry: Registry, night: RunSummary | None = None) -> Description | None:
    """Writes the page, and returns its latest nights for an artifact. A fault only warns: what it tells of is done."""
    try:
        records = registry.read()
        if night and not night.promotion:
            _note_night(registry, records, night)
        return _write_page(registry, records)
    except (HeadraceError, OSError) as error:
        log.warning("%s", f"The model's history could not be written: {error}")
        return None
