"""The device mesh, and where each array lives on it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from headrace.errors import SettingsError
from tpu_jobs.model.weight_specs import WeightSpec

AXES = ("data", "fsdp", "tensor")
BATCH = ("data", "fsdp")
Axis = str | tuple[str, ...] | None


def create_mesh(sizes: Sequence[int], devices: Sequence[Any]) -> Mesh:
    given = math.prod(size for size in sizes if size > 0)
    shape = [size if size > 0 else len(devices) // given for size in sizes]
    if math.prod(shape) != len(devices):
        asked = ", ".join(f"ici_{axis}_parallelism={size}" for axis, size in zip(AXES, sizes, strict=True))
        raise SettingsError(f"{asked} cannot cover the job's {len(devices)} device(s): their product must equal that.")
    if devices[0].platform == "tpu" and len(devices) > 1:  # neighbours on an axis should be neighbours on the torus
        return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), AXES)
    return Mesh(np.array(devices).reshape(shape), AXES)


def sharding(mesh: Mesh, shape: Sequence[int], *axes: Axis) -> NamedSharding:
    """A dimension that its axis does not divide stays whole, so that any vocabulary or batch size works."""

    def fitting(size: int, axis: Axis) -> Axis:
        names = (axis,) if isinstance(axis, str) else axis or ()
        return axis if size % math.prod(mesh.shape[name] for name in names) == 0 else None

    return NamedSharding(mesh, PartitionSpec(*map(fitting, shape, axes)))


def constrain(array: jax.Array, mesh: Mesh, *axes: Axis) -> jax.Array:
    if mesh.size == 1:
        return array
    return jax.lax.with_sharding_constraint(array, sharding(mesh, array.shape, *axes))  # type: ignore[no-any-return]


def replicated(mesh: Mesh) -> NamedSharding:
    return sharding(mesh, ())


def gathered(weight: jax.Array, spec: WeightSpec, dtype: str, mesh: Mesh) -> jax.Array:
    """Cast where it lies, so that it travels in the precision in which it is used."""
    return constrain(constrain(weight.astype(dtype), mesh, *spec.mesh_axes), mesh)


def works_by_device(mesh: Mesh, rows: int) -> bool:
    """Tensor parallelism is chosen to keep large weights in pieces, so under it they stay so."""
    return mesh.shape["tensor"] == 1 and rows % mesh.size == 0


def with_whole_weight(
    function: Callable[..., Any], weight: jax.Array, spec: WeightSpec, dtype: str, mesh: Mesh, *by_row: jax.Array
) -> Any:
    """`function(weight, *by_row)`. It gets the weight in float32, in which a device then sums its gradient.

    Left to the compiler, a weight that is used in a loop is gathered, and its gradient summed, in every trip."""
    if mesh.size == 1 or not works_by_device(mesh, len(by_row[0])):
        return function(weight, *by_row)

    def on_device(whole: jax.Array, *own: jax.Array) -> Any:
        return function(whole.astype(jnp.float32), *own)

    rows = PartitionSpec(BATCH)
    places = PartitionSpec(), *(rows for _ in by_row)
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=places, out_specs=rows, check_vma=False)
    return mapped(gathered(weight, spec, dtype, mesh), *by_row)
