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
from tasks.reports.description import duration

log = logging.getLogger(__name__)


# How far a stage is, how fast it goes, and how long it has left.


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


# Shows that work goes on: as a bar on a terminal, and elsewhere as a line now and then.


_SECONDS_BEFORE_A_BAR, _SECONDS_BETWEEN_DRAWINGS = 1.0, 0.25
_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_SIGNS_OF_LIFE = 10, 60


class _Bars:
    """One display for the process, since the trials of a tuning run side by side."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None

    @contextlib.contextmanager
    def one(self) -> Iterator[Callable[[str, str, int | None], None]]:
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
            display, bar = self._display, self._display.add_task("", total=None, visible=False)

        def draw(label: str, text: str, percent: int | None) -> None:
            total = None if percent is None else 100
            display.update(
                bar, description=label, text=text, total=total, completed=percent, visible=True, refresh=True
            )

        try:
            yield draw
        finally:
            with self._lock:
                display.remove_task(bar)
                if not display.tasks:
                    display.stop()
                    self._display = None


_BARS = _Bars()


def _has_bars() -> bool:
    # The runs of `serve` and of a worker share its terminal.
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and "PREFECT__FLOW_RUN_ID" not in os.environ


class _Reporter:
    def __init__(self, name: str) -> None:
        self._name, self._started_at = name, time.monotonic()
        self._latest: Progress | None = None
        self.ended, self.has_bar = threading.Event(), _has_bars()
        self._trial, self._drawing = CURRENT_NAME.get(), threading.Lock()
        self._draw: Callable[[str, str, int | None], None] | None = None
        self.bar = contextlib.ExitStack()

    def note(self, progress: Progress) -> None:
        is_another_step, self._latest = not self._latest or self._latest.step != progress.step, progress
        if self.has_bar and is_another_step and time.monotonic() - self._started_at > _SECONDS_BEFORE_A_BAR:
            self._draw_now()

    def _status(self) -> tuple[str, str, int | None]:
        latest = self._latest
        if not latest or (latest.step and latest.done == latest.total):
            return self._name, f"{duration(time.monotonic() - self._started_at)} so far", None
        return f"{self._name}: {latest.step}" if latest.step else self._name, str(latest), latest.percent

    def _draw_now(self) -> None:
        with self._drawing:
            if not self.ended.is_set():
                self._draw = self._draw or self.bar.enter_context(_BARS.one())
                label, text, percent = self._status()
                self._draw(printable(self._trial or label), text, percent)

    def draw_bar(self) -> None:
        self.ended.wait(_SECONDS_BEFORE_A_BAR)
        while not self.ended.wait(_SECONDS_BETWEEN_DRAWINGS):
            self._draw_now()

    def log_lines(self) -> None:
        logged, logged_at = None, time.monotonic()
        while not self.ended.wait(_SECONDS_BETWEEN_LINES):
            # A job may wait for a slice for hours, and says so itself.
            is_overdue = self._name != "train" and time.monotonic() - logged_at > _SECONDS_BETWEEN_SIGNS_OF_LIFE
            reached = self._latest and (self._latest.step, self._latest.done)
            if reached != logged or is_overdue:
                logged, logged_at = reached, time.monotonic()
                log.info("%s: %s", *self._status()[:2])


@contextlib.contextmanager
def terminal_progress(name: str, also: Callable[[Progress], None] = lambda _: None) -> Iterator[Listener]:
    """Shows the meters of the block, and what the listener is told. Until there is one, the time so far."""
    reporter, pace = _Reporter(name), Pace()

    def listener(reached: Reached) -> None:
        reporter.note(progress := pace.of(reached))
        also(progress)

    show = reporter.draw_bar if reporter.has_bar else reporter.log_lines
    (thread := threading.Thread(target=contextvars.copy_context().run, args=(show,), daemon=True)).start()
    try:
        with listening(listener):
            yield listener
    finally:
        reporter.ended.set()
        thread.join()
        reporter.bar.close()
