"""Whether retraining has anything to do."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from configs.retraining import RetrainingOptions
from configs.run_config import RunConfig, added_settings, setting_names
from headrace import storage
from headrace.datasets.manifest import Manifest
from headrace.errors import SettingsError, listed
from headrace.registry import Candidate, Records
from headrace.run_folder import RunFolder
from headrace.schema import Role, fingerprint
from headrace.tokenizers.loading import load_to_compare
from tasks.reports.summary import RunSummary
from tpu_jobs.run_record import RunRecord

_FOLLOW_THE_CHAMPION = ("load_parameters_path", "tokenizer_path", "tokenizer_type", "vocab_size")


class LostRegistryError(SettingsError):
    """Runs say that the model has a champion, and its registry does not."""


def _was_promoted_as(folder: RunFolder, model_name: str) -> bool:
    marks = storage.list_folder(folder.pinned).files
    if not marks or not (record := RunRecord.load_if_present(folder.record)):
        return False
    summary = RunSummary.load_if_present(folder.summary)
    if storage.stat(folder.retraining) and not (summary and summary.promotion):
        return False  # it was cut off between the mark and the registry's entry
    return any((storage.read(mark.path).decode() or record.settings["model_name"]) == model_name for mark in marks)


def _require_no_earlier_champion(config: RunConfig) -> None:
    base, model = config.output.base_output_directory, config.output.model_name
    for name in storage.list_folder(base).folders:
        if _was_promoted_as(RunFolder(f"{base}/{name}"), model):
            raise LostRegistryError(
                f"{base}/{name} was promoted as the model {model}, but {config.registry.path} is missing or knows no "
                "champion. If the runs were moved, move the hidden folder .registry with them. "
                "To start anew, choose another model_name."
            )


def _changes_to_the_start(config: RunConfig, line: list[Candidate]) -> Iterator[str]:
    """The settings that a night which continues the champion would ignore, if they differ from the line's."""
    registry, settings = config.registry, config.flat()
    record = RunRecord.load(registry.run_folder(line[0]).record)
    known = [added_settings() | each.lineage.settings for each in line]
    starts = {each.lineage.parent for each in line}
    starts |= {path for each in line for path in (f"{registry.base}/{each.id}", registry.run_folder(each).path)}
    if config.model.load_parameters_path not in ("", *starts):
        yield "load_parameters_path"
    if not line[0].work:  # it was promoted by hand, with whatever shape and tokenizer
        return
    for key, value in record.architecture.model_dump().items():
        is_recorded = key != "vocab_size" or line[-1].work  # later nights take it from their parent
        if is_recorded and settings.get(key) not in (None, value, *(each.get(key) for each in known)):
            yield key
    given = config.tokenizer.tokenizer_path
    may_differ = given and line[-1].work and (given != known[-1]["tokenizer_path"] or storage.stat(given))
    if may_differ and load_to_compare(given).fingerprint != record.tokenizer_fingerprint:
        yield "tokenizer_path"


def _require_same_start(config: RunConfig, champion: Candidate) -> None:
    if changed := [*_changes_to_the_start(config, config.registry.read().line_of(champion))]:
        raise SettingsError(
            f"A night continues the champion {champion.run_name}, so it cannot follow a change of {listed(changed)}. "
            "Restore that, or run one night with from_scratch=true, which starts from load_parameters_path, "
            "or from new weights if that is unset."
        )


def require_retrainable(config: RunConfig) -> None:
    if not config.training.enable_checkpointing:
        raise SettingsError("Retraining needs enable_checkpointing=true: there would be no model to promote.")
    if config.model.load_full_state_path:
        raise SettingsError("Retraining chooses its own start. Give load_parameters_path, not load_full_state_path.")
    if config.pipeline.dataset_type == "tfds":
        raise SettingsError("Retraining needs dataset_type=grain: tf.data cannot tell which documents it reached.")
    if not (champion := config.registry.read().champion):
        _require_no_earlier_champion(config)
    elif not config.retraining.from_scratch:
        config.registry.checkpoint(champion)
        _require_same_start(config, champion)


class Work(NamedTuple):
    key: str
    run_name: str
    finished: Candidate | None


