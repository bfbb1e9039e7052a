"""Tells what `load_parameters_path` or RUN_DIR points to, and reads its architecture. Imports no JAX."""

import contextlib
import json
import re
from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import model_files, storage
from headrace.errors import SettingsError, TransientError, listed
from headrace.registry import resolved
from headrace.run_folder import RunFolder
from headrace.tokenizers.conversion import starts_texts_with_bos
from headrace.tokenizers.tokenizer import Tokenizer
from tpu_jobs.huggingface.adapters import ADAPTER_CONFIG, Adapter, adapter_at, adapter_tensors
from tpu_jobs.huggingface.model_config import architecture_of
from tpu_jobs.huggingface.weight_files import MALFORMED, checked_tensors, has_head_of_its_own, has_weights_at_hand
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.run_record import RunRecord

CHAT_MARK = "headrace_chat.json"


class SavedRun(NamedTuple):
    folder: RunFolder
    step: int
    record: RunRecord

    @property
    def checkpoint(self) -> str:
        return self.folder.checkpoint(self.step)


def split_checkpoint(path: str) -> tuple[RunFolder, int | None]:
    path = resolved(path)
    # MaxText's users write `<run>/checkpoints/<step>/items`.
    match = re.fullmatch(r"(.*)/checkpoints(?:/(\d+)(?:/(?:items|weights))?)?", path)
    return (RunFolder(match[1]), int(match[2]) if match[2] else None) if match else (RunFolder(path), None)


def open_run(path: str) -> SavedRun:
    """The run's last checkpoint, or the one that `path` names."""
    folder, step = split_checkpoint(storage.absolute(path))
    record = RunRecord.load_if_present(folder.record)
    if not record:
        raise SettingsError(f"{folder.path} is not the folder of a run that has trained: it has no run.json.")
    steps = folder.checkpoint_steps()
    if not steps:
        saves = record.settings["enable_checkpointing"]
        why = "none was saved yet" if saves else "it ran with enable_checkpointing=false"
        raise SettingsError(f"{folder.path} has no checkpoint: {why}.")
    if step is not None and step not in steps:
        raise SettingsError(f"{folder.path} has no checkpoint {step}. It has: {listed([*map(str, steps)])}.")
    return SavedRun(folder, step or steps[-1], record)


def run_at(location: str) -> SavedRun | None:
    """None if it is no run's, and so may be a Hugging Face model."""
    is_run = not model_files.on_hub(location) and storage.stat(split_checkpoint(location)[0].record)
    return open_run(location) if is_run else None


def _adapted_architecture(adapter: Adapter) -> Architecture:
    try:
        base = run.record.architecture if (run := run_at(adapter.base)) else _whole_architecture(adapter.base)
        if base.lora_rank:
            raise SettingsError(f"{adapter.base} has adapters itself.")
    except SettingsError as error:
        fix = f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        raise SettingsError(f"The base of the adapter {adapter.location} cannot be loaded. {error} {fix}") from error
    shape = base.replace(lora_rank=adapter.rank, lora_alpha=adapter.alpha)
    adapter_tensors(adapter.location, shape)  # for its refusals
    return shape


def read_architecture(location: str) -> Architecture:
    if run := run_at(location):
        return run.record.architecture
    adapter = adapter_at(location)
    return _adapted_architecture(adapter) if adapter else _whole_architecture(location)


def _whole_architecture(location: str) -> Architecture:
    content = model_files.read(location, "config.json")
    if content is None:
        raise SettingsError(
            f"{location} is neither a Headrace run (run.json) nor a Hugging Face model (config.json)."
            + model_files.offline_hint(location)
        )
    try:
        shape = architecture_of(json.loads(content), location)
    except MALFORMED as error:
        raise SettingsError(f"{location}/config.json does not describe a model: {error!r}.") from error
    shape = shape.replace(logits_via_embedding=shape.logits_via_embedding and not has_head_of_its_own(location))
    if has_weights_at_hand(location):  # before a slice is rented to find the same
        checked_tensors(location, shape)
    return shape


def is_trained_on_conversations(location: str) -> bool:
    """By Headrace: a run's record knows it, and an export has it in a file."""
    if run := run_at(location):
        return run.record.trained_on_conversations
    with contextlib.suppress(TransientError):  # without the hub, only what was downloaded is there
        return model_files.read(location, CHAT_MARK) is not None
    return False


def prompt_start(tokenizer: Tokenizer, config: RunConfig) -> list[int]:
    """A task's prompts start as a run's documents did. A Hugging Face model's start as its own tokenizer has them."""
    location, wanted = config.model.load_parameters_path, config.pipeline.add_bos and tokenizer.bos_id is not None
    if is_trained_on_conversations(location):  # which had no BOS but the template's
        wanted = wanted and not config.training.apply_chat_template and starts_texts_with_bos(tokenizer)
    elif not run_at(location):
        wanted = wanted and starts_texts_with_bos(tokenizer)
    return [tokenizer.bos_id or 0] if wanted else []


def tokenizer_of(location: str) -> str:
    """Where the model's own tokenizer is; nothing for a run that trained on bare token ids."""
    if run := run_at(location):
        return run.folder.tokenizer if run.record.tokenizer_fingerprint else ""
    adapter = adapter_at(location)
    lacks_its_own = adapter and model_files.read(location, "tokenizer_config.json") is None
    return tokenizer_of(adapter.base) if adapter and lacks_its_own else location
