"""The order of a night's stages, and what follows every night however it ends."""

import logging
from collections.abc import Sequence

from configs.loader import given_settings, load_config, split_arguments
from configs.run_config import RunConfig
from flows import chain
from flows.run import Run
from flows.serving import alerts
from headrace import storage
from headrace.curation.curate import require_curatable
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import HeadraceError, SettingsError, counted
from headrace.registry import Candidate
from headrace.validation.report import ValidationReport
from tasks.reports import history
from tasks.reports.alerts import of_pruning
from tasks.reports.summary import RunSummary, SummaryFields, of_result
from tasks.retraining.curate_delivery import curate_delivery
from tasks.retraining.drift import measure_drift
from tasks.retraining.earlier_work import (
    LostRegistryError,
    look_up_by_stamps,
    look_up_work,
    require_retrainable,
    settings_key,
)
from tasks.retraining.feed import known_backlog, note_backlog, require_fresh, why_stuck
from tasks.retraining.gate import bars_for_averaging
from tasks.retraining.gate_scores import complete_champion
from tasks.retraining.plan import NightPlan, plan_if_begun
from tasks.retraining.promote import Entry, submit_candidate
from tasks.retraining.prune import prune
from tasks.retraining.quarantine import list_quarantine, without_quarantined
from tasks.retraining.select import NothingToTrain, select_documents
from tasks.retraining.start import as_planned, choose_start
from tasks.runners.progress import terminal_progress
from tasks.runners.stage import named
from tasks.stages.discover import discover_dataset
from tasks.stages.train import train_model
from tasks.stages.validate import validate_delivery
from tasks.starting.starting_point import data_rules, with_learning_rate
from tasks.starting.withholding import evaluation_hashes
from tasks.tracking.services import require_trackers

log = logging.getLogger(__name__)

_HOW_NIGHTS_ARE_NAMED = "A retraining run is named after model_name and its work, so that it can be resumed."


class _StuckError(HeadraceError):
    """The night has done its work, of which its summary still tells."""

    def __init__(self, message: str, fields: SummaryFields | None = None) -> None:
        super().__init__(message)
        self.fields = fields or {}


def refuse_run_name(overrides: Sequence[str]) -> None:
    """A file of settings may serve `train` too, so there it only gets a warning."""
    if "run_name" in given_settings(split_arguments(overrides)[1]) and load_config(overrides).output.run_name:
        raise SettingsError(f"retrain takes no run_name. {_HOW_NIGHTS_ARE_NAMED} Set model_name instead.")


def retrain(config: RunConfig) -> SummaryFields:
    require_retrainable(config)
    require_trackers(config)
    config = with_learning_rate(config, is_night=True)
    if config.output.run_name and not storage.stat(config.run_folder.retraining):
        log.warning("%s", f"run_name={config.output.run_name} is not used. {_HOW_NIGHTS_ARE_NAMED}")
    _remember_retrain_on(config)
    fields = _train_if_needed(config)
    if config.registry.read().quarantined:
        list_quarantine(config)
    if problem := why_stuck(config):
        raise _StuckError(problem, fields)
    return fields


def _train_if_needed(config: RunConfig) -> SummaryFields:
    delivered = discover_dataset(config)
    by_stamps = look_up_by_stamps(config, delivered)
    config = config.replace(run_name=by_stamps.run_name)
    is_begun = bool(plan_if_begun(config.run_folder))
    usable = without_quarantined(config, delivered, except_by=by_stamps.run_name if is_begun else "")
    waiting = known_backlog(config.registry.read(), by_stamps.key) if usable.train.sources else 0
    if waiting is not None and (by_stamps.finished or not usable.train.sources):
        return _unchanged(config, usable, by_stamps.finished, waiting)
    chain.check_tasks(config)
    chain.check_launcher(config)
    require_curatable(usable, config.curation)
    checked = validate_delivery(config, usable.with_rules(data_rules(config)))
    curated = _curated(config, checked.manifest)
    # Files that were only copied or touched have new stamps, and a new one may hold nothing that is kept.
    by_content = look_up_work(config, curated.content_fingerprint)
    finished = by_stamps.finished or (None if is_begun else by_content.finished)
    waiting = known_backlog(config.registry.read(), by_content.key)
    if finished and waiting is not None:
        return _unchanged(config, checked.manifest, finished, waiting)
    plan = choose_start(config, curated)
    to_choose_from = curated.replace(train=curated.train.replace(withheld=evaluation_hashes(config, checked)))
    selection = select_documents(config, plan, checked.manifest, to_choose_from, only_counts=bool(finished))
    if isinstance(selection, NothingToTrain):
        note_backlog(config, selection.waiting_documents, (by_stamps.key, by_content.key))
        if finished:
            return _unchanged(config, checked.manifest, finished, selection.waiting_documents)
        return _skipped(*selection)
    work = by_stamps.key, look_up_work(config, selection.data_fingerprint).key
    night = curated.replace(train=selection.train)
    return _train_and_judge(named(config, by_stamps.run_name), plan.replace(selection=selection), checked, night, work)


