"""Llama 1 to 3, and the many models that share its architecture."""

from typing import Any

from tpu_jobs.model.families import family
from tpu_jobs.model.families.family import Config, Family


def _features(config: Config) -> dict[str, Any]:
    biases = family.attention_biases(config) + (family.MLP_MATRICES if config.get("mlp_bias") else ())
    return family.one_rope(config) | {"biases": biases}


FAMILY = Family("llama", {"max_position_embeddings": 2048}, _features, {"sliding_window": None})
