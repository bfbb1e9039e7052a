"""The weights that a run starts from: new ones, or a trained model's with its untrained chat tokens made learnable.

A token that pretraining never saw has a row of zeros, or nearly the same row as the other unused tokens, which a
short tuning cannot pull apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from configs.run_config import RunConfig
from headrace.chat.encoder import ChatEncoder
from headrace.errors import SettingsError
from headrace.tokenizers.tokenizer import Tokenizer, chat_of
from tpu_jobs.huggingface.origin import began_as_an_open_model
from tpu_jobs.huggingface.sources import is_trained_on_conversations
from tpu_jobs.huggingface.weight_loading import load_trained
from tpu_jobs.model.mesh import replicated
from tpu_jobs.model.model import Model, Weights

# Of a row's usual distance from the mean. SmolLM2's chat tokens lie within 0.03 of an unused token before its tuning,
# and 0.17 away after it.
_NEAR = 0.05


def _near(table_VxD: jax.Array, ids_T: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which rows lie near each token's, and which tokens are untrained."""
    limit = _NEAR * jnp.median(jnp.linalg.norm(table_VxD - table_VxD.mean(0), axis=1))
    near_TxV = jax.lax.map(lambda id: jnp.linalg.norm(table_VxD - table_VxD[id], axis=1) < limit, ids_T)
    return near_TxV, (near_TxV.sum(1) > 1) | (jnp.linalg.norm(table_VxD[ids_T], axis=1) < limit)


def _from_the_mean(table_VxD: jax.Array, ids_T: jax.Array) -> tuple[jax.Array, jax.Array]:
    near_TxV, untrained_T = _near(table_VxD.astype(jnp.float32), ids_T)
    mean_D = table_VxD.mean(0, where=~(near_TxV & untrained_T[:, None]).any(0)[:, None])
    return table_VxD.at[ids_T].set(jnp.where(untrained_T[:, None], mean_D, table_VxD[ids_T])), untrained_T


def _from_the_mean_of_columns(table_DxV: jax.Array, ids_T: jax.Array) -> tuple[jax.Array, jax.Array]:
    table_VxD, untrained_T = _from_the_mean(table_DxV.T, ids_T)
    return table_VxD.T, untrained_T


def _with_trainable_tokens(weights: Weights, ids: Sequence[int], mesh: Mesh) -> tuple[Weights, list[int]]:
    """With the tokens whose rows now are the mean of the trained ones."""
    changed, found = dict(weights), np.zeros(len(ids), bool)
    for name, reset in (("embedding", _from_the_mean), ("unembedding", _from_the_mean_of_columns)):
        if name in weights and ids:
            placed = jax.jit(reset, out_shardings=(weights[name].sharding, replicated(mesh)))
            changed[name], untrained = placed(weights[name], np.array(ids, np.int32))
            found |= np.asarray(untrained)
    return changed, [id for id, is_untrained in zip(ids, found, strict=True) if is_untrained]


def is_chat_model(config: RunConfig, model: Model, tokenizer: Tokenizer, weights: Weights) -> bool:
    """Whether the starting model has learnt its own template. `weights` are its own, with no token made learnable."""
    location = config.model.starting_model
    if not location or not chat_of(tokenizer).template:
        return False
    if is_trained_on_conversations(location):
        return True
    if not began_as_an_open_model(config):  # new weights have no unused token, whatever their tokenizer
        return False
    try:
        written = [id for id in ChatEncoder(tokenizer).own_ids if id < model.shape.vocab_size]
    except SettingsError:  # a run on documents needs no usable template
        return False
    return not config.tokenizer.chat_template_path and not _with_trainable_tokens(weights, written, model.mesh)[1]


class Start(NamedTuple):
    weights: Weights
    untrained_tokens: str = ""


def starting_weights(config: RunConfig, model: Model, chat_tokenizer: Tokenizer | None, frozen: Weights) -> Start:
    """Those that are trained. `chat_tokenizer` is given if the run's data goes through its template."""
    location, seed = config.model.starting_model, config.model.init_weights_seed
    if not location:
        return Start(model.initial_weights(seed, config.model.init_scale or 1.0))
    weights = load_trained(location, model, seed)
    if not chat_tokenizer or is_trained_on_conversations(location):
        return Start(weights)
    encoder = ChatEncoder(chat_tokenizer)
    written = [id for id in encoder.own_ids if id < model.shape.vocab_size]
    changed, untrained = _with_trainable_tokens(frozen | weights, written, model.mesh)
    if frozen and encoder.end_id in untrained:
        raise SettingsError(
            f"{location} has not learnt {encoder.decode([encoder.end_id])}, which ends a turn, and adapters cannot "
            "teach it a token, so it would never stop. Start from its chat version, or leave lora_rank unset."
        )
    return Start(model.trained(changed), "" if frozen else encoder.decode(untrained))
