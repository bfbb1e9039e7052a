"""Ends the flow runs whose process has died with nobody to see it, as when its runner or its machine died too.

A live run changes a label every few seconds. Whoever looks for dead ones watches that label stand still while the
server answers, so neither an outage nor a wrong clock can make a run look dead.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any
from uuid import UUID

import prefect
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, State, StateType
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Cancelled, Crashed

log = logging.getLogger(__name__)

DIED = "Its process has died. Retry resumes the run from its last checkpoint."
SECONDS_BETWEEN_SIGNS = 10
_SECONDS_OF_SILENCE = 60
_LABEL = "headrace.alive-at"


@contextlib.contextmanager
def impatient_client() -> Iterator[SyncPrefectClient]:
    """Prefect's own retries would hide an outage, and sleep for minutes after it."""
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}), prefect.get_client(sync_client=True) as client:
        yield client


def show_life(client: SyncPrefectClient, flow_run_id: UUID) -> None:
    client.update_flow_run_labels(flow_run_id, {_LABEL: round(time.time())})


def _end(client: SyncPrefectClient, run: FlowRun) -> None:
    state: State[Any] = Cancelled() if run.state_type == StateType.CANCELLING else Crashed(message=DIED)
    client.set_flow_run_state(run.id, state, force=True)
    running = TaskRunFilter.model_validate(
        {"flow_run_id": {"any_": [run.id]}, "state": {"type": {"any_": ["RUNNING"]}}}
    )
    for task in client.read_task_runs(task_run_filter=running):
        client.set_task_run_state(task.id, Crashed(), force=True)
    log.warning("%s", f"The process of the run {run.name} has died.")


class DeadRunFinder:
    def __init__(self) -> None:
        self._seen: dict[UUID, tuple[object, float]] = {}  # each run's label, and since when it is known to be so

    def has_silent_runs(self, since: float) -> bool:
        return any(seen_at <= since for _, seen_at in self._seen.values())

    def look(self, client: SyncPrefectClient) -> list[FlowRun]:
        """Ends the dead runs, and returns them as they were."""
        live = FlowRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING", "CANCELLING"]}}})
        earlier, self._seen = self._seen, {}  # so that after a failed request all counts start anew
        runs, now = (
            [each for each in client.read_flow_runs(flow_run_filter=live) if _LABEL in each.labels],
            time.monotonic(),
        )
        dead = []
        for run in runs:
            sign = run.labels[_LABEL], run.state_id
            since = earlier[run.id][1] if run.id in earlier and earlier[run.id][0] == sign else now
            if now - since > _SECONDS_OF_SILENCE:
                _end(client, run)
                dead.append(run)
            else:
                self._seen[run.id] = sign, since
        return dead
