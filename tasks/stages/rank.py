"""Stage: rank the trials of `tune`, with their curves in one plot."""

from collections.abc import Sequence
from typing import Any

from headrace.datasets.manifest import Manifest
from headrace.errors import HeadraceError, SettingsError, counted
from tasks.reports.charts import MOST_SERIES, Points, line_chart
from tasks.reports.description import Description, Table
from tasks.reports.training import training_curve
from tasks.runners.stage import stage
from tasks.trials import Measure, TrialResult, common_measure, edge_warnings, ranked, shown

_MEASURES = {
    "tasks": "Task score",
    "bits_per_byte": "Bits per byte",
    "loss": "Evaluation loss",
    "train_loss": "Training loss",
}
_POINTS_A_CURVE = 50


def _curve(result: TrialResult) -> Points:
    """Smoothed, and without the steep start, beside which the trials would look alike."""
    return training_curve(result.trial.config.run_folder, _POINTS_A_CURVE, first_step=result.summary.steps // 10)


def _warnings(results: list[TrialResult], completed: list[TrialResult], measure: Measure) -> list[str]:
    judged = [each.trial for each in results if each.status in ("completed", "diverged")]
    warnings = edge_warnings(completed[0].trial, judged) if completed else []
    if completed and measure == "train_loss":
        warnings.append("There is no held-out data, so the trials are ranked by training loss. Set holdout_fraction.")
    return warnings


def _has_repeated_data(result: TrialResult) -> bool:
    records = Manifest.load(result.trial.config.run_folder.manifest).train.records
    return bool(records and result.summary.stages["train"]["documents"] > records)


def _require_comparable_scores(completed: list[TrialResult], measure: Measure) -> None:
    """What only shows once the trials have run."""
    if len({tuple(figures["documents"] for figures in each.evaluations) for each in completed}) > 1:
        raise SettingsError(
            "The trials were scored on different parts of the held-out data, so they cannot be ranked. "
            "Give each a max_target_length that holds all of it."
        )
    if measure == "train_loss" and len(completed) > 1 and any(map(_has_repeated_data, completed)):
        raise SettingsError(
            "The trials read their data more than once, so training loss would rank them by what they know by heart. "
            "Set holdout_fraction, or num_epoch=1, and choose another run_name if you gave one."
        )


def trials_table(trials: Sequence[dict[str, Any]], measure: Measure) -> Table:
    header = ["Rank", *trials[0]["settings"], _MEASURES[measure], "Status", "Steps", "Run"]
    rows = []
    for place, trial in enumerate(trials, 1):
        rank, score = (None, None) if trial["score"] is None else (place, f"{trial['score']:.4f}")
        values = map(shown, trial["settings"].values())
        rows.append([rank, *values, score, trial["status"], trial["steps"] or None, trial["run_name"]])
    return Table(header, rows)


def _require_an_answer(trials: list[dict[str, Any]]) -> None:
    unfinished = [each for each in trials if each["status"] not in ("completed", "diverged")]
    if unfinished:
        first = unfinished[0]
        raise HeadraceError(
            f"{len(unfinished)} of {counted(len(trials), 'trial')} did not finish; the same command goes on with them. "
            f"{first['run_name']}: {first['error']}"
        )
    if trials[0]["status"] == "diverged":
        raise HeadraceError(f"Every trial diverged. {trials[0]['run_name']}: {trials[0]['error']}")


@stage("rank", _require_an_answer)
def rank_trials(results: list[TrialResult]) -> tuple[list[dict[str, Any]], Description]:
    """The best comes first."""
    measure = common_measure(results)
    results = ranked(results, measure)
    trials = [each.fields(measure) for each in results]
    completed = [each for each in results if each.status == "completed"]
    _require_comparable_scores(completed, measure)
    curves = {each.trial.label: _curve(each) for each in completed[:MOST_SERIES]}
    title = "Training loss" + (f" of the best {MOST_SERIES}" if len(completed) > MOST_SERIES else "")
    charts = [line_chart(title, curves)] if any(curves.values()) else []
    headline = counted(len(results), "trial") + (f"; the best has {completed[0].trial.label}" if completed else "")
    counts = {"ranked_by": measure, "trials": trials, "best": trials[0] if completed else None}
    warnings = _warnings(results, completed, measure)
    return trials, Description(headline, counts, False, [trials_table(trials, measure)], warnings, charts)
