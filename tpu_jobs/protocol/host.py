"""What a job needs from the process that it runs in."""

import os
from collections.abc import Callable
from typing import Literal, NamedTuple

Activity = Literal["setup", "compiling", "training", "saving", "evaluating"]  # what a host's time goes to


class Host(NamedTuple):
    is_first: bool = True  # by the launcher's count, which on a TPU slice need not be JAX's
    stop_requested: Callable[[], bool] = lambda: False
    on_progress: Callable[[int, int], None] = lambda done, planned: None
    on_activity: Callable[[Activity], None] = lambda activity: None


def quiet_tensorflow() -> None:
    """Keeps its start-up lines out of the log. It only reads data here, so oneDNN, which is loud, is of no use."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
