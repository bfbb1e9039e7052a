"""The order of a night's stages, as docs/retraining.md gives it, and what follows every night however it ends."""

import contextlib
import functools
import logging
from collections.abc import Sequence

from configs.loader import given_settings, load_config, split_arguments
from configs.run_config import RunConfig
from flows import chain
from flows.run import Chain, Run
from flows.serving import alerts
from headrace.curation.curate import require_curatable
from headrace.datasets.manifest import Manifest
from headrace.errors import HeadraceError, SettingsError, counted
from headrace.registry import Candidate, Registry
from tasks.reports import history
from tasks.reports.alerts import of_pruning, of_publishing
from tasks.reports.summary import RunSummary, SummaryFields
from tasks.retraining import publish, quarantine
from tasks.retraining.delivery import curate_delivery, gates_to_decontaminate, validate_delivery
from tasks.retraining.drift import measure_drift
from tasks.retraining.earlier_work import look_up_by_stamps, look_up_work, work_key
from tasks.retraining.feed import note_backlog, require_fresh, why_stuck
from tasks.retraining.gate import bars_for_averaging, redact_gate_sets, score_champion_if_needed
from tasks.retraining.night import Night, NightPlan
from tasks.retraining.promote import submit_candidate
from tasks.retraining.prune import prune
from tasks.retraining.select import NothingToTrain, select_documents
from tasks.retraining.start import LostRegistryError, as_planned, choose_start, require_retrainable
from tasks.runners.progress import terminal_progress
from tasks.runners.stage import named
from tasks.stages.discover import discover_dataset
from tasks.stages.train import train_model
from tasks.starting.defaults import kept_by_night, with_decay_for, with_defaults
from tasks.starting.starting_point import data_rules, with_champions
from tasks.starting.withholding import evaluation_hashes
from tasks.tracking.services import require_trackers
from tpu_jobs.watching.attempts import Cancelled
from tpu_jobs.watching.watcher import Stop

log = logging.getLogger(__name__)

_HOW_NIGHTS_ARE_NAMED = "A retraining run is named after model_name and its work, so that it can be resumed."


def retrain(config: RunConfig) -> SummaryFields:
    config = with_champions(config, is_night=True)
    night = Night(config)
    require_retrainable(night)
    require_trackers(config)
    night.config = with_defaults(config, is_night=True)
    if config.output.run_name and not config.run_folder.is_night():
        log.warning("%s", f"run_name={config.output.run_name} is not used. {_HOW_NIGHTS_ARE_NAMED}")
    fields = _run_stages(night)
    if night.records.quarantined:
        quarantine.list_quarantine(night.records.quarantined)
    if problem := why_stuck(night):
        raise _StuckError(problem, fields)
    return fields


def _run_stages(night: Night) -> SummaryFields:
    # 1. Discover the data, and leave out what is in quarantine.
    delivered = discover_dataset(night.config)
    by_stamps = look_up_by_stamps(night, delivered)
    night.take_name(by_stamps.run_name)
    quarantine.update(night, delivered)
    usable = quarantine.without_quarantined(night, delivered)

    # 2. Skip if a finished run had this data and these settings.
    if not usable.train.sources:
        return _unchanged(night, usable, by_stamps.finished, waiting=0)
    if by_stamps.finished and by_stamps.waiting_documents is not None:
        return _unchanged(night, usable, by_stamps.finished, by_stamps.waiting_documents)

    # 3. Validate and curate. Then look again: new stamps may hide old content, or nothing that is kept.
    given = night.config
    chain.check_tasks(given)
    chain.check_launcher(given)
    require_curatable(usable, given.curation)
    redact_gate_sets(night)
    checked = validate_delivery(night, usable.with_rules(data_rules(given)))
    curated = curate_delivery(night, checked.manifest).manifest if given.curation.is_wanted else checked.manifest
    night.reread()  # that can take hours, and no night should start from a champion that was withdrawn meanwhile
    by_content = look_up_work(night, curated.content_fingerprint)
    finished = by_stamps.finished or (None if night.is_resumed else by_content.finished)
    if finished and by_content.waiting_documents is not None:
        return _unchanged(night, checked.manifest, finished, by_content.waiting_documents)

    # 4. Start from the champion, or anew.
    night.plan = choose_start(night, curated)

    # 5. Select the new documents and a replay. For finished work, only count those that wait.
    eligible = curated.replace(train=curated.train.replace(withheld=evaluation_hashes(given, checked)))
    selection = select_documents(night, checked.manifest, eligible, only_counts=bool(finished))
    if isinstance(selection, NothingToTrain):
        note_backlog(night, selection.waiting_documents, (by_stamps.key, by_content.key))
        if finished:
            return _unchanged(night, checked.manifest, finished, selection.waiting_documents)
        return _skipped(selection.reason, selection.waiting_documents)
    work = (by_stamps.key, work_key(night, selection.data_fingerprint))
    defaults = kept_by_night(given.replace(run_name=night.name), continues=bool(night.plan.parent))
    night.config = as_planned(named(given, night.name), night.plan, defaults)
    chosen_plan = chain.plan_step(night.config)
    data = chain.prepare_tokens(night.config, curated.replace(train=selection.train))
    night.reread()  # this run may have waited for another, and is compared with the champion of this moment

    # 6. Report drift.
    profile = measure_drift(checked, data, night.champion)

    # 7. Train, and score the candidate on the gate.
    score_champion_if_needed(night)
    data = data._replace(
        chosen_plan=chosen_plan,
        defaults=with_decay_for(night.config, data, defaults),
        keeps_optimizer=night.plan.is_on_new_data,
        keeps_answers=night.plan.keeps_answers,
        gates=tuple(night.registry.gate_splits(night.gates).values()),
        gate_bars=bars_for_averaging(night),
    )
    result = train_model(night.config, data)
    fields = chain.with_further_scores(night.config, checked.manifest, result)

    # 8. Promote it, reject it or leave it undecided, against the registry as it is at that instant.
    verdict = submit_candidate(night, result, work, given, profile)
    note_backlog(night, verdict["waiting_documents"], work)
    return fields | verdict


