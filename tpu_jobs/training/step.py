"""The sharded training and evaluation steps. A batch's arrays are [accumulation step, row, position]."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from configs.groups import TrainingOptions
from configs.run_config import RunConfig
from tpu_jobs.checkpoints import TrainState
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.decoder import Decoder, Runtime
from tpu_jobs.model.mesh import replicated
from tpu_jobs.model.weights import Weights, abstract_weights, is_norm, shardings_of
from tpu_jobs.training.losses import Arrays, loss_terms, next_token_loss, preference_loss


class Outputs(NamedTuple):
    loss_sum: Any
    terms: Any
    gradient_norm: Any
    ledger: Any  # every host's notes on its rows, now known to all


@dataclasses.dataclass(frozen=True)
class Steps:
    shape: Architecture
    runtime: Runtime
    options: TrainingOptions
    pairs: bool = False

    @classmethod
    def from_config(cls, config: RunConfig, shape: Architecture, mesh: Mesh) -> Self:
        runtime = Runtime(mesh, config.model.dtype, config.model.attention, config.model.remat_policy)
        return cls(shape, runtime, config.training, config.data.use_dpo)

    def abstract_state(self) -> TrainState:
        weights = abstract_weights(self.shape, self.runtime.mesh)
        count = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated(self.runtime.mesh))
        state = {"weights": weights, "optimizer": {"count": count, "mu": weights, "nu": weights}}
        return state | ({"reference": weights} if self.pairs else {})

    def initial_state(self, weights: Weights) -> TrainState:
        def around(weights: Weights) -> TrainState:
            state = {"weights": weights, "optimizer": optax.scale_by_adam().init(weights)._asdict()}
            return state | ({"reference": jax.tree.map(jnp.copy, weights)} if self.pairs else {})

        build = jax.jit(around, out_shardings=shardings_of(self.abstract_state()), donate_argnums=0)
        return build(weights)  # type: ignore[no-any-return]

    def _loss_sum(self, weights: Weights, state: TrainState, batch: Arrays) -> jax.Array:
        model = Decoder(self.shape, self.runtime, weights)
        if not self.pairs:
            return next_token_loss(model, batch)
        return preference_loss(
            model, Decoder(self.shape, self.runtime, state["reference"]), batch, self.options.dpo_beta
        )

    def _summed_gradients(self, state: TrainState, batch: Arrays) -> tuple[jax.Array, Weights]:
        of_part = functools.partial(jax.value_and_grad(self._loss_sum), state["weights"], state)
        if len(next(iter(batch.values()))) == 1:
            return of_part({name: array[0] for name, array in batch.items()})
        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, state["weights"])
        return jax.lax.scan(lambda total, part: (jax.tree.map(jnp.add, total, of_part(part)), None), zeros, batch)[0]

    def _train(self, state: TrainState, batch: Arrays, ledger: Any, rate: Any) -> tuple[TrainState, Outputs]:
        options, terms = self.options, loss_terms(batch)
        loss_sum, gradients = self._summed_gradients(state, batch)
        scale = 1 / jnp.maximum(terms, 1)
        norm = optax.tree.norm(gradients) * scale
        if limit := options.gradient_clipping_threshold:
            scale *= limit / jnp.maximum(norm, limit)
        adam = optax.scale_by_adam(options.adam_b1, options.adam_b2, options.adam_eps)
        updates, moments = adam.update(optax.tree.scale(scale, gradients), optax.ScaleByAdamState(**state["optimizer"]))
        weights = {
            name: weight - rate * (updates[name] + (0 if is_norm(name) else options.adam_weight_decay * weight))
            for name, weight in state["weights"].items()
        }
        # The loop runs a step ahead, and learns of the data's end from an empty batch, which must change nothing.
        updated = {"weights": weights, "optimizer": moments._asdict()}
        kept = jax.tree.map(
            lambda new, old: jnp.where(terms > 0, new, old), updated, {key: state[key] for key in updated}
        )
        return state | kept, Outputs(loss_sum, terms, norm, ledger)

    def _evaluate(self, state: TrainState, batch: Arrays, ledger: Any) -> Outputs:
        loss_sum = self._loss_sum(state["weights"], state, {name: array[0] for name, array in batch.items()})
        return Outputs(loss_sum, loss_terms(batch), jnp.zeros(()), ledger)

    def lower_training(self, batch: Arrays, ledger: Any) -> Any:
        """Needs only shapes, so it can compile while weights and data load, or for a TPU that is not there."""
        state, everywhere = self.abstract_state(), replicated(self.runtime.mesh)
        step = jax.jit(self._train, out_shardings=(shardings_of(state), everywhere), donate_argnums=0)
        return step.lower(state, batch, ledger, jax.ShapeDtypeStruct((), jnp.float32, sharding=everywhere))

    def evaluation(self) -> Any:
        return jax.jit(self._evaluate, out_shardings=replicated(self.runtime.mesh))
