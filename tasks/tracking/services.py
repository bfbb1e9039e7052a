"""What Headrace needs of a tracking service, and the two that `trackers` can name."""

import contextlib
import importlib.util
import logging
import math
import os
import pathlib
import re
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import SettingsError, how_to_install
from headrace.schema import Stored
from tasks.reports.summary import RunSummary

log = logging.getLogger(__name__)

_ID_TAG = "headrace.id"
_LONGEST_TEXT = 5000  # MLflow's limit for a value is a little above this
_MLFLOW_STATUSES = {"failed": "FAILED", "cancelled": "KILLED"}
_MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Its own retries take minutes. Ours know what the server already has.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
_RELATIVE_STORE = re.compile(r"sqlite:///[^/]|file:[^/]|(?!databricks)[^/:][^:]*$")
_SECONDS_TO_FINISH = 50


class Point(NamedTuple):
    section: str  # `train`, or an evaluation set
    step: int
    time: float
    values: dict[str, float]  # named as for TensorBoard, like `train/loss`


class TrackedRun(Protocol):
    """Made from the run's settings and its id. It continues the tracked run that has this id, if there is one."""

    is_opened_again: bool
    """After an error, to learn what has arrived."""

    def send(self, points: Sequence[Point]) -> None:
        """Leaves out the steps that the service has: those past the last checkpoint come again after a preemption."""

    def finish(self, summary: RunSummary) -> None: ...


def summary_figures(summary: RunSummary) -> dict[str, float]:
    figures = {key: value for key, value in summary.model_dump().items() if key != "format_version"}
    for name, scores in (summary.evaluations | summary.tasks).items():
        figures |= {f"{name}/{key}": value for key, value in scores.items()}
    return {f"summary/{key}": value for key, value in figures.items() if isinstance(value, int | float)}


def summary_texts(summary: RunSummary) -> dict[str, str]:
    keys = ("status", "run_dir", "stopped_by", "promotion", "reason", "error", "sample")
    return {f"summary/{key}": getattr(summary, key) or "" for key in keys}


