"""The clock by which a job and its watcher time each other. No two machines' clocks have to agree."""

import os
import time


def now() -> float:
    """In seconds. A drill moves it on in all its processes at once, through the size of a file."""
    skipped = os.environ.get("HEADRACE_CLOCK_FILE")
    return time.monotonic() + (os.path.getsize(skipped) if skipped else 0)


class ChangeTimer:
    """Times how long something stays the same."""

    def __init__(self) -> None:
        self._seen: object = None
        self._since = now()

    def observe(self, value: object) -> bool:
        """Whether it differs from what was observed before."""
        changed = value != self._seen
        if changed:
            self._seen, self._since = value, now()
        return changed

    def leave_out(self, seconds: float) -> None:
        self._since += seconds

    def restart(self) -> None:
        self._since = now()

    @property
    def seconds(self) -> float:
        return now() - self._since
