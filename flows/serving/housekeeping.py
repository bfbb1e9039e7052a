"""What `serve` does beside starting runs, to keep what the UI says true."""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Iterator

import prefect
from prefect.client.schemas.actions import ArtifactCreate

from configs.run_config import RunConfig
from flows.serving import liveness
from flows.serving.execution import end_dead_runs, settle_pauses
from headrace import storage
from headrace.registry import BY_HAND, Registry
from tasks.reports import history
from tasks.reports.description import Description, markdown_text, to_markdown
from tasks.runners.prefect_runner import artifact_key
from tasks.runners.progress_artifact import server_may_fail

log = logging.getLogger(__name__)


# Keeps the artifacts that name a model's champion true when it changes outside a flow, as in a rollback.


def show_champion(registry: Registry, history: Description) -> None:
    """The UI shows the latest artifact of each key."""
    pages = {"history": history, "promote": Description(history.headline, {})}
    with server_may_fail("the champion"), prefect.get_client(sync_client=True) as client:
        for name, page in pages.items():
            key, text = artifact_key(registry.model_name, name), to_markdown(page, page.counts)
            client.create_artifact(
                ArtifactCreate(key=key, type="markdown", description=markdown_text(page.headline), data=text)
            )


class _ChampionWatch:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._file: storage.File | None = None
        self._champion: str | None = None

    def look(self) -> None:
        if (file := storage.stat(self._registry.path)) == self._file:
            return
        records = self._registry.read()
        champion = records.champion.id if records.champion else None
        # A night that has just promoted its own candidate says so itself.
        is_by_a_night = records.champion in records.candidates[-1:] and records.candidates[-1].reason != BY_HAND
        if champion != self._champion and not is_by_a_night and (page := history.refresh(self._registry)):
            show_champion(self._registry, page)
        self._file, self._champion = file, champion


@contextlib.contextmanager
def housekeeping(config: RunConfig, *more_looks: Callable[[], None]) -> Iterator[None]:
    done, finder = threading.Event(), liveness.DeadRunFinder()
    looks = [lambda: end_dead_runs(finder), settle_pauses, _ChampionWatch(config.registry).look, *more_looks]

    def keep_looking() -> None:
        while not done.wait(liveness.SECONDS_BETWEEN_SIGNS):
            for look in looks:
                try:
                    look()
                except Exception as error:  # the server or the storage may be away
                    log.debug("Housekeeping is tried again: %r", error)

    threading.Thread(target=contextvars.copy_context().run, args=(keep_looking,), daemon=True).start()
    try:
        yield
    finally:
        done.set()
