"""What a run's log in Prefect's UI holds."""

import contextlib
import logging
import re
from collections.abc import Iterator

from prefect.logging.handlers import APILogHandler

from headrace.errors import HeadraceError, printable

_ENDING = re.compile(r"(Finished in state \w+)\(.*", re.DOTALL)


def _said_once(record: logging.LogRecord) -> bool:
    """Prefect repeats an ending as a repr for the task and the flow, and then as a traceback. The flow says it once."""
    text = record.getMessage()
    state = _ENDING.match(text)
    if state:
        record.msg, record.args = f"{state[1]}.", ()
        return record.name != "prefect.task_runs"  # a stage has its own line
    if text.startswith("Engine execution exited") and record.exc_info:
        return not isinstance(record.exc_info[1], HeadraceError)
    return not text.startswith("Task run failed with state")


def _made_printable(record: logging.LogRecord) -> bool:
    """Prefect prints to the terminal of `serve` or a worker, and `prefect flow-run logs` prints what the server has."""
    record.msg, record.args = printable(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = printable(logging.Formatter().formatException(record.exc_info))
    return True


def say_endings_once() -> None:
    for name in ("prefect.task_runs", "prefect.flow_runs"):
        logging.getLogger(name).addFilter(_said_once)
        logging.getLogger(name).addFilter(_made_printable)


@contextlib.contextmanager
def logs_in_prefect() -> Iterator[None]:
    """Sends our own log lines to the run's page."""
    handler = APILogHandler()
    loggers = [logging.getLogger(name) for name in ("headrace", "tpu_jobs", "tasks", "flows")]
    say_endings_once()
    for each in (handler, *logging.getLogger().handlers):
        each.addFilter(_made_printable)
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
