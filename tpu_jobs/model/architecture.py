"""Everything that decides what a set of weights means."""

from typing import Self

from configs.groups import ModelOptions
from headrace.schema import Frozen


class RopeScaling(Frozen):
    """Llama 3's stretching of the slow frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class Architecture(Frozen):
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

    @property
    def _layer_weights(self) -> int:
        attention = 2 * self.head_dim * (self.base_num_query_heads + self.base_num_kv_heads)
        return self.base_num_decoder_layers * self.base_emb_dim * (attention + 3 * self.base_mlp_dim)

    @property
    def weight_count(self) -> int:
        embeddings = self.vocab_size * (1 if self.logits_via_embedding else 2)
        return self._layer_weights + self.base_emb_dim * (embeddings + 2 * self.base_num_decoder_layers + 1)

    def training_flops(self, length: int) -> int:
        """For one position of a row, forward and backward, with causal attention counted as half."""
        attention = self.base_num_decoder_layers * self.base_num_query_heads * self.head_dim * length
        return 6 * (self._layer_weights + self.vocab_size * self.base_emb_dim + attention)
