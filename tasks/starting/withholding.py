"""Keeps the documents of the evaluation sets out of training."""

import logging
from collections.abc import Iterator

from configs.run_config import RunConfig
from headrace.datasets.manifest import EVAL, RULES, Manifest
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.errors import DataError, SettingsError
from headrace.formats.hashing import document_hashes
from headrace.formats.interface import Documents
from headrace.validation.report import ValidationReport
from headrace.validation.validate import validate
from tasks.starting.starting_point import manifest_as_begun
from tpu_jobs.huggingface.sources import run_at

log = logging.getLogger(__name__)

_OTHER_HOLDOUT = (
    "was begun by an earlier release, which read its records otherwise. So holdout_fraction now holds out documents "
    "that it has trained on"
)


def _evaluation_documents(manifest: Manifest) -> Iterator[Documents]:
    for split in manifest.eval_sets.values():
        if split.columns.token_ids == manifest.train.columns.token_ids:
            for source in split.sources:
                for shard in source.shards:
                    yield from OpenShard(shard, Reading.of(source, split)).read_all()


def evaluation_hashes(config: RunConfig, report: ValidationReport) -> tuple[int, ...]:
    """Of those that training might meet. Quick validation has not looked, so then that is all of them."""
    manifest, hashes = report.manifest, {*report.overlapping}
    if report.mode == "quick":
        for documents in _evaluation_documents(manifest):
            hashes.update(document_hashes(documents, manifest.train.columns.token_ids).tolist())
    if hashes and "c4" in config.curation.quality_filters:  # it edits the training data's copy
        from headrace.curation.quality.measuring import as_c4_leaves_them

        for documents in _evaluation_documents(manifest):
            shared = documents.only([each in hashes for each in document_hashes(documents, False).tolist()])
            edited = Documents([as_c4_leaves_them(shared.columns[0])], shared.positions, [])
            hashes.update(document_hashes(edited, False).tolist())
    return tuple(sorted(hashes))


def _holds_out_others(begun: Manifest, checked: Manifest) -> bool:
    """Documents are held out by their hash, which a corrected reading may have changed."""
    if begun.train.rules == RULES or not checked.eval:
        return False
    before = [shard.digest for shard in begun.eval.shards] if begun.eval else []
    return before != [shard.digest for shard in checked.eval.shards]


def require_same_holdout(config: RunConfig, to_score: Manifest) -> None:
    """Refuses to score a run on a holdout that is no longer its own."""
    run = run_at(config.model.load_parameters_path) if to_score.eval and to_score.eval.is_held_out else None
    if not run or not to_score.eval:
        return
    begun = Manifest.load(run.folder.manifest)
    if begun.train.rules == RULES or not run.record.settings["holdout_fraction"] or to_score.eval.kind == "text":
        return
    checked = validate(to_score.with_only([EVAL]), config.checks, cache_dir=config.cache_dir).require_ok()
    if _holds_out_others(begun, checked):
        raise SettingsError(f"{run.folder.path} {_OTHER_HOLDOUT}. Give other data as grain_eval_files.")


def without_evaluation_documents(config: RunConfig, report: ValidationReport) -> Manifest:
    """A run that has begun keeps what it withheld, since its place in the data depends on that. What it
    shares with the evaluation sets beyond that is left out of those."""
    train, begun = report.manifest.train, manifest_as_begun(config)
    withheld = begun.train.withheld if begun else evaluation_hashes(config, report)
    statistics = report.statistics["train"]
    if withheld and len(report.overlapping) >= statistics.documents - (statistics.duplicates or 0) > 0:
        raise DataError("Every training document is in an evaluation set too. Give evaluation data that is held out.")
    manifest = report.manifest.replace(train=train.replace(withheld=withheld))
    if begun and begun.train.holdout_fraction and train.holdout_fraction and _holds_out_others(begun, manifest):
        log.warning("%s", f"This run {_OTHER_HOLDOUT}, and they are not scored.")
        manifest = manifest.replace(eval=None)
    if trained_on := tuple(sorted({*report.overlapping} - {*withheld})):
        return manifest.with_splits(
            {name: each.replace(withheld=trained_on) for name, each in manifest.eval_sets.items()}
        )
    return manifest
