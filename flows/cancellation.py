"""Ends a flow run that was cancelled on the server, where Prefect does not.

A runner misses a cancellation that comes while it reconnects to a restarted server, and `headrace run` has no runner.
The UI would then say Cancelled beside a slice that is still paid for.
"""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any
from uuid import UUID

import prefect
from prefect import runtime
from prefect.client.schemas import FlowRun, State
from prefect.settings import PREFECT_API_URL
from prefect.states import Cancelled

log = logging.getLogger(__name__)

_POLL_SECONDS = 5
# A runner that has noticed kills the flow within 30 s, and a second signal would cut the job's save short.
_SECONDS_FOR_A_RUNNER = 35


def _is_cancellation(state: State[Any] | None) -> bool:
    return bool(state and (state.is_cancelling() or state.is_cancelled()))


@contextlib.contextmanager
def stopping_if_cancelled() -> Iterator[None]:
    if not PREFECT_API_URL.value():  # nobody else knows a temporary server
        yield
        return
    id, delay = UUID(runtime.flow_run.id), _SECONDS_FOR_A_RUNNER if runtime.deployment.id else 0
    client, done = prefect.get_client(sync_client=True), threading.Event()

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            with contextlib.suppress(Exception):  # the server may be restarting
                if _is_cancellation(client.read_flow_run(id).state) and not done.wait(delay):
                    log.info("The run was cancelled in Prefect.")
                    os.kill(os.getpid(), signal.SIGTERM)
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def restore_cancellation(flow_run: FlowRun) -> bool:
    """For a crash, which is what Prefect takes that signal for. Says whether it was a cancellation."""
    with prefect.get_client(sync_client=True) as client:
        earlier = [each for each in client.read_flow_run_states(flow_run.id) if not each.is_crashed()]
        if was_cancelled := _is_cancellation(max(earlier, key=lambda each: each.timestamp)):
            client.set_flow_run_state(flow_run.id, Cancelled(), force=True)
        return was_cancelled
