"""Keeps a scheduled run alive through an outage of Prefect's server.

A deployment's one slot is a lease of five minutes, and Prefect ends a run that cannot renew it. It has no setting for
either, and a lost slot is no reason to give up a slice.
"""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Iterator
from uuid import UUID

import prefect
from prefect import flow_engine

log = logging.getLogger(__name__)

_LEASE_SECONDS, _RENEWAL_SECONDS = 1200, 60


@contextlib.contextmanager
def _lasting_lease(lease_id: UUID, *_: object, **__: object) -> Iterator[None]:
    done = threading.Event()

    def keep_renewing() -> None:
        while not done.is_set():
            try:
                with prefect.get_client(sync_client=True) as client:
                    client.renew_concurrency_lease(lease_id, _LEASE_SECONDS)
            except Exception as error:
                log.debug("The deployment's slot was not renewed: %r", error)
            done.wait(_RENEWAL_SECONDS)

    # The context holds Prefect's settings.
    threading.Thread(target=contextvars.copy_context().run, args=(keep_renewing,), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def outlast_server_outages() -> None:
    """For the flow runs that this process starts from now on."""
    flow_engine.maintain_concurrency_lease = _lasting_lease  # type: ignore[attr-defined]
