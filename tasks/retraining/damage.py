"""Under `on_bad_data=skip`, which training shards fail the checks on their own."""

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.datasets.manifest import Manifest
from headrace.errors import SettingsError
from headrace.parallel import FanOut
from headrace.stores.quarantine import Quarantined
from headrace.validation.report import ValidationReport
from headrace.validation.validate import validate_on
from tasks.retraining.plan import champions_files
from tasks.retraining.quarantine import entry_for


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
