"""Writes a run's model as a folder that transformers loads."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from headrace import storage
from headrace.errors import SettingsError
from tpu_jobs.exchange.tokenizer_export import tokenizer_files
from tpu_jobs.exchange.trained_model import TrainedModel
from tpu_jobs.model.families import FAMILIES, weight_specs


def _tensors(model: TrainedModel) -> dict[str, Any]:
    tensors = {}
    for name, spec in weight_specs(model.shape).items():
        whole = np.asarray(model.weights[name])
        for theirs, part in zip(spec.huggingface_tensors, whole if spec.is_stacked else [whole], strict=True):
            tensors[theirs] = np.ascontiguousarray(part.T if spec.transposed else part)
    return tensors


def export(run_dir: str, target: str) -> list[str]:
    """Returns the names written. `config.json` comes last, so an unfinished folder does not load."""
    target = storage.absolute(target)
    if storage.stat(f"{target}/config.json"):
        raise SettingsError(f"{target} already holds a model. Remove it, or export to another folder.")
    model = TrainedModel(run_dir)
    bos, eos = (model.tokenizer.bos_id, model.tokenizer.eos_id) if model.tokenizer else (None, None)
    config = FAMILIES[model.shape.family].to_config(model.shape, model.settings["max_target_length"])
    config |= {"bos_token_id": bos, "eos_token_id": eos, "torch_dtype": "float32"}
    files = tokenizer_files(model.tokenizer, model.settings["add_bos"]) if model.tokenizer else {}
    generation: dict[str, Any] = {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": eos}
    if model.tokenizer and model.tokenizer.vocab_size < model.shape.vocab_size:
        generation["suppress_tokens"] = list(range(model.tokenizer.vocab_size, model.shape.vocab_size))
    files |= {"generation_config.json": json.dumps(generation, indent=2), "config.json": json.dumps(config, indent=2)}
    with storage.writing(f"{target}/model.safetensors") as scratch:
        safetensors.numpy.save_file(_tensors(model), scratch, metadata={"format": "pt"})
    for name, content in files.items():
        storage.write(f"{target}/{name}", content.encode())
    return ["model.safetensors", *files]
