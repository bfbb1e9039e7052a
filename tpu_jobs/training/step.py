"""The sharded training and evaluation steps. A batch's arrays are [accumulation step, row, position]."""

import dataclasses
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import optax
from jax.sharding import PartitionSpec

from configs.groups import TrainingOptions
from configs.run_config import RunConfig
from tpu_jobs.huggingface.origin import began_as_an_open_model
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.mesh import AXES, constrain, create_mesh, gathered, replicated
from tpu_jobs.model.model import Model, TrainState, Weights, shardings_of
from tpu_jobs.model.rounding import dithered
from tpu_jobs.model.weight_specs import WeightSpec
from tpu_jobs.objectives import OBJECTIVES, Objective
from tpu_jobs.objectives.losses import BY_POSITION, Arrays, Loss
from tpu_jobs.progress import Limits
from tpu_jobs.step_plan import StepPlan
from tpu_jobs.training.gpu_options import gpu_options
from tpu_jobs.training.optimizer import as_named, from_named, optimizer_for

# The gradients; the loss and its metrics; and each row's loss, if the objective tells it.
Summed = tuple[Weights, dict[str, jax.Array], jax.Array | None]


def _accumulated(model: Model, loss: Loss, state: TrainState, batch: Arrays) -> Summed:
    trained = model.trained(state["weights"])

    def sums_of(trained: Weights, part: Arrays) -> tuple[jax.Array, Arrays]:
        sums = loss.sums(Decoder(model, state["weights"] | trained), state, part)
        return sums["loss"], sums

    def add_part(total: Weights, part: Arrays) -> tuple[Weights, Arrays]:
        gradients, sums = jax.grad(sums_of, has_aux=True)(trained, part)
        return optax.tree.add(total, gradients), sums

    if len(next(iter(batch.values()))) == 1:
        only = {name: array[0] for name, array in batch.items()}
        gradients, sums = jax.grad(sums_of, has_aux=True)(trained, only)
        sums = jax.tree.map(lambda each: each[None], sums)
    else:
        gradients, sums = jax.lax.scan(add_part, optax.tree.zeros_like(trained, jnp.float32), batch)
    by_position = sums.pop(BY_POSITION, None)
    return gradients, jax.tree.map(jnp.sum, sums), None if by_position is None else by_position.sum(-1)


def _map_matrices(
    function: Callable[[jax.Array, WeightSpec], jax.Array], model: Model, tree: dict[str, Any]
) -> dict[str, Any]:
    """Calls `function(array, spec)` on each array that is named like a matrix of the model."""
    specs = {name: spec for name, spec in model.specs.items() if spec.is_matrix}

    def mapped(path: Any, array: jax.Array) -> jax.Array:
        spec = specs.get(getattr(path[-1], "key", ""))
        return function(array, spec) if spec else array

    return dict(jax.tree.map_with_path(mapped, tree))


def _with_one_exchange(model: Model, loss: Loss, state: TrainState, batch: Arrays) -> Summed:
    """Each device gets all weights once, works through its rows alone, and then the gradients are summed once."""
    mesh, dtype = model.mesh, model.dtype

    def on_device(whole: TrainState, own: Arrays) -> Summed:
        # The gradients of the embedding and the output layer are sums of many parts, too many for bfloat16.
        whole = _map_matrices(lambda each, spec: each if spec.is_stacked else each.astype(jnp.float32), model, whole)
        gradients, sums, by_row = _accumulated(model.on_one_device(), loss, whole, own)
        gradients = _map_matrices(lambda each, _: each.astype(dtype), model, gradients)
        return jax.lax.psum(gradients, AXES), jax.lax.psum(sums, AXES), by_row

    everywhere, rows = PartitionSpec(), PartitionSpec(None, AXES)
    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=(everywhere, rows), out_specs=(everywhere, everywhere, rows), check_vma=False
    )
    whole = _map_matrices(lambda each, spec: gathered(each, spec, dtype, mesh), model, state)
    gradients, sums, by_row = mapped(whole, batch)
    own_part = _map_matrices(lambda each, spec: constrain(each, mesh, *spec.mesh_axes), model, gradients)
    return optax.tree.cast(own_part, jnp.float32), sums, by_row


def _dithered_matrix(weight: jax.Array, spec: WeightSpec) -> jax.Array:
    rounded = dithered(weight.astype(jnp.float32))
    return rounded.astype(jnp.bfloat16) if spec.is_stacked else rounded  # see `_with_one_exchange`


class Outputs(NamedTuple):
    sums: Arrays  # of the loss and its metrics
    terms: jax.Array  # what they are divided by
    metadata: jax.Array  # every host's, now known to all
    details: jax.Array | None  # the loss of each row in training, and of each position in evaluation
    gradient_norm: jax.Array | float = 0.0
    accepted: jax.Array | bool = False


def step_controls(rate: float, weight_decay: float, limits: Limits | None = None) -> npt.NDArray[np.float32]:
    """As one array, which is one transfer to the devices."""
    return np.array([rate, weight_decay, *(limits or Limits())], np.float32)


