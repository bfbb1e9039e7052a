"""Proves a GPU's fused attention against plain attention before a job relies on it.

cuDNN is reached through a private function of JAX, and one released JAX has computed this case wrongly without a word.
B rows, L positions, H heads, E head width.
"""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.experimental import multihost_utils

from tpu_jobs.model.attention import Attend, xla_attention
from tpu_jobs.model.fused_attention import fused_attention
from tpu_jobs.model.kernels import DOCUMENTS_AT_ONCE, KernelCheck
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.model import Model
from tpu_jobs.step_plan import SAFE_POLICY

log = logging.getLogger(__name__)

_LENGTH = 384
_WINDOW = 12  # so short that one key more or less shows
_TOLERANCE = 0.08  # rounding to bfloat16 costs a position up to about 0.02
_RESULTS = "its output", "the queries' gradient", "the keys' gradient", "the values' gradient"


def _segments() -> npt.NDArray[np.int32]:
    """Rows of a few documents and padding, of more documents than one call takes, of only padding, and of one."""
    few = np.repeat([1, 2, 3, 4, 0], [150, 1, 70, 131, 32])
    many = np.arange(_LENGTH) * (2 * DOCUMENTS_AT_ONCE + 3) // _LENGTH + 1
    return np.array([few, many, np.zeros(_LENGTH), np.ones(_LENGTH)], np.int32)


def _results(attend: Attend, window: int | None, dtype: str, arrays: list[jax.Array]) -> list[jax.Array]:
    *qkv, gradient = (each.astype(dtype) for each in arrays)
    output, backward = jax.vjp(lambda q, k, v: attend(window, q, k, v, None)[0], *qkv)
    return [each.astype(jnp.float32) for each in (output, *backward(gradient))]


def _error(fused_BxHxLxE: jax.Array, plain_BxHxLxE: jax.Array) -> jax.Array:
    """At the worst position, since a mistake at the documents' borders would vanish in a mean."""
    errors_BxL = jnp.linalg.vector_norm(fused_BxHxLxE - plain_BxHxLxE, axis=(1, 3))
    sizes_BxL = jnp.linalg.vector_norm(plain_BxHxLxE, axis=(1, 3))
    return jnp.nan_to_num(errors_BxL / (sizes_BxL + sizes_BxL.mean()), nan=jnp.inf).max()


def errors_of(model: Model) -> dict[str, float]:
    """For the output and each gradient, with the model's own heads, on one of this host's devices."""
    shape, segments_BxL, rng = model.shape, _segments(), np.random.default_rng(0)
    one_device = create_mesh((1, 1, 1), model.mesh.local_devices[:1])
    queries, keys = shape.base_num_query_heads, shape.base_num_kv_heads
    sizes = [(len(segments_BxL), heads, _LENGTH, shape.head_dim) for heads in (queries, keys, keys, queries)]
    arrays = [rng.standard_normal(each, np.float32) for each in sizes]
    arrays[0] *= shape.head_dim**-0.5

    def errors(arrays: list[jax.Array], segments_BxL: jax.Array) -> jax.Array:
        fused = fused_attention(model.kernel, segments_BxL, one_device, model.platform)
        found = []
        for window in (None, _WINDOW) if shape.sliding_layers else (None,):
            with jax.default_matmul_precision("highest"):
                expected = _results(xla_attention(segments_BxL), window, "float32", arrays)
            found.append([*map(_error, _results(fused, window, model.dtype, arrays), expected)])
        return jnp.array(found).max(axis=0)

    inputs: Any = [each.astype(model.dtype) for each in arrays], segments_BxL
    worst = jax.jit(errors)(*jax.device_put(inputs, one_device.devices.flat[0]))
    return dict(zip(_RESULTS, worst.tolist(), strict=True))


def _fault_of(model: Model) -> str:
    try:
        errors = errors_of(model)
    except Exception as error:  # a private function may change in any way, and cuDNN may refuse a shape or a card
        return f"it does not run here ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
    name, worst = max(errors.items(), key=lambda each: each[1])
    if worst <= _TOLERANCE:
        return ""
    return f"{name} is not finite" if worst > 1e30 else f"{name} differs from plain attention's by {worst:.0%}"


def with_proven_kernel(model: Model, has_failed: bool = False) -> tuple[Model, KernelCheck]:
    """The model as it is, or else with plain attention. All hosts decide alike.

    `has_failed` says that an earlier attempt died with the kernel, which no check inside this process outlives."""
    if not model.kernel.startswith("cudnn"):
        return model, KernelCheck(kernel=model.kernel)
    fault = "the job's last attempt died with it" if has_failed else _fault_of(model)
    if jax.process_count() > 1 and multihost_utils.process_allgather(np.bool_(bool(fault))).any():
        fault = fault or "it failed on another host"
    if not fault:
        log.info(f"The kernel {model.kernel} agrees with plain attention on this device.")
        return model, KernelCheck(kernel=model.kernel)
    problem = f"The kernel {model.kernel} failed its check: {fault}. The job uses plain attention, which is slower."
    log.warning("%s", problem)
    # A faster plan was chosen for the memory that the kernel saves.
    plain = dataclasses.replace(model, kernel="plain", remat_policy=SAFE_POLICY)
    return plain, KernelCheck(kernel="plain", problem=problem)
