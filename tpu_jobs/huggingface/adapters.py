"""LoRA adapters in PEFT's format: its config both ways, and its tensors. Imports no JAX."""

import json
import math
from typing import Any, NamedTuple

from headrace import model_files
from headrace.errors import SettingsError, listed
from tpu_jobs.huggingface.weight_files import MALFORMED, Tensor, tensors_in
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.weight_specs import adapter_specs, huggingface_sizes

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."

# These are read, or show in which tensors there are, or do not change what the adapter computes.
_UNDERSTOOD = {
    *("base_model_name_or_path", "r", "lora_alpha", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("auto_mapping", "inference_mode", "lora_dropout", "peft_version", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "unsloth_version"),
}
# Any other key must be off. Some ways to start an adapter, such as PiSSA, change its base.
_ACCEPTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "revision": ("main",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class Adapter(NamedTuple):
    location: str
    base: str
    rank: int
    alpha: float


def _adapter(config: dict[str, Any], location: str) -> Adapter:
    for key, value in config.items():
        if value and key not in _UNDERSTOOD and value not in _ACCEPTED.get(key, ()):
            raise SettingsError(
                f"{location}/{ADAPTER_CONFIG} has {key}={value!r:.100}, which Headrace does not implement. "
                "Merge the adapter with PEFT, and load the result."
            )
    rank, alpha, base = config["r"], config["lora_alpha"], config.get("base_model_name_or_path")
    if type(rank) is not int or not 0 < rank <= 1024 or not 0 < alpha < math.inf:
        raise ValueError(f"r={rank!r:.20} and lora_alpha={alpha!r:.20}")
    if not base:
        raise SettingsError(f"{location}/{ADAPTER_CONFIG} names no base. Set its base_model_name_or_path.")
    alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
    return Adapter(location, model_files.locate(base), rank, float(alpha))


def adapter_at(location: str) -> Adapter | None:
    """None if it is a whole model, or nothing."""
    has_a_model = model_files.read(location, "config.json") is not None
    if has_a_model and model_files.on_hub(location):  # so that a cached model needs no hub
        return None
    if (content := model_files.read(location, ADAPTER_CONFIG)) is None:
        return None
    if has_a_model:
        raise SettingsError(f"{location} has both a config.json and an {ADAPTER_CONFIG}. Keep the one that is meant.")
    try:
        return _adapter(json.loads(content), location)
    except MALFORMED as error:
        raise SettingsError(f"{location}/{ADAPTER_CONFIG} does not describe an adapter: {error!r}.") from error


def adapter_tensors(location: str, shape: Architecture) -> dict[str, Tensor]:
    """By their names without PEFT's prefix. A matrix that was not adapted has none."""
    if not (file := model_files.find(location, ADAPTER_FILE)):
        raise SettingsError(f"{location} has no {ADAPTER_FILE}. Headrace reads weights in safetensors format only.")
    tensors = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in tensors_in(file).items()}
    wanted = huggingface_sizes(adapter_specs(shape))
    if others := sorted(tensors.keys() - wanted.keys()):
        raise SettingsError(
            f"{file.path} holds {listed(others, 3)}. Headrace implements adapters only on its base's layers' matrices."
        )
    for name, tensor in tensors.items():
        if tensor.shape != wanted[name]:
            raise SettingsError(f"In {file.path}, {name} does not fit the base and the rank that its config names.")
        if missing := {name.replace("lora_A", "lora_B"), name.replace("lora_B", "lora_A")} - tensors.keys():
            raise SettingsError(f"{file.path} lacks the tensor {missing.pop()}.")
    if not tensors:
        raise SettingsError(f"{file.path} holds no tensor.")
    return tensors


def adapter_config(shape: Architecture, base: str) -> dict[str, Any]:
    modules = {spec.huggingface_name.split(".")[-3] for spec in adapter_specs(shape).values()}
    alpha = shape.lora_alpha or 0.0
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": shape.lora_rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": sorted(modules),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
