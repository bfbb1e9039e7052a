"""Storage may send bad bytes once, so what does not decode is read again before it counts as damaged."""

import tenacity


def read_twice(*errors: type[BaseException]) -> tenacity.Retrying:
    """Call it with a function and its arguments."""
    retry = tenacity.retry_if_exception_type(errors)
    return tenacity.Retrying(retry=retry, stop=tenacity.stop_after_attempt(2), reraise=True)
