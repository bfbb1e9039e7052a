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

from flows.serving import alerts
from flows.serving.form import Form
from headrace import storage
from headrace.run_folder import RunFolder
from tasks.runners.prefect_runner import FOLDER_LABEL
from tasks.starting.ownership import owner_of
from tpu_jobs.protocol.history import last_job

log = logging.getLogger(__name__)

DIED = "Its process has died. Retry resumes the run from its last checkpoint."
HEARTBEAT_SECONDS = 10
_SECONDS_OF_SILENCE = 60
_LABEL = "headrace.alive-at"


@contextlib.contextmanager
def impatient_client() -> Iterator[SyncPrefectClient]:
    """Prefect's own retries would hide an outage, and sleep for minutes after it."""
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}), prefect.get_client(sync_client=True) as client:
        yield client


def send_heartbeat(client: SyncPrefectClient, flow_run_id: UUID) -> None:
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


def _alert(flow_name: str, flow_run: FlowRun, cause: str | None) -> None:
    config = Form.of(flow_run.parameters).settings_for_a_failure()
    alerts.send_failure(config, f"Its process ended unexpectedly: {cause}", flow_name == "retrain", str(flow_run.id))


def on_crash(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    """A process that was killed could not tell anybody, so whoever started it does."""
    _alert(flow.name, flow_run, state.message)


def _stop_job_of(run: FlowRun) -> None:
    """Its own process was not there to do it. A job that is stopped gives its slice back."""
    folder = str(run.labels.get(FOLDER_LABEL, ""))
    if not folder or owner_of(folder):
        return
    job = last_job(RunFolder(folder))
    if job:
        storage.write(job.stop, b"")


class DeadRunFinder:
    def __init__(self) -> None:
        self._seen: dict[UUID, tuple[object, float]] = {}  # each run's label, and since when it is known to be so

    def look(self, client: SyncPrefectClient) -> list[FlowRun]:
        """Ends the dead runs, and returns them as they were."""
        live = FlowRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING", "CANCELLING"]}}})
        earlier, self._seen = self._seen, {}  # so that after a failed request all counts start anew
        runs = [each for each in client.read_flow_runs(flow_run_filter=live) if _LABEL in each.labels]
        now = time.monotonic()
        dead = []
        for run in runs:
            heartbeat = run.labels[_LABEL], run.state_id
            since = earlier[run.id][1] if run.id in earlier and earlier[run.id][0] == heartbeat else now
            if now - since > _SECONDS_OF_SILENCE:
                _end(client, run)
                dead.append(run)
            else:
                self._seen[run.id] = heartbeat, since
        return dead

    def end_dead_runs(self) -> None:
        with impatient_client() as client:
            for run in self.look(client):
                if run.state and run.state.is_cancelling():
                    _stop_job_of(run)
                elif not run.parent_task_run_id:
                    _alert(client.read_flow(run.flow_id).name, run, DIED)

    def wait_out_silent_runs(self) -> None:
        """Looks until each run has sent a heartbeat or is ended. For a work pool, where nothing looks all the time."""
        self.end_dead_runs()
        first_look = time.monotonic()
        while any(seen_at <= first_look for _, seen_at in self._seen.values()):
            time.sleep(HEARTBEAT_SECONDS)
            self.end_dead_runs()
