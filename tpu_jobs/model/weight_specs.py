"""The weights that an architecture has: their sizes, places on the mesh, and names in Hugging Face's files.

Imports no JAX.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tpu_jobs.model.architecture import Architecture

_LAYER = "model.layers.{}"


class WeightSpec(NamedTuple):
    """A matrix is [in, out], and the weights of all layers are stacked on a first axis."""

    huggingface_name: str  # with {} for the layer
    sizes: tuple[int, ...]
    mesh_axes: tuple[str | None, ...] = ()
    deviation: float | None = None  # of a matrix's starting values
    transposed: bool = True  # in Hugging Face's files
    start: float = 0.0  # of a vector's values

    @property
    def is_stacked(self) -> bool:
        return "{}" in self.huggingface_name

    @property
    def is_matrix(self) -> bool:
        return len(self.sizes) - self.is_stacked == 2

    @property
    def huggingface_tensors(self) -> list[str]:
        return [self.huggingface_name.format(layer) for layer in range(self.sizes[0] if self.is_stacked else 1)]


def base_specs(shape: Architecture) -> dict[str, WeightSpec]:
    """Checkpoints depend on the names and sizes, and a seed's starting values on the order."""
    layers, width, hidden = shape.base_num_decoder_layers, shape.base_emb_dim, shape.base_mlp_dim
    queries, keys = shape.base_num_query_heads * shape.head_dim, shape.base_num_kv_heads * shape.head_dim

    def from_stream(name: str, size: int) -> WeightSpec:
        sizes = layers, width, size
        return WeightSpec(f"{_LAYER}.{name}.weight", sizes, (None, "fsdp", "tensor"), 1 / math.sqrt(width))

    def to_stream(name: str, size: int) -> WeightSpec:
        deviation = 1 / math.sqrt(size * 2 * layers)  # the residual stream keeps its size whatever the depth
        return WeightSpec(f"{_LAYER}.{name}.weight", (layers, size, width), (None, "tensor", "fsdp"), deviation)

    def norm(name: str, size: int = width) -> WeightSpec:
        return WeightSpec(f"{_LAYER}.{name}.weight", (layers, size), start=1 - shape.norm_offset)

    # Small logits, so that the loss starts near ln(vocabulary). An output layer that is smaller still learns slowly.
    spread = 0.25 / math.sqrt(width) if shape.logits_via_embedding else 1
    table = shape.vocab_size, width
    weights = {
        "embedding": WeightSpec("model.embed_tokens.weight", table, ("tensor", "fsdp"), spread, transposed=False),
        "attention_norm": norm("input_layernorm"),
        "query": from_stream("self_attn.q_proj", queries),
        "key": from_stream("self_attn.k_proj", keys),
        "value": from_stream("self_attn.v_proj", keys),
        "out": to_stream("self_attn.o_proj", queries),
        "mlp_norm": norm("pre_feedforward_layernorm" if shape.output_norms else "post_attention_layernorm"),
        "gate": from_stream("mlp.gate_proj", hidden),
        "up": from_stream("mlp.up_proj", hidden),
        "down": to_stream("mlp.down_proj", hidden),
        "final_norm": WeightSpec("model.norm.weight", (width,), start=1 - shape.norm_offset),
    }
    if not shape.logits_via_embedding:
        weights["unembedding"] = WeightSpec("lm_head.weight", table[::-1], ("fsdp", "tensor"), 0.5 / math.sqrt(width))
    for name in shape.biases:
        theirs, outputs = weights[name].huggingface_name.removesuffix("weight"), weights[name].sizes[-1]
        weights[f"{name}_bias"] = WeightSpec(f"{theirs}bias", (layers, outputs))
    if shape.query_key_norms:
        weights["query_norm"] = norm("self_attn.q_norm", shape.head_dim)
        weights["key_norm"] = norm("self_attn.k_norm", shape.head_dim)
    if shape.output_norms:
        weights["attention_output_norm"] = norm("post_attention_layernorm")
        weights["mlp_output_norm"] = norm("post_feedforward_layernorm")
    return weights


def adapter_of(name: str) -> tuple[str, str]:
    """The names of LoRA's A and B for a matrix, which then acts as `matrix + scale * A @ B`."""
    return f"{name}_lora_a", f"{name}_lora_b"


def adapter_specs(shape: Architecture) -> dict[str, WeightSpec]:
    """They start as in PEFT. B is zero, so the model is at first its base."""
    specs = {}
    for name, matrix in base_specs(shape).items():
        if shape.lora_rank and matrix.is_stacked and matrix.is_matrix:
            (layers, inputs, outputs), (_, of_inputs, of_outputs) = matrix.sizes, matrix.mesh_axes
            module, (a, b) = matrix.huggingface_name.removesuffix(".weight"), adapter_of(name)
            sizes, deviation = (layers, inputs, shape.lora_rank), 1 / math.sqrt(3 * inputs)
            specs[a] = WeightSpec(f"{module}.lora_A.weight", sizes, (None, of_inputs, None), deviation)
            sizes = layers, shape.lora_rank, outputs
            specs[b] = WeightSpec(f"{module}.lora_B.weight", sizes, (None, None, of_outputs))
    return specs


def weight_specs(shape: Architecture) -> dict[str, WeightSpec]:
    return base_specs(shape) | adapter_specs(shape)


def huggingface_sizes(specs: dict[str, WeightSpec]) -> dict[str, tuple[int, ...]]:
    """Of each tensor in their files."""
    sizes = ((spec, spec.sizes[spec.is_stacked :]) for spec in specs.values())
    return {name: own[::-1] if spec.transposed else own for spec, own in sizes for name in spec.huggingface_tensors}


def _count(specs: Iterable[WeightSpec]) -> int:
    return sum(math.prod(spec.sizes) for spec in specs)


def weight_count(shape: Architecture) -> int:
    """Without any adapters."""
    return _count(base_specs(shape).values())


def trained_count(shape: Architecture) -> int:
    return _count(adapter_specs(shape).values()) or weight_count(shape)


def training_flops(shape: Architecture, length: int) -> int:
    """For one position of a row, forward and backward, with causal attention counted as half."""
    layers = _count(spec for spec in base_specs(shape).values() if spec.is_stacked and spec.is_matrix)
    window, sliding = min(shape.sliding_window or length, length), len(shape.sliding_layers)
    spans = (shape.base_num_decoder_layers - sliding) * length + sliding * (2 * window - window * window // length)
    of_base = (4 if shape.lora_rank else 6) * (layers + shape.vocab_size * shape.base_emb_dim)
    return of_base + 6 * (_count(adapter_specs(shape).values()) + shape.base_num_query_heads * shape.head_dim * spans)
