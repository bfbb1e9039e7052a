"""Threads and processes: a function over many shards, and an action that repeats in the background."""

import collections
import contextlib
import contextvars
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

IO_THREADS = 32


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int = IO_THREADS
) -> list[Result]:
    if threads == 1 or len(items) <= 1:
        return [*map(function, items)]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def map_in_processes(
    function: Callable[[Item], Result], items: Sequence[Item], processes: int, on_done: Callable[[Item], None]
) -> list[Result]:
    results: dict[int, Result] = {}
    pending = collections.deque(enumerate(items))

    def work_through(call: Callable[[Item], Result]) -> None:
        try:
            while True:
                try:
                    at, item = pending.popleft()
                except IndexError:
                    return
                results[at] = call(item)
                on_done(item)
        finally:
            pending.clear()  # after an error, the others stop too

    if processes == 1 or len(items) <= 1:
        work_through(function)
        return [*results.values()]
    # Unlike multiprocessing, loky neither forks gcsfs's threads nor runs the caller's script again.
    import loky

    # This process works too, which hides the others' start. The timeout ends workers whose parent was killed.
    helpers = min(processes, len(items)) - 1
    pool = loky.ProcessPoolExecutor(helpers, timeout=5, env={"OPENBLAS_NUM_THREADS": "1"})
    with ThreadPoolExecutor(helpers) as threads:
        try:
            busy = [
                threads.submit(work_through, lambda item: pool.submit(function, item).result()) for _ in range(helpers)
            ]
            work_through(function)
            for each in busy:
                each.result()
        finally:
            pool.shutdown(kill_workers=True)
    return [results[at] for at in range(len(items))]


class FanOut(NamedTuple):
    """A way to spread work on shards over processes or machines."""

    map: Callable[[Callable[[Any], Any], Sequence[Any], int, Callable[[Any], None]], list[Any]] = map_in_processes
    start_seconds: float = 0.5  # work that takes less is done at once, in this process


@contextlib.contextmanager
def repeating(
    seconds: float, action: Callable[[], object], *, at_once: bool = False, wait_seconds: float | None = None
) -> Iterator[None]:
    """Calls `action` on a thread every `seconds` while the block runs, as a lease needs. A failure ends nothing.

    The first call comes after `seconds`, or `at_once`. Leaving waits for a call in progress, so that a renewal cannot
    bring back a lease that was just removed. `wait_seconds` limits that wait, for a call that an outage may hold up.
    """
    done = threading.Event()

    def call() -> None:
        try:
            action()
        except Exception as error:
            log.debug("%r failed, and is tried again in %g s: %r", action, seconds, error)

    def keep_calling() -> None:
        if at_once:
            call()
        while not done.wait(seconds):
            call()

    # The context holds the listeners of progress, and Prefect's settings.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(keep_calling,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(wait_seconds)