def _work_key(config: RunConfig, data_fingerprint: str, records: Records) -> str:
    key = fingerprint(data_fingerprint, config.settings_with(Role.TRAINED_MODEL), config.retraining.from_scratch)
    options = config.tokenizer
    if not options.tokenizer_path or (records.champion and not config.retraining.from_scratch):
        return key
    # The first tokenizer at a path keeps the key without its content, which is how the first release stored it.
    begun = RunRecord.load_if_present(config.replace(run_name=_run_name(config, key)).run_folder.record)
    first = next((each.lineage for each in records.candidates if key in each.work), begun)
    if not first or first.tokenizer_fingerprint == (content := load_to_compare(options.tokenizer_path).fingerprint):
        return key
    return fingerprint(key, content)


def _run_name(config: RunConfig, key: str) -> str:
    return f"{config.output.model_name}-{key[:12]}"


def look_up_by_stamps(config: RunConfig, manifest: Manifest) -> Work:
    """The first release knew no change times. Its work still counts if no file has changed since."""
    splits = dict(manifest.splits())
    plain = {name: each.with_shards(lambda _, shard: shard.replace(change_time=None)) for name, each in splits.items()}
    stamps = [each.fingerprint for each in (manifest, manifest.with_splits(plain))]
    if edits := config.registry.read().quarantine_edits:
        return look_up_work(config, fingerprint(stamps[0], edits))
    work, then = (look_up_work(config, each) for each in stamps)
    changed = max((shard.change_time or 0 for split in splits.values() for shard in split.shards), default=0) / 1e9
    if not work.finished and then.finished and datetime.fromisoformat(then.finished.decided_at).timestamp() > changed:
        return then
    return work


def look_up_work(config: RunConfig, data_fingerprint: str) -> Work:
    key = _work_key(config, data_fingerprint, records := config.registry.read())
    same = [each for each in records.candidates if key in each.work]
    name = _run_name(config, key)
    if not same:
        return Work(key, name, None)
    last, folder = same[-1], config.registry.run_folder(same[-1])
    summary = RunSummary.load_if_present(folder.summary)
    if storage.stat(folder.record) and not (summary and (summary.status == "completed" or summary.promotion)):
        return Work(key, last.run_name, None)  # it was cut off just after the decision; only its report is left to do
    again = config.retraining.force_retraining or _is_outdated(config, last, records)
    return Work(key, f"{name}-{len(same) + 1}", None if again else last)


def _is_outdated(config: RunConfig, last: Candidate, records: Records) -> bool:
    if last.decision in ("rejected", "undecided") and records.has_withdrawn_parent(last):
        return True  # what a withdrawn model's child scored says nothing about this data
    if not last.effort:
        return False
    if last.decision == "rejected":  # some of its new shards may have been spared, or released since
        return bool(records.champion and last.effort.new_documents and last.blamed_shards)
    return last.decision == "promoted" and last.effort.trained_on == "new" and config.retraining.retrain_on == "all"


def settings_key(config: RunConfig) -> str:
    return fingerprint(config.settings_with(Role.TRAINED_MODEL))


def had_settings(candidate: Candidate, config: RunConfig) -> bool:
    if candidate.settings_key:
        return candidate.settings_key == settings_key(config)
    then, now = added_settings() | candidate.lineage.settings, config.flat()
    return all(then[key] == now[key] for key in setting_names(Role.TRAINED_MODEL) if key not in _FOLLOW_THE_CHAMPION)


def departs_from(champion: Candidate, config: RunConfig) -> bool:
    """Whether tonight has settings that could explain a loss. Going back to the usual kind of night explains none."""
    then, now, usual = added_settings() | champion.lineage.settings, config.flat(), RetrainingOptions()
    harmless: dict[str, list[object]] = {
        "from_scratch": [False],
        "replay_fraction": [usual.replay_fraction],
        "retrain_on": [None, "new"],
    }
    is_unusual = any(now[key] not in (then[key], *values) for key, values in harmless.items())
    return is_unusual or not had_settings(champion, config)


def has_untried_settings(config: RunConfig, champion: Candidate) -> bool:
    """Whether neither the champion nor any candidate after it had them."""
    return not any(had_settings(each, config) for each in config.registry.read().since(champion))
