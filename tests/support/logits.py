import jax
import numpy as np

from tests.support.families import DOCUMENTS
from tpu_jobs.huggingface.sources import read_architecture
from tpu_jobs.huggingface.weight_loading import load_weights
from tpu_jobs.model.decoder import Decoder, Runtime
from tpu_jobs.model.mesh import create_mesh


def packed_logits(location, axes=(1, 1, 1), **runtime):
    """Of `DOCUMENTS` in one row."""
    shape, mesh = read_architecture(str(location)), create_mesh(axes, jax.devices()[: np.prod(axes)])
    tokens = np.concatenate(DOCUMENTS)[None]
    positions = np.concatenate([range(len(each)) for each in DOCUMENTS])[None]

    @jax.jit
    def logits(weights):
        model = Decoder(shape, Runtime(mesh, **runtime), weights)
        return model.logits(model(tokens, positions, model.runtime.attention_within(np.cumsum(positions == 0, 1)))[0])

    return np.asarray(logits(load_weights(str(location), shape, mesh)))[0]
