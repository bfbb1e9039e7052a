"""Stage: check the shards."""

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.datasets.manifest import Manifest
from headrace.errors import SettingsError, counted
from headrace.parallel import FanOut
from headrace.registry import Quarantined
from headrace.validation.report import ValidationReport
from headrace.validation.validate import validate_on
from tasks.reports.description import Description, Table
from tasks.retraining import quarantine
from tasks.retraining.plan import champions_files
from tasks.retraining.quarantine import entry_for
from tasks.runners.stage import current_runner, stage
from tasks.starting.starting_point import vocab_size_for_ids

# Under `on_bad_data=skip`, which training shards fail the checks on their own.


def _fault(config: RunConfig, alone: Manifest, vocab_size: int | None) -> str | None:
    try:
        report = validate_on(FanOut(), alone, config.checks, vocab_size, Cache(config.cache_dir))
    except SettingsError as error:  # other shards have the column
        if alone.train.shards[0].file[:2] in champions_files(config):
            raise
        return str(error).rpartition(". Set ")[0] or str(error)
    first = next((each for each in report.problems if each.file), None)
    return (
        "; ".join(dict.fromkeys(each.message for each in (first, report.errors[-1]) if each)) if report.errors else None
    )


def failing_shards(
    config: RunConfig, manifest: Manifest, report: ValidationReport, vocab_size: int | None
) -> list[Quarantined]:
    """Each is held to `max_bad_fraction` alone, or a year of sound data would hide any damage."""
    if config.checks.on_bad_data != "skip":
        return []
    suspects = {each.file for each in report.problems if each.kind not in ("empty_shard", "missing_shard")}
    released, failing = config.registry.read().released, []
    for source in manifest.train.sources:
        for shard in (each for each in source.shards if each.file.path in suspects):
            train = manifest.train.replace(sources=(source.replace(shards=(shard,), missing=()),), holdout_fraction=0.0)
            if fault := _fault(config, Manifest(train=train), vocab_size):
                failing.append(entry_for(config, shard.file, "damaged", f"it failed the data checks: {fault}"))
    return [each for each in failing if each.content not in released or not report.ok]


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


def _describe(report: ValidationReport) -> Description:
    is_first_look = report.shards_read >= len(report.manifest.train.shards)
    # Few writers of Parquet add checksums, and a reader cannot mend that. It stays in the table.
    unsaid = ("ignored",) if is_first_look else ("ignored", "no_checksums")
    warnings = [str(each) for each in report.problems if each.severity == "warning" and each.kind not in unsaid]
    splits = report.statistics.values()
    statistics = [(label, *(getattr(split, name) for split in splits)) for name, label in _STATISTICS.items()]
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
    counts = {"records": report.records, "shards_read": report.shards_read, "errors": len(report.errors)}
    counts |= {"warnings": len(warnings), "bad_records": sum(split.bad_records for split in splits)}
    tables.append(Table(("", *report.statistics), statistics))
    return Description(headline, counts, not report.shards_read, tables, logged)


def _vocab_size(config: RunConfig, manifest: Manifest) -> int | None:
    return vocab_size_for_ids(config) if any(split.columns.token_ids for _, split in manifest.splits()) else None


@stage("validate", ValidationReport.require_ok)
def validate_shards(config: RunConfig, manifest: Manifest) -> tuple[ValidationReport, Description]:
    fan_out = current_runner().fan_out("validate", config)
    report = validate_on(fan_out, manifest, config.checks, _vocab_size(config, manifest), Cache(config.cache_dir))
    return report, _describe(report)


@stage("validate", ValidationReport.require_ok)
def validate_delivery(config: RunConfig, manifest: Manifest) -> tuple[ValidationReport, Description]:
    """For retraining: a shard that fails goes into quarantine if `on_bad_data` allows, unless no other is left."""
    if config.checks.on_bad_data == "skip":  # a night reads each new shard in full anyway, but then too late
        config = config.replace(validation="full")
    report, description = validate_shards.function(config, manifest)
    failing = failing_shards(config, manifest, report, _vocab_size(config, manifest))
    rest = quarantine.without_paths(manifest, {each.path for each in failing})
    if not failing or not rest.train.shards:
        return report, description
    quarantine.add(config, failing)
    of_rest, _ = validate_shards.function(config, rest)
    description = _describe(of_rest := of_rest.replace(shards_read=report.shards_read + of_rest.shards_read))
    warnings = [f"{each.path} goes into quarantine: {each.reason}." for each in failing[:_LOGGED_WARNINGS]]
    return of_rest, description._replace(warnings=[*warnings, *description.warnings])
