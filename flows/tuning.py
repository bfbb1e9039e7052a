"""`tune`: the data stages once, a run for each combination of settings, and then their ranking."""

import contextvars
import functools
import logging
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from configs.run_config import RunConfig
from flows import chain
from flows.run import Run
from headrace import storage
from headrace.datasets.manifest import Manifest
from headrace.datasets.options import DataOptions
from headrace.errors import HeadraceError, SettingsError
from headrace.schema import Role, fingerprint
from tasks.reports.summary import RunSummary, SummaryFields
from tasks.runners.progress import CURRENT_NAME
from tasks.runners.stage import StageRunner, current_runner, named
from tasks.stages.rank import rank_trials
from tasks.stages.train import train_model
from tasks.starting.defaults import OF_EARLIER_PRESETS, defaults_for, filled, with_defaults
from tasks.starting.recipe import BY_LENGTH, FOR_ANY_LENGTH
from tasks.starting.starting_point import PreparedData, record_as_begun, with_champions
from tasks.tracking.services import require_trackers
from tasks.trials import Trial, TrialList, TrialResult, earlier_result, require_comparable
from tpu_jobs.launchers import launcher_for
from tpu_jobs.local_devices import attached_gpus
from tpu_jobs.run_record import Defaults, RunRecord
from tpu_jobs.step_plan import ChosenPlan
from tpu_jobs.watching.attempts import Cancelled
from tpu_jobs.watching.watcher import INTERRUPTED, Interruption, Stop

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# Gives a trial its runner. The flow's version makes a subflow around it.
StartTrial = Callable[[Trial, Callable[[StageRunner], TrialResult]], TrialResult]


def _wait_for(threads: list[threading.Event], interrupted: Interruption) -> None:
    """However long a slice takes to be released. A first signal hurries them, and only a second ends the wait."""
    try:
        for has_ended in threads:  # Thread.join cannot be called again once a signal has interrupted it
            has_ended.wait()
    except BaseException as signalled:
        if isinstance(signalled, Stop) or isinstance(interrupted.cause, Stop | Exception):
            interrupted.cause = interrupted.cause if isinstance(signalled, Stop) else signalled
            _wait_for(threads, interrupted)
        raise


def side_by_side(calls: Mapping[str, Callable[[], Result]], at_once: int) -> dict[str, Result]:
    """In threads, started in order. An error or a cancellation stops them all, and lets each save and release."""
    ended: queue.SimpleQueue[tuple[str, Result] | BaseException] = queue.SimpleQueue()
    interrupted = Interruption()
    waiting = [*calls]
    threads: list[threading.Event] = []
    results: dict[str, Result] = {}

    def call(name: str, has_ended: threading.Event) -> None:
        INTERRUPTED.set(interrupted)
        CURRENT_NAME.set(name if at_once > 1 else "")
        try:
            ended.put((name, calls[name]()))
        except BaseException as error:
            ended.put(error)
        finally:
            has_ended.set()

    try:
        while len(results) < len(calls):
            while waiting and len(threads) - len(results) < at_once:
                context = contextvars.copy_context()
                has_ended = threading.Event()
                threading.Thread(target=context.run, args=(call, waiting.pop(0), has_ended), daemon=True).start()
                threads.append(has_ended)
            outcome = ended.get()
            if isinstance(outcome, BaseException):
                raise outcome
            name, result = outcome
            results[name] = result
    except BaseException as error:
        interrupted.cause = error
        raise
    finally:
        _wait_for(threads, interrupted)
    return results


class _Data(NamedTuple):
    checked: Manifest  # before curation
    prepared: PreparedData


class Tuning(Run):
    def _summary(self, fields: SummaryFields) -> RunSummary:
        """The trials stand in it even if one of them has failed the whole."""
        ranking = self._runner.records["rank"].description.counts if "rank" in self._runner.records else {}
        if ranking and fields["status"] == "completed":
            fields = fields | {"reason": f"{self._runner.records['rank'].description.headline}."}
        return super()._summary(fields | {key: ranking[key] for key in ("trials", "best") if key in ranking})

    def _cost(self, summary: RunSummary) -> SummaryFields:
        return {"chip_hours": sum(trial["chip_hours"] for trial in summary.trials)}


class _TrialRun(Run):
    def _announce(self, summary: RunSummary) -> None:
        """The tuning speaks for its trials: one that diverges must not wake anybody."""


def _data_key(config: RunConfig) -> str:
    groups = config.data, config.checks, config.curation, config.tokenizer
    return fingerprint(groups, config.model.starting_model, config.pipeline.pretokenize, config.training.eval_tasks)


def _prepare_data(trials: Sequence[Trial]) -> dict[str, _Data]:
    """Once for all trials, unless a setting of the data is varied."""
    found = {}
    for key, config in {_data_key(trial.config): trial.config.replace(run_name="") for trial in trials}.items():
        chain.check_tasks(config)
        checked = chain.checked_manifest(config)
        found[key] = _Data(checked, chain.prepare_tokens(config, chain.curated(config, checked)))
    require_comparable(trials, [each.checked for each in found.values()])
    return found


