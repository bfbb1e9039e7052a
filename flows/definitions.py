"""The Prefect flows. Their docstrings are what the run form shows."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from prefect import flow
from prefect.client.schemas import State
from prefect.runtime import deployment
from prefect.states import Completed

from configs.loader import load_config
from configs.run_config import RunConfig
from flows import chain
from flows.run import Ending, Run
from headrace import storage
from headrace.errors import SettingsError
from tasks.prefect_runner import PrefectRunner, logs_in_prefect
from tasks.sweep import SWEEP

# Where a deployment's relative paths start: its runs begin in a temporary folder.
WORKING_FOLDER = "HEADRACE_WORKING_FOLDER"


@contextlib.contextmanager
def _resolved(config: RunConfig, overrides: list[str] | None) -> Iterator[RunConfig]:
    with contextlib.chdir(os.environ.get(WORKING_FOLDER) or "."):
        config = load_config(overrides or [], config)
    output = config.output.base_output_directory
    if deployment.id and not os.environ.get(WORKING_FOLDER) and output.startswith(f"{storage.absolute('.')}/"):
        raise SettingsError(f"base_output_directory is {output}, in the worker's temporary folder. Give a full path.")
    # Prefect puts the working folder on the import path, where a user's own tasks.py must not be found.
    with tempfile.TemporaryDirectory(prefix="headrace-flow-") as empty, contextlib.chdir(empty), logs_in_prefect():
        yield config


def _execute(stages: Callable[[Run], Ending], config: RunConfig, overrides: list[str] | None) -> State[Any]:
    with _resolved(config, overrides) as config:
        summary = Run(config, PrefectRunner(config)).execute(stages)
    return Completed(name=(summary.promotion or summary.status).capitalize(), message=summary.reason, data=summary)


@flow(name="train", persist_result=False)
def train(config: RunConfig, overrides: list[str] = []) -> State[Any]:
    """Discovers and validates the dataset, trains a tokenizer, then trains and evaluates the model.

    Args:
        config: The run's settings.
        overrides: Settings as key=value, applied last. The first may be a preset or a YAML file.
    """
    return _execute(chain.train, config, overrides)


@flow(name="retrain", persist_result=False)
def retrain(config: RunConfig, overrides: list[str] = []) -> State[Any]:
    """Continues the promoted model on the newest data, if anything changed, and promotes it if it is no worse.

    Args:
        config: The run's settings.
        overrides: Settings as key=value, applied last. The first may be a preset or a YAML file.
    """
    return _execute(chain.retrain, config, overrides)


@flow(name="check-data", persist_result=False)
def check_data(config: RunConfig, overrides: list[str] = []) -> State[Any]:
    """Discovers and validates the dataset, and trains nothing.

    Args:
        config: The run's settings. Those of data and checks matter.
        overrides: Settings as key=value, applied last. The first may be a preset or a YAML file.
    """
    return _execute(chain.check, config, overrides)


@flow(name="sweep", persist_result=False)
def sweep(config: RunConfig, overrides: list[str] = []) -> None:
    """Releases the TPU slices that Headrace labelled and no live run owns.

    Args:
        config: Its project and zones are searched.
        overrides: Settings as key=value, applied last. The first may be a preset or a YAML file.
    """
    with _resolved(config, overrides) as config:
        PrefectRunner(config)(SWEEP, config, False)
