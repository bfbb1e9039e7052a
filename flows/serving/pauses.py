"""Keeps a paused run's summary, report and events true when it is resumed, cancelled or deleted.

A deployment's run has no process while it is paused, and a deleted run is gone from Prefect. So each pause leaves one
of Prefect's variables, and whoever first sees that the pause is over puts the records right and removes it.
"""

import html
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import VariableCreate
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled

from flows.serving import liveness
from flows.serving.buttons import PAUSED
from headrace import storage
from headrace.registry import Registry
from headrace.run_folder import RunFolder
from tasks.reports import history
from tasks.reports.summary import RunSummary
from tasks.runners.prefect_runner import artifact_key, emit, markdown_artifact, state_message, summary_page
from tasks.starting.ownership import owner_of
from tasks.trials import trial_folders
from tpu_jobs.watching import attempts

_PREFIX = "headrace-paused-"
_KEPT = {"status", "run_name", "run_dir", "model_name", "started_at", "steps"}  # a variable is small


def as_cancelled(paused: RunSummary) -> RunSummary:
    return paused.replace(error=str(attempts.Cancelled()), stopped_by=None)


def note_pause(client: SyncPrefectClient, id: UUID, summary: RunSummary) -> None:
    value: dict[str, Any] = summary.model_dump(include=_KEPT) | {"stages": {}}
    client.create_variable(VariableCreate(name=f"{_PREFIX}{id}", value=value))


def _paused_records(paused: RunSummary) -> dict[str, RunSummary]:
    """By folder: the run's own, and those of its trials."""
    paths = [paused.run_dir, *trial_folders(RunFolder(paused.run_dir))]
    found = {path: RunSummary.load_if_present(RunFolder(path).summary) for path in paths}
    return {path: summary for path, summary in found.items() if summary and summary.stopped_by == "pause"}


def _is_taken_over(paused: RunSummary) -> bool:
    summary = RunSummary.load_if_present(RunFolder(paused.run_dir).summary)
    return bool(summary and summary.started_at > paused.started_at)


def _remove_summary_artifacts(client: SyncPrefectClient, id: UUID, key: str) -> None:
    wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": [id]}, "key": {"any_": [key]}})
    for artifact in client.read_artifacts(artifact_filter=wanted):
        client.delete_artifact(artifact.id)


def _resume(paused: RunSummary) -> None:
    """A run that is going has no summary."""
    if _is_taken_over(paused):
        return
    for folder in map(RunFolder, _paused_records(paused)):
        storage.remove(folder.summary)
        storage.remove(folder.report)
    emit("run.resumed", paused.model_name, paused.model_dump(include=_KEPT - {"status", "started_at"}))


def _cancel(paused: RunSummary) -> RunSummary:
    if _is_taken_over(paused) or owner_of(paused.run_dir):
        return paused.replace(error="This start was cancelled. Another has taken the run over.")
    records = _paused_records(paused)
    for path, summary in records.items():
        folder = RunFolder(path)
        as_cancelled(summary).save(folder.summary)
        report = storage.read_from(folder.report, 0).decode()
        report = report.replace(html.escape(PAUSED), html.escape(str(attempts.Cancelled())))
        storage.write(folder.report, report.encode())
    cancelled = as_cancelled(records.get(paused.run_dir, paused))
    emit("run.cancelled", paused.model_name, cancelled.without_stages())
    if storage.stat(RunFolder(paused.run_dir).retraining):
        history.refresh(Registry(paused.run_dir.rpartition("/")[0], paused.model_name), cancelled)
    return cancelled


def settle(client: SyncPrefectClient, id: UUID, gives_up: bool = False) -> None:
    """Does nothing unless the flow run was paused and no longer is. Its own process `gives_up` when it is stopped."""
    variable = client.read_variable_by_name(f"{_PREFIX}{id}")
    if not variable:
        return
    paused = RunSummary.model_validate(variable.value)
    runs = client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": [id]}}))
    state = runs[0].state if runs else None
    is_waiting = state and (state.is_paused() or state.is_scheduled() or state.is_pending())
    if (is_waiting and not gives_up) or not any(storage.list_folder(paused.run_dir)):  # or on another machine's disk
        return
    try:
        client.delete_variable_by_name(variable.name)
    except ObjectNotFound:  # somebody else was faster
        return
    key = artifact_key(paused.model_name, "summary")
    _remove_summary_artifacts(client, id, key)
    if state and state.is_running() and not gives_up:
        _resume(paused)
        return
    cancelled = _cancel(paused)
    client.create_artifact(markdown_artifact(key, summary_page(cancelled, id if runs else None), id if runs else None))
    if state and state.is_cancelled():
        client.set_flow_run_state(id, Cancelled(message=state_message(cancelled, id)), force=True)


def settle_all() -> None:
    with liveness.impatient_client() as client:
        found = client.request("POST", "/variables/filter", json={"variables": {"name": {"like_": _PREFIX}}}).json()
        for variable in found:
            settle(client, UUID(variable["name"].removeprefix(_PREFIX)))
