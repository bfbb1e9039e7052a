"""The sharded training and evaluation steps. A batch's arrays are [accumulation step, row, position]."""

import dataclasses
import pkgutil
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from configs.groups import TrainingOptions
from configs.run_config import RunConfig
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.decoder import Decoder, Runtime
from tpu_jobs.model.mesh import replicated
from tpu_jobs.model.weights import TrainState, Weights, abstract_weights, placed_like, shardings_of
from tpu_jobs.objectives import Objective
from tpu_jobs.objectives.loss import BY_POSITION, Arrays, Loss
from tpu_jobs.records.health import Limits
from tpu_jobs.records.step_plan import StepPlan
from tpu_jobs.training.gradients import summed_gradients
from tpu_jobs.training.optimizer import as_named, from_named, optimizer_for
from tpu_jobs.training.rounding import with_dithered_weights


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
