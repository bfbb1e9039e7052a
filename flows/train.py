"""The training flow."""

import contextlib
import tempfile

from prefect import flow
from prefect.runtime import flow_run

from configs.loader import apply_overrides
from configs.run_config import RunConfig
from flows.chain import Run
from tasks.prefect_runner import PrefectRunner, logs_in_prefect
from tasks.summary import RunSummary


@flow(name="train", persist_result=False)
def train(config: RunConfig, overrides: list[str] | None = None) -> RunSummary:
    """Discovers and validates the dataset, trains a tokenizer, then trains and evaluates the model.

    Args:
        config: The run's settings.
        overrides: Settings as `key=value`, applied last.
    """
    # The name follows from the flow run, so a retry resumes the same folder.
    config = apply_overrides(config, overrides or []).named(flow_run.scheduled_start_time, str(flow_run.id)[-6:])
    # Prefect puts the working folder on the import path, where a user's own tasks.py must not be found.
    with tempfile.TemporaryDirectory(prefix="headrace-flow-") as empty, contextlib.chdir(empty), logs_in_prefect():
        return Run(config, PrefectRunner(config)).execute()
