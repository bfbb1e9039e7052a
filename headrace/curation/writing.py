"""Writes what curation keeps: as the shards that training reads, and on request as the splits of a TFDS dataset."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from headrace.curation.keep_where import Condition, Selector
from headrace.curation.passed import Remainder, RemainderJob, as_shard, with_lengths
from headrace.curation.removals import rows_of_all
from headrace.curation.scratch import Workers, are_intact, new_file, written
from headrace.datasets.file_names import VALIDATION
from headrace.datasets.manifest import EVAL, Lengths, Manifest, Shard, Split
from headrace.datasets.shard_mapper import ShardMapper
from headrace.datasets.shard_reading import OpenShard, Reading, describe_damage
from headrace.datasets.writing import DatasetWriter, Record
from headrace.errors import DataError, SettingsError
from headrace.meter import Meter
from headrace.parallel import IO_THREADS, map_in_threads
from headrace.schema import Stored

log = logging.getLogger(__name__)

_BYTES_A_SECOND = 1e9


class _Kept(Stored):
    shard: Shard


def _cached(job: RemainderJob) -> _Kept | None:
    found = job.entry.load(_Kept)
    return found if found and are_intact(found.shard.file) else None


def _write(job: RemainderJob) -> _Kept:
    lengths = Lengths(0, 0, 0)
    digest = xxhash.xxh3_128()
    path = job.entry.unused_path("kept", "tfrecord")
    with new_file(path) as out:
        for rows, frames in job.remainder.passed.frames_without(job.remainder.removed):
            out.write(b"".join(frames))
            digest.update(np.stack([rows["hash"], rows["second_hash"]], axis=1).tobytes())
            lengths = with_lengths(lengths, rows["length"])
    kept = _Kept(shard=as_shard(written(path), job.remainder.documents, digest.hexdigest(), lengths))
    job.entry.save(kept)
    return kept


def write_kept(remainders: Sequence[Remainder], workers: Workers) -> list[Shard | None]:
    """None for a shard of which nothing is left. One that has lost nothing since the filters is not written again."""

    def job_for(each: Remainder) -> RemainderJob:
        # By which documents go and not by why, since a shard that is put in front changes the ids of kept ones.
        gone = xxhash.xxh3_128_hexdigest(rows_of_all(each.removed)["offset"].tobytes())
        return RemainderJob(each, workers.cache.entry("curation/kept", 1, each.passed.shard.digest, gone))

    shards = [each.passed.shard if each.documents else None for each in remainders]
    changed = [at for at, shard in enumerate(shards) if shard and shard.records != remainders[at].documents]
    jobs = map_in_threads(job_for, [remainders[at] for at in changed], IO_THREADS // 8)
    results = workers.map("writing", ShardMapper(_cached, _write, _BYTES_A_SECOND), jobs)
    for at, kept in zip(changed, results, strict=True):
        shards[at] = kept.shard
    return shards


class Holdout(NamedTuple):
    """The set that `holdout_fraction` takes is training data, so what `keep_where` excludes must not be written."""

    train: Split  # as it was delivered, with all its columns
    conditions: Sequence[Sequence[Condition]]  # for each source


def _records(
    split: Split, names: tuple[str, ...], skip_damage: bool, conditions: Sequence[Sequence[Condition]] = ()
) -> Iterator[Record]:
    meter = Meter("writing the dataset", split.data_bytes)
    shards = [(at, source, shard) for at, source in enumerate(split.sources) for shard in source.shards]
    for at, source, shard in shards:
        selector = Selector(shard, source.format, conditions[at]) if conditions else None
        for documents in meter.through(OpenShard(shard, Reading.of(source, split)).read_all(), shard.data_bytes):
            if documents.damage and not skip_damage:
                raise DataError(describe_damage(documents.damage[0], shard, source.format))
            if selector:
                documents = documents.only([selector.first_unmet(each) < 0 for each in documents.positions])
            for values in zip(*documents.columns, strict=True):
                plain = [ids.tolist() for ids in values] if split.columns.token_ids else values
                yield dict(zip(names, plain, strict=True))


def write_splits(writer: DatasetWriter, manifest: Manifest, holdout: Holdout | None = None) -> None:
    columns = manifest.train.columns
    if manifest.train.has_text and not manifest.train.is_plain_text:
        raise SettingsError("Text and conversations cannot be written as one dataset. Curate each on its own.")
    if len(manifest.train.sources) > 1:
        log.warning("The mixture's sources are written as one split, so their weights are lost.")
    writer.add_split("train", _records(manifest.train, columns.names, skip_damage=False))
    for name, split in manifest.eval_sets.items():
        if (len(split.columns.names), split.kind) != (len(columns.names), manifest.train.kind):
            log.warning(
                "%s", f"The set {name} is not written: its columns are of another kind than the training data's."
            )
            continue
        own = VALIDATION if name == EVAL and VALIDATION not in manifest.eval_sets else name.replace(".", "_")
        conditions: Sequence[Sequence[Condition]] = ()
        if holdout and name == EVAL:
            split, conditions = holdout.train.replace(is_held_out=True), holdout.conditions
        writer.add_split(own, _records(split, columns.names, manifest.max_bad_fraction is not None, conditions))
