"""All that Headrace changes inside Prefect, for want of a public way.

Importing this changes nothing, and each patch reaches only our own runs. A test shows that each target still exists.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from uuid import UUID

import prefect
from prefect import flow_engine
from prefect.client.schemas import FlowRun, State
from prefect.context import FlowRunContext
from prefect.runner._state_proposer import StateProposer

from headrace.parallel import repeating

_LEASE_SECONDS = 1200
_RENEWAL_SECONDS = 60


def _renew(lease_id: UUID) -> None:
    with prefect.get_client(sync_client=True) as client:
        client.renew_concurrency_lease(lease_id, _LEASE_SECONDS)


def outlast_server_outages(flow: Any, flow_run: FlowRun, state: "State[Any]") -> None:
    """An `on_running` hook. A deployment's concurrency limit is held by a lease of five minutes, and Prefect ends a run
    that cannot renew it. That is no reason to give up a slice.

    Prefect's `concurrency()` can be told to go on. But with it each waiting run is a live process, of which a runner
    has only so many, and it never renews again after an outage."""
    if not state.state_details.deployment_concurrency_lease_id:
        return
    original = flow_engine.maintain_concurrency_lease  # type: ignore[attr-defined]

    def maintain(lease_id: UUID, *_: object, **__: object) -> contextlib.AbstractContextManager[None]:
        """The engine calls it once, between the hook and the flow."""
        flow_engine.maintain_concurrency_lease = original  # type: ignore[attr-defined]
        return repeating(_RENEWAL_SECONDS, lambda: _renew(lease_id), at_once=True, wait_seconds=0)

    flow_engine.maintain_concurrency_lease = maintain  # type: ignore[attr-defined, assignment]


def ignore_suspension(context: FlowRunContext) -> None:
    """Prefect would suspend this flow run at its next task, which after the training job is too late."""
    context.flow_run_suspension_request.mark_requested = lambda state: None  # type: ignore[method-assign]


@contextlib.contextmanager
def keeping_cancelled_states() -> Iterator[None]:
    """A runner would cancel a run a second time, and replace the message that says how to resume it."""
    original = StateProposer.propose_cancelled

    async def unless_cancelled(self: StateProposer, flow_run: FlowRun, *arguments: Any, **options: Any) -> bool:
        async with prefect.get_client() as client:
            state = (await client.read_flow_run(flow_run.id)).state
        if state and state.is_cancelled():
            return True
        return await original(self, flow_run, *arguments, **options)

    StateProposer.propose_cancelled = unless_cancelled  # type: ignore[method-assign]
    try:
        yield
    finally:
        StateProposer.propose_cancelled = original  # type: ignore[method-assign]
