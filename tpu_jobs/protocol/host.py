"""What a job needs from the process that it runs in."""

import collections
import os
from collections.abc import Callable
from typing import Literal, NamedTuple

# What a host's time goes to.


Activity = Literal["setup", "compiling", "training", "saving", "evaluating"]


class TimeSheet:
    def __init__(self, now: float) -> None:
        self._activity: Activity = "setup"
        self._since, self._spent = now, collections.defaultdict[str, float](float)

    def switch(self, activity: Activity, now: float) -> None:
        self._spent[self._activity] += now - self._since
        self._activity, self._since = activity, now

    def totals(self, now: float) -> dict[str, float]:
        return self._spent | {self._activity: self._spent[self._activity] + now - self._since}


# Keeps libraries' start-up lines out of the log of a process that is ours.


def quiet_tensorflow() -> None:
    """It only reads data here, so oneDNN, which always announces itself, is of no use."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


class Host(NamedTuple):
    is_first: bool = True  # by the launcher's count, which on a TPU slice need not be JAX's
    stop_requested: Callable[[], bool] = lambda: False
    on_progress: Callable[[int, int], None] = lambda done, planned: None
    on_activity: Callable[[Activity], None] = lambda activity: None
