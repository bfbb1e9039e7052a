"""Stage: curate a feed, and put a delivery that curation refuses into quarantine."""

from collections.abc import Collection, Mapping

from configs.run_config import RunConfig
from headrace.curation.report import CurationReport, judged_as_a_feed
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import DataError, SettingsError
from tasks.reports.description import Description
from tasks.retraining import quarantine
from tasks.retraining.plan import champions_files
from tasks.runners.stage import stage
from tasks.stages.curate import curate_documents

_LOGGED_SHARDS = 10


def _curated(config: RunConfig, checked: Manifest, gates: Mapping[str, Split]) -> tuple[CurationReport, Description]:
    report, description = curate_documents.function(config, checked, gates)
    return judged_as_a_feed(report, checked.train, config.curation.max_removed_fraction), description


def _refusal(
    config: RunConfig, checked: Manifest, gates: Mapping[str, Split], paths: Collection[str]
) -> DataError | SettingsError | None:
    """Of these shards alone."""
    alone = checked.replace(train=checked.train.only(lambda shard: shard.file.path in paths))
    try:
        _curated(config, alone, gates)[0].require_ok()
    except (DataError, SettingsError) as error:
        return error
    return None


def _refused_deliveries(config: RunConfig, checked: Manifest, gates: Mapping[str, Split]) -> dict[str, str]:
    """Why each new shard is refused. None is if the rest is refused too, for then a setting is at fault."""
    files, earlier = {shard.file for shard in checked.train.shards if shard.records != 0}, champions_files(config)
    known, refused = {file.path for file in files if (file.path, file.size) in earlier}, {}
    for path in sorted({file.path for file in files} - known) if config.registry.read().champion else ():
        error = _refusal(config, checked, gates, [path])
        if isinstance(error, SettingsError):  # it may lack a column, as long as the others have it
            error = _refusal(config, checked, gates, {path, *known})
        if error:
            refused[path] = str(error)
    rest = {file.path for file in files} - refused.keys()
    return refused if refused and rest and not _refusal(config, checked, gates, rest) else {}


@stage("curate", CurationReport.require_ok)
def curate_delivery(
    config: RunConfig, checked: Manifest, gates: Mapping[str, Split]
) -> tuple[CurationReport, Description]:
    """`gates` are more sets for `decontaminate`."""
    try:
        report, description = _curated(config, checked, gates)
    except (DataError, SettingsError):
        if not (refused := _refused_deliveries(config, checked, gates)):
            raise
    else:
        if report.ok or not (refused := _refused_deliveries(config, checked, gates)):
            return report, description
    files = {shard.file.path: shard.file for shard in checked.train.shards}
    reasons = {path: f"curation refuses it: {why.rstrip('.')}" for path, why in refused.items()}
    quarantine.add(config, [quarantine.entry_for(config, files[path], "damaged", why) for path, why in reasons.items()])
    report, description = _curated(config, quarantine.without_paths(checked, refused), gates)
    warnings = [f"{path} goes into quarantine: {why}." for path, why in [*reasons.items()][:_LOGGED_SHARDS]]
    return report, description._replace(warnings=[*warnings, *description.warnings])
