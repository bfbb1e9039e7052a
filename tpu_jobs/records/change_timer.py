"""Times how long a file or folder stays the same. One machine's clock is enough, so no two have to agree."""

import time


class ChangeTimer:
    def __init__(self) -> None:
        self._seen: object = None
        self._since = time.monotonic()

    def observe(self, now: object) -> bool:
        """Whether it differs from what was observed before."""
        changed = now != self._seen
        if changed:
            self._seen, self._since = now, time.monotonic()
        return changed

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since