def _name(trials: Sequence[Trial], data: _Data) -> str:
    """Unless it is given, it follows from what the trials share, so that the same command goes on where it stopped."""
    varied, config = trials[0]
    if config.output.run_name:
        if storage.stat(config.run_folder.record):
            raise SettingsError(f"{config.run_folder.path} holds a training run. Choose another run_name.")
        return config.output.run_name
    content = None if varied.keys() & DataOptions.model_fields else data.checked.content_fingerprint

    def name_under(config: RunConfig) -> str:
        shared = {key: value for key, value in config.settings_with(Role.TRAINED_MODEL).items() if key not in varied}
        return f"tune-{fingerprint(shared, sorted(varied), content)[:10]}"

    def is_from_before_the_recipe(name: str) -> bool:
        listed = TrialList.load_if_present(config.replace(run_name=name).run_folder.trials)
        folders = (config.replace(run_name=each).run_folder for each in (listed.run_names if listed else ()))
        records = (RunRecord.load_if_present(each.record) for each in folders)
        return any(each and not each.defaults.chosen_for for each in records)

    stored = (name_under(filled(config, Defaults.with_cosine(*numbers))) for numbers in OF_EARLIER_PRESETS)
    unvaried = config.replace(**{key: None for key in (*FOR_ANY_LENGTH, *BY_LENGTH) if key in varied})
    return next(filter(is_from_before_the_recipe, stored), None) or name_under(with_defaults(unvaried))


def _with_defaults(trials: Sequence[Trial], data: Mapping[str, _Data]) -> list[Trial]:
    """Trials that join those from before the recipe take their defaults, or the two would not compare."""
    begun = filter(None, (record_as_begun(each.config) for each in trials))
    shared = next((each.defaults for each in begun if not each.defaults.chosen_for), None)
    found = []
    for trial in trials:
        config = with_defaults(filled(trial.config, shared) if shared else trial.config)
        found.append(trial._replace(config=filled(config, defaults_for(config, data[_data_key(config)].prepared))))
    return found


def _planned(trials: Sequence[Trial]) -> dict[str, ChosenPlan | HeadraceError | None]:
    """Before the trials start, or each would miss the cache and compile the same plans."""
    plans: dict[str, ChosenPlan | HeadraceError | None] = {}
    for trial in trials:
        try:
            plans[trial.label] = chain.plan_step(trial.config)
        except HeadraceError as error:  # a step that does not fit fails its own trial only
            plans[trial.label] = error
    return plans


def _train(trial: Trial, data: _Data, plan: ChosenPlan | HeadraceError | None, runner: StageRunner) -> TrialResult:
    def stages(config: RunConfig) -> SummaryFields:
        config = named(config, config.output.run_name)
        if isinstance(plan, HeadraceError):
            raise plan
        result = train_model(config, data.prepared._replace(chosen_plan=plan))
        return chain.with_further_scores(config, data.checked, result)

    log.info("%s", f"Starting the trial {trial.label}.")
    try:
        result = TrialResult(trial, _TrialRun(runner).execute(stages))
    except BaseException as error:
        result = TrialResult(trial, error.summary)  # type: ignore[attr-defined]
    log.info("%s", f"The trial {trial.label} ended as {result.status}. {result.summary.error or ''}".strip())
    return result


def _without_prefect(trial: Trial, train: Callable[[StageRunner], TrialResult]) -> TrialResult:
    return train(StageRunner(trial.config))


def tune(trials: Sequence[Trial], at_once: int, start: StartTrial = _without_prefect) -> SummaryFields:
    if at_once > 1 and not launcher_for(trials[0].config).remote and attached_gpus(trials[0].config):
        raise SettingsError("A trial takes all of this machine's GPUs, so the trials cannot run at once.")
    trials = [each._replace(config=with_champions(each.config)) for each in trials]
    require_trackers(trials[0].config)
    chain.check_launcher(trials[0].config.replace(run_name=current_runner().fresh_name))
    data = _prepare_data(trials)
    name = _name(trials, data[_data_key(trials[0].config)])
    trials = [each.named_after(name) for each in trials]
    trials = _with_defaults(trials, data)
    earlier = {trial.label: earlier_result(trial, data[_data_key(trial.config)].prepared) for trial in trials}
    left = [trial for trial in trials if not earlier[trial.label]]
    folder = named(trials[0].config, name).run_folder  # only now, so that a refusal leaves an earlier ranking alone
    TrialList(run_names=tuple(trial.config.output.run_name for trial in trials)).save(folder.trials)
    plans = _planned(left)

    def run_trial(trial: Trial) -> TrialResult:
        result = start(trial, functools.partial(_train, trial, data[_data_key(trial.config)], plans[trial.label]))
        if result.status == "cancelled":  # whoever cancels a trial does not want the next one to rent a slice
            raise Cancelled
        return result

    log.info("%s", f"{name}: {len(left)} of {len(trials)} trials are left to run, {at_once} at a time.")
    results = side_by_side({trial.label: functools.partial(run_trial, trial) for trial in left}, at_once)
    rank_trials([earlier[trial.label] or results[trial.label] for trial in trials])
    return {}
