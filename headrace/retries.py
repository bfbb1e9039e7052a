"""Every way in which Headrace tries again, from the shortest to the longest. What is retried must be safe to repeat.

A request is retried for seconds, wherever it is made. Only around a job is an outage waited out for minutes, since
giving up there loses a slice and the steps since the last checkpoint. Beyond that, a `TransientError` ends the stage.
"""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity

from headrace.errors import TransientError

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def _retrying(errors: type[BaseException] | tuple[type[BaseException], ...], **policy: Any) -> tenacity.Retrying:
    return tenacity.Retrying(retry=tenacity.retry_if_exception_type(errors), reraise=True, **policy)


def rereading(*errors: type[BaseException], attempts: int = 2) -> tenacity.Retrying:
    """Storage may send bad bytes once, so what does not decode is read again, at once, before it counts as damaged."""
    return _retrying(errors, stop=tenacity.stop_after_attempt(attempts))


def on_conflict(error: type[BaseException]) -> tenacity.Retrying:
    """For a write that has lost a race. The pauses are random, so that the writers fall out of step."""
    return _retrying(error, stop=tenacity.stop_after_attempt(30), wait=tenacity.wait_random_exponential(0.1, max=2))


def with_backoff(attempts: int) -> tenacity.Retrying:
    """For a request whose client retries nothing itself: again after 1, 2, 4 and more seconds."""
    return _retrying(TransientError, stop=tenacity.stop_after_attempt(attempts), wait=tenacity.wait_exponential())


def wait_out(action: Callable[[], Result], seconds: float) -> Result:
    """Repeats the action for as long as an outage lasts, up to `seconds`, and says so once."""

    def warn(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            log.warning("%s", f"{state.outcome.exception()} Trying for up to {seconds // 60:g} minutes.")

    pauses = tenacity.wait_exponential(max=15)
    return _retrying(TransientError, stop=tenacity.stop_after_delay(seconds), wait=pauses, before_sleep=warn)(action)