def _allowed(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


class MlflowRun:
    """At the server that `MLFLOW_TRACKING_URI` names."""

    is_opened_again = True

    def __init__(self, config: RunConfig, id: str) -> None:
        for name, value in _MLFLOW_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        import mlflow

        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
        experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or config.output.model_name)
        found = self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{id}'")
        name = config.output.run_name
        run = found[0] if found else self._client.create_run(experiment, tags={_ID_TAG: id}, run_name=name)
        self._id = run.info.run_id
        # A server that dies may store a part of a request, so only each metric itself tells how far it has come.
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._client.update_run(self._id, status="RUNNING")
        self._send_settings(config, run.data.params, run.data.tags)

    def _experiment(self, name: str) -> str:
        from mlflow.exceptions import RestException

        if not self._client.get_experiment_by_name(name):
            with contextlib.suppress(RestException):  # another trial was faster
                self._client.create_experiment(name)
        return str(self._client.get_experiment_by_name(name).experiment_id)

    def _send_settings(self, config: RunConfig, first: dict[str, str], tags: dict[str, str]) -> None:
        """A parameter cannot change in MLflow, so a resumed run's other value is a tag."""
        now = {key: str(value)[:_LONGEST_TEXT] for key, value in config.flat().items()}
        new = [self._entities.Param(key, value) for key, value in now.items() if key not in first]
        changed = [key for key, value in now.items() if first.get(key, value) != value or f"now/{key}" in tags]
        self._client.log_batch(self._id, params=new, tags=[self._entities.RunTag(f"now/{k}", now[k]) for k in changed])

    def send(self, points: Sequence[Point]) -> None:
        metrics = [
            self._entities.Metric(_allowed(name), value, int(1000 * point.time), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        new = [each for each in metrics if each.step > self._last_steps.get(each.key, -math.inf)]
        self._client.log_batch(self._id, new)
        self._last_steps |= {each.key: each.step for each in new}

    def finish(self, summary: RunSummary) -> None:
        if summary.status == "completed":
            self.send([Point("summary", summary.steps, time.time(), summary_figures(summary))])
        tags = [self._entities.RunTag(key, text[:_LONGEST_TEXT]) for key, text in summary_texts(summary).items()]
        self._client.log_batch(self._id, tags=tags)
        self._client.set_terminated(self._id, _MLFLOW_STATUSES.get(summary.status, "FINISHED"))


class _Sent(Stored):
    """Kept here, since an offline run cannot be asked."""

    rows: int = 0
    last_steps: dict[str, int] = {}


def _own_folder(config: RunConfig) -> str:
    """Not the working folder, which for a flow is temporary."""
    default = config.run_folder.path if storage.is_local(config.run_folder.path) else str(pathlib.Path.home())
    return os.environ.get("WANDB_DIR") or default


class WandbRun:
    """Weights & Biases is set up by its own variables: `WANDB_API_KEY`, `WANDB_MODE` and so on."""

    is_opened_again = False  # it queues what it cannot send, and refuses a second opening

    def __init__(self, config: RunConfig, id: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")  # or without a key it asks for one, in the middle of training
        import wandb

        self._path = f"{config.run_folder.tracking}/wandb.json"
        sent = _Sent.load_if_present(self._path) or _Sent()
        self._rows, self._last_steps = sent.rows, dict(sent.last_steps)
        # This process only watches: its output, code and machine say nothing about the job.
        quiet = wandb.Settings(
            console="off",
            disable_git=True,
            x_disable_stats=True,
            x_disable_meta=True,
            finish_timeout=_SECONDS_TO_FINISH,
            finish_timeout_raises=True,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or re.sub(r"[%:]", "-", config.output.model_name),
            id=id,
            name=config.output.run_name,
            resume="allow",
            reinit="create_new",  # the trials of a tuning share a process
            dir=_own_folder(config),
            settings=quiet,
        )
        self._run.config.update(config.flat(), allow_val_change=True)
        # W&B's own step must never go back, and an evaluation may be read after later steps of training.
        self._run.define_metric("*", step_metric="step")

    def send(self, points: Sequence[Point]) -> None:
        new = [each for each in points if each.step > self._last_steps.get(each.section, -math.inf)]
        if not new:
            return
        for point in new:
            self._run.log({"step": point.step, **point.values}, step=self._rows, commit=True)
            self._rows += 1
            self._last_steps[point.section] = point.step
        _Sent(rows=self._rows, last_steps=self._last_steps).save(self._path)

    def finish(self, summary: RunSummary) -> None:
        self._run.summary.update(summary_figures(summary) | summary_texts(summary))
        folder = pathlib.Path(self._run.dir).parent
        try:
            self._run.finish(exit_code=int(summary.status == "failed"))
        except Exception as error:
            log.warning("%s", f"wandb may not have all of this run ({error}). `wandb sync {folder}` sends the rest.")


SERVICES: dict[str, Callable[[RunConfig, str], TrackedRun]] = {"mlflow": MlflowRun, "wandb": WandbRun}


def require_trackers(config: RunConfig) -> None:
    """Before anything is spent. It contacts nothing, since a tracker that is down is no reason not to train."""
    for name in config.output.trackers:
        if not importlib.util.find_spec(name):
            raise SettingsError(f"trackers={name} needs its client. {how_to_install(name)}")
    address = os.environ.get("MLFLOW_TRACKING_URI", "")
    if "mlflow" in config.output.trackers and not address:
        raise SettingsError("trackers=mlflow needs the address of its server. Set MLFLOW_TRACKING_URI.")
    if "mlflow" in config.output.trackers and _RELATIVE_STORE.match(address):
        raise SettingsError(f"MLFLOW_TRACKING_URI is {address}, but flows run in a temporary folder. Give a full path.")
