"""The Llama architecture."""

import math
from typing import Any

from headrace.errors import SettingsError
from tpu_jobs.model.architecture import Architecture, RopeScaling
from tpu_jobs.model.families.family import Family, WeightSpec


def _weights(shape: Architecture) -> dict[str, WeightSpec]:
    """Checkpoints depend on the names and sizes, and a seed's starting values on the order."""
    layers, width, hidden = shape.base_num_decoder_layers, shape.base_emb_dim, shape.base_mlp_dim
    queries, keys = shape.base_num_query_heads * shape.head_dim, shape.base_num_kv_heads * shape.head_dim

    def from_stream(name: str, size: int) -> WeightSpec:
        sizes = layers, width, size
        return WeightSpec(f"model.layers.{{}}.{name}", sizes, (None, "fsdp", "tensor"), 1 / math.sqrt(width))

    def to_stream(name: str, size: int) -> WeightSpec:
        deviation = 1 / math.sqrt(size * 2 * layers)  # the residual stream keeps its size whatever the depth
        return WeightSpec(f"model.layers.{{}}.{name}", (layers, size, width), (None, "tensor", "fsdp"), deviation)

    # Small logits, so that the loss starts near ln(vocabulary). An output layer that is smaller still learns slowly.
    spread = 0.25 / math.sqrt(width) if shape.logits_via_embedding else 1
    weights = {
        "embedding": WeightSpec("model.embed_tokens", (shape.vocab_size, width), ("tensor", "fsdp"), spread, False),
        "attention_norm": WeightSpec("model.layers.{}.input_layernorm", (layers, width)),
        "query": from_stream("self_attn.q_proj", queries),
        "key": from_stream("self_attn.k_proj", keys),
        "value": from_stream("self_attn.v_proj", keys),
        "out": to_stream("self_attn.o_proj", queries),
        "mlp_norm": WeightSpec("model.layers.{}.post_attention_layernorm", (layers, width)),
        "gate": from_stream("mlp.gate_proj", hidden),
        "up": from_stream("mlp.up_proj", hidden),
        "down": to_stream("mlp.down_proj", hidden),
        "final_norm": WeightSpec("model.norm", (width,)),
    }
    if not shape.logits_via_embedding:
        sizes = width, shape.vocab_size
        weights["unembedding"] = WeightSpec("lm_head", sizes, ("fsdp", "tensor"), 0.5 / math.sqrt(width))
    return weights


def _rope(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return rope.get("rope_type") or rope.get("type") or "default", rope


def _unsupported(config: dict[str, Any]) -> dict[str, object]:
    rope_type, _ = _rope(config)
    return {
        "a sliding window": config.get("sliding_window"),
        "biases": config.get("attention_bias") or config.get("mlp_bias"),
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
        f"RoPE of type {rope_type}": rope_type not in ("default", "llama3"),
        "quantized weights": config.get("quantization_config"),
    }


def _from_config(config: dict[str, Any]) -> Architecture:
    (rope_type, rope), heads = _rope(config), config["num_attention_heads"]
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


def _to_config(shape: Architecture, length: int) -> dict[str, Any]:
    if shape.base_emb_dim % shape.base_num_query_heads:
        raise SettingsError("transformers loads a Llama model only if base_num_query_heads divides base_emb_dim.")
    scaling = shape.rope_scaling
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
        "max_position_embeddings": max(length, 2 * scaling.original_max_position_embeddings if scaling else 0),
        "rms_norm_eps": shape.normalization_layer_epsilon,
        # The older spelling, which transformers 4 and 5 both read.
        "rope_theta": shape.rope_max_timescale,
        "rope_scaling": {"rope_type": "llama3", **scaling.model_dump()} if scaling else None,
        "tie_word_embeddings": shape.logits_via_embedding,
    }


LLAMA = Family(("llama", "mistral"), _weights, _unsupported, _from_config, _to_config)
