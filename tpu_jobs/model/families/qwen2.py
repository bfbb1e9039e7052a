"""Qwen2 and Qwen2.5: biases on queries, keys and values, and perhaps a sliding window in the upper layers."""

from typing import Any

from tpu_jobs.model.families import family
from tpu_jobs.model.families.family import Config, Family

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def positions(config: Config) -> dict[str, Any]:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    upper_layers = [*range(config["max_window_layers"], config["num_hidden_layers"])]
    return family.one_rope(config) | family.sliding(config, window, upper_layers)


def _features(config: Config) -> dict[str, Any]:
    return positions(config) | {"biases": ("query", "key", "value")}


FAMILY = Family("qwen2", DEFAULTS, _features, {"use_mrope": False, "dual_chunk_attention_config": None})
