"""The deployments that `headrace serve` offers. prefect.yaml gives the same ones on a work pool."""

import asyncio
import contextlib
import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

from prefect import Flow, get_client
from prefect.client.schemas import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.runner._state_proposer import StateProposer
from prefect.schedules import Cron, Schedule
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect.types.entrypoint import EntrypointType

from configs.loader import PRESETS, load_config, split_arguments
from configs.run_config import RunConfig
from flows import definitions
from flows.serving import form
from flows.serving.housekeeping import housekeeping
from flows.serving.server import own_server
from headrace import storage
from headrace.errors import SettingsError

log = logging.getLogger(__name__)

Schedules = dict[str, list[Schedule]]  # by the flow's name

_POLL_SECONDS, _SECONDS_SINCE_A_POLL = 2, 30
_FLOWS: tuple[Flow[Any, Any], ...] = (
    definitions.train,
    definitions.retrain,
    definitions.check_data,
    definitions.curate,
    definitions.evaluate,
    definitions.tune,
    definitions.sweep,
)


def _deployment(flow: Flow[Any, Any], served: form.Served, suffix: str, schedules: Schedules) -> Any:
    """The runs of a flow that can have a schedule never overlap: a late one waits for its turn."""
    name = "scheduled" if flow.name in schedules else "ad-hoc"
    # Only `train` does not name its own folder.
    config = served.config if flow is definitions.train else served.config.replace(run_name="")
    deployment: Any = flow.to_deployment(
        name=f"{name}-{suffix}" if suffix else name,
        version=served.version(config),
        parameters={"config": config.model_dump(mode="json"), "overrides": []},
        schedules=schedules.get(flow.name, []),
        concurrency_limit=1 if flow.name in schedules else None,
        paused=False,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    fields = deployment._parameter_openapi_schema.properties
    fields["config"] |= form.folded(deployment.parameters["config"], fields["config"]["anyOf"][1])
    for number in fields.keys() & {"steps", "learning_rate"}:
        del fields[number]["default"]  # an empty field reads better than a 0
    return deployment


def _schedules(config: RunConfig) -> Schedules:
    # A schedule that has nothing to work on could only fail.
    options, has_data = config.retraining, config.data.dataset_path or config.data.grain_train_files
    crons = {"retrain": has_data and options.cron, "sweep": config.has_slices_to_sweep and options.sweep_cron}
    return {name: [Cron(cron, timezone=options.timezone)] if cron else [] for name, cron in crons.items()}


def _following_schedules(served: form.Served, suffix: str) -> Callable[[], None]:
    """Each run reads the file anew, but its schedules have to be sent to the server."""
    sent = _schedules(served.config)

    def look() -> None:
        now = _schedules(load_config(served.arguments))
        for flow in _FLOWS:
            if now.get(flow.name) != sent.get(flow.name):
                _deployment(flow, served, suffix, now).apply()
                sent[flow.name] = now[flow.name]
                log.info("%s", f"The schedule of {flow.name} has changed with the settings.")

    return look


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


def _keep_the_flows_own_cancelled_states() -> None:
    """The runner would cancel a run a second time, and replace the message that says how to resume it."""
    propose = StateProposer.propose_cancelled

    async def unless_cancelled(self: StateProposer, flow_run: FlowRun, *arguments: Any, **options: Any) -> bool:
        async with get_client() as client:
            state = (await client.read_flow_run(flow_run.id)).state
        return bool(state and state.is_cancelled()) or await propose(self, flow_run, *arguments, **options)

    StateProposer.propose_cancelled = unless_cancelled  # type: ignore[method-assign]


def serve(arguments: Sequence[str], config: RunConfig, port: int, suffix: str) -> None:
    """Until it is interrupted. `config` is what the `arguments` give."""
    files, overrides = split_arguments(arguments)
    files = [name if name.strip() in PRESETS else storage.absolute(name) for name in files]
    served = form.Served(arguments=(*files, *overrides), config=config)
    os.environ[form.SERVED] = served.model_dump_json()
    os.environ[form.WORKING_FOLDER] = os.getcwd()
    logging.getLogger("prefect.runner.state_proposer").addFilter(_is_news)
    _keep_the_flows_own_cancelled_states()
    with contextlib.ExitStack() as stack:
        # Runs start here, where a user's own flows.py cannot be found in place of ours.
        empty = stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-serve-"))
        stack.enter_context(contextlib.chdir(empty))
        if not (url := get_current_settings().api.url):
            log.info("Starting a Prefect server.")
            os.environ["PREFECT_API_URL"] = url = stack.enter_context(own_server(port))
            stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        runner, lines = Runner("headrace", query_seconds=_POLL_SECONDS, prefetch_seconds=0), []
        for each in (_deployment(flow, served, suffix, _schedules(config)) for flow in _FLOWS):
            _refuse_takeover(each.full_name, config)
            runner.add_deployment(each)
            when = "".join(f" at '{one.schedule.cron}' ({one.schedule.timezone})" for one in each.schedules or ())
            lines.append(f"  {each.full_name}{when}")
        lines += [f"The UI is at {url.removesuffix('/').removesuffix('/api')}. To start a run from a shell:"]
        lines += [f"  PREFECT_API_URL={url} prefect deployment run {lines[0].strip()}"]
        log.info("%s", "\n".join(["Serving:", *lines]))
        # Left to asyncio, Ctrl-C would kill the runs before they had saved and released their slices.
        signal.signal(signal.SIGINT, runner.handle_sigterm)
        with contextlib.suppress(SystemExit), housekeeping(config, _following_schedules(served, suffix)):
            asyncio.run(runner.start())
