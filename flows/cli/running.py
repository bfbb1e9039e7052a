"""Commands that train, now or on a schedule, and those that check their settings first."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, validators

from flows.cli.output import Output, Settings, load_config
from flows.serving.prefect_settings import apply_defaults
from headrace.errors import HeadraceError, SettingsError, counted, listed
from tasks.reports.description import text_table

if TYPE_CHECKING:
    from configs.run_config import RunConfig
    from tasks.forecast import Forecast
    from tasks.reports.summary import RunSummary


log = logging.getLogger(__name__)

DryRun = Annotated[bool, Parameter(help="Forecast the steps, memory and hours, and print the requests for a slice.")]


def _output(summary: "RunSummary") -> Output:
    from headrace.datasets.manifest import EVAL
    from tasks.reports.training import measured_on, sets_table

    losses = {"Training loss": summary.train_loss, "Evaluation loss": summary.eval_loss}
    figures = losses | {"Bits per byte": summary.eval_bits_per_byte, "Chip-hours": summary.chip_hours or None}
    lines = [f"Run {summary.run_name} {summary.status}{f' after {summary.steps:,} steps' if summary.steps else ''}."]
    if summary.reason:
        lines.append(f"The model is {summary.promotion}: {summary.reason}." if summary.promotion else summary.reason)
    if summary.new_documents is not None and summary.steps:
        lines.append(f"  {'Documents':<17}{summary.new_documents:,} new, {summary.replayed_documents:,} replayed")
    if summary.waiting_documents:
        lines.append(f"  {'Waiting':<17}{counted(summary.waiting_documents, 'document')}, for the next delivery")
    if summary.quarantined:
        lines.append(f"  {'In quarantine':<17}{listed([*summary.quarantined], 3)}")
    lines += [f"  {label:<17}{value:.3f}" for label, value in figures.items() if value is not None]
    if summary.eval_data:
        lines.append(f"  {'Measured on':<17}{summary.eval_data}")
    if summary.evaluations.keys() - {EVAL} or any("start_loss" in each for each in summary.evaluations.values()):
        lines += [f"  {line}" for line in text_table(sets_table(summary.evaluations, measured_on(summary)))]
    for task, metrics in summary.tasks.items():
        lines.append(f"  {task:<17}{', '.join(f'{name} {value:.4g}' for name, value in metrics.items())}")
    lines += [f"  {'Published':<17}{summary.published}"] if summary.published else []
    lines += [f"  {'Report':<17}{summary.run_dir}/report.html"]
    if summary.sample:
        lines += ["Sample:", *(f"  {line}" for line in summary.sample.splitlines())]
    return Output(summary.model_dump(mode="json"), lines)


def _forecast_lines(found: "Forecast") -> list[str]:
    adapters = f", and {found.trained_weights:,} in adapters" if found.trained_weights != found.weights else ""
    speed = f"at the speed of the run {found.speed_from}" if found.speed_from else "at an assumed speed"
    rows = {
        "Weights": found.weights and f"{found.weights:,}{adapters}",
        "Steps": found.steps and f"{found.steps:,}",
        "Tokens": found.tokens and f"{found.tokens:,}",
        "Passes over the data": found.passes and f"{found.passes:,.2f}",
        "Memory a device": found.bytes_per_device
        and f"{found.bytes_per_device / (1 << 30):.3g} GiB, by {found.memory_from}",
        "Hours": found.hours and f"{found.hours:.3g} on {found.devices}, {speed}",
        "Chip-hours": found.chip_hours and f"{found.chip_hours:,.4g}",
        "Optimizer": found.chosen,
    }
    return ["Forecast:", *(f"  {label:<22}{value}" for label, value in rows.items() if value), *found.notes]


def _dry_run(config: "RunConfig") -> Output:
    from tasks.forecast import forecast
    from tasks.runners.stage import named
    from tasks.stages.preflight import check_settings
    from tpu_jobs.launchers import launcher_for

    with_name = named(config, config.output.run_name)
    launcher = launcher_for(with_name)
    if launcher.remote:
        check_settings(with_name)
    fields: dict[str, Any] = {"requests": []}
    lines = [f"launcher={config.compute.launcher} asks for no slice."]
    if planned := launcher.dry_run():
        destination, requests, scripts = planned
        shown = json.dumps(requests, indent=2)
        for name, text in scripts.items():
            shown = shown.replace(json.dumps(text), f'"(the {name} script, below)"')
        fields = {"requests": requests} | {f"{name}_script": text for name, text in scripts.items()}
        lines = [f"These requests would go to {destination}:", shown, *scripts.values()]
    found = forecast(config)
    return Output(fields | found._asdict(), [*lines, *_forecast_lines(found)])


@contextlib.contextmanager
def _using_prefect() -> Iterator[str | None]:
    """Gives the URL of the user's server, if there is one."""
    apply_defaults()
    import httpx
    from prefect.settings import get_current_settings

    server = get_current_settings().api.url
    try:
        yield server
    except (RuntimeError, httpx.ConnectError) as error:
        if isinstance(error, RuntimeError) and "Failed to reach API" not in str(error):
            raise
        raise HeadraceError(f"No Prefect server answers at {server}. Start it, or unset PREFECT_API_URL.") from error
    except httpx.HTTPStatusError as error:
        if error.response.status_code not in (401, 403):
            raise
        raise HeadraceError(f"{server} refuses access. Set PREFECT_API_AUTH_STRING or PREFECT_API_KEY.") from error


