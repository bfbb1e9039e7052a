"""Loads starting weights onto the mesh, from a run's checkpoint or from safetensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from headrace.errors import SettingsError
from headrace.meter import Meter
from tpu_jobs.checkpoints import restore_weights
from tpu_jobs.exchange.sources import run_at
from tpu_jobs.exchange.weight_files import Tensor, has_other_head, tensors_of
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.mesh import sharding
from tpu_jobs.model.weight_specs import WeightSpec, weight_specs
from tpu_jobs.model.weights import Weights, abstract_weights


def _checked_tensors(location: str, shape: Architecture) -> dict[str, Tensor]:
    tensors = tensors_of(location)
    if shape.logits_via_embedding and has_other_head(tensors):
        raise SettingsError(f"{location} has an output layer of its own, but was taken for tied. Start the run anew.")
    if shape.logits_via_embedding and "lm_head.weight" in tensors:  # of two that are tied, a file may hold either
        tensors.setdefault(weight_specs(shape)["embedding"].huggingface_name, tensors["lm_head.weight"])
    for spec in weight_specs(shape).values():
        sizes = spec.sizes[spec.is_stacked :]
        for name in spec.huggingface_tensors:
            if name not in tensors:
                raise SettingsError(f"{location} lacks the tensor {name}.")
            if tensors[name].shape != (sizes[::-1] if spec.transposed else sizes):
                raise SettingsError(f"In {location}, {name} does not have the shape that config.json implies.")
    return tensors


def _on_devices(tensor: Tensor, spec: WeightSpec, mesh: Mesh) -> jax.Array:
    values = tensor.read().T if spec.transposed else tensor.read()
    place = sharding(mesh, values.shape, *spec.mesh_axes[spec.is_stacked :])
    placed = jax.make_array_from_callback(values.shape, place, lambda part: values[part].astype(np.float32))
    return jax.block_until_ready(placed)  # type: ignore[no-any-return]


def _read_safetensors(location: str, shape: Architecture, mesh: Mesh, abstract: Weights) -> Weights:
    """A host holds one layer's one tensor at a time. The layers are stacked on the devices."""
    tensors, weights = _checked_tensors(location, shape), dict[str, Any]()
    meter = Meter("loading the weights", sum(each.size * each.dtype.itemsize for each in abstract.values()))
    for name, spec in weight_specs(shape).items():
        parts = []
        for each in spec.huggingface_tensors:
            parts.append(_on_devices(tensors[each], spec, mesh))
            meter.add(parts[-1].nbytes)
        weights[name] = (
            jax.jit(jnp.stack, out_shardings=abstract[name].sharding)(parts) if spec.is_stacked else parts[0]
        )
    return weights


def load_weights(location: str, shape: Architecture, mesh: Mesh) -> Weights:
    abstract = abstract_weights(shape, mesh)
    if not (run := run_at(location)):
        return _read_safetensors(location, shape, mesh, abstract)
    return restore_weights(run.checkpoint, abstract)
