"""`report.html`: one page about a run, failed or not, for a colleague who was not there.

Like every page that `render_page` makes, it is one file that needs nothing beside it.
"""

import importlib.resources
from collections.abc import Mapping
from typing import Any

import jinja2

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import counted
from headrace.run_folder import RunFolder
from tasks.reports.description import Description, StageRecord, Table, cell_text
from tasks.reports.lineage import lineage_of
from tasks.reports.overview import ending, overview
from tasks.reports.summary import RunSummary
from tasks.reports.training import attempts_table, curves, measured_on, rollbacks, sets_table
from tpu_jobs.run_record import RunRecord

_LONGEST_UNBROKEN_CELL, _CHARACTERS_ON_A_PHONE = 24, 42
# What these stages find is the run's result, and comes first.
_DECIDING = {"rank": "Ranking", "promote": "The gate"}
_NOT_CURATED = "The data was used as it came, without curation."
_CURATED_ELSEWHERE = "The data was curated before this run. For a trial, its tuning's report has the counts."


def _is_too_wide_for_a_phone(table: Table) -> bool:
    """Two columns always fit, since text wraps."""
    widths = (max(len(cell_text(cell)) for cell in column) for column in zip(table.header, *table.rows, strict=False))
    return len(table.header) > 3 or (len(table.header) == 3 and sum(widths) > _CHARACTERS_ON_A_PHONE)


# Read now: an upgrade during a long run must not give this code another release's templates.
_FILES = importlib.resources.files(__package__).joinpath("templates").iterdir()
_LOADER = jinja2.DictLoader({file.name: file.read_text(encoding="utf-8") for file in _FILES})
_PAGES = jinja2.Environment(loader=_LOADER, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
_PAGES.filters["text"] = cell_text
_PAGES.tests["prose"] = lambda cell: len(cell_text(cell)) > _LONGEST_UNBROKEN_CELL
_PAGES.tests["name"] = lambda cell: len(cell_text(cell)) <= _CHARACTERS_ON_A_PHONE and " " not in cell_text(cell)
_PAGES.tests["too_wide_for_a_phone"] = _is_too_wide_for_a_phone


def render_page(template: str, **values: Any) -> str:
    return _PAGES.get_template(f"{template}.html").render(values)


def _lineage(folder: RunFolder) -> Description:
    lineage = lineage_of(folder)
    origins = [
        ("Started from", lineage.parent or "new weights"),
        ("Data", lineage.data),
        ("Data fingerprint", lineage.data_fingerprint),
        ("Tokenizer fingerprint", lineage.tokenizer_fingerprint),
        ("Code version", lineage.code_version),
    ]
    changes = RunRecord.load(folder.record).changes
    rows = [(each.from_step, each.setting, str(each.before), str(each.after)) for each in changes]
    return Description("", {}, tables=[Table((), origins), Table(("From step", "Setting", "Was", "Is"), rows)])


def _health(config: RunConfig, summary: RunSummary, trained: Description | None) -> Description:
    """Without `trained`, the job did not finish."""
    tables = [attempts_table(config)]
    if not trained:
        return Description("", {}, tables=tables, warnings=rollbacks(config), charts=curves(config))
    skipped = counted(trained.counts["skipped_steps"], "step")
    back = counted(len(summary.rollbacks), "rollback")
    headline = f"It took {counted(summary.attempts, 'attempt')}, with {skipped} skipped for spikes and {back}."
    return Description(headline, {}, tables=tables, warnings=trained.warnings, charts=trained.charts)


def _evaluation(summary: RunSummary, trained: Description | None, scored: Description | None) -> Description:
    # A run that fails after its training has no scores in its summary.
    of_the_job = [table for table in trained.tables if table.topic == "sets"] if trained else []
    of_the_summary = sets_table(summary.evaluations, measured_on(summary))
    sets = of_the_job[0] if of_the_job and not summary.evaluations else of_the_summary
    more = [table for table in scored.tables if table.topic != "sets"] if scored else []
    if not sets.rows and not more:
        return Description("There was no held-out data. holdout_fraction sets some aside.", {})
    headline = "On a set, lower is better. Bits per byte compare across tokenizers, and losses do not."
    return Description(
        headline if sets.rows else "", {}, tables=[sets, *more], warnings=scored.warnings if scored else ()
    )


def _in_detail(summary: RunSummary, trained: Description | None) -> Description:
    tables = [table for table in trained.tables if not table.topic] if trained else []
    held = sum(summary.paid_seconds.values())
    if held:
        shares = [(name, f"{seconds:,.0f}", f"{seconds / held:.1%}") for name, seconds in summary.paid_seconds.items()]
        tables.append(Table(("Where the time went", "Seconds", "Share"), shares))
    return Description("", {}, tables=tables)


def render_report(config: RunConfig, summary: RunSummary, records: Mapping[str, StageRecord]) -> str:
    folder = config.run_folder
    stages = {name: record.description for name, record in records.items() if record.description.headline}
    sections = {title: stages.pop(name)._replace(headline="") for name, title in _DECIDING.items() if name in stages}
    has_job = "train" in records and bool(storage.stat(folder.record))
    last = next(reversed([*records]), "")
    if not has_job and last in stages and last not in ("curate", "evaluate"):  # a check, or what refused the run
        sections[last.capitalize()] = stages.pop(last)
    if (has_job and records["train"].attempts) or "curate" in stages:
        no_counts = Description(_CURATED_ELSEWHERE if config.curation.is_wanted else _NOT_CURATED, {})
        curated = stages.pop("curate", no_counts)
        sections["Curation"] = curated._replace(tables=curated.tables[:1])
        examples = curated.tables[1:]
        if examples:
            stages["curate"] = Description("examples of what it removed", {}, tables=examples)
    trained = stages.pop("train", None)
    if has_job:
        sections["Health"] = _health(config, summary, trained)
    if trained or summary.evaluations or summary.tasks:
        sections["Evaluation"] = _evaluation(summary, trained, stages.pop("evaluate", None))
    if has_job:
        sections |= {"Lineage": _lineage(folder), "Training in detail": _in_detail(summary, trained)}
    stored = storage.read_from(folder.settings, 0).decode()  # what it was trained with, whoever writes this page
    top = {"summary": summary, "ending": ending(summary), "facts": overview(summary)}
    rest = {"sections": sections, "records": records, "other_stages": stages, "settings": stored or config.to_yaml()}
    return render_page("report", **top, **rest)
