"""The runs in an output folder: as a list with their standing in the registry, and on one page with their curves."""

import collections
from typing import Any

from configs.run_config import GROUP_OF
from headrace import storage
from headrace.datasets.manifest import EVAL
from headrace.errors import SettingsError, listed
from headrace.parallel import map_in_threads
from headrace.registry import records_in
from headrace.run_folder import RunFolder
from headrace.schema import DamagedFileError
from tasks.reports.charts import MOST_SERIES, Points, line_chart
from tasks.reports.description import Description, Table, minute
from tasks.reports.overview import scores
from tasks.reports.report import render_page
from tasks.reports.summary import RunSummary, eval_data_of
from tasks.reports.training import evaluation_curves, training_curve
from tpu_jobs.run_record import RunRecord

_POINTS_A_CURVE = 100
_COLUMNS = {
    "run_name": "Run",
    "started_at": "Started (UTC)",
    "status": "Status",
    "steps": "Steps",
    "eval_data": "Scored on",
    "eval_loss": "Eval loss",
    "eval_bits_per_byte": "Bits/byte",
    "gate_bits_per_byte": "On the gate",
    "chip_hours": "Chip-hours",
    "standing": "Registry",
}


def _facts(path: str) -> dict[str, Any] | None:
    folder = RunFolder(path)
    where = {"run_name": path.rpartition("/")[2], "run_dir": path}  # the folder may have been moved
    known: dict[str, Any] = dict.fromkeys([*_COLUMNS, "model_name"]) | where
    try:
        summary = RunSummary.load_if_present(folder.summary)
    except DamagedFileError:
        return known | {"status": "unreadable"} if storage.stat(folder.record) else None
    if summary and summary.eval_loss and not summary.eval_data:  # of the first release
        summary = summary.replace(eval_data=eval_data_of(folder).get(EVAL))
    if summary:
        return known | summary.without_stages() | where
    record = RunRecord.load_if_present(folder.record)
    if not record:
        return None
    return known | {"status": "unfinished", "steps": folder.steps_saved(), "model_name": record.settings["model_name"]}


def list_runs(base: str, names: list[str] | None = None, model_name: str | None = None) -> list[dict[str, Any]]:
    """Oldest first, or the named ones. With `model_name`, that model's runs and their standing as such."""
    chosen = names or [name for name in storage.list_folder(base).folders if not name.startswith(".")]
    found = map_in_threads(lambda name: _facts(f"{base}/{name}"), chosen)
    if names and None in found:
        raise SettingsError(f"{base} has no run {names[found.index(None)]}. `headrace runs` lists them.")
    standings = {}
    for model, records in records_in(base).items():
        if model_name in (None, model):
            for candidate in sorted(records.candidates, key=lambda each: each == records.champion):
                standings[candidate.run_name] = records.standing(candidate)
    runs = [run | {"standing": standings.get(run["run_name"])} for run in found if run]
    if model_name and not names:
        runs = [run for run in runs if run["standing"] or run["model_name"] == model_name]
    return runs if names else sorted(runs, key=lambda run: run["started_at"] or "~")


def differing_settings(runs: list[dict[str, Any]]) -> dict[str, list[Any]]:
    records = [RunRecord.load_if_present(RunFolder(run["run_dir"]).record) for run in runs]
    values = {key: [record and record.settings.get(key) for record in records] for key in GROUP_OF if key != "run_name"}
    return {key: row for key, row in values.items() if all(records) and any(value != row[0] for value in row)}


def _shown(key: str, value: Any) -> Any:
    if key == "started_at" and value:
        return minute(value)
    return f"{value:.4f}" if value and isinstance(value, float) else value or None


def _set_labels(runs: list[dict[str, Any]]) -> dict[str, str]:
    """Empty if all were scored on the same documents, under whatever path."""
    scored_on = [run["eval_data"] for run in runs if run["eval_data"]]
    contents = [*dict.fromkeys(data.rpartition(" ")[2] for data in scored_on)]
    labels = {data: f"set {contents.index(data.rpartition(' ')[2]) + 1}" for data in scored_on}
    return labels if len(contents) > 1 else {}


def notes_on_sets(runs: list[dict[str, Any]]) -> list[str]:
    labels = _set_labels(runs)
    if not labels:
        return []
    return ["Scores compare only within a set.", *(f"{label} is {data}" for data, label in labels.items())]


def runs_table(runs: list[dict[str, Any]]) -> Table:
    labels = _set_labels(runs)
    runs = [run | {"eval_data": labels.get(run["eval_data"])} for run in runs]
    keys = [key for key in _COLUMNS if any(run[key] for run in runs)]
    return Table([_COLUMNS[key] for key in keys], [[_shown(key, run[key]) for key in keys] for run in runs])


def comparison_table(runs: list[dict[str, Any]], settings: dict[str, list[Any]]) -> Table:
    table = runs_table(runs)
    first, *figures = zip(table.header, *table.rows, strict=True)
    return Table(first, [*figures, *((key, *map(str, values)) for key, values in settings.items())])


def _charts(folders: dict[str, RunFolder]) -> list[str]:
    """Runs share a chart of evaluations only where they were scored on the same documents."""
    by_data: dict[tuple[str, str], dict[str, Points]] = collections.defaultdict(lambda: dict.fromkeys(folders, ()))
    for run, folder in folders.items():
        data = eval_data_of(folder)
        for name, curve in evaluation_curves(folder).items():
            by_data[name, data.get(name, run).rpartition(" ")[2]][run] = curve.points
    charts = {"Training loss": {run: training_curve(folder, _POINTS_A_CURVE) for run, folder in folders.items()}}
    charts |= {f"Loss on {name} {content}": series for (name, content), series in by_data.items()}
    return [line_chart(title, series) for title, series in charts.items() if any(series.values())]


def _scores(runs: list[dict[str, Any]]) -> Table:
    finished = (RunSummary.model_validate(run | {"stages": {}}) for run in runs if run["status"] == "completed")
    return Table(("Run", "Measured", "Score"), [(each.run_name, *fact) for each in finished for fact in scores(each)])


def render_comparison(runs: list[dict[str, Any]], settings: dict[str, list[Any]]) -> str:
    folders = {run["run_name"]: RunFolder(run["run_dir"]) for run in runs}
    if len(folders) > MOST_SERIES:
        raise SettingsError(f"A page can tell at most {MOST_SERIES} curves apart, and {len(folders)} runs are named.")
    rows = [(key, *map(str, values)) for key, values in settings.items()]
    differing = Table(("Setting", *(run["run_name"] for run in runs)), rows)
    lines = notes_on_sets(runs)
    notes = ["\n".join(lines)] if lines else []
    sections = {
        "Results": Description("", {}, tables=[runs_table(runs), _scores(runs)], warnings=notes),
        "Curves": Description("Losses compare only between runs with the same tokenizer.", {}, charts=_charts(folders)),
        "Settings that differ": Description("" if rows else "None that they recorded.", {}, tables=[differing]),
    }
    return render_page("comparison", title=listed([*folders]), sections=sections)
