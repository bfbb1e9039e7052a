"""The Prefect flows. Users' deployments store their paths, such as `flows.definitions.train`.

The run form shows their parameters in this order, with what their docstrings say of them.
"""

import contextlib
import logging
import os
from typing import Annotated, Any, get_args

import prefect
from prefect.client.schemas import State
from prefect.states import Completed
from pydantic import Field

from configs.retraining import ExportFormat
from configs.run_config import RunConfig
from flows import chain, retraining, tuning
from flows.run import Run
from flows.serving import liveness, pauses
from flows.serving.execution import as_subflow, execute, with_settings
from flows.serving.form import (
    SERVED,
    WORKING_FOLDER,
    Data,
    Deduplicate,
    Dtype,
    EvalTaskPath,
    EvalTasks,
    Form,
    LearningRate,
    More,
    MoreForANight,
    Overrides,
    Preset,
    QualityFilters,
    Redact,
    Settings,
    StartingModel,
    Steps,
    is_on_a_pool,
)
from flows.serving.prefect_patches import outlast_server_outages
from headrace import storage
from headrace.errors import SettingsError, listed
from headrace.registry import Registry
from tasks.evaluation.settings import given_in_form, scoring_configs
from tasks.reports.summary import SummaryFields
from tasks.runners.prefect_runner import PrefectRunner
from tasks.runners.progress_artifact import server_may_fail
from tasks.runners.stage import named
from tasks.stages.curate import Outputs, curate_to
from tasks.stages.evaluate import evaluate_model
from tasks.stages.export import export_model
from tasks.stages.sweep import sweep_slices
from tasks.trials import trials_of
from tpu_jobs.launchers.sweep import launchers_to_search

log = logging.getLogger(__name__)

# The flows check their own parameters. What Prefect refuses would reach no event and no alert.
_OPTIONS: dict[str, Any] = {
    "persist_result": False,
    "validate_parameters": False,
    "on_running": [outlast_server_outages],
}


def _require_full_paths(**paths: str) -> None:
    for name, path in paths.items():
        if path.strip() and storage.is_local(path.strip()) and not path.strip().startswith(("/", "~")):
            raise SettingsError(f"{name} is {path}, in the worker's temporary folder. Give a full path.")


@prefect.flow(name="train", on_crashed=[liveness.on_crash], **_OPTIONS)
def train(
    *,
    preset: Preset = "",
    data: Data = "",
    starting_model: StartingModel = "",
    steps: Steps = 0,
    learning_rate: LearningRate = 0,
    more: More = {},
    overrides: Overrides = [],
    config: Settings,
) -> State[Any]:
    """Discovers and validates the dataset, trains a tokenizer, then trains and evaluates the model."""
    return execute(Form.of(locals()), lambda runner: Run(runner).execute(chain.train))


@prefect.flow(name="retrain", on_crashed=[liveness.on_crash], **_OPTIONS)
def retrain(
    *,
    preset: Preset = "",
    data: Data = "",
    starting_model: StartingModel = "",
    steps: Steps = 0,
    learning_rate: LearningRate = 0,
    more: MoreForANight = {},
    overrides: Overrides = [],
    config: Settings,
) -> State[Any]:
    """Continues the promoted model on the newest data, if anything changed, and promotes it if it proves no worse."""
    form = Form.of(locals())
    return execute(
        form,
        lambda runner: retraining.RetrainingRun(runner).execute(retraining.retrain),
        check=lambda: retraining.refuse_run_name(form.overrides),
    )


@prefect.flow(name="check-data", on_crashed=[liveness.on_crash], **_OPTIONS)
def check_data(*, data: Data = "", redact: Redact = [], overrides: Overrides = [], config: Settings) -> State[Any]:
    """Discovers and validates the dataset, and trains nothing. Only the settings of data and checks matter."""
    return execute(Form.of(locals()), lambda runner: Run(runner).execute(chain.check))


@prefect.flow(name="curate", on_crashed=[liveness.on_crash], **_OPTIONS)
def curate(
    *,
    data: Data = "",
    quality_filters: QualityFilters = [],
    deduplicate: Deduplicate = "",
    redact: Redact = [],
    to: str = "",
    name: str = "",
    removed: str = "",
    overrides: Overrides = [],
    config: Settings,
) -> State[Any]:
    """Discovers, validates and curates the dataset, and trains nothing.

    Args:
        to: A folder in which what is kept is written as a TFDS dataset. Empty: it is only cached.
        name: As name[/config][:version].
        removed: A file for a line of JSON about each removed document.
    """
    form = Form.of(locals())
    started_in = os.getcwd()

    def stages(config: RunConfig) -> SummaryFields:
        config = named(config, config.output.run_name, "curate-")
        if is_on_a_pool():
            _require_full_paths(to=to or "", removed=removed or "")
        with contextlib.chdir(os.environ.get(WORKING_FOLDER, started_in)):
            outputs = Outputs.checked(to or "", name or "", removed or "")
        curate_to(config, chain.checked_manifest(config), outputs)
        return chain.ended_by("curate")

    return execute(form, lambda runner: Run(runner).execute(stages))


