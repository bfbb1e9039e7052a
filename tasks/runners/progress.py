"""How far a stage is, how fast it goes, and how long it has left."""

import collections
import contextvars
import time
from typing import NamedTuple

from headrace.meter import Reached
from tasks.reports.wording import duration

_SECONDS_OF_THE_RATE = 120
_SLOWEST_RATE = 0.1  # below it, the time for one is easier to read
_UNITS_OF_MODELS = ("steps", "texts", "tokens")

# Of a run among several at once, whose lines and bars are mixed.
CURRENT_NAME: contextvars.ContextVar[str] = contextvars.ContextVar("name", default="")


def _speed(rate: float, unit: str) -> str:
    if unit != "bytes" and rate < _SLOWEST_RATE:
        return f"{duration(1 / rate)} each"
    rate = rate / 1e6 if unit == "bytes" else rate
    return f"{rate:,.0f} a second" if rate >= 100 else f"{rate:.3g} a second"


class Progress(NamedTuple):
    step: str  # a part of the stage, if it has several
    done: int
    total: int
    unit: str
    rate: float | None  # a second
    estimated_at: float | None = None  # set for work that is silent for long, so that its time left counts down
    is_measured: bool = True  # or else the rate is the usual one

    @property
    def percent(self) -> int:
        return min(100, 100 * self.done // self.total)

    @property
    def amount(self) -> str:
        if self.unit == "bytes":
            return f"{self.done / 1e6:,.1f} of {self.total / 1e6:,.1f} MB"
        return f"{self.done:,} of {self.total:,} {self.unit.removesuffix('s') if self.total == 1 else self.unit}"

    @property
    def time_left(self) -> str:
        if not self.rate or self.done >= self.total:
            return ""
        seconds = (self.total - self.done) / self.rate
        if self.estimated_at is None:
            return f"{duration(seconds)} left"
        seconds -= time.monotonic() - self.estimated_at
        return f"about {duration(seconds)} left" if seconds > 0 else f"{duration(-seconds)} over the estimate"

    def __str__(self) -> str:
        if not self.rate or not (time_left := self.time_left):
            return self.amount
        return f"{self.amount}, {'' if self.is_measured else 'expecting '}{_speed(self.rate, self.unit)}, {time_left}"


class Pace:
    """Gives each report the recent rate, or until there is one, the usual."""

    def __init__(self) -> None:
        self._seen: collections.deque[tuple[float, int]] = collections.deque()
        self._last: Reached | None = None

    def of(self, reached: Reached) -> Progress:
        step, done, total, unit, usual_rate = reached
        now, last, self._last = time.monotonic(), self._last, reached
        if not last or step != last.step or done < last.done:
            self._seen.clear()
            if unit not in _UNITS_OF_MODELS:  # a model's first report comes before it compiles, which is not its pace
                self._seen.append((now, done))
        elif done > last.done:
            self._seen.append((now, done))
        while len(self._seen) > 2 and now - self._seen[1][0] > _SECONDS_OF_THE_RATE:
            self._seen.popleft()
        rate = None
        if len(self._seen) > 1 and (seconds := self._seen[-1][0] - self._seen[0][0]):
            rate = (self._seen[-1][1] - self._seen[0][1]) / seconds
        if not usual_rate:
            return Progress(step, done, total, unit, rate)
        return Progress(step, done, total, unit, rate or usual_rate, self._seen[-1][0], is_measured=bool(rate))
