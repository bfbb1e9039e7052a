"""Keeps the documents of the evaluation sets out of training."""

from collections.abc import Iterator

from configs.run_config import RunConfig
from headrace.datasets.manifest import Manifest
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.errors import DataError
from headrace.formats.hashing import document_hashes
from headrace.formats.interface import Documents
from headrace.validation.report import ValidationReport
from tasks.starting.starting_point import data_as_begun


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


def without_evaluation_documents(config: RunConfig, report: ValidationReport) -> Manifest:
    """A run that has begun keeps what it withheld, since its place in the data depends on that. What it
    shares with the evaluation sets beyond that is left out of those."""
    train, begun = report.manifest.train, data_as_begun(config)
    withheld = begun.withheld if begun else evaluation_hashes(config, report)
    statistics = report.statistics["train"]
    if withheld and len(report.overlapping) >= statistics.documents - (statistics.duplicates or 0) > 0:
        raise DataError("Every training document is in an evaluation set too. Give evaluation data that is held out.")
    manifest = report.manifest.replace(train=train.replace(withheld=withheld))
    if trained_on := tuple(sorted({*report.overlapping} - {*withheld})):
        return manifest.with_splits(
            {name: each.replace(withheld=trained_on) for name, each in manifest.eval_sets.items()}
        )
    return manifest