@prefect.flow(name="evaluate", on_crashed=[liveness.on_crash], **_OPTIONS)
def evaluate(
    *,
    model: str = "",
    against: str = "",
    eval_tasks: EvalTasks = "",
    eval_task_path: EvalTaskPath = "",
    overrides: Overrides = [],
    config: Settings,
) -> State[Any]:
    """Scores a model on evaluation sets and lm-eval's tasks.

    Args:
        model: A run's folder, a checkpoint, or a Hugging Face folder or hub name. Empty: the champion of model_name.
        against: Another model to compare it with.
    """
    form = Form.of(locals())
    started_in = os.getcwd()

    def stages(config: RunConfig) -> SummaryFields:
        config = named(config, config.output.run_name, "evaluate-")
        with contextlib.chdir(os.environ.get(WORKING_FOLDER, started_in)):
            scored = (model or "").strip() or Registry.of(config.output).champion_checkpoint()
            given = given_in_form(scored, config, form.changed_settings(), form.given_settings())
            mine, theirs = scoring_configs(scored, (against or "").strip(), config, given)
        evaluation = evaluate_model(mine, chain.sets_to_score(mine), theirs)
        return chain.ended_by("evaluate") | {"evaluations": evaluation.sets, "tasks": evaluation.tasks}

    return execute(form, lambda runner: Run(runner).execute(stages))


@prefect.flow(name="export", on_crashed=[liveness.on_crash], **_OPTIONS)
def export(
    *,
    model: str = "",
    to: str = "",
    format: ExportFormat = "safetensors",
    dtype: Dtype = "",
    overrides: Overrides = [],
    config: Settings,
) -> State[Any]:
    """Writes a model as a folder that a server loads.

    Args:
        model: A run's folder or a checkpoint. Empty: the champion of model_name.
        to: The folder to write, on disk or in a bucket.
        format: For transformers and vLLM, a LoRA adapter alone, or one file for llama.cpp and Ollama.
    """
    form = Form.of(locals())
    started_in = os.getcwd()

    def stages(config: RunConfig) -> SummaryFields:
        config = named(config, config.output.run_name, "export-")
        if not (to or "").strip():
            raise SettingsError("Say where the model is to be written, as `to`.")
        if format not in get_args(ExportFormat):
            raise SettingsError(f"format is {format!r}, and not one of {listed([*get_args(ExportFormat)])}.")
        if is_on_a_pool():
            _require_full_paths(to=to)
        with contextlib.chdir(os.environ.get(WORKING_FOLDER, started_in)):
            source = storage.absolute((model or "").strip() or Registry.of(config.output).champion_checkpoint())
            target = storage.absolute(to)
        export_model(source, target, format, dtype or None)
        return chain.ended_by("export")

    return execute(form, lambda runner: Run(runner).execute(stages))


@prefect.flow(name="tune", on_crashed=[liveness.on_crash], **_OPTIONS)
def tune(
    *,
    vary: list[str] = [],
    preset: Preset = "",
    data: Data = "",
    starting_model: StartingModel = "",
    steps: Steps = 0,
    at_once: Annotated[int, Field(ge=1)] = 1,
    overrides: Overrides = [],
    config: Settings,
) -> State[Any]:
    """Trains a model for each combination of some settings, and ranks them on the held-out data.

    Args:
        vary: Settings with their values, each like learning_rate=0.003,0.01,0.03.
        at_once: How many trials run at a time, each on its own slice.
    """
    form = Form.of(locals())
    started_in = os.getcwd()

    def stages(_: RunConfig) -> SummaryFields:
        with contextlib.chdir(started_in):
            trials = trials_of(vary or [], lambda values: form.settings(*values))
        return tuning.tune(trials, max(at_once or 1, 1), as_subflow)

    return execute(form, lambda runner: tuning.Tuning(runner).execute(stages))


@prefect.flow(name="sweep", **_OPTIONS)
def sweep(*, overrides: Overrides = [], config: Settings) -> State[Any]:
    """Releases Headrace's slices and cluster jobs that no live run owns, and marks runs that have died as Crashed."""

    def body(config: RunConfig) -> State[Any]:
        try:
            if not config.cloud.project and not launchers_to_search(config):
                log.info("No project is set, so there are no slices to sweep. To name one, set project.")
                return Completed(name="Skipped", message="No project is set.")
            PrefectRunner(config).run(sweep_slices, config)
            return Completed()
        finally:
            with server_may_fail("the search for cancelled pauses"):
                pauses.settle_all()
            with server_may_fail("the search for dead runs"):
                liveness.DeadRunFinder().wait_out_silent_runs()

    form = Form(config, overrides or [])
    if SERVED in os.environ:
        try:
            form.settings()
        except SettingsError as error:  # a typing error in the file must not leave slices running
            prefect.get_run_logger().warning("%s", f"{error} The sweep uses the settings that `serve` started with.")
            form = form._replace(reads_file=False)
    return with_settings(form, body)


FLOWS = (train, retrain, check_data, curate, evaluate, export, tune, sweep)
