"""Stage: fix what a retraining run starts from, and what it is judged on."""

from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.datasets.gate import Gate, withholding
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import counted, listed
from headrace.schema import Stored
from headrace.tokenizers.loading import load_tokenizer
from tasks.reports.description import Description
from tasks.runners.stage import current_runner, stage
from tpu_jobs.exchange.sources import open_run
from tpu_jobs.records.history import last_job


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


def _overruled(config: RunConfig, parent: str) -> list[str]:
    record, settings = open_run(parent).record, config.flat()
    shape = record.architecture.model_dump()
    changed = [key for key, value in shape.items() if settings.get(key) not in (None, value, record.settings.get(key))]
    given = config.tokenizer.tokenizer_path
    if given and storage.stat(given) and load_tokenizer(given).fingerprint != record.tokenizer_fingerprint:
        changed.append("tokenizer_path")
    return changed


def _without_gate(config: RunConfig, manifest: Manifest, gate: Split) -> Manifest:
    if "c4" not in config.curation.quality_filters:
        return withholding(manifest, gate)
    from headrace.curation.measuring import as_c4_leaves_them

    return withholding(manifest, gate, as_c4_leaves_them)


def _describe(start: Start, overruled: list[str]) -> Description:
    parent, documents = start.config.model.load_parameters_path, start.gate.documents if start.gate else 0
    warnings = []
    if not start.gate:
        warnings.append("There is no held-out text to score the model on, so it will not be promoted.")
    if overruled:
        warnings.append(f"The promoted model keeps its own {listed(overruled)}. To change it, set from_scratch=true.")
    headline = f"from {parent or 'new weights'}, with a gate set of {counted(documents, 'document')}"
    return Description(headline, {"parent": parent, "gate_documents": documents}, warnings=warnings)


@stage("start")
def choose_start(config: RunConfig, manifest: Manifest) -> tuple[Start, Description]:
    registry, options = config.registry, config.retraining
    if not (choices := _earlier_choices(config)):
        records = registry.read()
        choices = _Choices(
            parent=registry.checkpoint(records.champion) if records.champion and not options.from_scratch else "",
            gate=records.gate or Gate.draw(manifest, options.gate_documents, registry.folder),
        )
        choices.save(config.run_folder.retraining)
    overruled = _overruled(config, choices.parent) if choices.parent else []
    if choices.parent:
        its_tokenizer = {"tokenizer_path": "", "tokenizer_type": None, "vocab_size": None}
        config = current_runner().config = config.replace(load_parameters_path=choices.parent, **its_tokenizer)
    start = Start(config, manifest, None, None)
    if choices.gate and manifest.train.columns.are_one_text:
        split = choices.gate.split(registry.folder)
        start = Start(config, _without_gate(config, manifest, split), choices.gate, split)
    return start, _describe(start, overruled)
