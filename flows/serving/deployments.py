"""The deployments that `headrace serve` offers. prefect.yaml gives the same ones on a work pool."""

import asyncio
import contextlib
import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast
from uuid import UUID

import httpx
from prefect import Flow, get_client
from prefect.client.schemas.actions import DeploymentScheduleUpdate, DeploymentUpdate, VariableCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect.types.entrypoint import EntrypointType
from prefect.variables import Variable

from configs.loader import PRESETS, load_config, split_arguments
from configs.run_config import RunConfig
from flows.serving import form, liveness
from flows.serving.housekeeping import housekeeping
from flows.serving.prefect_patches import keeping_cancelled_states
from flows.serving.reports import reports_server
from flows.serving.server import own_server
from headrace import storage
from headrace.errors import SettingsError
from headrace.parallel import repeating
from tasks.runners.report_links import REPORTS_URL, REPORTS_VARIABLE
from tpu_jobs.launchers.sweep import launchers_to_search

log = logging.getLogger(__name__)

_POLL_SECONDS = 2
_SECONDS_SINCE_A_POLL = 30


def _schedules(config: RunConfig) -> dict[str, list[CronSchedule]]:
    """For each flow that can have one, by its name. A schedule that has nothing to work on could only fail."""
    options = config.retraining
    has_data = config.data.dataset_path or config.data.grain_train_files
    crons = {"retrain": has_data and options.cron, "sweep": launchers_to_search(config) and options.sweep_cron}
    return {name: [CronSchedule(cron=cron, timezone=options.timezone)] if cron else [] for name, cron in crons.items()}


def _update(deployment_id: UUID, **changes: Any) -> None:
    with get_client(sync_client=True) as client:
        client.update_deployment(deployment_id, DeploymentUpdate(**changes))


def _form_schema(flow: Flow[Any, Any], settings: dict[str, Any]) -> dict[str, Any]:
    schema = flow.parameters.model_dump_for_openapi()
    fields = schema["properties"]
    fields["config"] |= form.folded(settings, fields["config"]["anyOf"][1])
    for number in fields.keys() & {"steps", "learning_rate"}:
        del fields[number]["default"]  # an empty field reads better than a 0
    return schema


