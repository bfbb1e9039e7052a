"""The last step: writes what is left of each shard as the shard that training reads."""

from collections.abc import Sequence

import numpy as np
import xxhash

from headrace.curation.passed import Remainder, RemainderJob, as_shard, with_lengths
from headrace.curation.removals import rows_of_all
from headrace.curation.rows import are_intact, new_file, written
from headrace.curation.workers import Workers
from headrace.datasets.manifest import Lengths, Shard
from headrace.datasets.shard_mapper import ShardMapper
from headrace.parallel import IO_THREADS, map_in_threads
from headrace.schema import Stored

_BYTES_A_SECOND = 1e9


class _Kept(Stored):
    shard: Shard


def _cached(job: RemainderJob) -> _Kept | None:
    found = job.entry.load(_Kept)
    return found if found and are_intact(found.shard.file) else None


def _write(job: RemainderJob) -> _Kept:
    lengths, digest = Lengths(0, 0, 0), xxhash.xxh3_128()
    with new_file(path := job.entry.unused_path("kept", "tfrecord")) as out:
        for rows, frames in job.remainder.passed.frames_without(job.remainder.removed):
            out.write(b"".join(frames))
            digest.update(np.stack([rows["hash"], rows["second_hash"]], axis=1).tobytes())
            lengths = with_lengths(lengths, rows["length"])
    job.entry.save(kept := _Kept(shard=as_shard(written(path), job.remainder.documents, digest.hexdigest(), lengths)))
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
    for at, kept in zip(
        changed, workers.map("writing", ShardMapper(_cached, _write, _BYTES_A_SECOND), jobs), strict=True
    ):
        shards[at] = kept.shard
    return shards
