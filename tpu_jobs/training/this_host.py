"""What a job needs from the process that it runs in."""

from collections.abc import Callable
from typing import NamedTuple

from tpu_jobs.records.time_sheet import Activity


class Host(NamedTuple):
    is_first: bool = True  # by the launcher's count, which on a TPU slice need not be JAX's
    stop_requested: Callable[[], bool] = lambda: False
    on_progress: Callable[[int, int], None] = lambda done, planned: None
    on_activity: Callable[[Activity], None] = lambda activity: None
