"""The model families, by the name in an `Architecture`. Imports no JAX."""

import math

from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.families.family import Family, WeightSpec
from tpu_jobs.model.families.llama import LLAMA

FAMILIES: dict[str, Family] = {"llama": LLAMA}


def weight_specs(shape: Architecture) -> dict[str, WeightSpec]:
    return FAMILIES[shape.family].weights(shape)


def weight_count(shape: Architecture) -> int:
    return sum(math.prod(spec.sizes) for spec in weight_specs(shape).values())


def training_flops(shape: Architecture, length: int) -> int:
    """For one position of a row, forward and backward, with causal attention counted as half."""
    layers = sum(math.prod(spec.sizes) for spec in weight_specs(shape).values() if spec.is_stacked and not spec.is_norm)
    attention = shape.base_num_decoder_layers * shape.base_num_query_heads * shape.head_dim * length
    return 6 * (layers + shape.vocab_size * shape.base_emb_dim + attention)
