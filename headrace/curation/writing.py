"""Curated data as the splits of a TFDS dataset."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.curation.conditions import Condition
from headrace.curation.keep_where import Selector
from headrace.datasets.file_names import VALIDATION
from headrace.datasets.manifest import EVAL, Manifest, Split
from headrace.datasets.shard_reading import OpenShard, Reading, describe_damage
from headrace.datasets.writing import DatasetWriter, Record
from headrace.errors import DataError
from headrace.meter import Meter

log = logging.getLogger(__name__)


class Holdout(NamedTuple):
    """The set that `holdout_fraction` takes is training data, so what `keep_where` excludes must not be written."""

    train: Split  # as it was delivered, with all its columns
    conditions: Sequence[Sequence[Condition]]  # for each source


def _records(
    split: Split, names: tuple[str, ...], skip_damage: bool, conditions: Sequence[Sequence[Condition]] = ()
) -> Iterator[Record]:
    meter = Meter("writing the dataset", split.data_bytes)
    for at, source, shard in ((at, each, its) for at, each in enumerate(split.sources) for its in each.shards):
        selector = Selector(shard, source.format, conditions[at]) if conditions else None
        for documents in meter.through(OpenShard(shard, Reading.of(source, split)).read_all(), shard.data_bytes):
            if documents.damage and not skip_damage:
                raise DataError(describe_damage(documents.damage[0], shard, source.format))
            if selector:
                documents = documents.only([selector.first_unmet(each) < 0 for each in documents.positions])
            for values in zip(*documents.columns, strict=True):
                yield dict(
                    zip(names, [ids.tolist() for ids in values] if split.columns.token_ids else values, strict=True)
                )


def write_splits(writer: DatasetWriter, manifest: Manifest, holdout: Holdout | None = None) -> None:
    columns = manifest.train.columns
    if len(manifest.train.sources) > 1:
        log.warning("The mixture's sources are written as one split, so their weights are lost.")
    writer.add_split("train", _records(manifest.train, columns.names, skip_damage=False))
    for name, split in manifest.eval_sets.items():
        if (len(split.columns.names), split.columns.token_ids) != (len(columns.names), columns.token_ids):
            log.warning(
                "%s", f"The set {name} is not written: its columns are of another kind than the training data's."
            )
            continue
        own = VALIDATION if name == EVAL and VALIDATION not in manifest.eval_sets else name.replace(".", "_")
        conditions: Sequence[Sequence[Condition]] = ()
        if holdout and name == EVAL:
            split, conditions = holdout.train.replace(is_held_out=True), holdout.conditions
        writer.add_split(own, _records(split, columns.names, manifest.max_bad_fraction is not None, conditions))
