"""A Hugging Face config.json as an architecture, and back. Imports no JAX."""

from headrace.errors import SettingsError, listed
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.families import families
from tpu_jobs.model.families.family import Config, UnsupportedKeyError

_DEFAULTS: Config = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000, "tie_word_embeddings": False}
# In any family, these would change the mathematics unless they have this value.
_NEUTRAL: Config = {
    "quantization_config": None,
    "per_layer_config": None,
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_chunk_size": None,
}
_SIZE, _POSITIVE = (1, 1 << 24), (1e-30, 1e30)
# The least and the most of each number. They are far from real use, and keep a wrong file from using up the machine.
_RANGES: dict[str, tuple[float, float]] = {
    "num_hidden_layers": (1, 4096),
    "max_window_layers": (0, 4096),
    "sliding_window": (0, 1 << 31),
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "head_dim", "sliding_window_pattern"), _SIZE),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), _SIZE),
    **dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), (1, 1e30)),
    **dict.fromkeys(("rms_norm_eps", "query_pre_attn_scalar", "rope_theta", "rope_local_base_freq"), _POSITIVE),
    **dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor", "attention_factor"), _POSITIVE),
    **dict.fromkeys(("beta_fast", "beta_slow"), _POSITIVE),
}
_NESTED = ("rope_scaling", "rope_parameters", "full_attention", "sliding_attention")


class _ImpossibleKeyError(Exception): ...


def _require_in_range(config: Config) -> None:
    for key, value in config.items():
        if key in _NESTED and isinstance(value, dict):
            _require_in_range(value)
        elif key in _RANGES and value is not None:
            least, most = _RANGES[key]
            if type(value) not in (int, float) or not least <= value <= most:
                raise _ImpossibleKeyError(f"{key}={value!r:.100}, which is not a number from {least:,} to {most:,}")


def _require_possible(shape: Architecture) -> None:
    if shape.base_num_query_heads % shape.base_num_kv_heads:
        raise _ImpossibleKeyError(f"num_key_value_heads={shape.base_num_kv_heads}, which does not divide its heads")
    if shape.head_dim % 2 or not shape.head_dim:
        raise _ImpossibleKeyError(f"head_dim={shape.head_dim}, which RoPE cannot turn in pairs")


def _architecture(config: Config) -> Architecture:
    if not (family := families().get(config.get("model_type", ""))):
        raise UnsupportedKeyError("model_type", config.get("model_type"))
    config = _DEFAULTS | family.defaults | config
    _require_in_range(config)
    for key, neutral in (_NEUTRAL | family.neutral).items():
        if config.get(key) not in (None, neutral):
            raise UnsupportedKeyError(key, config[key])
    if (activation := config[family.activation_key]) not in ("silu", "gelu_pytorch_tanh"):
        raise UnsupportedKeyError(family.activation_key, activation)
    features, heads = family.features(config), config["num_attention_heads"]
    sizes = {
        "vocab_size": config["vocab_size"],
        "base_emb_dim": config["hidden_size"],
        "base_num_decoder_layers": config["num_hidden_layers"],
        "base_num_query_heads": heads,
        "base_num_kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "base_mlp_dim": config["intermediate_size"],
        "logits_via_embedding": config["tie_word_embeddings"],
        "normalization_layer_epsilon": config["rms_norm_eps"],
    }
    shape = Architecture.model_validate(sizes | features | {"family": family.model_type, "activation": activation})
    _require_possible(shape)
    return shape


def architecture_of(config: Config, location: str) -> Architecture:
    try:
        return _architecture(config)
    except _ImpossibleKeyError as error:
        raise SettingsError(f"{location}/config.json has {error}. Correct it, or download the model again.") from error
    except UnsupportedKeyError as error:
        raise SettingsError(
            f"{location}/config.json has {error}, which changes the mathematics and which Headrace does not "
            f"implement. It loads the model types {listed([*families()])}."
        ) from error


def is_same_model(source: Architecture, trained: Architecture) -> bool:
    """The first release called every family Llama, and the weight files have the last word on tying."""
    return source.replace(family=trained.family, logits_via_embedding=trained.logits_via_embedding) == trained


def llama_config(shape: Architecture, length: int, dtype: str) -> Config:
    """For a model that Headrace made. `length` is that of the rows which it was trained on."""
    if shape.family != "llama" or shape.biases or (shape.rope_scaling and shape.rope_scaling.rope_type != "llama3"):
        raise SettingsError("The run has lost its folder `origin`, without which this model cannot be exported.")
    if shape.base_emb_dim % shape.base_num_query_heads:
        raise SettingsError("transformers loads a Llama model only if base_num_query_heads divides base_emb_dim.")
    scaling, of_llama_3 = shape.rope_scaling, {"rope_type", "factor", "low_freq_factor", "high_freq_factor"}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.base_emb_dim,
        "intermediate_size": shape.base_mlp_dim,
        "num_hidden_layers": shape.base_num_decoder_layers,
        "num_attention_heads": shape.base_num_query_heads,
        "num_key_value_heads": shape.base_num_kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": shape.activation,
        "max_position_embeddings": max(length, 2 * scaling.original_max_position_embeddings if scaling else 0),
        "rms_norm_eps": shape.normalization_layer_epsilon,
        # The older spelling, which transformers 4 and 5 both read.
        "rope_theta": shape.rope_max_timescale,
        "rope_scaling": scaling and scaling.model_dump(include={*of_llama_3, "original_max_position_embeddings"}),
        "tie_word_embeddings": shape.logits_via_embedding,
        "torch_dtype": dtype,
    }


def longest_context(config: Config) -> int:
    return int((families()[config["model_type"]].defaults | config)["max_position_embeddings"])


def after_training(config: Config, shape: Architecture, length: int, dtype: str) -> Config:
    """A model's own config, changed only where training has changed the model."""
    read = _DEFAULTS | families()[config["model_type"]].defaults | config
    changes: Config = {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    if read["tie_word_embeddings"] != shape.logits_via_embedding:
        changes["tie_word_embeddings"] = shape.logits_via_embedding
    # Under a scaled RoPE, the context is part of the mathematics.
    if length > read["max_position_embeddings"] and not shape.rope_scaling:
        changes["max_position_embeddings"] = length
    return config | changes
