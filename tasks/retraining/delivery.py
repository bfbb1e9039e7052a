"""Stages: validate and curate a feed. A shard that fails on its own goes into quarantine, and the night goes on."""

import contextlib
from collections.abc import Collection, Mapping

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.curation.report import CurationReport, judged_as_a_feed
from headrace.datasets.manifest import Manifest, Shard, Split
from headrace.errors import DataError, SettingsError
from headrace.formats import DOCUMENTS
from headrace.parallel import FanOut
from headrace.registry import Quarantined
from headrace.validation.report import ValidationReport
from headrace.validation.validate import validate_on
from tasks.reports.description import Description
from tasks.retraining import quarantine
from tasks.retraining.night import Night
from tasks.runners.stage import stage
from tasks.stages.curate import curate_documents
from tasks.stages.validate import describe_validation, validate_shards, vocab_size_to_check


def _unreadable_documents(config: RunConfig, bundle: Shard, problems: Mapping[str | None, str]) -> list[Quarantined]:
    """Each goes in alone. One that cannot even be opened has no checksum to be known by, and is skipped each night."""
    entries = []
    for file in (each for each in bundle.delivered_files if each.path in problems and each.size):
        with contextlib.suppress(OSError):
            entries.append(quarantine.entry_for(config, file, "damaged", f"it cannot be read: {problems[file.path]}"))
    return entries


def _failing_shards(night: Night, config: RunConfig, manifest: Manifest, report: ValidationReport) -> list[Quarantined]:
    """Each is held to `max_bad_fraction` alone, or a year of sound data would hide any damage."""
    cache = Cache(config.cache_dir)
    vocab_size = vocab_size_to_check(config, manifest)
    problems = (
        each for each in reversed(report.problems) if each.kind not in ("empty_shard", "missing_shard", "forgotten")
    )
    first_problem = {each.file: each.message for each in problems}
    failing = []
    for source in manifest.train.sources:
        for shard in source.shards:
            if source.format == DOCUMENTS:
                failing += _unreadable_documents(config, shard, first_problem)
                continue
            if shard.file.path not in first_problem:
                continue
            alone = manifest.train.replace(sources=(source.replace(shards=(shard,), missing=()),), holdout_fraction=0.0)
            faults = [first_problem[shard.file.path]]
            try:
                errors = validate_on(FanOut(), Manifest(train=alone), config.checks, vocab_size, cache).errors
            except SettingsError:  # it lacks a column that other shards have
                if (shard.file.path, shard.file.size) in night.champions_files():
                    raise
            else:
                if not errors:
                    continue
                faults.append(errors[-1].message)
            reason = f"it failed the data checks: {'; '.join(dict.fromkeys(faults))}"
            failing.append(quarantine.entry_for(config, shard.file, "damaged", reason))
    return [each for each in failing if each.content not in night.records.released or not report.ok]


@stage("validate", ValidationReport.require_ok)
def validate_delivery(night: Night, manifest: Manifest) -> tuple[ValidationReport, Description]:
    """Under `on_bad_data=skip` a shard that fails goes into quarantine, unless no other is left."""
    if night.config.checks.on_bad_data != "skip":
        return validate_shards.function(night.config, manifest)
    config = night.config.replace(validation="full")  # a night reads each new shard in full anyway, but then too late
    report, description = validate_shards.function(config, manifest)
    failing = _failing_shards(night, config, manifest, report)
    rest = quarantine.without_paths(manifest, {each.path for each in failing})
    if not failing or not rest.train.shards:
        return report, description
    quarantine.add(night, failing)
    of_rest, _ = validate_shards.function(config, rest)
    of_rest = of_rest.replace(shards_read=report.shards_read + of_rest.shards_read)
    return of_rest, quarantine.with_warnings(describe_validation(of_rest), failing)


def _curated(night: Night, checked: Manifest, gates: Mapping[str, Split]) -> tuple[CurationReport, Description]:
    report, description = curate_documents.function(night.config, checked, gates)
    return judged_as_a_feed(report, checked.train, night.config.curation.max_removed_fraction), description


def _refused_shards(night: Night, checked: Manifest, gates: Mapping[str, Split]) -> list[Quarantined]:
    """The new shards that curation refuses. None if it refuses the rest too, for then a setting is at fault."""
    if not night.champion:
        return []

    def refusal_of(paths: Collection[str]) -> DataError | SettingsError | None:
        alone = checked.replace(train=checked.train.only(lambda shard: shard.file.path in paths))
        try:
            report, _ = _curated(night, alone, gates)
            report.require_ok()
        except (DataError, SettingsError) as error:
            return error
        return None

    files = {shard.file.path: shard.file for shard in checked.train.shards if shard.records != 0}
    champions_files = night.champions_files()
    known = {path for path, file in files.items() if (path, file.size) in champions_files}
    reasons = {}
    for path in sorted(files.keys() - known):
        error = refusal_of([path])
        if isinstance(error, SettingsError):  # it may lack a column, as long as the others have it
            error = refusal_of({path, *known})
        if error:
            reasons[path] = f"curation refuses it: {str(error).rstrip('.')}"
    rest = files.keys() - reasons.keys()
    if not reasons or not rest or refusal_of(rest):
        return []
    return [quarantine.entry_for(night.config, files[path], "damaged", reason) for path, reason in reasons.items()]


def gates_to_decontaminate(night: Night) -> dict[str, Split]:
    """The pinned sets, which `decontaminate` avoids beside the evaluation sets."""
    return night.registry.gate_splits(night.records.gate_sets) if night.config.curation.decontaminate else {}


@stage("curate", CurationReport.require_ok)
def curate_delivery(night: Night, checked: Manifest) -> tuple[CurationReport, Description]:
    gates = gates_to_decontaminate(night)
    try:
        report, description = _curated(night, checked, gates)
    except (DataError, SettingsError):
        refused = _refused_shards(night, checked, gates)
        if not refused:
            raise
    else:
        refused = [] if report.ok else _refused_shards(night, checked, gates)
        if not refused:
            return report, description
    quarantine.add(night, refused)
    rest = quarantine.without_paths(checked, {each.path for each in refused})
    report, description = _curated(night, rest, gates)
    return report, quarantine.with_warnings(description, refused)
