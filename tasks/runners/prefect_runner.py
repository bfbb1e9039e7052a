"""Makes each stage a Prefect task, with retries for transient faults, an artifact and Prefect's logs."""

import functools
import logging
import re
import textwrap
from collections.abc import Callable
from typing import Any
from uuid import UUID

import prefect
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.client.schemas.actions import ArtifactCreate
from prefect.events import emit_event
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed

from configs.run_config import RunConfig
from headrace.errors import HeadraceError, TransientError
from headrace.parallel import FanOut
from tasks.reports.description import Description, Table, markdown_text, to_markdown
from tasks.reports.overview import ending, in_short, scores, whereabouts
from tasks.reports.summary import RunSummary
from tasks.reports.training import LiveLoss
from tasks.runners.fan_out import map_in_tasks
from tasks.runners.progress import Progress
from tasks.runners.progress_artifact import ProgressArtifact, server_may_fail
from tasks.runners.report_links import links_of, url_of, with_link
from tasks.runners.stage import Arguments, Result, Stage, StageRunner
from tasks.starting.naming import claim_name
from tpu_jobs.watching import attempts

log = logging.getLogger(__name__)

FOLDER_LABEL = "headrace.folder"
_RETRY_SECONDS = (2.0, 8.0, 32.0, 128.0, 300.0)  # Prefect repeats the last
_WORKER_START_SECONDS = 3.0


def _is_transient(task: Any, task_run: Any, state: State[Any]) -> bool:
    transient = isinstance(state.data, TransientError)
    if transient:
        log.warning("%s", f"{task.name} failed, and may be tried again: {state.data}")
    return transient


def _state_after(error: BaseException) -> State[Any]:
    """Raised through Prefect, an error would be shown as a repr, and a cancellation as a crash."""
    if isinstance(error, attempts.Cancelled) or not isinstance(error, Exception):
        return Cancelled()
    return Failed(message=str(error), data=error)


def _state_of(description: Description) -> State[Any]:
    """A night that rejects its candidate has done its work, and is Completed. So that it does not look like one that
    promotes, its verdict is red."""
    if description.counts.get("decision") == "rejected":
        return Failed(name="Rejected", message=description.headline)
    return Completed(name="Cached" if description.cached else "Completed")


def artifact_key(model_name: str, name: str) -> str:
    return f"{re.sub(r'[^a-z0-9]+', '-', model_name.lower()).strip('-') or 'model'}-{name}"


def markdown_artifact(key: str, page: Description, flow_run_id: UUID | None = None) -> ArtifactCreate:
    """For whoever shows a page from outside the run."""
    card = markdown_text(page.headline)
    return ArtifactCreate(key=key, type="markdown", description=card, data=to_markdown(page), flow_run_id=flow_run_id)


def emit(event: str, model_name: str, details: dict[str, Any]) -> None:
    resource = {"prefect.resource.id": f"headrace.model.{model_name}", "prefect.resource.name": model_name}
    emit_event(f"headrace.{event}", resource, payload=details)


def summary_page(summary: RunSummary, flow_run_id: object) -> Description:
    facts = Table(("", ""), [*scores(summary), *whereabouts(summary)])
    return Description(ending(summary), {}, tables=[facts], links=links_of(summary, flow_run_id))


def state_message(summary: RunSummary, flow_run_id: object = None) -> str:
    return in_short(summary, links_of(summary, flow_run_id or flow_run.id))


