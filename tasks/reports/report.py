"""`report.html`: one page about a run, failed or not, that needs nothing beside it."""

from collections.abc import Mapping

from configs.run_config import RunConfig
from headrace import storage
from tasks.reports.lineage import lineage_of, lineage_table
from tasks.reports.rendering import html_table, html_text, to_html
from tasks.reports.summary import RunSummary
from tasks.runners.stage import StageRecord, Table
from tasks.stages.train import attempts_table, curves

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2937; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #e5e7eb } svg { max-width: 100%; height: auto; display: block }
table { border-collapse: collapse; margin: 1rem 0 } th { text-align: left }
td { white-space: pre-wrap; overflow-wrap: anywhere }
th, td { padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #d1d5db; vertical-align: top; min-width: 4rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere } .warning, .error { padding: .4rem .8rem; border-left: 3px solid }
.warning { background: #fffbeb; border-color: #d97706 } .error { background: #fef2f2; border-color: #dc2626 }
.completed, .promoted { color: #15803d } .failed, .rejected { color: #dc2626 }
.cancelled, .skipped, .undecided { color: #6b7280 }
.timeline { width: 100% } .timeline td:last-child { width: 65% }
.bar { height: 1.2rem; min-width: 2px; background: #2563eb }
"""


def _timeline(records: Mapping[str, StageRecord]) -> str:
    total, elapsed, rows = sum(record.seconds for record in records.values()) or 1, 0.0, []
    for name, record in records.items():
        notes = ", cached" * record.summary()["cached"] + f", {record.attempts} attempts" * (record.attempts > 1)
        bar = f'<div class="bar" style="margin-left:{elapsed / total:.2%};width:{record.seconds / total:.2%}"></div>'
        rows.append(f"<tr><td>{name}</td><td>{record.seconds:,.1f} s{notes}</td><td>{bar}</td></tr>")
        elapsed += record.seconds
    return f'<table class="timeline">{"".join(rows)}</table>'


def render_report(config: RunConfig, summary: RunSummary, records: Mapping[str, StageRecord]) -> str:
    name = html_text(summary.run_name)
    figures = {"Steps": summary.steps, "Stopped by": summary.stopped_by}
    losses = {
        "Training loss": summary.train_loss,
        "Evaluation loss": summary.eval_loss,
        "Bits per byte": summary.eval_bits_per_byte,
        "On the gate set": summary.gate_bits_per_byte,
    }
    figures |= {label: f"{value:.4f}" for label, value in losses.items() if value is not None}
    figures |= {"Chip-hours": f"{summary.chip_hours:.2f}"} if summary.chip_hours else {}
    figures |= {"Goodput": f"{summary.goodput:.0%}"} if summary.goodput else {}
    verdict = summary.promotion or summary.status
    parts = [f'<h1>{name}: <span class="{verdict}">{verdict}</span></h1>']
    parts += [f'<pre class="error">{html_text(summary.error)}</pre>'] * bool(summary.error)
    parts += [f"<p>{html_text(summary.reason)}</p>"] * bool(summary.reason)
    parts += [html_table(Table([*figures], [[*figures.values()]]))] * bool(summary.steps)
    parts += ["<h2>Timeline</h2>", _timeline(records)]
    for stage, record in reversed([*records.items()]):  # the last stage is what a reader came for
        if record.description:
            parts += [f"<h2>{stage.capitalize()}</h2>", to_html(record.description)]
        elif stage == "train":
            parts += ["<h2>Train</h2>", *curves(config), html_table(attempts_table(config))]
    if "train" in records and storage.stat(config.run_folder.record):
        parts += ["<h2>Lineage</h2>", html_table(lineage_table(lineage_of(config.run_folder)))]
    parts.append(
        f"<h2>Settings</h2><details><summary>All settings</summary><pre>{html_text(config.to_yaml())}</pre></details>"
    )
    head = (
        '<meta charset="utf-8"><meta name="viewport" '
        f'content="width=device-width"><title>{name}</title><style>{_STYLE}</style>'
    )
    return "\n".join(['<!doctype html><html lang="en">', head, *parts, "</html>"])
