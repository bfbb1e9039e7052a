"""Loads starting weights onto the mesh, from a run's checkpoint or from safetensors."""

import jax
import jax.numpy as jnp

from headrace import model_files
from headrace.errors import SettingsError
from headrace.meter import Meter
from headrace.tokenizers.conversion import starts_texts_with_bos
from headrace.tokenizers.loading import load_tokenizer
from tpu_jobs.checkpoints import restore_weights
from tpu_jobs.huggingface.sources import open_run, read_architecture, run_at, tokenizer_of
from tpu_jobs.huggingface.weight_files import Tensor, checked_tensors
from tpu_jobs.model.mesh import sharding
from tpu_jobs.model.model import Model, Weights
from tpu_jobs.model.predictor import Predictor


def _on_devices(tensor: Tensor, name: str, model: Model) -> jax.Array:
    spec, dtype = model.specs[name], jnp.dtype(model.stored_dtype(name))
    values = tensor.read().T if spec.transposed else tensor.read()
    place = sharding(model.mesh, values.shape, *spec.mesh_axes[spec.is_stacked :])
    placed: jax.Array = jax.make_array_from_callback(values.shape, place, lambda part: values[part].astype(dtype))
    return placed.block_until_ready()


def _read_safetensors(location: str, model: Model) -> Weights:
    """A host holds one layer's one tensor at a time. The layers are stacked on the devices."""
    tensors, abstract = checked_tensors(location, model.shape), model.abstract_weights()
    meter = Meter("loading the weights", sum(each.size * each.dtype.itemsize for each in abstract.values()))
    weights = {}
    for name, spec in model.specs.items():
        parts = []
        for each in spec.huggingface_tensors:
            parts.append(_on_devices(tensors[each], name, model))
            meter.add(parts[-1].nbytes)
        stack = jax.jit(jnp.stack, out_shardings=abstract[name].sharding)
        weights[name] = stack(parts) if spec.is_stacked else parts[0]
    return weights


def load_weights(location: str, model: Model) -> Weights:
    if run := run_at(location):
        return restore_weights(run.checkpoint, model.abstract_weights())
    return _read_safetensors(location, model)


def load_predictor(name: str) -> tuple[Predictor, bool]:
    """On this machine's devices, and whether its texts start with BOS.

    `name` is a run's folder, a checkpoint, or a Hugging Face folder or hub name."""
    location = model_files.locate(name)
    run = run_at(location)
    # A name on the hub has an owner, so one without is a mistyped run.
    if not run and ("/" not in location or model_files.read(location, "config.json") is None):
        open_run(name)  # for its error
    if not (tokenizer_path := tokenizer_of(location)):
        raise SettingsError(f"{location} trained on token ids with no tokenizer_path, so it cannot read a prompt.")
    model, tokenizer = Model.on_all_devices(read_architecture(location)), load_tokenizer(tokenizer_path)
    add_bos = run.record.settings["add_bos"] if run else starts_texts_with_bos(tokenizer)
    return Predictor(model, load_weights(location, model), tokenizer), add_bos
