"""A model on a mesh: its architecture, how it is computed, which of its weights are trained, and where each lies."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from configs.run_config import RunConfig
from headrace.permutation import seeded_hashes
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.kernels import Kernel, kernel_for
from tpu_jobs.model.mesh import create_mesh, replicated, sharding
from tpu_jobs.model.weight_specs import WeightSpec, base_specs, weight_specs
from tpu_jobs.step_plan import StepPlan

Weights = dict[str, jax.Array]
AbstractWeights = dict[str, jax.ShapeDtypeStruct]
# The "weights", the "optimizer" state, and whatever else the loss keeps. Each is one item of a checkpoint.
TrainState = dict[str, Any]


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def _mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer."""
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return jnp.asarray(bits ^ bits >> 16)


def _uniform(key: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """With variance 1, as a hash of each index. jax.random takes seconds to compile, in every new run."""
    for axis in range(len(sizes)):
        key = _mix(key + _mix(jax.lax.broadcasted_iota(jnp.uint32, sizes, axis) + jnp.uint32(0x9E3779B9)))
    unit = (key >> 8).astype(jnp.float32) / (1 << 23) - 1
    return unit * math.sqrt(3)


@dataclasses.dataclass(frozen=True)
class Model:
    """It holds no arrays, so a step can be compiled from it alone. A `Decoder` gives it weights."""

    shape: Architecture
    mesh: Mesh
    dtype: str = "float32"  # of the computation
    kernel: Kernel = "plain"  # of attention over packed rows
    remat_policy: str = "none"
    gathers_once: bool = False  # each device holds all weights during a step, and sums its own gradients

    @classmethod
    def from_config(cls, config: RunConfig, shape: Architecture, mesh: Mesh, plan: StepPlan) -> Self:
        model = cls(shape, mesh, config.model.dtype, "plain", plan.remat_policy, plan.gathers_once)
        return dataclasses.replace(model, kernel=kernel_for(config, shape, model.platform, model.capability))

    @classmethod
    def on_all_devices(cls, shape: Architecture, dtype: str = "float32") -> Self:
        return cls(shape, create_mesh((1, -1, 1), jax.devices()), dtype)

    def on_one_device(self) -> Self:
        return dataclasses.replace(self, mesh=create_mesh((1, 1, 1), [self.mesh.devices.flat[0]]), gathers_once=False)

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def capability(self) -> str:
        """A GPU's compute capability."""
        return str(getattr(self.mesh.devices.flat[0], "compute_capability", ""))

    @functools.cached_property
    def specs(self) -> dict[str, WeightSpec]:
        return weight_specs(self.shape)

    @functools.cached_property
    def frozen(self) -> frozenset[str]:
        """The base of adapters. These weights have no gradient and no optimizer state, and are in no checkpoint."""
        return frozenset(base_specs(self.shape) if self.shape.lora_rank else ())

    def as_saved(self, state: TrainState) -> TrainState:
        return state | {"weights": self.trained(state["weights"])}

    def trained(self, by_weight: dict[str, Any]) -> dict[str, Any]:
        """The entries of the weights that are trained."""
        return {name: each for name, each in by_weight.items() if name not in self.frozen}

    def stored_dtype(self, name: str) -> str:
        """A matrix needs float32 only to hold its small updates. Norms are computed in it."""
        return self.dtype if name in self.frozen and self.specs[name].is_matrix else "float32"

    def abstract_weights(self) -> AbstractWeights:
        return {
            name: jax.ShapeDtypeStruct(
                spec.sizes, self.stored_dtype(name), sharding=sharding(self.mesh, spec.sizes, *spec.mesh_axes)
            )
            for name, spec in self.specs.items()
        }

    def placed(self, state: TrainState) -> TrainState:
        """Gives each abstract array the place of the weight whose name and shape it has. The others are replicated."""
        weights = self.abstract_weights()

        def with_place(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            weight = weights.get(getattr(path[-1], "key", ""))
            place = weight.sharding if weight is not None and weight.shape == leaf.shape else replicated(self.mesh)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place)

        return dict(jax.tree.map_with_path(with_place, state))

    def initial_weights(self, seed: int, scale: float = 1.0) -> Weights:
        """Those that are trained. The same for a seed on any mesh, and never whole on one device."""
        specs = self.trained(self.specs)

        def draw(keys: jax.Array) -> Weights:
            weights = {}
            for key, (name, spec) in zip(keys, specs.items(), strict=True):
                if spec.deviation is None:
                    weights[name] = jnp.full(spec.sizes, spec.start, jnp.float32)
                else:
                    deviation = spec.deviation * (1 if name == "embedding" else scale)
                    weights[name] = deviation * _uniform(key, spec.sizes)
            return weights

        keys = seeded_hashes(range(len(specs)), seed).astype("uint32")
        return dict(jax.jit(draw, out_shardings=shardings_of(self.trained(self.abstract_weights())))(keys))
