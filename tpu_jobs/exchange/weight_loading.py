"""Loads starting weights onto the mesh, from a run's checkpoint or from safetensors."""

import contextlib
import shutil
import tempfile
from typing import Any

import jax
import numpy as np
import safetensors
from jax.sharding import Mesh

from headrace import storage
from headrace.errors import SettingsError
from headrace.storage.range_file import RangeFile
from tpu_jobs.checkpoints import restore
from tpu_jobs.exchange.sources import run_at
from tpu_jobs.exchange.weight_files import weight_files
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.families import weight_specs
from tpu_jobs.model.weights import Weights, abstract_weights


def _on_disk(path: str, stack: contextlib.ExitStack) -> str:
    """safetensors maps a file into memory."""
    if not storage.in_bucket(path) or not (file := storage.stat(path)):
        return path
    scratch = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(RangeFile(storage.range_reader(file), file.size), scratch, 64 << 20)
    scratch.flush()
    return scratch.name


def _open_tensors(location: str, stack: contextlib.ExitStack) -> dict[str, Any]:
    """The open file that holds each tensor."""
    tensors: dict[str, Any] = {}
    for path in weight_files(location):
        try:
            file = stack.enter_context(safetensors.safe_open(_on_disk(path, stack), "np"))
        except safetensors.SafetensorError as error:
            raise SettingsError(f"{path} is cut off or damaged: {error}.") from error
        tensors |= dict.fromkeys(file.keys(), file)
    return tensors


def _placed(whole: Any, leaf: Any) -> Any:
    return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda part: whole[part].astype(np.float32))


def _read_safetensors(location: str, shape: Architecture, abstract: Weights) -> Weights:
    weights = {}
    with contextlib.ExitStack() as stack:
        tensors = _open_tensors(location, stack)
        # One weight at a time, so that a host never holds the whole model in float32.
        for name, spec in weight_specs(shape).items():
            theirs, leaf = spec.huggingface_tensors, abstract[name]
            if absent := [each for each in theirs if each not in tensors]:
                raise SettingsError(f"{location} lacks the tensor {absent[0]}.")
            parts = [tensors[each].get_tensor(each) for each in theirs]
            parts = [part.T if spec.transposed else part for part in parts]
            whole = np.stack(parts) if spec.is_stacked else parts[0]
            if whole.shape != leaf.shape:
                raise SettingsError(f"In {location}, {theirs[0]} does not have the shape that config.json implies.")
            weights[name] = _placed(whole, leaf)
    return weights


def load_weights(location: str, shape: Architecture, mesh: Mesh) -> Weights:
    abstract = abstract_weights(shape, mesh)
    if not (run := run_at(location)):
        return _read_safetensors(location, shape, abstract)
    return restore(run.checkpoint, {"weights": abstract})["weights"]  # type: ignore[no-any-return]
