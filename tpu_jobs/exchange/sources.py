"""Tells what `load_parameters_path` or RUN_DIR points to, and reads its architecture. Imports no JAX."""

import json
import re
from typing import Any, NamedTuple

from headrace import model_files, storage
from headrace.errors import SettingsError, listed
from headrace.stores.run_folder import RunFolder
from tpu_jobs.model.architecture import Architecture, RopeScaling
from tpu_jobs.records.run_record import RunRecord


class SavedRun(NamedTuple):
    folder: RunFolder
    step: int
    record: RunRecord


def _split_checkpoint(path: str) -> tuple[RunFolder, int | None]:
    # MaxText's users write `<run>/checkpoints/<step>/items`.
    match = re.fullmatch(r"(.*)/checkpoints(?:/(\d+)(?:/(?:items|weights))?)?", path)
    return (RunFolder(match[1]), int(match[2]) if match[2] else None) if match else (RunFolder(path), None)


def is_run(path: str) -> bool:
    return not model_files.on_hub(path) and storage.stat(_split_checkpoint(path)[0].record) is not None


def open_run(path: str) -> SavedRun:
    """The run's last checkpoint, or the one that `path` names."""
    folder, step = _split_checkpoint(storage.absolute(path))
    record = RunRecord.load_if_present(folder.record)
    if not record:
        raise SettingsError(f"{folder.path} is not the folder of a run that has trained: it has no run.json.")
    steps = folder.checkpoint_steps()
    if not steps:
        why = (
            "it ran with enable_checkpointing=false"
            if not record.settings["enable_checkpointing"]
            else "none was saved yet"
        )
        raise SettingsError(f"{folder.path} has no checkpoint: {why}.")
    if step is not None and step not in steps:
        raise SettingsError(f"{folder.path} has no checkpoint {step}. It has: {listed([*map(str, steps)])}.")
    return SavedRun(folder, step or steps[-1], record)


def _from_huggingface(config: dict[str, Any], location: str) -> Architecture:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    unsupported = {
        f"model_type {config.get('model_type')}": config.get("model_type") not in ("llama", "mistral"),
        "a sliding window": config.get("sliding_window"),
        "biases": config.get("attention_bias") or config.get("mlp_bias"),
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
        f"RoPE of type {rope_type}": rope_type not in ("default", "llama3"),
        "quantized weights": config.get("quantization_config"),
    }
    if found := next((what for what, present in unsupported.items() if present), None):
        raise SettingsError(f"{location} has {found}. Headrace loads only the plain Llama architecture.")
    heads = config["num_attention_heads"]
    return Architecture(
        vocab_size=config["vocab_size"],
        base_emb_dim=config["hidden_size"],
        base_num_decoder_layers=config["num_hidden_layers"],
        base_num_query_heads=heads,
        base_num_kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        base_mlp_dim=config["intermediate_size"],
        logits_via_embedding=config.get("tie_word_embeddings", False),
        rope_max_timescale=rope.get("rope_theta") or config.get("rope_theta", 10_000),
        normalization_layer_epsilon=config.get("rms_norm_eps", 1e-6),
        rope_scaling=RopeScaling.model_validate(rope) if rope_type == "llama3" else None,
    )


def read_architecture(location: str) -> Architecture:
    if is_run(location):
        return open_run(location).record.architecture
    content = model_files.read(location, "config.json")
    if content is None:
        raise SettingsError(
            f"load_parameters_path {location} is neither a Headrace run (run.json) nor a Hugging Face model "
            "(config.json)."
        )
    try:
        return _from_huggingface(json.loads(content), location)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SettingsError(f"{location}/config.json does not describe a Llama model: {error!r}.") from error


def tokenizer_of(location: str) -> str:
    """Where the model's own tokenizer is; nothing for a run that trained on bare token ids."""
    if not is_run(location):
        return location
    run = open_run(location)
    return run.folder.tokenizer if run.record.tokenizer_fingerprint else ""
