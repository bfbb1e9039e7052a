"""Obeys the buttons on a run's page: Pause, Cancel, Delete and Change state.

Prefect only changes its own record for most of them, and the job would go on beside it on a slice that is paid for.
So a thread watches that record, and interrupts the flow, which then has the job save and releases its machines.
"""

import contextlib
import contextvars
import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, State
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_API_URL
from prefect.states import Paused, Running, Suspended

from flows.serving import liveness
from flows.serving.prefect_patches import ignore_suspension
from headrace.parallel import repeating
from tpu_jobs.watching.attempts import Cancelled
from tpu_jobs.watching.watcher import Pause, Stop

Button = Literal["pause", "cancel", "other"]

_POLL_SECONDS = 2
# A runner that has noticed a cancellation kills the flow within 30 s, and a second signal would cut the save short.
_SECONDS_FOR_A_RUNNER = 35
PAUSED = "The run is paused, and holds no machines. It goes on when you press Resume, however long that takes."

_CURRENT: contextvars.ContextVar["Buttons | None"] = contextvars.ContextVar("buttons", default=None)


class Buttons:
    """Of the flow run in whose context it is made."""

    def __init__(self) -> None:
        context = FlowRunContext.get()
        assert context and context.flow_run
        self._id = context.flow_run.id
        self.has_runner = bool(context.flow_run.deployment_id)
        self._trials: set[UUID] = set()
        self._heartbeat_at = -math.inf
        self.pressed: Button | None = None
        self._message = ""
        self._interrupts = False
        if not context.flow_run.parent_task_run_id:  # a subflow shares this with its caller
            ignore_suspension(context)

    def stop_interrupting(self) -> None:
        """Once the run has its ending, which a button can no longer change."""
        self._interrupts = False

    def _read(self, client: SyncPrefectClient, ids: set[UUID]) -> dict[UUID, FlowRun]:
        """A deleted run is missing from a good answer. A 404 might come from a proxy."""
        wanted = FlowRunFilter.model_validate({"id": {"any_": [*ids]}})
        return {each.id: each for each in client.read_flow_runs(flow_run_filter=wanted)}

    def state(self) -> State[Any] | None:
        """None if the run is deleted, or the server does not say."""
        with contextlib.suppress(Exception), liveness.impatient_client() as client:
            return self._read(client, {self._id})[self._id].state
        return None

    def set_paused(self, client: SyncPrefectClient, message: str) -> None:
        """Without the timeout that the UI sets, after which Prefect would fail the run."""
        state: State[Any] = Suspended(message=message) if self.has_runner else Paused(message=message)
        client.set_flow_run_state(self._id, state, force=True)

    def _button(self, client: SyncPrefectClient, id: UUID, state: State[Any] | None) -> tuple[Button, str] | None:
        """Which was pressed to give this state, and what the run says as it stops."""
        is_trial = id != self._id
        if not state:
            return "cancel" if is_trial else "other", "The run was deleted in Prefect. Its folder is kept."
        if state.is_running() or state.is_pending():
            return None
        if state.is_crashed() and state.message == liveness.DIED:  # it had only lost its connection
            client.set_flow_run_state(id, Running(), force=True)
            return None
        if state.is_paused():
            self.set_paused(client, "The job is saving, and then its machines are released.")
            if is_trial:  # a trial cannot wait alone, so the whole tuning does
                client.set_flow_run_state(id, Running(), force=True)
            return "pause", PAUSED
        if state.is_cancelling() or state.is_cancelled() or is_trial:
            return "cancel", str(Cancelled())
        return "other", f"The run was stopped, since its state in Prefect was changed to {state.name}."

    def _send_heartbeats(self, client: SyncPrefectClient, ids: Iterable[UUID]) -> None:
        if time.monotonic() - self._heartbeat_at > liveness.HEARTBEAT_SECONDS:
            with contextlib.suppress(Exception):  # a busy server refuses writes, and the buttons must still be read
                for id in ids:
                    liveness.send_heartbeat(client, id)
                self._heartbeat_at = time.monotonic()

    def _poll(self, done: threading.Event) -> None:
        ids = {self._id, *self._trials}
        with liveness.impatient_client() as client:
            runs = self._read(client, ids)
            self._send_heartbeats(client, runs)
            for id in [self._id, *(ids & self._trials)]:  # without the trials that have ended meanwhile
                state = runs[id].state if id in runs else None
                button = None if self.pressed else self._button(client, id, state)
                is_cancelled_by_runner = self.has_runner and id == self._id and state and state.is_cancelling()
                if button and not done.wait(_SECONDS_FOR_A_RUNNER if is_cancelled_by_runner else 0):
                    self.pressed, self._message = button
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    @contextlib.contextmanager
    def obeyed(self) -> Iterator[None]:
        """Raises `Stop` inside the block when a button asks for it."""
        # Nobody else knows a temporary server, and only the main thread gets signals.
        if not PREFECT_API_URL.value() or threading.current_thread() is not threading.main_thread():
            yield
            return
        self.pressed = None
        self._interrupts = True
        done = threading.Event()

        def interrupt(*_: object) -> None:
            if self.pressed and self._interrupts:
                raise (Pause if self.pressed == "pause" else Stop)(self._message)

        signal.signal(signal.SIGUSR1, interrupt)  # it stays, since a late signal would else kill the process
        token = _CURRENT.set(self)
        with repeating(_POLL_SECONDS, lambda: self._poll(done), at_once=True, wait_seconds=0):
            try:
                yield
            finally:
                self.stop_interrupting()
                done.set()
                _CURRENT.reset(token)

    def wait_for_resume(self) -> bool:
        """For a run without a deployment, whose own process has to go on. False if it is ended instead."""
        with liveness.impatient_client() as client:
            while True:
                with contextlib.suppress(Exception):
                    run = self._read(client, {self._id}).get(self._id)
                    if not run or not run.state or not run.state.is_paused():
                        return bool(run and run.state and run.state.is_running())
                time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def of_trial_too(flow_run_id: UUID) -> Iterator[None]:
    """The buttons on a trial's page act on its whole tuning."""
    buttons = _CURRENT.get()
    trials = buttons._trials if buttons else set()
    trials.add(flow_run_id)
    try:
        yield
    finally:
        trials.discard(flow_run_id)
