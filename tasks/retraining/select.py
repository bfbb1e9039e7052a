"""Stage: choose the documents that a night trains on, or find that there are too few."""

from typing import NamedTuple

import numpy as np

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.curation.scratch import Workers
from headrace.datasets.manifest import Manifest
from headrace.errors import DataError, counted
from headrace.schema import fingerprint
from headrace.storage import File
from tasks.reports.description import Description, Table
from tasks.retraining import selecting
from tasks.retraining.arrivals import Arrivals, source_path
from tasks.retraining.earlier_work import has_untried_settings, look_up_work
from tasks.retraining.feed import note_waiting, require_fresh
from tasks.retraining.plan import NightPlan, Selection, plan_if_begun
from tasks.retraining.quarantine import without_paths
from tasks.retraining.survey import SURVEY_STEP, survey
from tasks.runners.stage import current_runner, stage

_LISTED_SHARDS = 50


class NothingToTrain(NamedTuple):
    reason: str
    waiting_documents: int


def _why_not(arrivals: Arrivals) -> NothingToTrain:
    waiting, sentences = len(arrivals.queue.hashes), []
    documents = counted(waiting, "document")
    if arrivals.queue.fresh:
        sentences.append(f"Too little is new for a batch, so it waits for the next delivery: {documents}.")
    else:
        sentences.append(f"Nothing new has come to train on since {arrivals.champion.run_name}.")
        sentences += [f"What is left from earlier nights waits for the next delivery: {documents}."] if waiting else []
    if arrivals.junk:
        sentences.append(f"Quarantined as junk: {counted(len(arrivals.junk), 'shard')}.")
    if copies := len(arrivals.gate_copies):
        sentences.append(f"Left out as copies of the gate: {counted(copies, 'document')}.")
    return NothingToTrain(" ".join(sentences), waiting)


def _note_sign_of_life(config: RunConfig, arrivals: Arrivals, delivered: dict[str, File]) -> None:
    queue = arrivals.queue
    if files := [delivered[source_path(arrivals.shards[at].shard)] for at in np.unique(queue.shards[: queue.fresh])]:
        note_waiting(config, fingerprint(np.unique(queue.hashes[: queue.fresh]).tolist()), files)


def _choose(
    config: RunConfig, arrivals: Arrivals, checked: Manifest, delivered: dict[str, File], workers: Workers
) -> Selection | NothingToTrain:
    """Documents that have waited start no night by themselves."""
    options, queue = config.retraining, arrivals.queue
    wants_all = options.from_scratch or (options.retrain_on or config.registry.read().retrain_on) == "all"
    is_asked_for = options.force_retraining or has_untried_settings(config, arrivals.champion)
    fills_a_batch = queue.batches.sum() >= 1
    if not queue.fresh or not (wants_all or fills_a_batch):
        _note_sign_of_life(config, arrivals, delivered)
        require_fresh(config, without_paths(checked, {each.path for each in arrivals.junk}))
    if not wants_all and (queue.fresh or is_asked_for) and fills_a_batch:
        return selecting.new_with_replay(config, arrivals, workers)
    only_bad_news = not queue.fresh and (
        len(queue.hashes) or arrivals.junk or arrivals.held_documents or len(arrivals.gate_copies)
    )
    if not arrivals.manifest.train.sources or (not is_asked_for and (only_bad_news or not wants_all)):
        return _why_not(arrivals)
    if arrivals.junk and look_up_work(config, arrivals.manifest.content_fingerprint).finished:
        return _why_not(arrivals)
    return selecting.all_of_it(config, arrivals, workers)


def _first(
    config: RunConfig, plan: NightPlan, manifest: Manifest, delivered: dict[str, File], workers: Workers
) -> Selection:
    gates = plan.to_avoid(config)
    surveys = survey(manifest.train, gates, manifest.max_bad_fraction is not None, workers)
    selection = selecting.first_night(config, manifest, surveys, gates, delivered)
    if not selection.new_documents and selection.train.withheld:
        raise DataError("Every training document is a copy of a gate document. Give evaluation data that is held out.")
    return selection


def _as_the_first_release_began_it(config: RunConfig, manifest: Manifest) -> Selection:
    began = Manifest.load_if_present(config.run_folder.manifest) or manifest
    train = manifest.train.replace(withheld=began.train.withheld)
    return Selection(
        trained_on="all",
        train=train,
        new_documents=train.records or 0,
        replayed_documents=0,
        data_fingerprint=manifest.content_fingerprint,
    )


def _describe(found: Selection | NothingToTrain, arrivals: Arrivals | None, shards_read: int) -> Description:
    counts: dict[str, object] = {"shards_read": shards_read}
    tables, warnings = [], []
    if arrivals:
        counts |= {"gate_copies": len(arrivals.gate_copies), "quarantined_documents": arrivals.held_documents}
        rows = [
            (
                source_path(each.shard),
                each.survey.documents,
                len(each.to_train),
                len(each.rows) - len(each.to_train),
                len(each.quarantined),
            )
            for each in arrivals.shards
            if len(each.rows) or len(each.quarantined)
        ]
        header = ("Shard", "Documents", "New", "Gate copies or empty", "In quarantine")
        tables = [Table(header, rows[:_LISTED_SHARDS])] if rows else []
        warnings = [f"{each.path} goes into quarantine: {each.reason}." for each in arrivals.junk[:_LISTED_SHARDS]]
    if isinstance(found, NothingToTrain):
        return Description("nothing to train on", counts, tables=tables, warnings=warnings)
    counts |= found.model_dump(include={"trained_on", "new_documents", "replayed_documents"})
    counts["gate_copies"] = found.withheld_documents
    headline = f"{counted(found.new_documents, 'new document')} and {found.replayed_documents:,} replayed"
    if found.trained_on == "all":
        headline += ", which is all of the data"
    elif found.leaves_some_out:
        headline += f", the newest of {found.unseen_documents:,}, which is as many as the steps reach"
    return Description(headline, counts, False, tables, warnings)


@stage("select")
def select_documents(
    config: RunConfig, plan: NightPlan, checked: Manifest, curated: Manifest, only_counts: bool = False
) -> tuple[Selection | NothingToTrain, Description]:
    """It saves the plan, unless there is nothing to train on. `only_counts` is for work that a run has done."""
    if plan.selection and plan.selection.is_intact and not only_counts:
        return plan.selection, _describe(plan.selection, None, 0)._replace(cached=True)
    runner, champion, arrivals = current_runner(), config.registry.read().champion, None
    found: Selection | NothingToTrain
    workers = Workers(Cache(config.cache_dir), runner.fan_out("select", config), config.checks.validation_workers)
    delivered = {shard.file.path: shard.file for shard in checked.train.shards}
    if not plan.selection and plan_if_begun(config.run_folder):
        found = _as_the_first_release_began_it(config, curated)
    elif not champion:
        found = _first(config, plan, curated, delivered, workers)
    else:
        arrivals = Arrivals(config, plan, champion, curated, delivered, workers)
        found = _why_not(arrivals) if only_counts else _choose(config, arrivals, checked, delivered, workers)
    if only_counts and isinstance(found, Selection):
        found = NothingToTrain("", found.new_documents)
    if isinstance(found, Selection):
        found = found.replace(files=tuple((shard.file.path, shard.file.size) for shard in checked.train.shards))
        plan.replace(selection=found).save(config.run_folder.retraining)
    return found, _describe(found, arrivals, workers.computed.get(SURVEY_STEP, 0))
