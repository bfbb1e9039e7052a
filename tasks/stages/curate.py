"""Stage: remove junk, copies and what the evaluation sets hold from the training data."""

from collections.abc import Mapping
from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import Cache
from headrace.curation.curate import curate_on
from headrace.curation.report import CurationReport
from headrace.curation.scratch import Workers
from headrace.datasets.manifest import EVAL, GATE, Manifest, Split
from headrace.datasets.writing import require_unwritten
from headrace.errors import SettingsError, counted, option
from headrace.validation.findings import by_kind
from tasks.reports.description import Description, Table
from tasks.runners.stage import current_runner, stage

_NOTHING_SET = (
    "Nothing is removed, as none of quality_filters, keep_where, languages, deduplicate and decontaminate is set."
)


def _describe(report: CurationReport, config: RunConfig, cached: bool) -> Description:
    total = max(report.documents_in, 1)
    rows: list[tuple[object, ...]] = [("Read", report.documents_in, "", report.bytes_in, "")]
    rows += [
        (name, each.documents, f"{each.documents / total:.1%}", each.bytes, each.why)
        for name, each in report.rules.items()
    ]
    if report.edited_documents:
        why = f"lines and citations, out of {counted(report.edited_documents, 'document')}"
        rows.append(("Cut out by c4", "", "", report.edited_bytes, why))
    rows.append(("Kept", report.documents_out, f"{report.documents_out / total:.1%}", report.bytes_out, ""))
    if report.redacted:
        rows.append(("Redacted", "", "", "", by_kind(report.redacted)))
    quotes = config.output.report_text
    examples = [
        (name, f"{place.file.rpartition('/')[2]}, record {place.record}", *([start] if quotes else []))
        for name, each in report.rules.items()
        for place, start in each.examples
    ]
    tables = [Table(("", "Documents", "Share", "Bytes", "Why"), rows)]
    if examples:
        tables.append(Table(("Removed by", "Document", *(["Its start"] if quotes else [])), examples))
    figures = ("documents_in", "documents_out", "bytes_in", "bytes_out", "removed", "edited_documents", "edited_bytes")
    counts = {name: getattr(report, name) for name in (*figures, "skipped_records", "redacted", "shards_read")}
    counts["removed_bytes"] = {name: each.bytes for name, each in report.rules.items()}
    counts["examples"] = {
        name: [place._asdict() | ({"text": start} if quotes else {}) for place, start in each.examples]
        for name, each in report.rules.items()
    }
    headline = f"{report.documents_out:,} of {counted(report.documents_in, 'document')} kept"
    warnings = report.warnings if config.curation.is_wanted or config.data.redact else (_NOTHING_SET, *report.warnings)
    return Description(headline, counts, cached, tables, warnings)


@stage("curate", CurationReport.require_ok)
def curate_documents(
    config: RunConfig, checked: Manifest, gates: Mapping[str, Split] = {}
) -> tuple[CurationReport, Description]:
    """`gates` are more sets for `decontaminate`."""
    fan_out = current_runner().fan_out("curate", config)
    workers = Workers(Cache(config.cache_dir), fan_out, config.checks.validation_workers)
    against = {GATE if name == EVAL else f"{GATE}:{name}": split for name, split in gates.items()}
    report = curate_on(workers, checked, config.curation, also_against=against)
    return report, _describe(report, config, cached=not any(workers.computed.values()))


class Outputs(NamedTuple):
    """What the stage writes when it runs alone. Each may be empty."""

    to: str
    name: str
    removed: str

    @classmethod
    def checked(cls, to: str, name: str, removed: str) -> "Outputs":
        to, name, removed = (each.strip() for each in (to, name, removed))
        if bool(to) != bool(name):
            raise SettingsError(f"Writing a dataset needs both {option('to')}, a folder, and {option('name')}.")
        if to:
            to = storage.absolute(to)
            require_unwritten(to, name)
        if removed:
            removed = storage.absolute(removed)
            if any(storage.list_folder(removed)):
                raise SettingsError(f"{option('removed')} needs a file's name, and {removed} is a folder.")
        return cls(to, name, removed)


@stage("curate", CurationReport.require_ok)
def curate_to(config: RunConfig, checked: Manifest, outputs: Outputs) -> tuple[CurationReport, Description]:
    if outputs.removed in {shard.file.path for _, split in checked.splits() for shard in split.shards}:
        raise SettingsError(
            f"{option('removed')} would write over {outputs.removed}, which is read as data. Give another path."
        )
    report, description = curate_documents.function(config, checked)
    if outputs.removed:  # also for data that is refused, where it is needed most
        report.write_removals(outputs.removed)
    path = report.write_dataset(outputs.to, outputs.name) if outputs.to and report.ok else None
    places = [f"and written to {path}" if path else "but only in the cache"] if report.ok else []
    places += [f"with a list of the others in {outputs.removed}"] if outputs.removed else []
    headline = ", ".join([description.headline, *places])
    return report, description._replace(headline=headline, counts=description.counts | {"path": path})
