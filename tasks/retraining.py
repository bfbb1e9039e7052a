"""Whether retraining has anything to do, and the stage that fixes what a run starts from and is judged on."""

from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.datasets.gate import Gate, withholding
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import SettingsError, counted
from headrace.schema import Stored, fingerprint
from headrace.stores.registry import Candidate
from tasks.stage import Description, Stage
from tpu_jobs.launching.history import last_job


def require_retrainable(config: RunConfig) -> None:
    if not config.training.enable_checkpointing:
        raise SettingsError("Retraining needs enable_checkpointing=true: there would be no model to promote.")
    if config.pipeline.dataset_type == "tfds":
        raise SettingsError("Retraining needs dataset_type=grain: tf.data cannot leave the gate set out.")


def work_of(config: RunConfig, data_fingerprint: str) -> str:
    return fingerprint(data_fingerprint, config.deciding_settings(), config.retraining.from_scratch)


def finished_with(config: RunConfig, work: str) -> Candidate | None:
    return next((each for each in config.registry.read().candidates if work in each.work), None)


class _Choices(Stored):
    parent: str
    gate: Gate | None


class Start(NamedTuple):
    config: RunConfig
    manifest: Manifest  # without the gate's documents
    gate: Gate | None
    gate_split: Split | None


def _earlier_choices(config: RunConfig) -> _Choices | None:
    """An interrupted run goes on as it began, whatever has been promoted since."""
    folder = config.run_folder
    job = last_job(folder)
    begun = folder.checkpoint_steps() or (job and not storage.stat(job.outcome))
    return _Choices.load_if_present(folder.retraining) if begun else None


def choose_start(config: RunConfig, manifest: Manifest) -> Start:
    registry, options = config.registry, config.retraining
    if not (choices := _earlier_choices(config)):
        records = registry.read()
        choices = _Choices(
            parent=registry.checkpoint(records.champion) if records.champion and not options.from_scratch else "",
            gate=records.gate or Gate.draw(manifest, options.gate_documents, registry.folder),
        )
        choices.save(config.run_folder.retraining)
    if choices.parent:
        config = config.replace(
            load_parameters_path=choices.parent, tokenizer_path="", tokenizer_type=None, vocab_size=None
        )
    if not choices.gate or not manifest.train.columns.are_one_text:
        return Start(config, manifest, None, None)
    split = choices.gate.split(registry.folder)
    return Start(config, withholding(manifest, split), choices.gate, split)


def describe(start: Start) -> Description:
    parent, documents = start.config.model.load_parameters_path, start.gate.documents if start.gate else 0
    return Description(
        f"from {parent or 'new weights'}, with a gate set of {counted(documents, 'document')}",
        {"parent": parent, "gate_documents": documents},
        warnings=["There is no held-out text to score the model on, so it will not be promoted."] * (not start.gate),
    )


START = Stage("start", choose_start, describe)
