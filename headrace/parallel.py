"""Runs a function over shards, on as many cores as the work is worth."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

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


def map_in_processes(function: Callable[[Item], Result], items: Sequence[Item], processes: int) -> list[Result]:
    if processes == 1 or len(items) <= 1:
        return [*map(function, items)]
    # Unlike multiprocessing, loky neither forks gcsfs's threads nor runs the caller's script again.
    import loky

    # The timeout ends idle workers whose parent was killed.
    pool = loky.ProcessPoolExecutor(min(processes, len(items)), timeout=5, env={"OPENBLAS_NUM_THREADS": "1"})
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(kill_workers=True)
