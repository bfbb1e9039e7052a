"""Commands that train."""

import logging
import os
from typing import TYPE_CHECKING

from flows.cli.output import Answer, Settings

if TYPE_CHECKING:
    from tasks.summary import RunSummary

# A local run opens no outside connection, unless the user's own environment says otherwise.
_PREFECT_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    "PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
}


def _answer(summary: "RunSummary") -> Answer:
    figures = {
        "Training loss": summary.train_loss,
        "Evaluation loss": summary.eval_loss,
        "Bits per byte": summary.eval_bits_per_byte,
    }
    lines = [f"Run {summary.run_name} {summary.status} after {summary.steps:,} steps."]
    lines += [f"  {label:<17}{value:.3f}" for label, value in figures.items() if value is not None]
    lines += [f"  {'Report':<17}{summary.run_dir}/report.html"]
    if summary.sample:  # a model's text may hold control characters
        lines += ["Sample:", *(f"  {''.join(filter(str.isprintable, line))}" for line in summary.sample.splitlines())]
    return Answer(summary.model_dump(mode="json"), lines)


def run(*settings: Settings) -> Answer:
    """Run the whole flow under Prefect: discover, validate, tokenizer, train."""
    from configs.loader import load_config
    from headrace.errors import HeadraceError

    config = load_config(settings)
    for name, value in _PREFECT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    from prefect.settings import get_current_settings

    from flows.train import train

    # Our own lines tell the story here; Prefect's still go to its server.
    for handler in [*logging.getLogger().handlers, *logging.getLogger("prefect").handlers]:
        handler.setLevel(logging.CRITICAL)
    server = get_current_settings().api.url
    logging.getLogger(__name__).info(
        f"Using Prefect at {server}." if server else "Starting a temporary Prefect server."
    )
    try:
        return _answer(train(config))
    except RuntimeError as error:
        if "Failed to reach API" not in str(error):
            raise
        raise HeadraceError(f"No Prefect server answers at {server}. Start it, or unset PREFECT_API_URL.") from error


def train(*settings: Settings) -> Answer:
    """Run the same stages without Prefect."""
    from configs.loader import load_config
    from flows.chain import Run
    from tasks.stage import StageRunner

    return _answer(Run(load_config(settings).named(), StageRunner()).execute())
