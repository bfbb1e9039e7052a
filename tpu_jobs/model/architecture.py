"""Everything that decides what a set of weights means."""

from typing import Annotated, Literal, Self

from configs.groups import ModelOptions
from headrace.schema import Added, Frozen

ADAPTER_FIELDS = {"lora_rank", "lora_alpha"}


class RopeScaling(Frozen):
    """How RoPE's frequencies are stretched for a longer context. The names are those of transformers."""

    rope_type: Annotated[Literal["linear", "dynamic", "yarn", "llama3"], Added("llama3")] = "llama3"
    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int
    beta_fast: Annotated[float, Added(32.0)] = 32.0
    beta_slow: Annotated[float, Added(1.0)] = 1.0
    truncate: Annotated[bool, Added(True)] = True
    attention_factor: Annotated[float, Added(1.0)] = 1.0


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
    activation: Annotated[Literal["silu", "gelu_pytorch_tanh"], Added("silu")] = "silu"
    biases: Annotated[tuple[str, ...], Added(())] = ()
    """The matrices that have one."""
    query_key_norms: Annotated[bool, Added(False)] = False
    output_norms: Annotated[bool, Added(False)] = False
    """What attention and the MLP give is normed too, before it joins the residual stream."""
    norm_offset: Annotated[float, Added(0.0)] = 0.0
    """Added to each norm's stored scale."""
    embedding_scale: Annotated[float, Added(1.0)] = 1.0
    query_scale: Annotated[float | None, Added(None)] = None
    """None: one over the root of the head's width."""
    sliding_window: Annotated[int | None, Added(None)] = None
    """In the sliding layers, a token sees so many tokens, itself included."""
    sliding_layers: Annotated[tuple[int, ...], Added(())] = ()
    sliding_rope_timescale: Annotated[float | None, Added(None)] = None
    """If the sliding layers have a RoPE of their own, which is never scaled."""
    lora_rank: Annotated[int | None, Added(None)] = None
    """Of the adapter beside each of the layers' matrices, if they have any."""
    lora_alpha: Annotated[float | None, Added(None)] = None

    @property
    def windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        layers = range(self.base_num_decoder_layers)
        return [self.sliding_window if at in self.sliding_layers else None for at in layers]

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_rank and self.lora_alpha else 0.0

    @property
    def without_adapters(self) -> Self:
        return self.replace(lora_rank=None, lora_alpha=None)

    @classmethod
    def from_options(cls, options: ModelOptions, vocab_size: int) -> Self:
        shape = options.model_dump(include=set(cls.model_fields) - ADAPTER_FIELDS)
        heads = options.base_num_kv_heads or options.base_num_query_heads
        return cls.model_validate(shape | {"vocab_size": vocab_size, "base_num_kv_heads": heads})
