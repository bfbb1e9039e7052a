"""Where the steps of one curation do their work."""

import dataclasses
from collections.abc import Sequence

from headrace.cache import Cache
from headrace.datasets.shard_mapper import Job, Result, ShardMapper
from headrace.parallel import FanOut


@dataclasses.dataclass
class Workers:
    cache: Cache
    fan_out: FanOut
    count: int | None = None
    computed: dict[str, int] = dataclasses.field(default_factory=dict)  # by step: shards that the cache did not have

    def map(self, step: str, mapper: ShardMapper[Job, Result], jobs: Sequence[Job]) -> list[Result]:
        results, computed = mapper.map(jobs, self.fan_out, self.count, step)
        self.note(step, computed)
        return results

    def note(self, step: str, computed: int) -> None:
        self.computed[step] = self.computed.get(step, 0) + computed
