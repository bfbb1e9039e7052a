"""Writes a model as one GGUF file, and reads its weights back. Imports no JAX.

llama.cpp has a fixed computation for each architecture, and ignores what a file says beyond it. So what it cannot
compute is refused here, or kept out of reach by a shorter context.
"""

import contextlib
import json
import logging
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import ml_dtypes
import numpy as np
import numpy.typing as npt

from headrace.errors import HeadraceError, SettingsError, how_to_install, listed, option
from headrace.tokenizers.tokenizer import Tokenizer
from tpu_jobs.huggingface.model_config import longest_context
from tpu_jobs.llama_cpp.vocabulary import vocabulary_of
from tpu_jobs.model.architecture import Architecture, RopeScaling
from tpu_jobs.model.weight_specs import weight_specs

log = logging.getLogger(__name__)

Values = npt.NDArray[np.float32]

DTYPES = {"float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
_BLOCK = 32  # so many values of a row share a scale in Q8_0
_GEMMA_PERIOD = 6  # of its layers with full attention
_NAMES = {
    "embedding": "token_embd",
    "unembedding": "output",
    "final_norm": "output_norm",
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "out": "attn_output",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_output_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "mlp_output_norm": "post_ffw_norm",
}
# llama.cpp changes the special tokens of a model whose name holds one of these.
_TELLING_NAME = re.compile("phi-?3|modern-bert", re.IGNORECASE)


class Described(NamedTuple):
    """All of a model but its weights."""

    name: str
    shape: Architecture
    tokenizer: Tokenizer
    files: dict[str, bytes]
    """The small files of its Hugging Face folder."""


class _Computation(NamedTuple):
    """What llama.cpp does for an architecture."""

    name: str
    biases: tuple[str, ...] = ()
    rope_types: tuple[str, ...] = ("linear", "dynamic", "yarn")
    activation: str = "silu"


_LLAMA = _Computation(
    "llama", ("query", "key", "value", "out", "gate", "up", "down"), ("linear", "dynamic", "yarn", "llama3")
)
_QWEN_2 = _Computation("qwen2", ("query", "key", "value"))
_GEMMA = _Computation("gemma3", rope_types=("linear", "dynamic"), activation="gelu_pytorch_tanh")
_BY_FAMILY = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _QWEN_2,
    "qwen3": _Computation("qwen3"),
    "gemma3_text": _GEMMA,
}


class _Tensor(NamedTuple):
    """The file holds (values + offset) * scale."""

    name: str
    sizes: tuple[int, ...]
    paired_heads: int = 0  # their rows are reordered: llama.cpp's Llama turns neighbours, not the halves of a head
    offset: float = 0.0
    scale: float = 1.0

    def stored(self, values: Values) -> Values:
        if values.shape != self.sizes:  # a transposed matrix would fill its place just as well
            raise ValueError(f"{self.name} has the sizes {values.shape}, not {self.sizes}")
        if self.paired_heads:
            values = values.reshape(self.paired_heads, 2, -1, *self.sizes[1:]).swapaxes(1, 2).reshape(self.sizes)
        return values if (self.offset, self.scale) == (0, 1) else (values + self.offset) * self.scale

    def restored(self, values: Values) -> Values:
        if self.paired_heads:
            values = values.reshape(self.paired_heads, -1, 2, *self.sizes[1:]).swapaxes(1, 2).reshape(self.sizes)
        return values if (self.offset, self.scale) == (0, 1) else values / self.scale - self.offset


def _library() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise SettingsError(f"{option('format')} gguf needs the gguf package. {how_to_install('gguf')}") from error
    return gguf


def _refuse(shape: Architecture, feature: str) -> NoReturn:
    raise SettingsError(
        f"llama.cpp cannot compute a {shape.family} model with {feature}. "
        f"Export it with {option('format')} safetensors."
    )


