"""What `serve` does beside starting runs, to keep what the UI says true."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import prefect
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterName

from configs.run_config import RunConfig
from flows.serving import liveness, pauses
from headrace import storage
from headrace.parallel import repeating
from headrace.registry import BY_HAND, Registry
from tasks.reports import history
from tasks.reports.description import Description
from tasks.runners.prefect_runner import artifact_key, emit, markdown_artifact
from tasks.runners.progress_artifact import server_may_fail
from tasks.runners.report_links import with_link


def show_champion(registry: Registry, history: Description, published: dict[str, Any] | None = None) -> None:
    """The UI shows the latest artifact of each key."""
    champion = registry.read().champion
    with server_may_fail("the champion"), prefect.get_client(sync_client=True) as client:
        named = FlowRunFilter(name=FlowRunFilterName(any_=[champion.run_name] if champion else []))
        for run in client.read_flow_runs(flow_run_filter=named, limit=1):  # a link goes by some flow run
            history = with_link(history, registry.base, run.id)
        pages = {"history": history, "promote": Description(history.headline, {})}
        for name, page in pages.items():
            key = artifact_key(registry.model_name, name)
            client.create_artifact(markdown_artifact(key, page))
        if published:
            emit("model.published", registry.model_name, published)


class _ChampionWatch:
    """Keeps the artifacts that name a model's champion true when it changes outside a flow, as in a rollback."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._file: storage.File | None = None
        self._champion: str | None = None

    def look(self) -> None:
        file = storage.stat(self._registry.path)
        if file == self._file:
            return
        records = self._registry.read()
        champion = records.champion.id if records.champion else None
        # A night that has just promoted its own candidate says so itself.
        is_by_a_night = records.champion in records.candidates[-1:] and records.candidates[-1].reason != BY_HAND
        if champion != self._champion and not is_by_a_night:
            page = history.refresh(self._registry)
            if page:
                show_champion(self._registry, page)
        self._file, self._champion = file, champion


@contextlib.contextmanager
def housekeeping(config: RunConfig, update_schedules: Callable[[], None]) -> Iterator[None]:
    end_dead_runs = liveness.DeadRunFinder().end_dead_runs
    champion = _ChampionWatch(Registry.of(config.output))
    with contextlib.ExitStack() as stack:
        for chore in (end_dead_runs, pauses.settle_all, champion.look, update_schedules):
            stack.enter_context(repeating(liveness.HEARTBEAT_SECONDS, chore, wait_seconds=0))
        yield
