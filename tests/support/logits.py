import jax
import numpy as np

from tests.support.families import DOCUMENTS
from tpu_jobs.huggingface.sources import read_architecture
from tpu_jobs.huggingface.weight_loading import load_weights
from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.model import Model


def packed_logits(location, axes=(1, 1, 1), **how):
    """Of `DOCUMENTS` in one row."""
    model = Model(read_architecture(str(location)), create_mesh(axes, jax.devices()[: np.prod(axes)]), **how)
    tokens = np.concatenate(DOCUMENTS)[None]
    positions = np.concatenate([range(len(each)) for each in DOCUMENTS])[None]

    @jax.jit
    def logits(weights):
        decoder = Decoder(model, weights)
        return decoder.logits(decoder(tokens, positions, decoder.attention_within(np.cumsum(positions == 0, 1)))[0])

    return np.asarray(logits(load_weights(str(location), model)))[0]
