"""Keeps a scheduled run alive through an outage of Prefect's server.

A deployment's one slot is a lease of five minutes, and Prefect ends a run that cannot renew it. It has no setting for
either, and a lost slot is no reason to give up a slice.
"""

import contextlib
from typing import Any
from uuid import UUID

from prefect import flow_engine
from prefect.concurrency._leases import maintain_concurrency_lease

_LEASE_SECONDS = 3600  # renewed after three quarters, so an outage of 15 minutes never frees the slot


def _lasting_lease(lease_id: UUID, lease_duration: float, **options: Any) -> contextlib.AbstractContextManager[None]:
    options["raise_on_lease_renewal_failure"] = False
    return maintain_concurrency_lease(lease_id, _LEASE_SECONDS, **options)


def outlast_server_outages() -> None:
    """For the flow runs that this process starts from now on."""
    flow_engine.maintain_concurrency_lease = _lasting_lease  # type: ignore[attr-defined,assignment]
