"""The sharded training and evaluation steps. A batch's arrays are [accumulation step, row, position]."""

import dataclasses
import pkgutil
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from configs.groups import TrainingOptions
from configs.run_config import RunConfig
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.decoder import Decoder, Runtime
from tpu_jobs.model.mesh import replicated
from tpu_jobs.model.weights import TrainState, Weights, abstract_weights, placed_like, shardings_of
from tpu_jobs.objectives import Objective
from tpu_jobs.objectives.loss import Arrays, Loss
from tpu_jobs.training.optimizer import as_named, from_named, optimizer_for


class Outputs(NamedTuple):
    sums: dict[str, Any]  # of the loss and its metrics
    terms: Any  # what they are divided by
    gradient_norm: Any
    metadata: Any  # every host's, now known to all


@dataclasses.dataclass(frozen=True)
class StepFunctions:
    shape: Architecture
    runtime: Runtime
    options: TrainingOptions
    loss: Loss

    @classmethod
    def from_config(cls, config: RunConfig, objective: Objective, shape: Architecture, mesh: Mesh) -> Self:
        runtime = Runtime(mesh, config.model.dtype, config.model.attention, config.model.remat_policy)
        return cls(shape, runtime, config.training, pkgutil.resolve_name(objective.loss)(config.training))

    def _state_around(self, weights: Weights) -> TrainState:
        optimizer = as_named(optimizer_for(self.options, self.shape, 0.0).init(weights))
        return {"weights": weights, "optimizer": optimizer} | self.loss.extra_state(weights)

    def abstract_state(self) -> TrainState:
        weights = abstract_weights(self.shape, self.runtime.mesh)
        return placed_like(weights, jax.eval_shape(self._state_around, weights), self.runtime.mesh)  # type: ignore[no-any-return]

    def initial_state(self, weights: Weights) -> TrainState:
        build = jax.jit(self._state_around, out_shardings=shardings_of(self.abstract_state()), donate_argnums=0)
        return build(weights)  # type: ignore[no-any-return]

    def _sums(self, weights: Weights, state: TrainState, batch: Arrays) -> tuple[jax.Array, dict[str, jax.Array]]:
        sums = self.loss.sums(Decoder(self.shape, self.runtime, weights), state, batch)
        return sums["loss"], sums

    def _summed_gradients(self, state: TrainState, batch: Arrays) -> tuple[Weights, dict[str, jax.Array]]:
        def of_part(part: Arrays) -> Any:
            return jax.grad(self._sums, has_aux=True)(state["weights"], state, part)

        if len(next(iter(batch.values()))) == 1:
            return of_part({name: array[0] for name, array in batch.items()})  # type: ignore[no-any-return]

        def add_part(total: Weights, part: Arrays) -> Any:
            gradients, sums = of_part(part)
            return optax.tree.add(total, gradients), sums

        gradients, sums = jax.lax.scan(add_part, optax.tree.zeros_like(state["weights"]), batch)
        return gradients, jax.tree.map(jnp.sum, sums)

    def _train(self, state: TrainState, batch: Arrays, metadata: Any, rate: Any) -> tuple[TrainState, Outputs]:
        weights, terms = state["weights"], self.loss.count(batch)
        gradients, sums = self._summed_gradients(state, batch)
        gradients = optax.tree.scale(1 / jnp.maximum(terms, 1), gradients)
        optimizer = optimizer_for(self.options, self.shape, rate)
        before = from_named(state["optimizer"], jax.eval_shape(optimizer.init, weights))
        updates, after = optimizer.update(gradients, before, weights)
        updated = {"weights": optax.apply_updates(weights, updates), "optimizer": as_named(after)}
        # The loop runs a step ahead, and learns of the data's end from an empty batch, which must change nothing.
        kept = optax.tree.where(terms > 0, updated, {key: state[key] for key in updated})
        return state | kept, Outputs(sums, terms, optax.tree.norm(gradients), metadata)

    def _evaluate(self, state: TrainState, batch: Arrays, metadata: Any) -> Outputs:
        _, sums = self._sums(state["weights"], state, {name: array[0] for name, array in batch.items()})
        return Outputs(sums, self.loss.count(batch), jnp.zeros(()), metadata)

    def lower_training(self, batch: Arrays, metadata: Any) -> Any:
        """Needs only shapes, so it can compile while weights and data load, or for a TPU that is not there."""
        state, everywhere = self.abstract_state(), replicated(self.runtime.mesh)
        step = jax.jit(self._train, out_shardings=(shardings_of(state), everywhere), donate_argnums=0)
        return step.lower(state, batch, metadata, jax.ShapeDtypeStruct((), jnp.float32, sharding=everywhere))

    def evaluation(self) -> Any:
        return jax.jit(self._evaluate, out_shardings=replicated(self.runtime.mesh))