class PrefectRunner(StageRunner):
    def __init__(self, config: RunConfig, typed_name: str = "", on_end: Callable[[], None] = lambda: None) -> None:
        """`typed_name` is the name of a flow run that somebody started from a deployment."""
        super().__init__(config)
        self._on_end = on_end
        # It follows from the flow run, so a retry resumes the same folder.
        self.fresh_name = f"{flow_run.scheduled_start_time:%Y%m%d-%H%M%S}-{str(flow_run.id)[-6:]}"
        self._typed_name = typed_name
        self._key = functools.partial(artifact_key, config.output.model_name)
        self._previous: list[State[Any]] = []
        self._progress = self._progress_of("train")

    def __reduce__(self) -> tuple[Any, ...]:
        # Prefect sends the running task, and so its runner, to each worker.
        return StageRunner, (self.config,)

    def _progress_of(self, stage: str) -> ProgressArtifact:
        if stage == "train":  # whose key the first release chose
            live = self._key("live"), LiveLoss(self.config.run_folder).charts
            return ProgressArtifact(self._key("progress"), "Training", live)
        return ProgressArtifact(self._key(f"{stage}-progress"), stage.capitalize(), is_brief=stage != "curate")

    def run(self, stage: Stage[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call = functools.partial(super().run, stage, *args, **kwargs)
        results = []
        errors: list[BaseException] = []
        self._progress = self._progress_of(stage.name)

        # Arguments and results bypass Prefect, which would walk through each of 10,000 shards to find futures.
        def attempt() -> State[Any]:
            self._progress.attach()
            try:
                results.append(call())
            except BaseException as error:
                errors.append(error)
                self._progress.finish(is_whole=False)
                return _state_after(error)
            return _state_of(self.records[stage.name].description)

        task = prefect.Task(
            attempt,
            name=stage.name,
            task_run_name=stage.name,
            retries=self.config.compute.max_retries,
            retry_delay_seconds=[*_RETRY_SECONDS[: self.config.compute.max_retries]] or None,
            retry_condition_fn=_is_transient,
            cache_policy=NO_CACHE,  # ours is shared by machines, and keyed by content
            persist_result=False,
        )
        state: Any = task(wait_for=self._previous, return_state=True)
        if not results:
            unexplained = f"Prefect ended {stage.name} as {state.name}: {state.message}"
            raise errors[-1] if errors else HeadraceError(unexplained)
        self._previous = [state] if state.is_completed() else self._previous
        return results[-1]

    def fan_out(self, name: str, config: RunConfig) -> FanOut:
        asked_for = config.compute.ray_address or (config.checks.validation_workers or 1) > 1
        return FanOut(functools.partial(map_in_tasks, name, config), 0 if asked_for else _WORKER_START_SECONDS)

    def new_name(self, prefix: str, config: RunConfig) -> str:
        name = config.output.run_name or self._typed_name
        if not name:
            return super().new_name(prefix, config)
        return claim_name(config, prefix + name, str(flow_run.id), may_resume=not prefix)

    def name_run(self, run_name: str) -> None:
        """A model goes by its folder's name, which may have got a number, so that replaces a name that was typed."""
        super().name_run(run_name)
        report = self.config.run_folder.report
        url = url_of(report, self.config.output.base_output_directory, flow_run.id)
        prefect.get_run_logger().info("%s", f"The run's report will be {url or report}")
        with server_may_fail("the run's name"), prefect.get_client(sync_client=True) as client:
            client.update_flow_run_labels(UUID(flow_run.id), {FOLDER_LABEL: self.config.run_folder.path})
            if not self._typed_name or flow_run.flow_name in ("train", "retrain"):
                client.set_flow_run_name(UUID(flow_run.id), run_name)

    def announce(self, event: str, details: dict[str, Any]) -> None:
        emit(event, self.config.output.model_name, details)

    def publish(self, name: str, description: Description) -> None:
        self._progress.finish(is_whole=True)
        metrics = self.records[name].summary()
        # Examples may quote the data, which an event would pass on to whatever an automation notifies.
        self.announce("stage.finished", {"stage": name} | {key: metrics[key] for key in metrics if key != "examples"})
        self.show_page(name, description._replace(counts=metrics))

    def show_page(self, name: str, description: Description) -> None:
        page = to_markdown(with_link(description, self.config.output.base_output_directory, flow_run.id))
        on_its_card = markdown_text(textwrap.shorten(description.headline, 200, placeholder="…"))
        with server_may_fail("an artifact"):
            create_markdown_artifact(page, key=self._key(name), description=on_its_card)

    def show_summary(self, summary: RunSummary) -> None:
        self._on_end()
        self.show_page("summary", summary_page(summary, flow_run.id))

    def _publish_progress(self, progress: Progress) -> None:
        self._progress.show(progress)
