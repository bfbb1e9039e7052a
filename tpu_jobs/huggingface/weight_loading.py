"""Loads starting weights onto the mesh, from a run's checkpoint or from safetensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from headrace import model_files
from headrace.errors import SettingsError
from headrace.meter import Meter
from headrace.tokenizers.conversion import starts_texts_with_bos
from headrace.tokenizers.loading import load_tokenizer
from tpu_jobs.checkpoints import restore_weights
from tpu_jobs.huggingface.sources import open_run, read_architecture, run_at, tokenizer_of
from tpu_jobs.huggingface.weight_files import Tensor, checked_tensors
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.decoder import Runtime
from tpu_jobs.model.mesh import create_mesh, sharding
from tpu_jobs.model.sampling import Sampler
from tpu_jobs.model.weight_specs import WeightSpec, weight_specs
from tpu_jobs.model.weights import Weights, abstract_weights


def _on_devices(tensor: Tensor, spec: WeightSpec, mesh: Mesh) -> jax.Array:
    values = tensor.read().T if spec.transposed else tensor.read()
    place = sharding(mesh, values.shape, *spec.mesh_axes[spec.is_stacked :])
    placed = jax.make_array_from_callback(values.shape, place, lambda part: values[part].astype(np.float32))
    return jax.block_until_ready(placed)  # type: ignore[no-any-return]


def _read_safetensors(location: str, shape: Architecture, mesh: Mesh, abstract: Weights) -> Weights:
    """A host holds one layer's one tensor at a time. The layers are stacked on the devices."""
    tensors, weights = checked_tensors(location, shape), dict[str, Any]()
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


# A model on this machine's devices, to sample from.


def sampler_for(model: str) -> tuple[Sampler, Weights]:
    """`model` is a run's folder, a checkpoint, or a Hugging Face folder or hub name."""
    location = model_files.locate(model)
    # A name on the hub has an owner, so one without is a mistyped run.
    if not (run := run_at(location)) and ("/" not in location or model_files.read(location, "config.json") is None):
        open_run(model)  # for its error
    if not (tokenizer_path := tokenizer_of(location)):
        raise SettingsError(f"{location} trained on token ids with no tokenizer_path, so it cannot read a prompt.")
    shape, tokenizer = read_architecture(location), load_tokenizer(tokenizer_path)
    add_bos = run.record.settings["add_bos"] if run else starts_texts_with_bos(tokenizer)
    mesh = create_mesh((1, -1, 1), jax.devices())
    return Sampler(shape, Runtime(mesh), tokenizer, add_bos), load_weights(location, shape, mesh)