def _under_prefect(flow: str, **parameters: Any) -> "RunSummary":
    with _using_prefect() as server:
        from flows import definitions
        from flows.serving import execution
        from flows.serving.server import some_server

        execution.IS_A_COMMAND.set(True)
        # Our own lines tell the story here; Prefect's still go to its server.
        for handler in [*logging.getLogger().handlers, *logging.getLogger("prefect").handlers]:
            handler.setLevel(logging.CRITICAL)
        log.info(f"Using Prefect at {server}." if server else "Starting a temporary Prefect server.")
        with some_server():
            return getattr(definitions, flow)(**parameters)  # type: ignore[no-any-return]


def run(*settings: Settings, dry_run: DryRun = False) -> Output:
    """Run the whole flow under Prefect: discover, validate, tokenizer, train."""
    config = load_config(settings)
    return _dry_run(config) if dry_run else _output(_under_prefect("train", config=config))


def train(*settings: Settings, dry_run: DryRun = False) -> Output:
    """Run the same stages without Prefect."""
    from flows import chain
    from flows.run import Run
    from tasks.runners.stage import StageRunner

    config = load_config(settings)
    return _dry_run(config) if dry_run else _output(Run(StageRunner(config)).execute(chain.train))


def retrain(*settings: Settings) -> Output:
    """Retrain once, without Prefect: skip if nothing changed, and promote the model if it proves no worse."""
    from flows import retraining
    from tasks.runners.stage import StageRunner

    retraining.refuse_run_name(settings)
    return _output(retraining.RetrainingRun(StageRunner(load_config(settings))).execute(retraining.retrain))


def tune(
    *settings: Settings,
    vary: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    at_once: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 1,
) -> Output:
    """Train a model for each combination of some settings, and rank them. With `PREFECT_API_URL`, as subflows.

    Args:
        vary: KEY=A,B,C, such as learning_rate=0.003,0.01,0.03. Give it once for each setting.
        at_once: How many trials run at a time, each on its own slice.
    """
    from flows import tuning
    from tasks.reports.summary import summary_of
    from tasks.runners.stage import StageRunner
    from tasks.stages.rank import trials_table
    from tasks.trials import trials_of

    trials = trials_of(vary or [], lambda values: load_config([*settings, *values]))
    try:
        if os.environ.get("PREFECT_API_URL"):
            summary = _under_prefect("tune", vary=vary, at_once=at_once, overrides=[*settings], config=load_config([]))
        else:
            summary = tuning.Tuning(StageRunner(load_config(settings))).execute(lambda _: tuning.tune(trials, at_once))
    except HeadraceError as error:
        failed = summary_of(error)
        if not failed or not failed.trials:
            raise
        summary = failed

    def require_success() -> None:
        if summary.error:
            raise HeadraceError(summary.error)

    table = text_table(trials_table(summary.trials, summary.stages["rank"]["ranked_by"]))
    lines = [*table, f"The curves are in {summary.run_dir}/report.html"]
    return Output(summary.model_dump(mode="json"), lines, require_success)


def doctor(*settings: Settings) -> Output:
    """Check what a first run with these settings needs, and print the fix for each miss. It rents nothing."""
    from tasks.doctor import examine

    found = [*examine(load_config(settings))]
    lines = []
    for check in found:
        verdict = {True: "ok", False: "MISS", None: "note"}[check.ok]
        lines.append(f"{verdict:<6}{check.name}{': ' if check.detail else ''}{check.detail}")
        lines += [f"{'':<6}Fix: {line}" for line in check.fix.splitlines()]
    missed = [check.name for check in found if check.ok is False]

    def require_no_miss() -> None:
        if missed:
            raise SettingsError(f"A run would fail on: {listed(missed)}.")

    checks = [check._asdict() for check in found if check.ok is not None]
    notes = [{"name": check.name, "detail": check.detail, "fix": check.fix} for check in found if check.ok is None]
    return Output({"ok": not missed, "checks": checks, "notes": notes}, lines, require_no_miss)


def serve(
    *settings: Settings,
    port: Annotated[int, Parameter(validator=validators.Number(gte=1, lt=1 << 16))] = 4200,
    suffix: str = "",
) -> Output:
    """Serve the deployments, with these settings, which each run reads anew, and start Prefect's server and UI.

    Args:
        port: Of the server on 127.0.0.1. With `PREFECT_API_URL` set, that server is used, and the reports are
            shown on the first free port from this one.
        suffix: Added to the deployments' names, to serve several models from one server.
    """
    config = load_config(settings)
    with _using_prefect():
        from flows import definitions
        from flows.serving import deployments

        deployments.serve(definitions.FLOWS, settings, config, port, suffix)
    return Output({"status": "stopped"}, [])


def config(*settings: Settings) -> Output:
    """Print the resolved settings, as a file that can be given as CONFIG."""
    resolved = load_config(settings)
    return Output(resolved.model_dump(mode="json"), resolved.to_yaml().rstrip())


def migrate(file: str, /) -> Output:
    """Print a MaxText or TFDS config as a Grain one, and list what does not carry over.

    Args:
        file: A YAML file. Its `base_config` is followed.
    """
    from configs import migration

    migrated = migration.migrate(file)
    return Output(migrated._asdict(), migrated.to_yaml().rstrip())
