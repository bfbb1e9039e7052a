"""Does a stage's work on each shard: from the cache where it can, and in processes where that pays."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from headrace import storage
from headrace.cache import CacheEntry
from headrace.datasets.claims import scratch_folder
from headrace.datasets.manifest import Shard, Split
from headrace.datasets.shard_reading import Reading
from headrace.meter import Item, Meter, Piece, Result, listening
from headrace.parallel import IO_THREADS, FanOut, map_in_threads, repeating, usable_cores

_SECONDS_BETWEEN_LOOKS = 0.25
_SHARE = np.dtype(np.float32)


class Shares(NamedTuple):
    """A scratch file with a number for each piece, through which other processes move a meter."""

    path: str

    def note(self, piece: int, share: float) -> None:
        # A worker on another machine has no such file, and its piece counts once it is finished.
        with contextlib.suppress(OSError), open(self.path, "r+b") as file:
            file.seek(piece * _SHARE.itemsize)
            file.write(np.array(min(share, 1), _SHARE).tobytes())

    def work_on(self, function: Callable[[Item], Result], numbered: tuple[int, Item]) -> Result:
        piece, item = numbered
        with listening(Piece(functools.partial(self.note, piece))):
            result = function(item)
        self.note(piece, 1)
        return result


@contextlib.contextmanager
def shared(meter: Meter, sizes: Sequence[int]) -> Iterator[Shares]:
    with scratch_folder(tempfile.gettempdir(), os.urandom(8).hex(), wait=False) as folder:
        path = f"{folder}/shares"
        np.zeros(len(sizes), _SHARE).tofile(path)
        with repeating(_SECONDS_BETWEEN_LOOKS, lambda: meter.reach(int(np.dot(np.fromfile(path, _SHARE), sizes)))):
            yield Shares(path)
    meter.finish()


class OnShard(Protocol):
    @property
    def shard(self) -> Shard: ...

    @property
    def entry(self) -> CacheEntry: ...


Job = TypeVar("Job", bound=OnShard)


class ShardJob(NamedTuple):
    shard: Shard
    reading: Reading
    entry: CacheEntry  # where its result is kept


def shard_jobs(split: Split, entry_of: Callable[[Shard, Reading], CacheEntry]) -> list[ShardJob]:
    work = ((shard, Reading.of(source, split)) for source in split.sources for shard in source.shards)
    return [ShardJob(*each, entry_of(*each)) for each in work]


@dataclasses.dataclass(frozen=True)
class ShardMapper(Generic[Job, Result]):
    look_up: Callable[[Job], Result | None]
    compute: Callable[[Job], Result]  # it saves its result in the job's entry, and may run on another machine
    bytes_a_second: float
    releases_gil: bool = False

    def map(
        self, jobs: Sequence[Job], fan_out: FanOut, workers: int | None, step: str = ""
    ) -> tuple[list[Result], int]:
        """Each job's result, and how many had to be computed. Jobs with the same cache entry are done once."""
        distinct = list({job.entry.folder: job for job in jobs}.values())
        workers = workers or usable_cores()
        paths = [path for job in jobs[:1] for path in (job.shard.file.path, job.entry.folder)]
        threads = IO_THREADS // 2 if any(map(storage.has_latency, paths)) else 1
        look_up = Meter("looking in the cache", len(distinct), "shards").counting(self.look_up)
        cached = map_in_threads(look_up, distinct, threads)
        done = {job.entry.folder: result for job, result in zip(distinct, cached, strict=True) if result}
        left = [job for job in distinct if job.entry.folder not in done]
        sizes = [job.shard.data_bytes for job in left]
        meter = Meter(step, sum(sizes))
        if sum(sizes) / self.bytes_a_second > fan_out.start_seconds:
            with shared(meter, sizes) as shares:
                work = functools.partial(shares.work_on, self.compute)
                fresh = fan_out.map(work, [*enumerate(left)], workers, lambda finished: shares.note(finished[0], 1))
        else:
            compute = meter.counting(self.compute, lambda job: job.shard.data_bytes)
            fresh = map_in_threads(compute, left, workers if self.releases_gil else threads)
        done |= {job.entry.folder: result for job, result in zip(left, fresh, strict=True)}
        return [done[job.entry.folder] for job in jobs], len(left)
