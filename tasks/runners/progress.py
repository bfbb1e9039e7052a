"""How far a stage is and how long it has left: as a bar on a terminal, and elsewhere as a line now and then."""

import collections
import contextlib
import contextvars
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import rich.console
import rich.progress
import rich.table

from headrace.errors import printable
from headrace.meter import Listener, Reached, listening
from headrace.parallel import repeating
from tasks.reports.description import duration

log = logging.getLogger(__name__)

_SECONDS_OF_THE_RATE = 120
_SLOWEST_RATE = 0.1  # below it, the time for one is easier to read
_UNITS_OF_MODELS = ("steps", "texts", "tokens")
_SECONDS_BEFORE_A_BAR, _SECONDS_BETWEEN_DRAWINGS = 1.0, 0.25
_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_SIGNS_OF_LIFE = 10, 60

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
        time_left = self.time_left
        if not self.rate or not time_left:
            return self.amount
        return f"{self.amount}, {'' if self.is_measured else 'expecting '}{_speed(self.rate, self.unit)}, {time_left}"


class RateEstimator:
    """Gives each report the recent rate, or until there is one, the usual."""

    def __init__(self) -> None:
        self._seen: collections.deque[tuple[float, int]] = collections.deque()
        self._last: Reached | None = None

    def of(self, reached: Reached) -> Progress:
        step, done, total, unit, usual_rate = reached
        now = time.monotonic()
        last, self._last = self._last, reached
        if not last or step != last.step or done < last.done:
            self._seen.clear()
            if unit not in _UNITS_OF_MODELS:  # a model's first report comes before it compiles, which is not its pace
                self._seen.append((now, done))
        elif done > last.done:
            self._seen.append((now, done))
        while len(self._seen) > 2 and now - self._seen[1][0] > _SECONDS_OF_THE_RATE:
            self._seen.popleft()
        seconds = self._seen[-1][0] - self._seen[0][0] if self._seen else 0
        rate = (self._seen[-1][1] - self._seen[0][1]) / seconds if seconds else None
        if not usual_rate:
            return Progress(step, done, total, unit, rate)
        return Progress(step, done, total, unit, rate or usual_rate, self._seen[-1][0], is_measured=bool(rate))


class _Bars:
    """One display for the process, since the trials of a tuning run side by side."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None
        self._bars: dict[object, rich.progress.TaskID] = {}

    def draw(self, owner: object, label: str, text: str, percent: int | None) -> None:
        with self._lock:
            if not self._display:
                self._display = rich.progress.Progress(
                    rich.progress.TextColumn("{task.description}", markup=False),
                    rich.progress.BarColumn(bar_width=20),
                    rich.progress.TextColumn("{task.fields[text]}", table_column=rich.table.Column(no_wrap=True)),
                    console=rich.console.Console(stderr=True, soft_wrap=True),
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                )
                self._display.start()
            if owner not in self._bars:
                self._bars[owner] = self._display.add_task("", total=None, visible=False)
            total = None if percent is None else 100
            self._display.update(
                self._bars[owner], description=label, text=text, total=total, completed=percent, visible=True
            )
            self._display.refresh()

    def remove(self, owner: object) -> None:
        with self._lock:
            if self._display and owner in self._bars:
                self._display.remove_task(self._bars.pop(owner))
                if not self._bars:
                    self._display.stop()
                    self._display = None


_BARS = _Bars()


def _has_bars() -> bool:
    # The runs of `serve` and of a worker share its terminal.
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and "PREFECT__FLOW_RUN_ID" not in os.environ


class _Reporter:
    def __init__(self, name: str) -> None:
        self._name = name
        self._trial = CURRENT_NAME.get()
        self._started_at = self._logged_at = time.monotonic()
        self._latest: Progress | None = None
        self._logged: tuple[str, int] | None = None
        self.has_bar = _has_bars()
        self._drawing = threading.Lock()
        self._is_closed = False

    def note(self, progress: Progress) -> None:
        is_another_step = not self._latest or self._latest.step != progress.step
        self._latest = progress
        if self.has_bar and is_another_step:
            self.draw()

    def _status(self) -> tuple[str, str, int | None]:
        latest = self._latest
        if not latest or (latest.step and latest.done == latest.total):
            return self._name, f"{duration(time.monotonic() - self._started_at)} so far", None
        return f"{self._name}: {latest.step}" if latest.step else self._name, str(latest), latest.percent

    def draw(self) -> None:
        with self._drawing:
            if not self._is_closed and time.monotonic() - self._started_at > _SECONDS_BEFORE_A_BAR:
                label, text, percent = self._status()
                _BARS.draw(self, printable(self._trial or label), text, percent)

    def log_line(self) -> None:
        # A job may wait for a slice for hours, and says so itself.
        is_overdue = self._name != "train" and time.monotonic() - self._logged_at > _SECONDS_BETWEEN_SIGNS_OF_LIFE
        reached = (self._latest.step, self._latest.done) if self._latest else None
        if reached != self._logged or is_overdue:
            self._logged, self._logged_at = reached, time.monotonic()
            log.info("%s: %s", *self._status()[:2])

    def close(self) -> None:
        with self._drawing:
            self._is_closed = True
            _BARS.remove(self)


@contextlib.contextmanager
def terminal_progress(name: str, also: Callable[[Progress], None] = lambda _: None) -> Iterator[Listener]:
    """Shows the meters of the block, and what the listener is told. Until there is one, the time so far."""
    reporter = _Reporter(name)
    estimator = RateEstimator()

    def listener(reached: Reached) -> None:
        progress = estimator.of(reached)
        reporter.note(progress)
        also(progress)

    if reporter.has_bar:
        showing = repeating(_SECONDS_BETWEEN_DRAWINGS, reporter.draw)
    else:
        showing = repeating(_SECONDS_BETWEEN_LINES, reporter.log_line)
    with contextlib.closing(reporter), showing, listening(listener):
        yield listener
