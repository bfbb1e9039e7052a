"""A stage's progress bar in Prefect's UI."""

import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

from prefect.artifacts import create_progress_artifact, update_progress_artifact

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 2.0


@contextlib.contextmanager
def server_may_fail(what: str) -> Iterator[None]:
    """A server that is restarting must not end a training job."""
    try:
        yield
    except Exception as error:
        log.warning("%s", f"Prefect did not take {what}: {error!r}")


class ProgressArtifact:
    """It appears once the stage shows some progress."""

    def __init__(self, key: str, description: str) -> None:
        self._key, self._description, self._sent_at = key, description, 0.0
        self._id: Any = None
        self._sender: threading.Thread | None = None
        self._context = contextvars.copy_context()

    def __reduce__(self) -> tuple[Any, ...]:
        # Prefect sends the running task, and so its runner, to each worker.
        return ProgressArtifact, (self._key, self._description)

    def attach(self) -> None:
        """To the task run of the caller, since a stage's own threads know none."""
        self._context = contextvars.copy_context()

    def show(self, percent: float) -> None:
        # On a thread: the caller watches the job, and must not wait for a server that is down.
        if time.monotonic() - self._sent_at > _SECONDS_BETWEEN_UPDATES and not (
            self._sender and self._sender.is_alive()
        ):
            self._sent_at = time.monotonic()
            self._sender = threading.Thread(target=self._context.copy().run, args=(self._send, percent), daemon=True)
            self._sender.start()

    def finish(self) -> None:
        if self._sender:
            self._sender.join()
            self._send(100.0)

    def _send(self, percent: float) -> None:
        with server_may_fail("the progress"):
            if self._id:
                update_progress_artifact(self._id, percent)
            else:
                self._id = create_progress_artifact(percent, key=self._key, description=self._description)