def _computation(shape: Architecture) -> _Computation:
    if not (theirs := _BY_FAMILY.get(shape.family)):
        raise SettingsError(
            f"{option('format')} gguf takes the model types {listed([*_BY_FAMILY])}, and not {shape.family}."
        )
    if shape.activation != theirs.activation:
        _refuse(shape, f"the activation {shape.activation}")
    if others := [name for name in shape.biases if name not in theirs.biases]:
        _refuse(shape, f"biases on {listed(others)}")
    if (rope := shape.rope_scaling) and rope.rope_type not in theirs.rope_types:
        _refuse(shape, f"rope_type={rope.rope_type}")
    if rope and rope.rope_type == "yarn" and (rope.beta_fast, rope.beta_slow, rope.truncate) != (32, 1, True):
        _refuse(shape, "a YaRN whose beta_fast, beta_slow or truncate is not the default")
    if theirs is _QWEN_2 and shape.head_dim * shape.base_num_query_heads != shape.base_emb_dim:
        _refuse(shape, "a head_dim other than its width over its heads")
    usual = tuple(at for at in range(shape.base_num_decoder_layers) if (at + 1) % _GEMMA_PERIOD)
    if theirs is _GEMMA and shape.sliding_layers != usual:
        _refuse(shape, "layer_types other than five sliding layers to each full one")
    return theirs


