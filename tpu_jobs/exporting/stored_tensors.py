"""Any stored model on this host, one tensor at a time, in float32 and as Hugging Face's files name and lay it out."""

import numpy as np
import numpy.typing as npt

from tpu_jobs.checkpoints import SavedWeights
from tpu_jobs.huggingface.adapters import adapter_at, adapter_tensors
from tpu_jobs.huggingface.sources import SavedRun, run_at
from tpu_jobs.huggingface.weight_files import Tensors, checked_tensors
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.weight_specs import WeightSpec, adapter_specs, huggingface_sizes, weight_specs

Values = npt.NDArray[np.float32]


def places_of(shape: Architecture) -> dict[str, tuple[str, WeightSpec, int]]:
    """For each tensor, the weight that it is a part of, and its layer."""
    specs = weight_specs(shape).items()
    return {each: (name, spec, at) for name, spec in specs for at, each in enumerate(spec.huggingface_tensors)}


def _of_checkpoint(run: SavedRun) -> Tensors:
    saved, places = SavedWeights(run.checkpoint), places_of(run.record.architecture)

    def read(tensor: str) -> Values:
        name, spec, layer = places[tensor]
        values = saved.layer(name, layer) if spec.is_stacked else saved.whole(name)
        return values.T if spec.transposed else values

    return read


def own_tensors(location: str, shape: Architecture) -> Tensors:
    """Those that are stored there, which for adapters leaves out their base."""
    if run := run_at(location):
        return _of_checkpoint(run)
    if not adapter_at(location):
        whole = checked_tensors(location, shape)
        return lambda name: np.asarray(whole[name].read(), np.float32)
    found, sizes = adapter_tensors(location, shape), huggingface_sizes(adapter_specs(shape))
    return lambda name: np.asarray(found[name].read() if name in found else np.zeros(sizes[name]), np.float32)


def with_base(adapters: Tensors, base: Tensors) -> Tensors:
    return lambda name: adapters(name) if ".lora_" in name else base(name)


def merged(tensors: Tensors, shape: Architecture) -> Tensors:
    """Each matrix with its adapter, if it has one."""
    places = places_of(shape)

    def read(name: str) -> Values:
        a, b = (f"{name.removesuffix('weight')}lora_{half}.weight" for half in "AB")
        return tensors(name) + (shape.lora_scale * tensors(b)) @ tensors(a) if a in places else tensors(name)

    return read
