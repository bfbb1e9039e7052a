"""When a job saves by the clock."""

import math

from configs.run_config import RunConfig

_FIRST_SPOT_SECONDS = 60.0


class SaveTimer:
    """A spot slice may not last for one whole interval, so its first save comes soon and the gaps then double."""

    def __init__(self, config: RunConfig) -> None:
        self._interval = config.training.checkpoint_seconds or math.inf
        is_eager = config.cloud.provisioning_model == "spot" and config.training.checkpoint_seconds
        self._first_interval = _FIRST_SPOT_SECONDS if is_eager else self._interval
        self._started_at = self._saved_at = math.inf

    def start(self, now: float) -> None:
        self._started_at = self._saved_at = now

    def note_save(self, now: float) -> None:
        self._saved_at = now

    def is_due(self, now: float) -> bool:
        return now - self._saved_at > min(max(self._saved_at - self._started_at, self._first_interval), self._interval)
