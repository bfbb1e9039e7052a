"""Gemma 3's text model: norms around each block, a scaled embedding, and five sliding layers to each full one."""

import math
from typing import Any

from tpu_jobs.model.families import family
from tpu_jobs.model.families.family import Config, Family

_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
}


def _ropes(config: Config) -> dict[str, Any]:
    by_kind = config.get("rope_parameters") or {}
    local = family.rope(config | {"rope_theta": config["rope_local_base_freq"]}, by_kind.get("sliding_attention") or {})
    if local["rope_scaling"] or by_kind.keys() - {"full_attention", "sliding_attention"}:
        raise family.UnsupportedKeyError("rope_parameters", by_kind)
    full = family.rope(config, (by_kind.get("full_attention") or {}) | (config.get("rope_scaling") or {}))
    return full | {"sliding_rope_timescale": local["rope_max_timescale"]}


def _features(config: Config) -> dict[str, Any]:
    sliding_layers = [at for at in range(config["num_hidden_layers"]) if (at + 1) % config["sliding_window_pattern"]]
    own = {
        "biases": family.attention_biases(config),
        "query_key_norms": True,
        "output_norms": True,
        "norm_offset": 1.0,
        "embedding_scale": math.sqrt(config["hidden_size"]),
        "query_scale": config["query_pre_attn_scalar"] ** -0.5,
    }
    return own | _ropes(config) | family.sliding(config, config["sliding_window"], sliding_layers)


FAMILY = Family("gemma3_text", _DEFAULTS, _features, {"use_bidirectional_attention": False}, "hidden_activation")
