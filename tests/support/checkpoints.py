import tempfile

import jax
import numpy as np
import orbax.checkpoint as ocp

from headrace import storage
from tests.releases.story import files_under


def optimizer_state(run, step):
    """As Orbax alone reads it."""
    with tempfile.TemporaryDirectory() as copy:
        for path in files_under(folder := f"{run}/checkpoints/{step}/optimizer"):
            storage.write(path.replace(folder, copy), storage.read(path))
        reader = ocp.PyTreeCheckpointer()
        as_numpy = jax.tree.map(
            lambda _: ocp.RestoreArgs(restore_type=np.ndarray), reader.metadata(copy).item_metadata.tree
        )
        return reader.restore(copy, restore_args=as_numpy)
