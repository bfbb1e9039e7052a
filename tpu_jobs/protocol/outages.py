"""How long a job and its watcher wait for a service that is down."""

from collections.abc import Callable

from headrace import retries

# A host that gave up would lose every step since its last checkpoint.
JOB_OUTAGE_TIMEOUT_SECONDS = 1200
# Longer, so that the watcher never ends a job that is still waiting.
WATCHER_OUTAGE_TIMEOUT_SECONDS = 1800
SECONDS_OF_AN_OUTAGE = 10  # a write that takes longer has waited for one


def retry_through_outage(action: Callable[[], retries.Result]) -> retries.Result:
    """For the watcher's side. The action must be safe to repeat."""
    return retries.wait_out(action, WATCHER_OUTAGE_TIMEOUT_SECONDS)