@dataclasses.dataclass(frozen=True)
class StepFunctions:
    model: Model
    options: TrainingOptions
    loss: Loss
    dithers: bool = False

    @classmethod
    def from_config(
        cls, config: RunConfig, objective: Objective, shape: Architecture, plan: StepPlan, devices: Sequence[Any]
    ) -> Self:
        model = Model.from_config(config, shape, create_mesh(plan.mesh, devices), plan)
        loss = pkgutil.resolve_name(objective.loss)(config.training)
        is_tuning = bool(config.model.starting_model) and objective != OBJECTIVES["text"]
        dithers = model.dtype == "bfloat16" and not shape.lora_rank and (is_tuning or began_as_an_open_model(config))
        return cls(model, config.training, loss, dithers)

    def as_computed(self, state: TrainState) -> TrainState:
        """What the loss sees. DPO's reference is dithered too, or it would differ from the model that it starts as."""
        models = {item: tree for item, tree in state.items() if item != "optimizer"}
        return _map_matrices(_dithered_matrix, self.model, models) if self.dithers else models

    def computed_weights(self, state: TrainState) -> Weights:
        """For a `Predictor`, which has to ask the very model that is trained, scored and exported."""
        weights: Weights = state["weights"]
        if not self.dithers:
            return weights
        rounded = jax.jit(self.as_computed, out_shardings={"weights": shardings_of(self.model.abstract_weights())})
        return dict(rounded({"weights": weights})["weights"])

    def _state_around(self, weights: Weights) -> TrainState:
        trained = self.model.trained(weights)
        optimizer = optimizer_for(self.options, self.model, 0.0, 0.0).init(trained)
        return {"weights": weights, "optimizer": as_named(optimizer)} | self.loss.extra_state(trained)

    def abstract_state(self) -> TrainState:
        return self.model.placed(jax.eval_shape(self._state_around, self.model.abstract_weights()))

    def initial_state(self, weights: Weights) -> TrainState:
        build = jax.jit(self._state_around, out_shardings=shardings_of(self.abstract_state()), donate_argnums=0)
        return dict(build(weights))

    def _accepts(self, loss: jax.Array, norm: jax.Array, terms: jax.Array, limits: Limits) -> jax.Array:
        room = jnp.sqrt(jnp.maximum(limits.usual_terms / jnp.maximum(terms, 1), 1))
        in_range = (loss <= limits.top_loss + room * limits.margin) & (norm <= room * limits.gradient_norm)
        # The loop runs a step ahead, and learns of the data's end from an empty batch, which must change nothing.
        return (terms > 0) & jnp.isfinite(loss + norm) & in_range

    def _train(
        self, state: TrainState, batch: Arrays, metadata: jax.Array, controls: jax.Array
    ) -> tuple[TrainState, Outputs]:
        rate, weight_decay, limits = controls[0], controls[1], Limits(*controls[2:])
        summing = _with_one_exchange if self.model.gathers_once and self.model.mesh.size > 1 else _accumulated
        gradients, sums, by_row = summing(self.model, self.loss, self.as_computed(state), batch)
        terms = self.loss.count(batch)
        gradients = optax.tree.scale(1 / jnp.maximum(terms, 1), optax.tree.cast(gradients, jnp.float32))

        trained = self.model.trained(state["weights"])
        optimizer = optimizer_for(self.options, self.model, rate, weight_decay)
        before = from_named(state["optimizer"], jax.eval_shape(optimizer.init, trained))
        updates, after = optimizer.update(gradients, before, trained)

        norm = optax.tree.norm(gradients)
        accepted = self._accepts(sums["loss"] / jnp.maximum(terms, 1), norm, terms, limits)
        updated = optax.apply_updates(trained, updates), as_named(after)
        trained, moments = optax.tree.where(accepted, updated, (trained, state["optimizer"]))  # not a branch
        state = state | {"weights": state["weights"] | trained, "optimizer": moments}
        return state, Outputs(sums, terms, metadata, by_row, norm, accepted)

    def _evaluate(self, state: TrainState, batch: Arrays, metadata: jax.Array) -> Outputs:
        state = self.as_computed(state)
        decoder = Decoder(self.model, state["weights"])
        sums = jax.lax.map(lambda part: self.loss.sums(decoder, state, part), batch)
        by_position = jax.lax.collapse(sums.pop(BY_POSITION), 0, 2) if BY_POSITION in sums else None
        return Outputs(jax.tree.map(jnp.sum, sums), self.loss.count(batch), metadata, by_position)

    @property
    def _compiler_options(self) -> dict[str, Any] | None:
        return gpu_options(self.model.mesh) if self.model.platform == "gpu" else None

    def training(self) -> jax.stages.Wrapped:
        shardings = shardings_of(self.abstract_state()), replicated(self.model.mesh)
        return jax.jit(self._train, out_shardings=shardings, donate_argnums=0, compiler_options=self._compiler_options)

    def lower_training(
        self, batch: dict[str, jax.ShapeDtypeStruct], metadata: jax.ShapeDtypeStruct
    ) -> jax.stages.Lowered:
        """Needs only shapes, so it can compile while weights and data load, or for a TPU that is not there."""
        controls = jax.ShapeDtypeStruct(step_controls(0, 0).shape, jnp.float32, sharding=replicated(self.model.mesh))
        return self.training().lower(self.abstract_state(), batch, metadata, controls)

    def evaluation(self) -> Callable[[TrainState, Arrays, jax.Array], Outputs]:
        return jax.jit(
            self._evaluate, out_shardings=replicated(self.model.mesh), compiler_options=self._compiler_options
        )
