"""Loads starting weights onto the mesh, from a run's checkpoint or from safetensors."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from headrace import model_files
from headrace.errors import SettingsError
from headrace.meter import Meter
from headrace.tokenizers.conversion import starts_texts_with_bos
from headrace.tokenizers.loading import load_tokenizer
from tpu_jobs.checkpoints import restore_weights
from tpu_jobs.huggingface.adapters import adapter_at, adapter_tensors
from tpu_jobs.huggingface.base_model import Base, base_of
from tpu_jobs.huggingface.sources import open_run, read_architecture, run_at, tokenizer_of
from tpu_jobs.huggingface.weight_files import Tensor, checked_tensors
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.mesh import sharding
from tpu_jobs.model.model import AbstractWeights, Model, Weights, shardings_of
from tpu_jobs.model.predictor import Predictor
from tpu_jobs.model.weight_specs import adapter_of, base_specs


def _on_devices(values: npt.NDArray[np.floating], name: str, model: Model) -> jax.Array:
    spec, dtype = model.specs[name], jnp.dtype(model.stored_dtype(name))
    values = values.T if spec.transposed else values
    place = sharding(model.mesh, values.shape, *spec.mesh_axes[spec.is_stacked :])
    placed: jax.Array = jax.make_array_from_callback(values.shape, place, lambda part: values[part].astype(dtype))
    return placed.block_until_ready()


def _with_layer(stack: jax.Array, layer: jax.Array, at: jax.Array) -> jax.Array:
    return stack.at[at].set(layer)


def _read_safetensors(tensors: dict[str, Tensor], model: Model, abstract: AbstractWeights, start: Weights) -> Weights:
    """A host holds one layer's one tensor at a time. A layer that the files lack keeps its values of `start`."""
    meter = Meter("loading the weights", sum(each.size * each.dtype.itemsize for each in abstract.values()))
    weights = dict(start)
    for name, whole in abstract.items():
        spec, with_layer = model.specs[name], jax.jit(_with_layer, out_shardings=whole.sharding, donate_argnums=0)
        if spec.is_stacked and name not in weights:
            weights[name] = jnp.zeros(whole.shape, whole.dtype, device=whole.sharding)
        for at, each in enumerate(spec.huggingface_tensors):
            if each in tensors:
                part = _on_devices(tensors[each].read(), name, model)
                weights[name] = with_layer(weights[name], part, at).block_until_ready() if spec.is_stacked else part
                meter.add(part.nbytes)
    meter.finish()
    return weights


def _whole_model(location: str, model: Model) -> Weights:
    abstract = {name: each for name, each in model.abstract_weights().items() if name in base_specs(model.shape)}
    if run := run_at(location):
        return restore_weights(run.checkpoint, abstract)
    return _read_safetensors(checked_tensors(location, model.shape), model, abstract, {})


def load_base(base: Base | None, model: Model) -> Weights:
    """The weights that are frozen."""
    return _whole_model(base.location, model) if base else {}


def _merged(shape: Architecture, weights: Weights) -> Weights:
    merged = {name: weights[name] for name in base_specs(shape)}
    for name in merged:
        a, b = adapter_of(name)
        if a in weights:
            merged[name] += shape.lora_scale * jnp.matmul(weights[a], weights[b], precision="highest")
    return merged


def load_trained(location: str, model: Model, seed: int = 0) -> Weights:
    """The weights that the model trains, as they are there. Adapters that are not there are new, and those that the
    model has no place for are merged."""
    run = run_at(location)
    has_adapters = run.record.architecture.lora_rank if run else adapter_at(location)
    if not has_adapters:
        return model.initial_weights(seed) if model.frozen else _whole_model(location, model)
    if not model.frozen:
        adapted = dataclasses.replace(model, shape=read_architecture(location), dtype="float32")
        places = shardings_of(model.abstract_weights())
        merge = jax.jit(functools.partial(_merged, adapted.shape), out_shardings=places)
        return dict(merge(load_weights(location, adapted)))
    abstract = model.trained(model.abstract_weights())
    if run:
        return restore_weights(run.checkpoint, abstract)
    return _read_safetensors(adapter_tensors(location, model.shape), model, abstract, model.initial_weights(seed))


def load_weights(location: str, model: Model) -> Weights:
    return load_base(base_of(location) if model.frozen else None, model) | load_trained(location, model)


def load_predictor(name: str) -> tuple[Predictor, bool]:
    """On this machine's devices, and whether its texts start with BOS.

    `name` is a run's folder, a checkpoint, or a Hugging Face folder or hub name."""
    location = model_files.locate(name)
    run = run_at(location)
    # A name on the hub has an owner, so one without is a mistyped run.
    if not run and ("/" not in location or not (model_files.read(location, "config.json") or adapter_at(location))):
        open_run(name)  # for its error
    shape = read_architecture(location)
    if not (tokenizer_path := tokenizer_of(location)):
        raise SettingsError(f"{location} trained on token ids with no tokenizer_path, so it cannot read a prompt.")
    # A card that has trained adapters may have no room for their base in float32.
    is_narrow = run and shape.lora_rank and jax.default_backend() != "cpu"
    model = Model.on_all_devices(shape, run.record.settings["dtype"] if run and is_narrow else "float32")
    tokenizer = load_tokenizer(tokenizer_path)
    add_bos = run.record.settings["add_bos"] if run else starts_texts_with_bos(tokenizer)
    return Predictor(model, load_weights(location, model), tokenizer), add_bos
