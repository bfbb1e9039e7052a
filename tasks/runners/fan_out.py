"""Spreads work on shards over Prefect's task runners, a group of shards to a task run."""

import collections
import functools
import importlib.util
import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import prefect
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.futures import as_completed
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.task_runners import ProcessPoolTaskRunner, TaskRunner

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import SettingsError, TransientError, counted, how_to_install
from tasks.runners.prefect_logs import say_endings_once

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS, _ROUNDS_IN_VAIN = 1, 3
# Enough that no worker idles for long at the end, and few enough for the UI to show.
_GROUPS_A_PROCESS, _MOST_GROUPS = 4, 256


def _make_state_class() -> object:
    """Pydantic files this class under the first module that names it at its top level, where a Ray worker that has
    made its own does not find it. Made inside a function, it travels by value."""
    return State[Any]


_STATE_CLASS = _make_state_class()


def _work_through(function: Callable[[Any], Any], items: Sequence[Any], mark: str) -> list[Any]:
    if not storage.stat(mark):
        raise SettingsError(f"The workers cannot see {mark}. Put cache_dir on gs://, or on a disk that they share.")
    return [function(item) for item in items]


def _run_group(group: Callable[[], list[Any]]) -> list[Any]:
    say_endings_once()  # or a worker would write its own across the flow's bar
    return group()


def _end_with_parent() -> None:
    def wait() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _task_runner(ray_address: str, workers: int) -> Any:
    if not ray_address:
        return ProcessPoolTaskRunner(workers, initializer=_end_with_parent)
    if not importlib.util.find_spec("prefect_ray"):
        raise SettingsError(f"ray_address needs prefect-ray. {how_to_install('ray')}")
    from prefect_ray import RayTaskRunner

    own_cluster = {"include_dashboard": False, "num_cpus": workers} if ray_address == "local" else {}
    return RayTaskRunner(ray_address, {"log_to_driver": False, **own_cluster})


def _until_a_node_is_lost(futures: list[Any]) -> Iterator[Any]:
    """Each as it ends. Ray itself would wait for many minutes on a group whose node has vanished without a word."""
    import ray

    def live_nodes() -> set[str]:
        return {node["NodeID"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]

    known, pending = live_nodes(), {future.wrapped_future: future for future in futures}
    while pending:
        ended, _ = ray.wait([*pending], num_returns=len(pending), timeout=_SECONDS_BETWEEN_LOOKS)
        yield from map(pending.pop, ended)
        live = live_nodes()
        known |= live
        if known != live:
            break
    if pending:
        log.warning("%s", f"Ray has lost a node, with {counted(len(pending), 'group')} of shards unfinished.")
    for each in pending:
        ray.cancel(each)


def _gather(
    runner: TaskRunner[Any], name: str, groups: list[Callable[[], list[Any]]], on_done: Callable[[int], None]
) -> list[Any]:
    task = prefect.Task(_run_group, name=f"{name}-shards", cache_policy=NO_CACHE, persist_result=False)
    as_they_end: Any = as_completed if isinstance(runner, ProcessPoolTaskRunner) else _until_a_node_is_lost
    before = set(multiprocessing.active_children())
    rounds: collections.Counter[int] = collections.Counter()  # by the groups that were left
    results: dict[int, list[Any]] = {}
    try:
        while left := [at for at in range(len(groups)) if at not in results]:
            rounds[len(left)] += 1
            if rounds[len(left)] > _ROUNDS_IN_VAIN:
                raise TransientError(f"Ray keeps losing nodes before they finish a group of shards to {name}.")
            futures = [
                runner.submit(task.with_options(task_run_name=f"{name} {at + 1}/{len(groups)}"), {"group": groups[at]})
                for at in left
            ]
            for future in as_they_end(futures):
                at = left[futures.index(future)]
                results[at] = future.result()  # the first error ends the stage
                on_done(at)
        return [result for at in range(len(groups)) for result in results[at]]
    except BaseException:
        # The pool would wait for the groups that are running. What they have finished is in the cache.
        for worker in set(multiprocessing.active_children()) - before:
            worker.kill()
        raise


def map_in_tasks(
    name: str,
    config: RunConfig,
    function: Callable[[Any], Any],
    items: Sequence[Any],
    workers: int,
    on_done: Callable[[Any], None],
) -> list[Any]:
    ray_address = config.compute.ray_address
    mark = f"{config.cache_dir}/.shared-{os.urandom(4).hex()}"
    storage.write(mark, b"")
    count = min(len(items), _MOST_GROUPS, _MOST_GROUPS if ray_address else workers * _GROUPS_A_PROCESS)
    parts = [items[len(items) * at // count : len(items) * (at + 1) // count] for at in range(count)]

    def on_group_done(group: int) -> None:
        for item in parts[group]:
            on_done(item)

    # Without the URL of a temporary server, each worker would start one of its own.
    server = PREFECT_API_URL.value() or str(prefect.get_client(sync_client=True).api_url)
    try:
        with temporary_settings({PREFECT_API_URL: server}), _task_runner(ray_address, min(workers, count)) as runner:
            # As a partial, since Prefect would walk through every shard of a plain argument to find futures.
            groups: list[Any] = [functools.partial(_work_through, function, part, mark) for part in parts]
            return _gather(runner, name, groups, on_group_done)
    except ConnectionError as error:
        raise TransientError(f"No Ray cluster answers at {ray_address}: {error}") from error
    finally:
        storage.remove(mark)
