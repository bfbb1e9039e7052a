"""Whether an earlier night had tonight's data and settings, and so what this one is called."""

from typing import NamedTuple

from configs.run_config import RunConfig, added_settings, setting_names
from headrace import storage
from headrace.datasets.manifest import Manifest
from headrace.registry import Candidate
from headrace.schema import Role, fingerprint
from headrace.tokenizers.loading import load_to_compare
from tasks.reports.summary import RunSummary
from tasks.retraining.feed import known_backlog
from tasks.retraining.night import Night
from tasks.starting.recipe import BY_LENGTH
from tpu_jobs.run_record import RunRecord


class Work(NamedTuple):
    """Some data with tonight's settings."""

    key: str
    run_name: str
    finished: Candidate | None  # the run that has done it
    waiting_documents: int | None  # None if they were not counted under this champion


def _run_name(config: RunConfig, key: str) -> str:
    return f"{config.output.model_name}-{key[:12]}"


def work_key(night: Night, data_fingerprint: str) -> str:
    config = night.config
    key = fingerprint(data_fingerprint, config.settings_with(Role.TRAINED_MODEL), config.retraining.from_scratch)
    if not config.tokenizer.tokenizer_path or (night.champion and not config.retraining.from_scratch):
        return key
    # The key holds the tokenizer's path. Its content joins only once another tokenizer stands at that path.
    begun = RunRecord.load_if_present(config.replace(run_name=_run_name(config, key)).run_folder.record)
    first = next((each.lineage for each in night.records.candidates if key in each.work), begun)
    if not first:
        return key
    content = load_to_compare(config.tokenizer.tokenizer_path).fingerprint
    return key if content == first.tokenizer_fingerprint else fingerprint(key, content)


def _is_outdated(night: Night, last: Candidate) -> bool:
    if last.decision == "withdrawn" or (last.decision == "promoted" and last.id not in night.records.promotions):
        return True  # `forget` has left no model of it
    if last.decision in ("rejected", "undecided") and night.records.has_withdrawn_parent(last):
        return True  # what a withdrawn model's child scored says nothing about this data
    if not last.effort:
        return False
    if last.decision == "rejected":  # some of its new shards may have been spared, or released since
        return bool(night.champion and last.effort.new_documents and last.blamed_shards)
    wants_all = night.config.retraining.retrain_on == "all"
    return last.decision == "promoted" and last.effort.trained_on == "new" and wants_all


def look_up_work(night: Night, data_fingerprint: str) -> Work:
    key = work_key(night, data_fingerprint)
    work = Work(key, _run_name(night.config, key), None, known_backlog(night.records, key))
    same = [each for each in night.records.candidates if key in each.work]
    if not same:
        return work
    last = same[-1]
    folder = night.registry.run_folder(last)
    summary = RunSummary.load_if_present(folder.summary)
    is_reported = summary and (summary.status == "completed" or summary.promotion)
    if storage.stat(folder.record) and not is_reported:  # it was cut off just after the decision
        return work._replace(run_name=last.run_name)
    again = night.config.retraining.force_retraining or _is_outdated(night, last)
    return work._replace(run_name=f"{work.run_name}-{len(same) + 1}", finished=None if again else last)


def look_up_by_stamps(night: Night, delivered: Manifest) -> Work:
    """It reads no record. An edit of the quarantine is new work, though no file has changed."""
    edits = night.records.quarantine_edits
    return look_up_work(night, fingerprint(delivered.fingerprint, edits) if edits else delivered.fingerprint)


def settings_key(config: RunConfig) -> str:
    return fingerprint(config.settings_with(Role.TRAINED_MODEL))


def had_settings(candidate: Candidate, config: RunConfig) -> bool:
    if candidate.settings_key:
        return candidate.settings_key == settings_key(config)
    # A night takes its start and its tokenizer from the champion.
    inherited = {"load_parameters_path", "tokenizer_path", "tokenizer_type", "vocab_size"}
    then = added_settings() | candidate.lineage.settings
    now = config.flat()
    inherited |= {key for key in BY_LENGTH if now[key] is None}  # and what the recipe gave that
    return all(then[key] == now[key] for key in setting_names(Role.TRAINED_MODEL) if key not in inherited)


def had_tokenizer(candidate: Candidate, config: RunConfig) -> bool:
    """Only a night from scratch reads the one at `tokenizer_path`, which may have been replaced."""
    if not config.retraining.from_scratch or not config.tokenizer.tokenizer_path or config.tokenizer.chat_template_path:
        return True
    return load_to_compare(config.tokenizer.tokenizer_path).fingerprint == candidate.lineage.tokenizer_fingerprint


def departs_from(champion: Candidate, config: RunConfig) -> bool:
    """Whether tonight has settings that could explain a loss. Going back to the usual kind of night explains none."""
    then = added_settings() | champion.lineage.settings
    now = config.flat()
    usual = RunConfig().flat()
    if now["retrain_on"] == "new":  # which is what it means unset
        usual["retrain_on"] = "new"
    is_unusual = any(now[key] not in (then[key], usual[key]) for key in setting_names(Role.SELECTION))
    return is_unusual or not had_settings(champion, config)
