"""What a host's time goes to."""

import collections
from typing import Literal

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
