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
from prefect.client.schemas import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, Pause, TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed

from configs.run_config import RunConfig
from flows.run import Chain, Run
from flows.serving import alerts, buttons, liveness, pauses
from flows.serving.buttons import Buttons
from flows.serving.form import WORKING_FOLDER, Form
from headrace import storage
from headrace.errors import HeadraceError
from headrace.run_folder import RunFolder
from tasks.reports.overview import in_short
from tasks.reports.summary import RunSummary
from tasks.runners.prefect_logs import logs_in_prefect
from tasks.runners.prefect_runner import FOLDER_LABEL, PrefectRunner, emit
from tasks.runners.progress_artifact import server_may_fail
from tasks.runners.stage import StageRunner
from tasks.starting.ownership import owner_of
from tasks.trials import Trial, TrialResult
from tpu_jobs.protocol.history import last_job
from tpu_jobs.watching import attempts, watcher
from tpu_jobs.watching.watcher import Stop

log = logging.getLogger(__name__)


# Makes each trial of `tune` a subflow, with its own page, tasks and artifacts.


def as_subflow(trial: Trial, train: Callable[[StageRunner], TrialResult]) -> TrialResult:
    results = []

    def run_trial(settings: dict[str, Any]) -> State[Any]:
        with buttons.of_trial_too(UUID(flow_run.id)):
            results.append(result := train(PrefectRunner(trial.config)))
        if result.status in ("completed", "diverged"):
            return Completed(name=result.status.capitalize(), message=in_short(result.summary))
        return (Cancelled if result.status == "cancelled" else Failed)(message=in_short(result.summary))

    # On a retry, Prefect tells subflows apart by this name and their order, and the order changes.
    run_trial.__qualname__ = name = trial.config.output.run_name
    subflow = prefect.Flow(run_trial, name="trial", flow_run_name=lambda: name, persist_result=False)
    state: Any = subflow(trial.values, return_state=True)
    if not results:
        raise HeadraceError(f"Prefect ended the trial {trial.label} as {state.name}: {state.message}")
    return results[-1]


_FLOWS_THAT_TRAIN = ("train", "retrain", "tune")
IS_A_COMMAND = contextvars.ContextVar("is_a_command", default=False)  # as opposed to a call from a user's program


def _said(state: State[Any]) -> State[Any]:
    """The run's page opens on its log."""
    prefect.get_run_logger().log(logging.ERROR if state.is_failed() else logging.INFO, "%s", state.message)
    return state


def _failed(form: Form, error: Exception) -> State[Any]:
    if not isinstance(error, HeadraceError):
        prefect.get_run_logger().error("This is a fault in Headrace.", exc_info=error)
    if summary := getattr(error, "summary", None):  # such a run has announced its end
        return _said(Failed(message=in_short(summary), data=error))
    model = (config := form.settings_for_a_failure()).output.model_name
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
    if folder := os.environ.get("WANDB_DIR"):  # before the working folder becomes a temporary one
        os.environ["WANDB_DIR"] = os.path.abspath(os.path.join(os.environ.get(WORKING_FOLDER, ""), folder))
    with logs_in_prefect():
        try:
            config = form.settings()
            check()
            with _in_an_empty_folder():
                return body(config)
        except Exception as error:
            return _failed(form, error)


def _typed_name() -> str:
    context = FlowRunContext.get()
    run = context.flow_run if context else None
    return run.name if run and run.deployment_id and not run.auto_scheduled else ""


def _as_error(cause: BaseException) -> HeadraceError:
    """For whoever called the flow."""
    summary: RunSummary | None = getattr(cause, "summary", None)
    error = HeadraceError(summary.error if summary else str(cause) or str(attempts.Cancelled()))
    error.summary = summary  # type: ignore[attr-defined]
    return error


def _message(cause: BaseException) -> str:
    return in_short(summary) if (summary := getattr(cause, "summary", None)) else str(_as_error(cause))


def _settle_pause(gives_up: bool = False) -> None:
    with server_may_fail("the end of the pause"), prefect.get_client(sync_client=True) as client:
        pauses.settle(client, UUID(runtime.flow_run.id), gives_up)


def _pause(buttons: Buttons, pause: watcher.Pause) -> None:
    """Returns when the run is resumed. A deployment's run leaves instead, and Resume starts a new process for it."""
    state = buttons.state()
    with server_may_fail("the pause"), prefect.get_client(sync_client=True) as client:
        if (summary := getattr(pause, "summary", None)) and summary.error == str(pause):  # else it had only waited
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
        if summary := getattr(pause, "summary", None):
            ended.summary = summary.replace(error=str(attempts.Cancelled()))  # type: ignore[attr-defined]
        _settle_pause(gives_up=True)
        raise
    _settle_pause()