def _train_and_judge(
    given: RunConfig, plan: NightPlan, checked: ValidationReport, night: Manifest, work: tuple[str, ...]
) -> SummaryFields:
    config = as_planned(given, plan)
    chosen_plan = chain.plan_step(config)
    gates = tuple(plan.gate_splits(config).values())
    data = chain.prepare_tokens(config, night)
    data = data._replace(gates=gates, keeps_optimizer=plan.is_on_new_data, chosen_plan=chosen_plan)
    profile = measure_drift(config, checked, data)
    complete_champion(config, plan.gates)
    result = train_model(config, data._replace(gate_bars=bars_for_averaging(config, plan)))
    fields = chain.with_further_scores(config, checked.manifest, of_result(result))
    candidate, waiting = submit_candidate(config, plan, result, Entry(work, settings_key(given), profile))
    note_backlog(config, waiting, work)
    assert candidate.effort is not None
    documents = candidate.effort.model_dump(include={"new_documents", "replayed_documents"})
    verdict = {"promotion": candidate.decision, "reason": candidate.reason}
    return fields | documents | {"waiting_documents": waiting} | verdict


def _skipped(reason: str, waiting: int) -> SummaryFields:
    documents = {"new_documents": 0, "replayed_documents": 0, "waiting_documents": waiting}
    return {"status": "skipped", "reason": reason} | documents


def _unchanged(config: RunConfig, usable: Manifest, finished: Candidate | None, waiting: int) -> SummaryFields:
    require_fresh(config, usable)
    if not finished:
        return _skipped("All of the training data is in quarantine.", waiting)
    outside = " outside quarantine" if config.registry.read().quarantined else ""
    waits = f" Waiting for the next delivery: {counted(waiting, 'document')}." if waiting else ""
    return _skipped(f"The data{outside} and settings are those of {finished.run_name}.{waits}", waiting)


def _curated(config: RunConfig, checked: Manifest) -> Manifest:
    return curate_delivery(config, checked, _gates_to_avoid(config)).manifest if config.curation.is_wanted else checked


def _remember_retrain_on(config: RunConfig) -> None:
    """A model of the first release trains on all of the data until it is once told otherwise."""
    if config.retraining.retrain_on == "new" and config.registry.read().retrain_on == "all":
        config.registry.change(lambda records: records.replace(retrain_on="new"))


def _gates_to_avoid(config: RunConfig) -> dict[str, Split]:
    gates = config.registry.read().gates if config.curation.decontaminate else {}
    return {name: gate.split(config.registry.folder, name) for name, gate in gates.items()}


def manifest_to_train_on(config: RunConfig) -> Manifest:
    """For the settings of a retraining run, what that night chose."""
    folder = config.run_folder
    if not (plan := NightPlan.load_if_present(folder.retraining) if config.output.run_name else None):
        return chain.curated(config, chain.checked_manifest(config))
    read = Manifest.load_if_present(folder.manifest)
    if read and plan.selection and plan.selection.is_intact:
        return read
    again = chain.curated(config, chain.checked_manifest(config), _gates_to_avoid(config))
    return again.replace(train=again.train.replace(withheld=read.train.withheld)) if read else again


class Night(Run):
    _error: BaseException | None = None

    def failure(self, error: BaseException) -> RunSummary:
        self._error = error
        return super().failure(error)

    def _summary(self, fields: SummaryFields) -> RunSummary:
        try:
            quarantined = tuple(self._runner.config.registry.read().quarantined)
        except (HeadraceError, OSError):  # the night has failed of the same fault, and names it
            quarantined = ()
        done = self._error.fields if isinstance(self._error, _StuckError) else {}
        return super()._summary(done | fields | {"quarantined": quarantined})

    def _afterwards(self, summary: RunSummary) -> None:
        config, problems = self._runner.config, []
        if isinstance(self._error, LostRegistryError):  # no new one may stand in the way of moving it back
            alerts.send(config, summary, is_retraining=True)
            return
        try:
            if config.retraining.keep_runs and summary.status != "cancelled":  # which leaves only seconds
                with terminal_progress("prune"):
                    pruned = prune(config)
                log.info("%s", pruned.headline)
                pruned.require_whole()
        except (HeadraceError, OSError) as error:
            log.warning("%s", problem := f"Pruning did not finish, and is tried again after the next night: {error}")
            problems.append(of_pruning(config, problem))
        if page := history.refresh(config.registry, summary):
            self._runner.show_page("history", page)
        alerts.send(config, summary, is_retraining=True, more=problems)
