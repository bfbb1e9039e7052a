"""Writes a run's model as a folder that transformers loads."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from headrace import storage
from headrace.errors import SettingsError
from tpu_jobs.exchange.tokenizer_export import tokenizer_files
from tpu_jobs.exchange.trained_model import TrainedModel
from tpu_jobs.exchange.weight_names import huggingface_names, is_stacked, is_transposed


def _config(model: TrainedModel) -> dict[str, Any]:
    shape, scaling = model.shape, model.shape.rope_scaling
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.base_emb_dim,
        "intermediate_size": shape.base_mlp_dim,
        "num_hidden_layers": shape.base_num_decoder_layers,
        "num_attention_heads": shape.base_num_query_heads,
        "num_key_value_heads": shape.base_num_kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": max(
            model.settings["max_target_length"], 2 * scaling.original_max_position_embeddings if scaling else 0
        ),
        "rms_norm_eps": shape.normalization_layer_epsilon,
        # The older spelling, which transformers 4 and 5 both read.
        "rope_theta": shape.rope_max_timescale,
        "rope_scaling": {"rope_type": "llama3", **scaling.model_dump()} if scaling else None,
        "tie_word_embeddings": shape.logits_via_embedding,
        "bos_token_id": model.tokenizer.bos_id if model.tokenizer else None,
        "eos_token_id": model.tokenizer.eos_id if model.tokenizer else None,
        "torch_dtype": "float32",
    }


def _tensors(model: TrainedModel) -> dict[str, Any]:
    tensors = {}
    for name, weight in model.weights.items():
        parts = np.asarray(weight) if is_stacked(name) else [np.asarray(weight)]
        for theirs, part in zip(huggingface_names(name, model.shape.base_num_decoder_layers), parts, strict=True):
            tensors[theirs] = np.ascontiguousarray(part.T if is_transposed(name) else part)
    return tensors


def export(run_dir: str, target: str) -> list[str]:
    """Returns the names written. `config.json` comes last, so an unfinished folder does not load."""
    target = storage.absolute(target)
    if storage.stat(f"{target}/config.json"):
        raise SettingsError(f"{target} already holds a model. Remove it, or export to another folder.")
    model = TrainedModel(run_dir)
    config = _config(model)
    if config["hidden_size"] % config["num_attention_heads"]:
        raise SettingsError("transformers loads a Llama model only if base_num_query_heads divides base_emb_dim.")
    files = tokenizer_files(model.tokenizer, model.settings["add_bos"]) if model.tokenizer else {}
    generation = {key: config[key] for key in ("bos_token_id", "eos_token_id")} | {
        "pad_token_id": config["eos_token_id"]
    }
    if model.tokenizer and model.tokenizer.vocab_size < model.shape.vocab_size:
        generation["suppress_tokens"] = list(range(model.tokenizer.vocab_size, model.shape.vocab_size))
    files |= {"generation_config.json": json.dumps(generation, indent=2), "config.json": json.dumps(config, indent=2)}
    with storage.writing(f"{target}/model.safetensors") as scratch:
        safetensors.numpy.save_file(_tensors(model), scratch, metadata={"format": "pt"})
    for name, content in files.items():
        storage.write(f"{target}/{name}", content.encode())
    return ["model.safetensors", *files]
