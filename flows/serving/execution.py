"""What every flow does around its stages: it reads its form, obeys its page's buttons, and ends in a state that says
how it went and where its folder is."""

import contextlib
import contextvars
import logging
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from uuid import UUID

import prefect
from prefect import runtime
from prefect.client.schemas import State
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, Pause, TerminationSignal
from prefect.states import Cancelled, Completed, Failed

from configs.run_config import RunConfig
from flows.serving import alerts, buttons, pauses
from flows.serving.buttons import Buttons
from flows.serving.form import WORKING_FOLDER, Form
from headrace.errors import IS_IN_A_FORM, HeadraceError
from headrace.run_folder import RunFolder
from tasks.reports.summary import RunSummary, attach_summary, summary_of
from tasks.runners.prefect_logs import logs_in_prefect, say_endings_once
from tasks.runners.prefect_runner import FOLDER_LABEL, PrefectRunner, emit, state_message
from tasks.runners.progress_artifact import server_may_fail
from tasks.runners.stage import StageRunner
from tasks.trials import Trial, TrialResult
from tpu_jobs.watching import attempts, watcher
from tpu_jobs.watching.watcher import Stop

log = logging.getLogger(__name__)


Work = Callable[[StageRunner], RunSummary]  # a run's stages, carried out by this runner

_NIGHTS_WITHOUT_A_CHAMPION: dict[str, Callable[..., State[Any]]] = {
    "Rejected": Failed,
    "Undecided": Cancelled,
    "Skipped": Cancelled,
}
_FLOWS_THAT_TRAIN = ("train", "retrain", "tune")
IS_A_COMMAND = contextvars.ContextVar("is_a_command", default=False)  # as opposed to a call from a user's program


def _said(state: State[Any]) -> State[Any]:
    """The run's page opens on its log."""
    prefect.get_run_logger().log(logging.ERROR if state.is_failed() else logging.INFO, "%s", state.message)
    return state


def _failed(form: Form, error: Exception) -> State[Any]:
    if not isinstance(error, HeadraceError):
        prefect.get_run_logger().error("This is a fault in Headrace.", exc_info=error)
    summary = summary_of(error)
    if summary:  # such a run has announced its end
        return _said(Failed(message=state_message(summary), data=error))
    config = form.settings_for_a_failure()
    model = config.output.model_name
    emit("run.failed", model, {"status": "failed", "model_name": model, "run_name": None, "error": str(error)})
    alerts.send_failure(config, str(error), is_retraining=runtime.flow_run.flow_name == "retrain")
    return _said(Failed(message=str(error), data=error))


@contextlib.contextmanager
def _in_an_empty_folder() -> Iterator[None]:
    """Prefect puts the working folder on the import path, where a user's own tasks.py must not be found."""
    with tempfile.TemporaryDirectory(prefix="headrace-flow-") as empty, contextlib.chdir(empty):
        yield


def with_settings(
    form: Form, body: Callable[[RunConfig], State[Any]], check: Callable[[], None] = lambda: None
) -> State[Any]:
    if WORKING_FOLDER in os.environ:  # Ctrl-C reaches the whole process group, and `serve` makes a cancellation of it
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    wandb_dir = os.environ.get("WANDB_DIR")
    if wandb_dir:  # before the working folder becomes a temporary one
        os.environ["WANDB_DIR"] = os.path.abspath(os.path.join(os.environ.get(WORKING_FOLDER, ""), wandb_dir))
    with logs_in_prefect():
        wording = IS_IN_A_FORM.set(not IS_A_COMMAND.get())
        try:
            config = form.settings()
            check()
            with _in_an_empty_folder():
                return body(config)
        except Exception as error:
            return _failed(form, error)
        finally:
            IS_IN_A_FORM.reset(wording)


def _typed_name() -> str:
    context = FlowRunContext.get()
    run = context.flow_run if context else None
    return run.name if run and run.deployment_id and not run.auto_scheduled else ""


def _as_error(cause: BaseException) -> HeadraceError:
    """For whoever called the flow."""
    summary = summary_of(cause)
    error = HeadraceError(summary.error if summary else str(cause) or str(attempts.Cancelled()))
    attach_summary(error, summary)
    return error


def _message(cause: BaseException) -> str:
    summary = summary_of(cause)
    return state_message(summary) if summary else str(_as_error(cause))


def _settle_pause(gives_up: bool = False) -> None:
    with server_may_fail("the end of the pause"), prefect.get_client(sync_client=True) as client:
        pauses.settle(client, UUID(runtime.flow_run.id), gives_up)


def _pause(buttons: Buttons, pause: watcher.Pause) -> None:
    """Returns when the run is resumed. A deployment's run leaves instead, and Resume starts a new process for it."""
    state = buttons.state()
    summary = summary_of(pause)
    with server_may_fail("the pause"), prefect.get_client(sync_client=True) as client:
        if summary and summary.stopped_by == "pause":  # else it had only waited
            pauses.note_pause(client, UUID(runtime.flow_run.id), summary)
        if state and state.is_paused():
            buttons.set_paused(client, _message(pause))
    log.info("%s", _message(pause))
    if buttons.has_runner:
        raise Pause(state=state) from pause
    try:
        if not buttons.wait_for_resume():
            raise Stop(str(attempts.Cancelled()))
    except BaseException as ended:
        state = buttons.state()
        buttons.pressed = "cancel" if state and (state.is_paused() or state.is_cancelling()) else "other"
        if summary:
            attach_summary(ended, pauses.as_cancelled(summary))
        _settle_pause(gives_up=True)
        raise
    _settle_pause()


