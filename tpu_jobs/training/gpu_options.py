"""What the GPU compiler is told about a step. These are options of one compilation, where XLA raises for a name that
it does not know. In `XLA_FLAGS`, such a name would end the process."""

import functools
import logging
import os

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpu_jobs.model.mesh import replicated

log = logging.getLogger(__name__)

# cuBLAS is as fast on large products, and needs no minutes of tuning when a job starts.
_ALWAYS = {"xla_gpu_enable_triton_gemm": False}
_ON_SEVERAL = {"xla_gpu_enable_latency_hiding_scheduler": True}  # collectives then run beside the products


def _is_known(name: str, value: bool, mesh: Mesh) -> bool:
    trivial = jax.jit(jnp.negative, compiler_options={name: value})
    try:
        trivial.lower(jax.ShapeDtypeStruct((), jnp.float32, sharding=replicated(mesh))).compile()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        log.warning("%s", f"This XLA does not take the option {name}, so it is left out: {error}")
        return False
    return True


@functools.cache
def gpu_options(mesh: Mesh) -> dict[str, bool]:
    """Without those that the user has set in `XLA_FLAGS`."""
    wanted = _ALWAYS | (_ON_SEVERAL if mesh.size > 1 else {})
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in wanted.items() if name not in flags and _is_known(name, value, mesh)}
