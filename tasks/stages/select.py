"""Stage: choose the documents that a night trains on, or find that there are too few."""

from typing import NamedTuple

import numpy as np

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.curation.workers import Workers
from headrace.datasets.manifest import Manifest
from headrace.errors import DataError, counted
from headrace.growth import fingerprint
from headrace.retraining.hash_files import are_among, joined
from headrace.retraining.survey import SURVEY_STEP, survey
from headrace.stores.candidates import Candidate
from tasks.planning.earlier_work import has_untried_settings, look_up_work
from tasks.reports.description import Description, Table
from tasks.retraining import selecting
from tasks.retraining.arrivals import Arrivals, source_path
from tasks.retraining.freshness import note_waiting, require_fresh
from tasks.retraining.plan import NightPlan, Selection, plan_if_begun
from tasks.retraining.quarantine import without_paths
from tasks.runners.stage import current_runner, stage
from tpu_jobs.records.plan import Plan

_LISTED_SHARDS = 50


class NothingToTrain(NamedTuple):
    reason: str


def _batch_rows(config: RunConfig, champion: Candidate) -> int:
    """Without a global size it depends on the devices, which the champion's run has seen."""
    plan = Plan.load_if_present(config.registry.run_folder(champion).plan)
    return config.training.global_batch_size or (plan.global_batch_size if plan else 1)


def _fills_a_batch(config: RunConfig, champion: Candidate, arrivals: Arrivals, with_withdrawn: bool) -> bool:
    documents = tokens = 0.0
    for each in arrivals.shards:
        rows = each.to_train if with_withdrawn else each.to_train[~are_among(each.to_train["hash"], each.withdrawn)]
        documents, tokens = documents + len(rows), tokens + arrivals.tokens(each, rows)
    size, is_packed = _batch_rows(config, champion), config.pipeline.packing and not config.data.use_dpo
    fills_rows = not config.data.use_dpo and tokens >= size * config.pipeline.max_target_length
    return fills_rows or (not is_packed and documents >= size)


def _why_not(arrivals: Arrivals, champion: Candidate) -> NothingToTrain:
    withdrawn, sentences = arrivals.withdrawn_documents, []
    if waiting := arrivals.documents - withdrawn:
        sentences.append(
            f"Too little is new for a batch, so it waits for the next delivery: {counted(waiting, 'document')}."
        )
    else:
        sentences.append(f"Nothing has come to train on since {champion.run_name}.")
    if withdrawn:
        sentences.append(f"What was rolled back waits for the next delivery: {counted(withdrawn, 'document')}.")
    if arrivals.junk:
        sentences.append(f"Quarantined as junk: {counted(len(arrivals.junk), 'shard')}.")
    if arrivals.gate_copies:
        sentences.append(f"Left out as copies of the gate: {counted(arrivals.gate_copies, 'document')}.")
    return NothingToTrain(" ".join(sentences))


def _note_waiting(config: RunConfig, arrivals: Arrivals, checked: Manifest) -> None:
    waiting = {source_path(each.shard): np.setdiff1d(each.to_train["hash"], each.withdrawn) for each in arrivals.shards}
    if files := [shard.file for shard in checked.train.shards if len(waiting.get(shard.file.path, ()))]:
        note_waiting(config, fingerprint(np.unique(joined(waiting.values())).tolist()), files)


def _choose(
    config: RunConfig, plan: NightPlan, champion: Candidate, arrivals: Arrivals, checked: Manifest, workers: Workers
) -> Selection | NothingToTrain:
    options = config.retraining
    wants_all = options.from_scratch or (options.retrain_on or config.registry.read().retrain_on) == "all"
    is_asked_for = options.force_retraining or has_untried_settings(config, champion)
    if not wants_all and _fills_a_batch(config, champion, arrivals, with_withdrawn=is_asked_for):
        return selecting.new_with_replay(config, arrivals, plan.to_avoid(config), workers)
    has_news = arrivals.documents > arrivals.withdrawn_documents
    if not wants_all or not has_news:
        _note_waiting(config, arrivals, checked)
        require_fresh(config, without_paths(checked, {each.path for each in arrivals.junk}))
    only_bad_news = not has_news and (
        arrivals.documents or arrivals.junk or arrivals.held_documents or arrivals.gate_copies
    )
    if not arrivals.manifest.train.sources or (not is_asked_for and (only_bad_news or not wants_all)):
        return _why_not(arrivals, champion)
    if arrivals.junk and look_up_work(config, arrivals.manifest.content_fingerprint).finished:
        return _why_not(arrivals, champion)
    return selecting.all_of_it(config, arrivals, workers)


def _first(config: RunConfig, plan: NightPlan, manifest: Manifest, workers: Workers) -> Selection:
    surveys = survey(manifest.train, plan.to_avoid(config), manifest.max_bad_fraction is not None, workers)
    selection = selecting.first_night(config, manifest.train, surveys, manifest.content_fingerprint)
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
        counts |= {"gate_copies": arrivals.gate_copies, "quarantined_documents": arrivals.held_documents}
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
    headline = f"{counted(found.new_documents, 'new document')} and {found.replayed_documents:,} replayed"
    return Description(
        headline + (", which is all of the data" if found.trained_on == "all" else ""), counts, False, tables, warnings
    )


@stage("select")
def select_documents(
    config: RunConfig, plan: NightPlan, checked: Manifest, curated: Manifest
) -> tuple[Selection | NothingToTrain, Description]:
    """It saves the plan, unless there is nothing to train on."""
    if plan.selection and plan.selection.is_intact:
        return plan.selection, _describe(plan.selection, None, 0)._replace(cached=True)
    runner, champion, arrivals = current_runner(), config.registry.read().champion, None
    found: Selection | NothingToTrain
    workers = Workers(Cache(config.cache_dir), runner.fan_out("select", config), config.checks.validation_workers)
    if not plan.selection and plan_if_begun(config.run_folder):
        found = _as_the_first_release_began_it(config, curated)
    elif not champion:
        found = _first(config, plan, curated, workers)
    else:
        delivered = {shard.file.path: shard.file for shard in checked.train.shards}
        arrivals = Arrivals(config, champion, curated, delivered, plan.to_avoid(config), workers)
        found = _choose(config, plan, champion, arrivals, checked, workers)
    if isinstance(found, Selection):
        found = found.replace(files=tuple((shard.file.path, shard.file.size) for shard in checked.train.shards))
        plan.replace(selection=found).save(config.run_folder.retraining)
    return found, _describe(found, arrivals, workers.computed.get(SURVEY_STEP, 0))
