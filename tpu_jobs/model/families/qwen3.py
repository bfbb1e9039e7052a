"""Qwen3's dense models: Qwen2 with norms on queries and keys in place of the biases."""

from typing import Any

from tpu_jobs.model.families import family, qwen2
from tpu_jobs.model.families.family import Config, Family


def _features(config: Config) -> dict[str, Any]:
    return qwen2.positions(config) | {"biases": family.attention_biases(config), "query_key_norms": True}


FAMILY = Family("qwen3", qwen2.DEFAULTS | {"head_dim": 128}, _features, qwen2.FAMILY.neutral)
