"""Mistral: Llama with a sliding window in every layer."""

from typing import Any

from tpu_jobs.model.families import family
from tpu_jobs.model.families.family import Config, Family

_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


def _features(config: Config) -> dict[str, Any]:
    every_layer = [*range(config["num_hidden_layers"])]
    return family.one_rope(config) | family.sliding(config, config["sliding_window"], every_layer)


FAMILY = Family("mistral", _DEFAULTS, _features, {"attention_bias": False, "mlp_bias": False})