def _stopped(buttons: Buttons, cause: BaseException) -> State[Any]:
    if buttons.pressed == "other":  # the state that somebody chose stays
        log.info("%s", _as_error(cause))
        raise Abort(str(cause)) from _as_error(cause)
    is_the_runner_s = buttons.has_runner and (state := buttons.state()) and state.is_cancelling()
    # Any other signal is for whoever called the flow: a program, or a worker that is shutting down.
    if not (isinstance(cause, Stop | attempts.Cancelled) or is_the_runner_s or IS_A_COMMAND.get()):
        raise cause
    retry = "\n• Retry resumes it too." if buttons.has_runner else ""
    return _said(Cancelled(message=_message(cause) + retry, data=_as_error(cause)))


def _through_pauses(buttons: Buttons, stages: Chain, config: RunConfig, run: type[Run]) -> RunSummary:
    name = _typed_name()
    while True:
        try:
            with buttons.obeyed():
                return run(PrefectRunner(config, name, buttons.stop_interrupting)).execute(stages)
        except watcher.Pause as pause:
            _pause(buttons, pause)


def _until_ended(stages: Chain, config: RunConfig, run: type[Run]) -> State[Any]:
    buttons = Buttons()
    try:
        summary = _through_pauses(buttons, stages, config, run)
    except (Stop, attempts.Cancelled, KeyboardInterrupt, TerminationSignal) as cause:
        return _stopped(buttons, cause)
    outcome = (summary.promotion or summary.status).capitalize()
    return _said(Completed(name=outcome, message=in_short(summary), data=summary))


def _earlier_result() -> State[Any] | None:
    """Retry must not make something else of a run that has given its model, as a night would by finding nothing new."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    if context.flow_run.run_count <= 1 or runtime.flow_run.flow_name not in _FLOWS_THAT_TRAIN:
        return None
    with prefect.get_client(sync_client=True) as client:
        endings = [each for each in client.read_flow_run_states(context.flow_run.id) if each.is_final()]
    last = max(endings, key=lambda each: each.timestamp, default=None)
    if not last or not last.is_completed() or last.name == "Skipped":
        return None
    with contextlib.suppress(HeadraceError, OSError):  # it may have been stopped by setting its state to Completed
        folder = context.flow_run.labels.get(FOLDER_LABEL)
        summary = RunSummary.load_if_present(RunFolder(str(folder)).summary) if folder else None
        if summary and summary.status in ("failed", "cancelled"):
            return None
    prefect.get_run_logger().info("This run has finished, so Retry changes nothing. Start a new run instead.")
    return Completed(name=last.name, message=last.message)


def execute(stages: Chain, form: Form, run: type[Run] = Run, check: Callable[[], None] = lambda: None) -> State[Any]:
    """`check` may refuse the form."""
    if earlier := _earlier_result():
        return earlier
    _settle_pause()
    return with_settings(form, lambda config: _until_ended(stages, config, run), check)


def _tell_of_death(flow_name: str, flow_run: FlowRun, cause: str | None) -> None:
    config = Form.of(flow_run.parameters).settings_for_a_failure()
    alerts.send_failure(config, f"Its process ended unexpectedly: {cause}", flow_name == "retrain", str(flow_run.id))


def on_crash(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    """A process that was killed could not tell anybody, so whoever started it does."""
    _tell_of_death(flow.name, flow_run, state.message)


def _stop_job_of(run: FlowRun) -> None:
    """Its own process was not there to do it. A job that is stopped gives its slice back."""
    folder = str(run.labels.get(FOLDER_LABEL, ""))
    if folder and not owner_of(folder) and (job := last_job(RunFolder(folder))):
        storage.write(job.stop, b"")


def end_dead_runs(finder: liveness.DeadRunFinder) -> None:
    with liveness.impatient_client() as client:
        for run in finder.look(client):
            if run.state and run.state.is_cancelling():
                _stop_job_of(run)
            elif not run.parent_task_run_id:
                _tell_of_death(client.read_flow(run.flow_id).name, run, liveness.DIED)


def settle_pauses() -> None:
    with liveness.impatient_client() as client:
        pauses.settle_all(client)
