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
    overruled: list[str]  # settings that the promoted model does not follow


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


def _describe(start: Start) -> Description:
    parent, documents = start.config.model.load_parameters_path, start.gate.documents if start.gate else 0
    warnings = []
    if not start.gate:
        warnings.append("There is no held-out text to score the model on, so it will not be promoted.")
    if start.overruled:
        kept = listed(start.overruled)
        warnings.append(f"The promoted model keeps its own {kept}. To change it, set from_scratch=true.")
    headline = f"from {parent or 'new weights'}, with a gate set of {counted(documents, 'document')}"
    return Description(headline, {"parent": parent, "gate_documents": documents}, warnings=warnings)


@stage("start", _describe)
def choose_start(config: RunConfig, manifest: Manifest) -> Start:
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
    if not choices.gate or not manifest.train.columns.are_one_text:
        return Start(config, manifest, None, None, overruled)
    split = choices.gate.split(registry.folder)
    return Start(config, withholding(manifest, split), choices.gate, split, overruled)
