"""A stage's progress bar in Prefect's UI."""

import contextlib
import contextvars
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import prefect
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.client.schemas.actions import ArtifactUpdate

from tasks.reports.description import Description, to_markdown
from tasks.runners.progress import Progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES, _SECONDS_BETWEEN_DRAWINGS = 2.0, 10.0
Charts = tuple[str, Callable[[], list[str]]]  # their page's key, and what draws them


@contextlib.contextmanager
def server_may_fail(what: str) -> Iterator[None]:
    """A server that is restarting must not end a training job."""
    try:
        yield
    except Exception as error:
        log.warning("%s", f"Prefect did not take {what}: {error!r}")


class ProgressArtifact:
    """It appears once the stage shows some progress. With `charts`, a page with those is kept current beside it.
    The UI reads an artifact once, so each says when it was true."""

    def __init__(self, key: str, title: str, charts: Charts | None = None, is_brief: bool = False) -> None:
        """For a stage that `is_brief`, and so usually over at once, it waits before it appears."""
        self._key, self._title, self._charts = key, title, charts
        self._sent_at = time.monotonic() if is_brief else -math.inf
        self._drawn_at = -math.inf
        self._id: Any = None
        self._page_id: Any = None
        self._latest: Progress | None = None
        self._sender: threading.Thread | None = None
        self._context = contextvars.copy_context()

    def attach(self) -> None:
        """To the task run of the caller, since a stage's own threads know none."""
        self._context = contextvars.copy_context()

    def show(self, progress: Progress) -> None:
        if self._charts and progress.unit != "steps":  # a checked checkpoint must not look like a finished training
            return
        self._latest = progress
        is_busy = self._sender and self._sender.is_alive()
        # On a thread: the caller watches the job, and must not wait for a server that is down.
        if time.monotonic() - self._sent_at > _SECONDS_BETWEEN_UPDATES and not is_busy:
            self._sent_at = time.monotonic()
            parts = filter(None, [progress.time_left, progress.amount, progress.step])  # a card cuts it short
            text = f"At {time.strftime('%H:%M:%S', time.gmtime())} UTC: {', '.join(parts)}"
            sending = self._send, text, progress.percent
            self._sender = threading.Thread(target=self._context.copy().run, args=sending, daemon=True)
            self._sender.start()

    def finish(self, is_whole: bool) -> None:
        if self._sender and self._latest:
            self._sender.join(None if is_whole else _SECONDS_BETWEEN_UPDATES)
            if not self._sender.is_alive():
                self._drawn_at = -math.inf
                if is_whole:
                    self._send(f"{self._title}: finished", 100)
                else:
                    self._send(f"Stopped at {self._latest.amount}", self._latest.percent)
            self._latest = None

    def _send(self, text: str, percent: int) -> None:
        with server_may_fail("the progress"):
            if self._id:
                update_progress_artifact(self._id, percent, text)
            else:
                self._id = create_progress_artifact(percent, key=self._key, description=text)
            if self._charts and time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
                self._draw(*self._charts, text)

    def _draw(self, key: str, charts: Callable[[], list[str]], text: str) -> None:
        drawn = charts()
        if not drawn:
            return
        page = to_markdown(Description(text, {}, charts=drawn))
        self._drawn_at = time.monotonic()
        if self._page_id:
            with prefect.get_client(sync_client=True) as client:
                client.update_artifact(self._page_id, ArtifactUpdate(data=page))
        else:
            self._page_id = create_markdown_artifact(page, key=key, description="The loss so far. Reload for more.")
