"""`report.html`: one page about a run, failed or not, that needs nothing beside it."""

import importlib.resources
from collections.abc import Mapping

import jinja2

from configs.run_config import RunConfig
from headrace import storage
from headrace.stores.candidates import Lineage
from tasks.reports.description import Description, StageRecord, Table
from tasks.reports.lineage import lineage_of
from tasks.reports.rendering import cell_text
from tasks.reports.summary import RunSummary
from tasks.reports.training import attempts_table, curves, rollbacks
from tpu_jobs.records.run_record import RunRecord

PAGES = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
PAGES.filters["text"] = cell_text
# Read now: an upgrade during a long run must not give this code another release's template.
_TEMPLATE = importlib.resources.files(__package__).joinpath("report.html").read_text()


def _figures(summary: RunSummary) -> Table:
    figures = {"Steps": summary.steps, "Stopped by": summary.stopped_by}
    figures |= {label: f"{value:.4f}" for label, value in summary.scores().items()}
    if summary.gate_bits_per_byte is not None:
        figures["On the gate set"] = f"{summary.gate_bits_per_byte:.4f}"
    if summary.chip_hours:
        figures["Chip-hours"] = f"{summary.chip_hours:.2f}"
    if summary.goodput:
        figures["Goodput"] = f"{summary.goodput:.0%}"
    return Table([*figures], [[*figures.values()]])


def _lineage_table(lineage: Lineage) -> Table:
    rows = [
        ("Started from", lineage.parent or "new weights"),
        ("Data", lineage.data),
        ("Data fingerprint", lineage.data_fingerprint),
        ("Tokenizer fingerprint", lineage.tokenizer_fingerprint),
        ("Code version", lineage.code_version),
    ]
    return Table((), rows)


def render_report(config: RunConfig, summary: RunSummary, records: Mapping[str, StageRecord]) -> str:
    folder, sections = config.run_folder, {}
    for name, record in reversed([*records.items()]):  # the last stage is what a reader came for
        if record.description.headline:
            sections[name] = record.description
        elif name == "train":
            sections[name] = Description(
                "",
                {},
                tables=[attempts_table(config)],
                warnings=rollbacks(config),
                charts=curves(config),
            )
    if held := sum(summary.paid_seconds.values()):
        shares = [(name, f"{seconds:,.0f}", f"{seconds / held:.1%}") for name, seconds in summary.paid_seconds.items()]
        sections["paid time"] = Description("", {}, tables=[Table(("Went to", "Seconds", "Share"), shares)])
    if "train" in records and storage.stat(folder.record):
        sections["lineage"] = Description("", {}, tables=[_lineage_table(lineage_of(folder))])
        if changes := RunRecord.load(folder.record).changes:
            rows = [(each.from_step, each.setting, str(each.before), str(each.after)) for each in changes]
            sections["changed settings"] = Description(
                "", {}, tables=[Table(("From step", "Setting", "Was", "Is"), rows)]
            )
    stored = storage.read_from(folder.settings, 0).decode()  # what it was trained with, whoever writes this page
    page = {"summary": summary, "figures": _figures(summary), "records": records, "sections": sections}
    return PAGES.from_string(_TEMPLATE).render(page, settings=stored or config.to_yaml())
