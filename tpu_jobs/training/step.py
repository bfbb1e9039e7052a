"""The sharded training and evaluation steps. A batch's arrays are [accumulation step, row, position]."""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from configs.groups import TrainingOptions
from configs.run_config import RunConfig
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.decoder import Decoder, Runtime
from tpu_jobs.model.mesh import AXES, constrain, gathered, replicated
from tpu_jobs.model.weight_specs import weight_specs
from tpu_jobs.model.weights import TrainState, Weights, abstract_weights, placed_like, shardings_of
from tpu_jobs.objectives import Objective
from tpu_jobs.objectives.losses import BY_POSITION, Arrays, Loss
from tpu_jobs.progress import Limits
from tpu_jobs.step_plan import StepPlan
from tpu_jobs.training.optimizer import as_named, from_named, optimizer_for

# The gradient of a step's loss, summed over its accumulation steps and its devices.


# The gradients; the loss and its metrics; and each row's loss, if the objective tells it.
Summed = tuple[Weights, dict[str, jax.Array], jax.Array | None]


def _accumulated(shape: Architecture, runtime: Runtime, loss: Loss, state: TrainState, batch: Arrays) -> Summed:
    def sums_of(weights: Weights, part: Arrays) -> Any:
        sums = loss.sums(Decoder(shape, runtime, weights), state, part)
        return sums["loss"], sums

    def add_part(total: Weights, part: Arrays) -> Any:
        gradients, sums = jax.grad(sums_of, has_aux=True)(state["weights"], part)
        return optax.tree.add(total, gradients), sums

    if len(next(iter(batch.values()))) == 1:
        only = {name: array[0] for name, array in batch.items()}
        gradients, sums = jax.grad(sums_of, has_aux=True)(state["weights"], only)
        sums = jax.tree.map(lambda each: each[None], sums)
    else:
        gradients, sums = jax.lax.scan(add_part, optax.tree.zeros_like(state["weights"], jnp.float32), batch)
    by_position = sums.pop(BY_POSITION, None)
    return gradients, jax.tree.map(jnp.sum, sums), None if by_position is None else by_position.sum(-1)


def _map_weights(function: Callable[..., jax.Array], shape: Architecture, tree: Any) -> Any:
    """Calls `function(array, spec)` on each array that is named like a matrix of the model."""
    specs = {name: spec for name, spec in weight_specs(shape).items() if spec.is_matrix}

    def mapped(path: Any, array: jax.Array) -> jax.Array:
        spec = specs.get(getattr(path[-1], "key", ""))
        return function(array, spec) if spec else array

    return jax.tree.map_with_path(mapped, tree)


def _with_one_exchange(shape: Architecture, runtime: Runtime, loss: Loss, state: TrainState, batch: Arrays) -> Summed:
    """Each device gets all weights once, works through its rows alone, and then the gradients are summed once."""
    mesh, dtype = runtime.mesh, runtime.dtype

    def on_device(whole: TrainState, own: Arrays) -> Summed:
        # The gradients of the embedding and the output layer are sums of many parts, too many for bfloat16.
        whole = _map_weights(lambda each, spec: each if spec.is_stacked else each.astype(jnp.float32), shape, whole)
        gradients, sums, by_row = _accumulated(shape, runtime.on_one_device(), loss, whole, own)
        gradients = _map_weights(lambda each, _: each.astype(dtype), shape, gradients)
        return jax.lax.psum(gradients, AXES), jax.lax.psum(sums, AXES), by_row

    everywhere, rows = PartitionSpec(), PartitionSpec(None, AXES)
    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=(everywhere, rows), out_specs=(everywhere, everywhere, rows), check_vma=False
    )
    whole = _map_weights(lambda each, spec: gathered(each, spec, dtype, mesh), shape, state)
    gradients, sums, by_row = mapped(whole, batch)
    own_part = _map_weights(lambda each, spec: constrain(each, mesh, *spec.mesh_axes), shape, gradients)
    return optax.tree.cast(own_part, jnp.float32), sums, by_row


def summed_gradients(shape: Architecture, runtime: Runtime, loss: Loss, state: TrainState, batch: Arrays) -> Summed:
    """A batch's arrays are [accumulation step, row, position]."""
    summing = _with_one_exchange if runtime.gathers_once and runtime.mesh.size > 1 else _accumulated
    return summing(shape, runtime, loss, {item: state[item] for item in state if item != "optimizer"}, batch)


# Lets a step in bfloat16 see changes that are smaller than bfloat16 can hold.
#
# An open model's weights are whole bfloat16 values, and a short tuning moves most by far less than the gap to the next
# one. Rounded to the nearest, they would not move at all, so training would push on blindly and the float32 weights
# would overshoot. Here each weight has its own threshold instead, and so a matrix is right on average.


def dithered(weight: jax.Array) -> jax.Array:
    """As float32. The thresholds follow from a weight's place, so they are the same on any mesh and in every step."""
    place = jnp.uint32(0)
    for axis in range(weight.ndim):
        place = (place + jax.lax.broadcasted_iota(jnp.uint32, weight.shape, axis)) * jnp.uint32(0x9E3779B1)
        place = (place ^ (place >> 15)) * jnp.uint32(0x85EBCA6B)
    bits = jax.lax.bitcast_convert_type(weight, jnp.uint32) + (place >> 16)
    return jax.lax.bitcast_convert_type(bits & jnp.uint32(0xFFFF0000), jnp.float32)


