"""Where the steps of one curation do their work, and whom they tell."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from headrace.cache import Cache
from headrace.datasets.shard_mapper import Job, Result, ShardMapper
from headrace.parallel import FanOut

StepProgress = Callable[[str, int, int], None]  # a step's name, the bytes that it has done, and of how many


@dataclasses.dataclass
class Workers:
    cache: Cache
    fan_out: FanOut
    count: int | None = None
    progress: StepProgress = lambda *_: None
    computed: dict[str, int] = dataclasses.field(default_factory=dict)  # by step: shards that the cache did not have

    def map(self, step: str, mapper: ShardMapper[Job, Result], jobs: Sequence[Job]) -> list[Result]:
        results, computed = mapper.map(jobs, self.fan_out, self.count, functools.partial(self.progress, step))
        self.note(step, computed)
        return results

    def note(self, step: str, computed: int) -> None:
        self.computed[step] = self.computed.get(step, 0) + computed