def _query_correction(shape: Architecture) -> float:
    """llama.cpp goes by Gemma's sizes, and knows the 27B by its layers. The queries' norm makes up for the rest."""
    if not shape.query_scale:
        return 1.0
    is_27b = shape.base_num_decoder_layers == 62
    return shape.query_scale * math.sqrt(shape.base_emb_dim // shape.base_num_query_heads if is_27b else shape.head_dim)


def _tensors(shape: Architecture) -> dict[str, _Tensor]:
    """By Hugging Face's names."""
    heads = {"query": shape.base_num_query_heads, "key": shape.base_num_kv_heads}
    is_llama, tensors = _computation(shape) is _LLAMA, {}
    for ours, spec in weight_specs(shape).items():
        part, sizes = ours.removesuffix("_bias"), spec.sizes[spec.is_stacked :]
        for layer, name in enumerate(spec.huggingface_tensors):
            block = f"blk.{layer}." if spec.is_stacked else ""
            tensors[name] = _Tensor(
                f"{block}{_NAMES[part]}.{'weight' if part == ours else 'bias'}",
                sizes[::-1] if spec.transposed else sizes,
                paired_heads=heads.get(part, 0) if is_llama else 0,
                offset=shape.norm_offset if part.endswith("_norm") else 0.0,
                scale=_query_correction(shape) if part == "query_norm" else 1.0,
            )
    return tensors


def _context(model: Described) -> tuple[int, str]:
    """The most tokens for which llama.cpp computes this model, and what it lacks if the model takes more."""
    shape, rope = model.shape, model.shape.rope_scaling
    longest = longest_context(json.loads(model.files["config.json"]))
    if rope and rope.rope_type == "yarn":  # a config often keeps the length from before it was stretched
        longest = max(longest, int(rope.factor * rope.original_max_position_embeddings))
    limits = [(min(longest, (1 << 31) - 1), "")]
    if rope and rope.rope_type == "dynamic":  # which changes nothing within the original context
        limits = [(rope.original_max_position_embeddings, "dynamic RoPE")]
    if shape.sliding_window and shape.sliding_layers and _computation(shape) is not _GEMMA:
        limits.append((shape.sliding_window, "sliding window"))
    return min(limits)


def _rope_keys(rope: RopeScaling | None) -> dict[str, Any]:
    if not rope or rope.rope_type not in ("linear", "yarn"):
        return {}
    keys: dict[str, Any] = {"type": rope.rope_type, "factor": rope.factor}
    if rope.rope_type == "yarn":
        usual = 1 + 0.1 * math.log(max(rope.factor, 1))  # which llama.cpp applies by itself
        keys["original_context_length"] = rope.original_max_position_embeddings
        keys["attn_factor"] = rope.attention_factor / usual
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _llama_3_divisors(shape: Architecture, rope: RopeScaling) -> Values:
    """Of each of RoPE's frequencies."""
    frequencies = shape.rope_max_timescale ** -(np.arange(0, shape.head_dim, 2) / shape.head_dim)
    turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
    unchanged = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    return np.asarray(1 / (unchanged + (1 - unchanged) / rope.factor), np.float32)


def _shape_metadata(model: Described) -> dict[str, Any]:
    shape, theirs = model.shape, _computation(model.shape)
    keys = {
        "vocab_size": shape.vocab_size,
        "context_length": _context(model)[0],
        "block_count": shape.base_num_decoder_layers,
        "embedding_length": shape.base_emb_dim,
        "feed_forward_length": shape.base_mlp_dim,
        "attention.head_count": shape.base_num_query_heads,
        "attention.head_count_kv": shape.base_num_kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": float(shape.normalization_layer_epsilon),
        "rope.dimension_count": shape.head_dim,
        "rope.freq_base": float(shape.rope_max_timescale),
    } | _rope_keys(shape.rope_scaling)
    if theirs is _GEMMA:
        local = float(shape.sliding_rope_timescale or shape.rope_max_timescale)
        keys["attention.sliding_window"] = shape.sliding_window
        keys["rope.freq_base_swa"] = keys["rope.local.freq_base"] = local  # the second is Ollama's name
    return {f"{theirs.name}.{key}": value for key, value in keys.items()}


def _require_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise SettingsError(f"{option('format')} gguf takes {option('dtype')} {listed([*DTYPES])}, and not {dtype}.")


def require_writable(model: Described, dtype: str) -> None:
    """Reads no weight. Also logs what a user of the file has to know."""
    _library()
    _require_dtype(dtype)
    _computation(model.shape)
    for caution in vocabulary_of(model.tokenizer, model.files, model.shape.vocab_size).cautions:
        log.warning("%s", caution)
    context, lacking = _context(model)
    if lacking:
        log.warning(
            "%s",
            f"llama.cpp lacks this model's {lacking}, so the file states a context of {context:,} tokens. "
            "Up to there it is the same model.",
        )


def _kind(sizes: tuple[int, ...], dtype: str) -> str:
    if len(sizes) == 1:
        return "F32"
    return "F16" if dtype == "q8_0" and sizes[-1] % _BLOCK else DTYPES[dtype]


def _encoded(name: str, values: Values, kind: str) -> npt.NDArray[Any]:
    largest = float(np.maximum(values.max(), -values.min()))
    if not math.isfinite(largest):
        raise HeadraceError(f"{name} holds values that are not finite. Export an earlier checkpoint.")
    most = float(np.finfo(np.float16).max)
    if largest > {"F16": most, "Q8_0": 127 * most}.get(kind, math.inf):  # Q8_0's scales are float16
        raise SettingsError(
            f"{name} holds a value of {largest:.3g}, which overflows float16. Use {option('dtype')} bfloat16."
        )
    if kind == "Q8_0":
        gguf = _library()
        return np.asarray(gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType.Q8_0))
    return values.astype({"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}[kind], order="C")


def write_gguf(path: str, model: Described, tensor: Callable[[str], Values], dtype: str) -> None:
    """`tensor` gives float32 values by Hugging Face's name, in its layout. One is held at a time."""
    _require_dtype(dtype)
    gguf, shape, tensors = _library(), model.shape, _tensors(model.shape)
    metadata: dict[str, Any] = {} if _TELLING_NAME.search(model.name) else {"general.name": model.name}
    metadata |= _shape_metadata(model) | vocabulary_of(model.tokenizer, model.files, shape.vocab_size).metadata
    with contextlib.closing(gguf.GGUFWriter(path, _computation(shape).name)) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{DTYPES[dtype]}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for each in tensors.values():
            kind = gguf.GGMLQuantizationType[_kind(each.sizes, dtype)]
            size = math.prod(gguf.quant_shape_to_byte_shape(each.sizes, kind))
            writer.add_tensor_info(each.name, each.sizes, np.dtype(np.float32), size, kind)
        rope = shape.rope_scaling
        divisors = _llama_3_divisors(shape, rope) if rope and rope.rope_type == "llama3" else None
        if divisors is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, each in tensors.items():
            writer.write_tensor_data(_encoded(name, each.stored(tensor(name)), _kind(each.sizes, dtype)))
        if divisors is not None:
            writer.write_tensor_data(divisors)


def read_gguf(path: str, shape: Architecture) -> Callable[[str], Values]:
    """The inverse of `write_gguf`, but for rounding."""
    gguf, tensors = _library(), _tensors(shape)
    in_file = {each.name: (each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}

    def tensor(name: str) -> Values:
        values = gguf.dequantize(*in_file[tensors[name].name])
        return tensors[name].restored(np.asarray(values, np.float32).reshape(tensors[name].sizes))

    return tensor