def _skipped(reason: str, waiting: int) -> SummaryFields:
    documents = {"new_documents": 0, "replayed_documents": 0, "waiting_documents": waiting}
    return {"status": "skipped", "reason": reason} | documents


def _unchanged(night: Night, usable: Manifest, finished: Candidate | None, waiting: int) -> SummaryFields:
    require_fresh(night, usable)
    if not finished:
        return _skipped("All of the training data is in quarantine.", waiting)
    outside = " outside quarantine" if night.records.quarantined else ""
    waits = f" Waiting for the next delivery: {counted(waiting, 'document')}." if waiting else ""
    return _skipped(f"The data{outside} and settings are those of {finished.run_name}.{waits}", waiting)


def refuse_run_name(overrides: Sequence[str]) -> None:
    """A file of settings may serve `train` too, so there it only gets a warning."""
    if "run_name" in given_settings(split_arguments(overrides)[1]) and load_config(overrides).output.run_name:
        raise SettingsError(f"retrain takes no run_name. {_HOW_NIGHTS_ARE_NAMED} Set model_name instead.")


def manifest_to_train_on(config: RunConfig) -> Manifest:
    """For the settings of a retraining run, what that night chose."""
    plan = NightPlan.load_if_present(config.run_folder.retraining) if config.output.run_name else None
    if not plan:
        return chain.curated(config, chain.checked_manifest(config))
    stored = Manifest.load_if_present(config.run_folder.manifest)
    if stored and plan.selection and plan.selection.is_intact:
        return stored
    again = chain.curated(config, chain.checked_manifest(config), gates_to_decontaminate(Night(config)))
    return again.replace(train=again.train.replace(withheld=stored.train.withheld)) if stored else again


class _StuckError(HeadraceError):
    """The night has done its work, of which its summary still tells."""

    def __init__(self, message: str, fields: SummaryFields | None = None) -> None:
        super().__init__(message)
        self.fields = fields or {}


class RetrainingRun(Run):
    """However its stages end, the champion is published. Pruning, the history and the alerts follow."""

    _error: BaseException | None = None
    _publication = publish.Publication()

    def execute(self, chain: Chain) -> RunSummary:
        return super().execute(functools.partial(self._with_publishing, chain))

    def _with_publishing(self, chain: Chain, config: RunConfig) -> SummaryFields:
        registry = Registry.of(config.output)
        target = publish.target_of_night(registry, config)
        try:
            fields = chain(config)
        except (LostRegistryError, Stop, Cancelled):
            raise
        except HeadraceError:
            self._publish(registry, target)
            raise
        self._publish(registry, target)
        return fields

    def _publish(self, registry: Registry, target: publish.Target | None) -> None:
        with contextlib.suppress(HeadraceError, OSError):  # publishing meets the same fault, and names it
            publish.remember(registry, target)
        self._publication = publish.publish_champion(registry, target)
        if self._publication.problem:
            log.warning("%s", self._publication.problem)
        if self._publication.news:
            self._runner.announce("model.published", self._publication.news)

    def failure(self, error: BaseException) -> RunSummary:
        self._error = error
        return super().failure(error)

    def _summary(self, fields: SummaryFields) -> RunSummary:
        try:
            quarantined = tuple(Registry.of(self._runner.config.output).read().quarantined)
        except (HeadraceError, OSError):  # the night has failed of the same fault, and names it
            quarantined = ()
        done = self._error.fields if isinstance(self._error, _StuckError) else {}
        return super()._summary(done | fields | {"quarantined": quarantined, "published": self._publication.path})

    def _afterwards(self, summary: RunSummary) -> None:
        config = self._runner.config
        if isinstance(self._error, LostRegistryError):  # no new one may stand in the way of moving it back
            alerts.send(config, summary, is_retraining=True)
            return
        problems = [of_publishing(config, self._publication.problem)] if self._publication.problem else []
        try:
            if config.retraining.keep_runs and summary.status != "cancelled":  # which leaves only seconds
                with terminal_progress("prune"):
                    pruned = prune(config)
                log.info("%s", pruned.headline)
                pruned.require_whole()
        except (HeadraceError, OSError) as error:
            problem = f"Pruning did not finish, and is tried again after the next night: {error}"
            log.warning("%s", problem)
            problems.append(of_pruning(config, problem))
        if page := history.refresh(Registry.of(config.output), summary):
            self._runner.show_page("history", page)
        alerts.send(config, summary, is_retraining=True, more=problems)
