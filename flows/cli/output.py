"""What all commands share. Each answers with text or one JSON object on standard output, the rest on standard error."""

import contextlib
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TextIO

import cyclopts

from headrace.errors import HeadraceError, SettingsError, in_words, printable
from tasks.reports.description import Description
from tasks.runners.progress import CURRENT_NAME

if TYPE_CHECKING:
    from configs.run_config import RunConfig
    from tasks.runners.stage import Stage

_SECONDS_BETWEEN_STEP_LINES = 10

Settings = Annotated[
    str, cyclopts.Parameter(name="[CONFIG] [key=value ...]", help="A preset or YAML file, then overrides.")
]


def load_config(settings: Sequence[str]) -> "RunConfig":
    from configs import loader

    return loader.load_config(settings)


def run_alone(stage: "Stage[..., Any]", config: "RunConfig", *inputs: object) -> tuple[Any, Description]:
    """The stage's result, and its description."""
    from tasks.runners.stage import StageRunner

    runner = StageRunner(config)
    with runner.in_use():
        result = runner.run(stage, config, *inputs)
    return result, runner.records[stage.name].description


def guarded_from_pruning(config: "RunConfig") -> contextlib.AbstractContextManager[None]:
    """For a command that works in the cache without being a run."""
    from tasks.runners import cache_use
    from tasks.runners.stage import StageRunner

    return cache_use.noted(StageRunner(config))


class Output(NamedTuple):
    fields: dict[str, Any]  # for --json; a value may be an iterator, which is only read then
    text: str | Iterable[str]
    require: Callable[[], object] = lambda: None  # raises if the command has an answer, and still fails
    live: bool = False  # the lines come as things happen


def _discard(stream: TextIO) -> None:
    """Or what is left in its buffer would fail again when Python exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _show(text: str, stream: TextIO, flush: bool = True, end: str = "\n") -> bool:
    """All that a command says goes through here. False if the reader has gone, as after `| head`."""
    try:
        stream.write(printable(text) + end)  # in one piece, since threads share the stream
        if flush:
            stream.flush()
    except BrokenPipeError:
        _discard(stream)
        return False
    except OSError as error:
        if stream is sys.stdout:  # the answer is lost; but a closed terminal must not end a run
            _discard(stream)
            raise HeadraceError(f"{error.strerror}: standard output.") from error
    return True


class _Handler(logging.Handler):
    """On a terminal, the bar shows the steps, and only now and then one gets its line. The job's log has them all."""

    def __init__(self) -> None:
        super().__init__()
        self._is_terminal = sys.stderr.isatty()
        self._step_shown_at: dict[str, float] = {}  # by trial

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if self._is_terminal and text.startswith("completed step:") and "skipped" not in text:
            if record.created - self._step_shown_at.get(CURRENT_NAME.get(), 0) < _SECONDS_BETWEEN_STEP_LINES:
                return
            self._step_shown_at[CURRENT_NAME.get()] = record.created
        trial = f"[{CURRENT_NAME.get()}] " if CURRENT_NAME.get() else ""
        level = "warning: " if record.levelno >= logging.WARNING else ""
        _show(trial + level + text, sys.stderr)  # looked up now, since a bar takes the stream's place


def _log_to_standard_error() -> None:
    handler = _Handler()
    for name in ("headrace", "tpu_jobs", "tasks", "flows"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)


@contextlib.contextmanager
def _standard_output_reserved() -> Iterator[None]:
    """Whatever a library or a child process prints goes to standard error."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def _as_expected(error: BaseException) -> HeadraceError:
    if isinstance(error, HeadraceError):
        return error
    if isinstance(error, cyclopts.CycloptsError):
        error.verbose = False
        return SettingsError(f"{error} See `headrace --help`.")
    if not isinstance(error, Exception):
        return error.__cause__ if isinstance(error.__cause__, HeadraceError) else HeadraceError("Cancelled.")
    message = in_words(error)
    if message:
        return HeadraceError(message)
    _show("".join(traceback.format_exception(error)), sys.stderr, end="")
    return HeadraceError(f"Unexpected {type(error).__name__}: {error}")


def _output(app: cyclopts.App, arguments: list[str], as_json: bool) -> Output:
    command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
    if not command.__module__.startswith("flows."):  # help and version
        with contextlib.suppress(SystemExit):  # which is how rich answers a closed pipe
            command(*bound.args, **bound.kwargs)
        return Output({}, [])
    with _standard_output_reserved():
        output: Output = command(*bound.args, **bound.kwargs)
    if as_json:
        read = {key: list(value) for key, value in output.fields.items() if isinstance(value, Iterator)}
        return output._replace(fields=output.fields | read)
    for line in [output.text] if isinstance(output.text, str) else output.text:
        if not _show(line, sys.stdout, flush=output.live):
            break
    _show("", sys.stdout, end="")
    return output


def run_command(app: cyclopts.App, arguments: list[str]) -> int:
    as_json = "--json" in arguments
    exit_code = 0
    _log_to_standard_error()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    fields: dict[str, Any] = {"status": "failed", "ok": False}
    try:
        fields, _, require, _ = _output(app, [each for each in arguments if each != "--json"], as_json)
        require()
    except BaseException as raised:
        # After SIGTERM, Prefect raises the signal again, on top of the error that carries the summary.
        summary = getattr(raised, "summary", None) or getattr(raised.__cause__ or raised.__context__, "summary", None)
        if summary:
            fields = summary.model_dump(mode="json")
        error = _as_expected(raised)
        if summary and summary.status == "cancelled":  # it says how to resume
            error = HeadraceError(summary.error)
        _show(f"error: {error}", sys.stderr)
        exit_code = error.exit_code
        fields |= {"error": str(error), "exit_code": exit_code}
    try:
        if as_json:
            _show(json.dumps(fields), sys.stdout)
    except HeadraceError as error:
        _show(f"error: {error}", sys.stderr)
        return exit_code or error.exit_code
    return exit_code
