"""How long a job and its watcher wait for a service that is down."""

import logging
from collections.abc import Callable
from typing import TypeVar

import tenacity

from headrace import storage
from headrace.errors import TransientError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# The watcher waits longer, so that it never ends a job that is still waiting.
JOB_PATIENCE_SECONDS, WATCHER_PATIENCE_SECONDS = 1200, 1800
SECONDS_OF_AN_OUTAGE = 10  # a write that takes longer has waited for one


def make_host_patient(job: str) -> None:
    """A host that gave up would lose every step since its last checkpoint."""
    if storage.in_bucket(job):
        from headrace.storage.outages import wait_out_outages

        wait_out_outages(JOB_PATIENCE_SECONDS)


def _say_so_once(state: tenacity.RetryCallState) -> None:
    if state.attempt_number == 1 and state.outcome:
        log.warning("%s", f"{state.outcome.exception()} Trying for up to {WATCHER_PATIENCE_SECONDS // 60} minutes.")


def patiently(action: Callable[[], Result]) -> Result:
    """For the watcher's side. The action must be safe to repeat."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=tenacity.stop_after_delay(WATCHER_PATIENCE_SECONDS),
        wait=tenacity.wait_exponential(max=15),
        before_sleep=_say_so_once,
        reraise=True,
    )
    return retrying(action)
