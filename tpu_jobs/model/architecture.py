"""Everything that decides what a set of weights means."""

from typing import Annotated, Self

from configs.groups import ModelOptions
from headrace.growth import Added
from headrace.schema import Frozen


class RopeScaling(Frozen):
    """Llama 3's stretching of the slow frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class Architecture(Frozen):
    family: Annotated[str, Added("llama")] = "llama"
    vocab_size: int
    base_emb_dim: int
    base_num_decoder_layers: int
    base_num_query_heads: int
    base_num_kv_heads: int
    head_dim: int
    base_mlp_dim: int
    logits_via_embedding: bool
    rope_max_timescale: float
    normalization_layer_epsilon: float
    rope_scaling: RopeScaling | None = None

    @classmethod
    def from_options(cls, options: ModelOptions, vocab_size: int) -> Self:
        shape = options.model_dump(include=set(cls.model_fields))
        heads = options.base_num_kv_heads or options.base_num_query_heads
        return cls.model_validate(shape | {"vocab_size": vocab_size, "base_num_kv_heads": heads})