def _deploy(runner: Runner, flow: Flow[Any, Any], served: form.Served, name: str) -> UUID:
    """The runs of a flow that can have a schedule never overlap: a late one waits for its turn."""
    schedules = _schedules(served.config)
    # Only `train` does not name its own folder.
    config = served.config if flow.name == "train" else served.config.replace(run_name="")
    settings = config.model_dump(mode="json")
    deployment: Any = flow.to_deployment(
        name=name,
        version=served.version(config),
        parameters={"config": settings, "overrides": []},
        schedules=schedules.get(flow.name, []),
        concurrency_limit=1 if flow.name in schedules else None,
        paused=False,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    deployment_id = cast(UUID, runner.add_deployment(deployment))
    _update(deployment_id, parameter_openapi_schema=_form_schema(flow, settings))
    return deployment_id


def _schedule_updater(served: form.Served, deployment_ids: dict[str, UUID]) -> Callable[[], None]:
    """Each run reads the file anew, but its schedules have to be sent to the server."""
    sent = _schedules(served.config)

    def update() -> None:
        for name, schedules in _schedules(load_config(served.arguments)).items():
            if schedules != sent[name]:
                _update(deployment_ids[name], schedules=[DeploymentScheduleUpdate(schedule=one) for one in schedules])
                sent[name] = schedules
                log.info("%s", f"The schedule of {name} has changed with the settings.")

    return update


def _refuse_takeover(name: str, config: RunConfig) -> None:
    """The other model would get no more nights, and nobody would be told."""
    with contextlib.suppress(ObjectNotFound), get_client(sync_client=True) as client:
        existing = client.read_deployment_by_name(name)
        model = existing.parameters.get("config", {}).get("output", {}).get("model_name")
        is_served = existing.last_polled and time.time() - existing.last_polled.timestamp() < _SECONDS_SINCE_A_POLL
        if model != config.output.model_name and is_served and not existing.paused:
            raise SettingsError(f"Another `serve` has {name}, for the model {model}. Stop it, or give --suffix.")


def _is_news(record: logging.LogRecord) -> bool:
    """Twice a minute, Prefect says that it "aborted" each run which only waits for its turn."""
    return "non-pending state 'SCHEDULED'" not in record.getMessage()


def _deploy_all(
    runner: Runner, flows: Sequence[Flow[Any, Any]], served: form.Served, suffix: str, url: str
) -> dict[str, UUID]:
    """Says what is served, and returns each deployment's id by its flow's name."""
    schedules = _schedules(served.config)
    deployment_ids = {}
    lines = []
    for flow in flows:
        name = "scheduled" if flow.name in schedules else "ad-hoc"
        if suffix:
            name += f"-{suffix}"
        _refuse_takeover(f"{flow.name}/{name}", served.config)
        deployment_ids[flow.name] = _deploy(runner, flow, served, name)
        when = "".join(f" at '{one.cron}' ({one.timezone})" for one in schedules.get(flow.name, ()))
        lines.append(f"  {flow.name}/{name}{when}")
    lines.append(f"The UI is at {url.removesuffix('/').removesuffix('/api')}. To start a run from a shell:")
    lines.append(f"  PREFECT_API_URL={url} prefect deployment run {lines[0].strip()}")
    log.info("%s", "\n".join(["Serving:", *lines]))
    return deployment_ids


@contextlib.contextmanager
def _linking_to(reports_url: str) -> Iterator[None]:
    """For the runs of workers and commands too, while this lasts."""
    log.info("%s", f"Runs link to their reports at {reports_url}.")
    Variable.set(REPORTS_VARIABLE, reports_url, overwrite=True, _sync=True)  # type: ignore[call-arg]

    def take_over() -> None:
        """From another `serve` that has ended."""
        with liveness.impatient_client() as client:
            if not client.read_variable_by_name(REPORTS_VARIABLE):
                client.create_variable(VariableCreate(name=REPORTS_VARIABLE, value=reports_url))

    try:
        with repeating(liveness.HEARTBEAT_SECONDS, take_over):
            yield
    finally:
        with contextlib.suppress(httpx.HTTPError, ObjectNotFound), liveness.impatient_client() as client:
            variable = client.read_variable_by_name(REPORTS_VARIABLE)
            if variable and variable.value == reports_url:
                client.delete_variable_by_name(REPORTS_VARIABLE)


def serve(flows: Sequence[Flow[Any, Any]], arguments: Sequence[str], config: RunConfig, port: int, suffix: str) -> None:
    """Until it is interrupted. `config` is what the `arguments` give."""
    files, overrides = split_arguments(arguments)
    files = [name if name.strip() in PRESETS else storage.absolute(name) for name in files]
    served = form.Served(arguments=(*files, *overrides), config=config)
    os.environ[form.SERVED] = served.model_dump_json()
    os.environ[form.WORKING_FOLDER] = os.getcwd()
    logging.getLogger("prefect.runner.state_proposer").addFilter(_is_news)
    with keeping_cancelled_states(), contextlib.ExitStack() as stack:
        # Runs start here, where a user's own flows.py cannot be found in place of ours.
        empty = stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-serve-"))
        stack.enter_context(contextlib.chdir(empty))
        url = get_current_settings().api.url
        if url:
            pages = stack.enter_context(reports_server(port))
        else:
            log.info("Starting a Prefect server.")
            url = stack.enter_context(own_server(port))
            pages = (get_current_settings().ui_url or url.removesuffix("/api")).rstrip("/")
            os.environ["PREFECT_API_URL"] = url
            stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        runner = Runner("headrace", query_seconds=_POLL_SECONDS, prefetch_seconds=0)
        deployment_ids = _deploy_all(runner, flows, served, suffix, url)
        stack.enter_context(_linking_to(os.environ.setdefault(REPORTS_URL, f"{pages}/reports")))
        # Left to asyncio, Ctrl-C would kill the runs before they had saved and released their slices.
        signal.signal(signal.SIGINT, runner.handle_sigterm)
        with contextlib.suppress(SystemExit), housekeeping(config, _schedule_updater(served, deployment_ids)):
            asyncio.run(runner.start())
