"""Shows how far a stage's steps are: as bars on a terminal, and else as a line now and then."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress_bars(stage: str, also: Callable[[int, int], None]) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of a step's name, the bytes that it has done, and of how many."""
    console, logged_at = rich.console.Console(stderr=True), time.monotonic()
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.TransferSpeedColumn())
    bars = rich.progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    steps: dict[str, rich.progress.TaskID] = {}

    def show(step: str, done: int, total: int) -> None:
        nonlocal logged_at
        if not total:
            return
        also(done, total)
        if step not in steps:
            steps[step] = bars.add_task(f"{stage}: {step}")
        bars.update(steps[step], completed=done, total=total)
        if not console.is_terminal and time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES:
            logged_at = time.monotonic()
            log.info("%s", f"{stage}: {step}, {done / total:.0%} of {total / 1e6:,.1f} MB")

    with bars if console.is_terminal else contextlib.nullcontext():
        yield show
