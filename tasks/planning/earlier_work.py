"""Whether retraining has anything to do."""

from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import SettingsError
from headrace.growth import fingerprint
from headrace.roles import Role
from headrace.stores.registry import Candidate
from tasks.reports.summary import RunSummary


def require_retrainable(config: RunConfig) -> None:
    if not config.training.enable_checkpointing:
        raise SettingsError("Retraining needs enable_checkpointing=true: there would be no model to promote.")
    if config.pipeline.dataset_type == "tfds":
        raise SettingsError("Retraining needs dataset_type=grain: tf.data cannot leave the gate set out.")
    if not config.retraining.from_scratch and (champion := config.registry.read().champion):
        config.registry.checkpoint(champion)


class Work(NamedTuple):
    key: str
    run_name: str
    finished: Candidate | None


def look_up_work(config: RunConfig, data_fingerprint: str) -> Work:
    settings = config.settings_with(Role.TRAINED_MODEL)
    key, records = fingerprint(data_fingerprint, settings, config.retraining.from_scratch), config.registry.read()
    same = [each for each in records.candidates if key in each.work]
    name = f"{config.output.model_name}-{key[:12]}"
    if not same:
        return Work(key, name, None)
    last, folder = same[-1], config.registry.run_folder(same[-1])
    summary = RunSummary.load_if_present(folder.summary)
    if storage.stat(folder.record) and not (summary and summary.status == "completed"):
        return Work(key, last.run_name, None)  # it was cut off just after the decision; only its report is left to do
    # What a withdrawn model's child scored says nothing about this data.
    outdated = last.decision in ("rejected", "undecided") and records.has_withdrawn_parent(last)
    return Work(key, f"{name}-{len(same) + 1}", None if outdated or config.retraining.force_retraining else last)
