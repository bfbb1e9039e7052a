"""Scores a few rows with a model that is read one layer at a time, and compares two models by that.

B rows, L positions, D width, V vocabulary.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from headrace.chat.encoder import ChatEncoder
from headrace.meter import Meter
from headrace.tokenizers.tokenizer import Tokenizer
from tpu_jobs.huggingface.weight_files import Tensors
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.attention import xla_attention
from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.model import Model, Weights

Rows = npt.NDArray[np.int32]

_LENGTH = 64
# Model-written. They stand in for the run's own data, which may be gone.
_EXCHANGES = (
    (
        "Please order 12 chairs for our office in Lisbon.",
        "I have ordered twelve, and they arrive on Monday.",
    ),
    ("Why does ice float?", "Water expands as it freezes, so ice is less dense than the liquid around it."),
    ("Write a function that adds two numbers.", "def add(first, second):\n    return first + second"),
)


def rows_to_score(shape: Architecture, tokenizer: Tokenizer | None, as_chat: bool) -> Rows:
    if not tokenizer:
        return np.random.default_rng(0).integers(shape.vocab_size, size=(len(_EXCHANGES), _LENGTH), dtype=np.int32)
    rows = []
    for question, answer in _EXCHANGES:
        asked = [{"role": "user", "content": question}]
        start = ChatEncoder(tokenizer).prompt(asked) if as_chat else tokenizer.encode(question)
        rows.append(np.resize((start + tokenizer.encode(answer))[-_LENGTH:], _LENGTH))
    return np.array(rows, np.int32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _through_a_layer(model: Model, window: int | None, x_BxLxD: jax.Array, weights: Weights) -> jax.Array:
    sizes = x_BxLxD.shape[:2]
    layer = Decoder(model, {}).layer_with(window, jnp.indices(sizes)[1], xla_attention(jnp.ones(sizes, jnp.int32)))
    return layer(x_BxLxD, (weights, None))[0]


def logits_of(shape: Architecture, tensors: Tensors, rows_BxL: Rows, step: str) -> npt.NDArray[np.float32]:
    """`step` names the work for its progress bar."""
    model = Model.on_all_devices(shape).on_one_device()
    decoder, meter = Decoder(model, {}), Meter(step, shape.base_num_decoder_layers, "layers")

    def weight(name: str, layer: int = 0) -> npt.NDArray[np.float32]:
        values = tensors(model.specs[name].huggingface_tensors[layer])
        return values.T if model.specs[name].transposed else values

    x_BxLxD = jnp.asarray(weight("embedding")[rows_BxL] * np.float32(shape.embedding_scale))
    for layer, window in enumerate(shape.windows):
        weights = {name: weight(name, layer) for name, spec in model.specs.items() if spec.is_stacked}
        x_BxLxD = _through_a_layer(model, window, x_BxLxD, weights).block_until_ready()
        meter.add(1)
    hidden_BxLxD = np.asarray(decoder.norm(x_BxLxD, jnp.asarray(weight("final_norm"))))
    output_VxD = tensors(model.specs[decoder.output_layer].huggingface_name)
    return np.asarray(hidden_BxLxD.reshape(-1, shape.base_emb_dim) @ output_VxD.T)


class Difference(NamedTuple):
    divergence: float  # Kullback and Leibler's, in nats a token
    logit_error: float  # as a share of their spread, which also tells for a model that has learnt little


def difference(own_NxV: npt.NDArray[np.float32], other_NxV: npt.NDArray[np.float32]) -> Difference:
    """Row by row, since float64 copies of all logits would outweigh any tensor."""
    divergence = squared_error = spread = 0.0
    for own_V, other_V in zip(own_NxV, other_NxV, strict=True):
        own, other = _log_probabilities(own_V), _log_probabilities(other_V)
        divergence += float(np.exp(own) @ (own - other))
        squared_error, spread = squared_error + float(np.var(own - other)), spread + float(np.var(own))
    return Difference(max(divergence, 0.0) / len(own_NxV), (squared_error / (spread or 1)) ** 0.5)


def _log_probabilities(logits_V: npt.NDArray[np.float32]) -> npt.NDArray[np.float64]:
    shifted = logits_V.astype(np.float64) - logits_V.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