def _stopped(buttons: Buttons, cause: BaseException) -> State[Any]:
    if buttons.pressed == "other":  # the state that somebody chose stays
        log.info("%s", _as_error(cause))
        raise Abort(str(cause)) from _as_error(cause)
    state = buttons.state() if buttons.has_runner else None
    is_cancelled_by_runner = state and state.is_cancelling()
    # Any other signal is for whoever called the flow: a program, or a worker that is shutting down.
    if not (isinstance(cause, Stop | attempts.Cancelled) or is_cancelled_by_runner or IS_A_COMMAND.get()):
        raise cause
    retry = "\n• Retry resumes it too." if buttons.has_runner else ""
    return _said(Cancelled(message=_message(cause) + retry, data=_as_error(cause)))


def _through_pauses(buttons: Buttons, work: Work, config: RunConfig) -> RunSummary:
    name = _typed_name()
    while True:
        try:
            with buttons.obeyed():
                return work(PrefectRunner(config, name, buttons.stop_interrupting))
        except watcher.Pause as pause:
            _pause(buttons, pause)


def _finished(outcome: str, message: str | None, summary: RunSummary | None = None) -> State[Any]:
    """A list shows a run in the colour of its state's type. A program that calls the flow gets no error."""
    context, kind = FlowRunContext.get(), _NIGHTS_WITHOUT_A_CHAMPION.get(outcome)
    run = context.flow_run if context else None
    if not kind or not run or not run.deployment_id:
        return Completed(name=outcome, message=message, data=summary)
    if run.empirical_policy.retries:  # the server would take a rejection for something to try again
        with server_may_fail("the end of the retries"), prefect.get_client(sync_client=True) as client:
            client.update_flow_run(run.id, empirical_policy=run.empirical_policy.model_copy(update={"retries": 0}))
    return kind(name=outcome, message=message, data=HeadraceError(outcome))


def _until_ended(work: Work, config: RunConfig) -> State[Any]:
    buttons = Buttons()
    try:
        summary = _through_pauses(buttons, work, config)
    except (Stop, attempts.Cancelled, KeyboardInterrupt, TerminationSignal) as cause:
        return _stopped(buttons, cause)
    outcome = (summary.promotion or summary.status).capitalize()
    return _said(_finished(outcome, state_message(summary), summary))


def _earlier_result() -> State[Any] | None:
    """Retry must not make something else of a run that has given its model, as a night would by finding nothing new."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    if context.flow_run.run_count <= 1 or runtime.flow_run.flow_name not in _FLOWS_THAT_TRAIN:
        return None
    with prefect.get_client(sync_client=True) as client:
        endings = [each for each in client.read_flow_run_states(context.flow_run.id) if each.is_final()]
    last = max(endings, key=lambda each: each.timestamp, default=None)
    if not last or not (last.is_completed() or last.name in _NIGHTS_WITHOUT_A_CHAMPION) or last.name == "Skipped":
        return None
    with contextlib.suppress(HeadraceError, OSError):  # it may have been stopped by setting its state to Completed
        folder = context.flow_run.labels.get(FOLDER_LABEL)
        summary = RunSummary.load_if_present(RunFolder(str(folder)).summary) if folder else None
        if summary and summary.status in ("failed", "cancelled"):
            return None
    prefect.get_run_logger().info("This run has finished, so Retry changes nothing. Start a new run instead.")
    return _finished(str(last.name), last.message)


def execute(form: Form, work: Work, check: Callable[[], None] = lambda: None) -> State[Any]:
    """`check` may refuse the form."""
    say_endings_once()
    earlier = _earlier_result()
    if earlier:
        return earlier
    _settle_pause()
    return with_settings(form, lambda config: _until_ended(work, config), check)


def as_subflow(trial: Trial, train: Callable[[StageRunner], TrialResult]) -> TrialResult:
    """Makes a trial of `tune` a subflow, with its own page, tasks and artifacts."""
    results = []

    def run_trial(settings: dict[str, Any]) -> State[Any]:
        with buttons.of_trial_too(UUID(runtime.flow_run.id)):
            result = train(PrefectRunner(trial.config))
            results.append(result)
        if result.status in ("completed", "diverged"):
            return Completed(name=result.status.capitalize(), message=state_message(result.summary))
        return (Cancelled if result.status == "cancelled" else Failed)(message=state_message(result.summary))

    # On a retry, Prefect tells subflows apart by this name and their order, and the order changes.
    run_trial.__qualname__ = name = trial.config.output.run_name
    subflow = prefect.Flow(run_trial, name="trial", flow_run_name=lambda: name, persist_result=False)
    state: Any = subflow(trial.values, return_state=True)
    if not results:
        raise HeadraceError(f"Prefect ended the trial {trial.label} as {state.name}: {state.message}")
    return results[-1]
