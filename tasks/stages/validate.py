"""Stage: check the shards."""

import collections

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.datasets.manifest import Manifest
from headrace.errors import counted
from headrace.validation.findings import by_kind
from headrace.validation.report import ValidationReport
from headrace.validation.validate import validate_on
from tasks.reports.description import Description, Table
from tasks.runners.cache_use import note_for_removal
from tasks.runners.stage import current_runner, stage
from tasks.starting.starting_point import vocab_size_for_ids

_LISTED_PROBLEMS = 100
_LOGGED_WARNINGS = 10
_STATISTICS = {
    "documents": "Documents read",
    "total_length": "Total length",
    "shortest": "Shortest",
    "median": "Median length, about",
    "p99": "99th percentile, about",
    "longest": "Longest",
    "empty": "Empty",
    "not_utf8": "Not UTF-8",
    "duplicates": "Exact duplicates",
    "bad_records": "Damaged records",
    "held_out": "Held out for evaluation",
}


def describe_validation(report: ValidationReport) -> Description:
    is_first_look = report.shards_read >= len(report.manifest.train.shards)
    # Few writers of Parquet add checksums, and a reader cannot mend that. It stays in the table.
    unsaid = ("ignored",) if is_first_look else ("ignored", "no_checksums")
    warnings = [str(each) for each in report.problems if each.severity == "warning" and each.kind not in unsaid]
    splits = report.statistics.values()
    statistics = [(label, *(getattr(split, name) for split in splits)) for name, label in _STATISTICS.items()]
    if any(split.redacted for split in splits):
        statistics.append(("Redacted", *(by_kind(split.redacted) for split in splits)))
    listed = report.problems[:_LISTED_PROBLEMS]
    problems = [
        (each.severity, each.kind, each.file, f"line {each.line}" if each.line else each.offset, each.message)
        for each in listed
    ]
    tables = [Table(("Severity", "Kind", "File", "Offset", "Message"), problems)] if problems else []
    records = "records not counted" if report.records is None else counted(report.records, "record")
    records = records if report.manifest.train.sources else counted(len(report.manifest.eval_sets), "evaluation set")
    logged = warnings[:_LOGGED_WARNINGS]
    if len(warnings) > len(logged):
        logged.append(f"and {len(warnings) - len(logged):,} more warnings")
    headline = f"{report.mode}, {records}, {counted(len(report.errors), 'error')}, {counted(len(warnings), 'warning')}"
    counts: dict[str, object] = {
        "records": report.records,
        "shards_read": report.shards_read,
        "errors": len(report.errors),
    }
    counts |= {"warnings": len(warnings), "bad_records": sum(split.bad_records for split in splits)}
    # A holdout's values are counted with the training shards that it is taken from.
    redacted = sum((collections.Counter(split.redacted) for split in splits), collections.Counter[str]())
    counts |= {"redacted": dict(redacted), "forgotten": sum(split.forgotten for split in splits)}
    headline += f"; redacted {by_kind(redacted)}" if redacted else ""
    tables.append(Table(("", *report.statistics), statistics))
    return Description(headline, counts, not report.shards_read, tables, logged)


def vocab_size_to_check(config: RunConfig, manifest: Manifest) -> int | None:
    return vocab_size_for_ids(config) if any(split.columns.token_ids for _, split in manifest.splits()) else None


@stage("validate", ValidationReport.require_ok)
def validate_shards(config: RunConfig, manifest: Manifest) -> tuple[ValidationReport, Description]:
    fan_out = current_runner().fan_out("validate", config)
    vocab_size = vocab_size_to_check(config, manifest)
    report = validate_on(fan_out, manifest, config.checks, vocab_size, Cache(config.cache_dir))
    note_for_removal(config.cache_dir, report.copies_with_forgotten)
    return report, describe_validation(report)
