"""Our weights under Hugging Face's names. Its matrices are [out, in]; ours are [in, out], stacked by layer."""

_NAMES = {
    "embedding": "model.embed_tokens",
    "attention_norm": "model.layers.{}.input_layernorm",
    "query": "model.layers.{}.self_attn.q_proj",
    "key": "model.layers.{}.self_attn.k_proj",
    "value": "model.layers.{}.self_attn.v_proj",
    "out": "model.layers.{}.self_attn.o_proj",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    "gate": "model.layers.{}.mlp.gate_proj",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "unembedding": "lm_head",
}


def is_stacked(name: str) -> bool:
    return "{}" in _NAMES[name]


def is_transposed(name: str) -> bool:
    return name != "embedding"


def huggingface_names(name: str, layers: int) -> list[str]:
    return [f"{_NAMES[name].format(layer)}.weight" for layer in range(layers if is_stacked(name) else 1)]