def with_dithered_weights(state: TrainState, shape: Architecture) -> TrainState:
    """DPO's reference too, or it would differ from the model that it starts as."""
    specs = weight_specs(shape)

    def rounded(name: str, weight: Any) -> Any:
        if not specs[name].is_matrix:
            return weight
        # The gradients of the embedding and the output layer are sums of too many parts for bfloat16.
        return dithered(weight).astype(jnp.bfloat16 if specs[name].is_stacked else jnp.float32)

    models = {item: weights for item, weights in state.items() if item != "optimizer"}
    return state | {
        item: {name: rounded(name, each) for name, each in weights.items()} for item, weights in models.items()
    }


class Outputs(NamedTuple):
    sums: dict[str, Any]  # of the loss and its metrics
    terms: Any  # what they are divided by
    metadata: Any  # every host's, now known to all
    details: Any  # the loss of each row in training, and of each position in evaluation; None if it does not tell
    gradient_norm: Any = 0.0
    accepted: Any = False


def step_controls(rate: float, limits: Limits | None = None) -> Any:
    """As one array, which is one transfer to the devices."""
    return np.array([rate, *(limits or Limits())], np.float32)


@dataclasses.dataclass(frozen=True)
class StepFunctions:
    shape: Architecture
    runtime: Runtime
    options: TrainingOptions
    loss: Loss
    dithers: bool = False

    @classmethod
    def from_config(
        cls, config: RunConfig, objective: Objective, shape: Architecture, mesh: Mesh, plan: StepPlan | None = None
    ) -> Self:
        plan = plan or StepPlan.as_set(config)
        runtime = Runtime(mesh, config.model.dtype, config.model.attention, plan.remat_policy, plan.gathers_once)
        is_tuning = bool(config.model.starting_model) and (config.data.use_sft or config.data.use_dpo)
        loss = pkgutil.resolve_name(objective.loss)(config.training)
        return cls(shape, runtime, config.training, loss, dithers=is_tuning and config.model.dtype == "bfloat16")

    def _as_computed(self, state: TrainState) -> TrainState:
        return with_dithered_weights(state, self.shape) if self.dithers else state

    def _state_around(self, weights: Weights) -> TrainState:
        optimizer = as_named(optimizer_for(self.options, self.shape, self.runtime, 0.0).init(weights))
        return {"weights": weights, "optimizer": optimizer} | self.loss.extra_state(weights)

    def abstract_state(self) -> TrainState:
        weights = abstract_weights(self.shape, self.runtime.mesh)
        return placed_like(weights, jax.eval_shape(self._state_around, weights), self.runtime.mesh)  # type: ignore[no-any-return]

    def initial_state(self, weights: Weights) -> TrainState:
        build = jax.jit(self._state_around, out_shardings=shardings_of(self.abstract_state()), donate_argnums=0)
        return build(weights)  # type: ignore[no-any-return]

    def _accepts(self, loss: jax.Array, norm: jax.Array, terms: jax.Array, limits: Limits) -> jax.Array:
        room = jnp.sqrt(jnp.maximum(limits.usual_terms / jnp.maximum(terms, 1), 1))
        in_range = (loss <= limits.top_loss + room * limits.margin) & (norm <= room * limits.gradient_norm)
        # The loop runs a step ahead, and learns of the data's end from an empty batch, which must change nothing.
        return (terms > 0) & jnp.isfinite(loss + norm) & in_range

    def _train(self, state: TrainState, batch: Arrays, metadata: Any, controls: Any) -> tuple[TrainState, Outputs]:
        rate, limits = controls[0], Limits(*controls[1:])
        weights, terms = state["weights"], self.loss.count(batch)
        gradients, sums, by_row = summed_gradients(self.shape, self.runtime, self.loss, self._as_computed(state), batch)
        gradients = optax.tree.scale(1 / jnp.maximum(terms, 1), optax.tree.cast(gradients, jnp.float32))
        optimizer = optimizer_for(self.options, self.shape, self.runtime, rate)
        before = from_named(state["optimizer"], jax.eval_shape(optimizer.init, weights))
        updates, after = optimizer.update(gradients, before, weights)
        updated = {"weights": optax.apply_updates(weights, updates), "optimizer": as_named(after)}
        norm = optax.tree.norm(gradients)
        accepted = self._accepts(sums["loss"] / jnp.maximum(terms, 1), norm, terms, limits)
        kept = optax.tree.where(accepted, updated, {key: state[key] for key in updated})  # a selection, not a branch
        return state | kept, Outputs(sums, terms, metadata, by_row, norm, accepted)

    def _evaluate(self, state: TrainState, batch: Arrays, metadata: Any) -> Outputs:
        state = self._as_computed(state)
        model = Decoder(self.shape, self.runtime, state["weights"])
        sums = jax.lax.map(lambda part: self.loss.sums(model, state, part), batch)
        by_position = jax.lax.collapse(sums.pop(BY_POSITION), 0, 2) if BY_POSITION in sums else None
        return Outputs(jax.tree.map(jnp.sum, sums), self.loss.count(batch), metadata, by_position)

    def lower_training(self, batch: Arrays, metadata: Any) -> Any:
        """Needs only shapes, so it can compile while weights and data load, or for a TPU that is not there."""
        state, everywhere = self.abstract_state(), replicated(self.runtime.mesh)
        step = jax.jit(self._train, out_shardings=(shardings_of(state), everywhere), donate_argnums=0)
        controls = jax.ShapeDtypeStruct(step_controls(0.0).shape, jnp.float32, sharding=everywhere)
        return step.lower(state, batch, metadata, controls)

    def evaluation(self) -> Any:
        return jax.jit(self._evaluate, out_shardings=replicated(self.runtime.mesh))
