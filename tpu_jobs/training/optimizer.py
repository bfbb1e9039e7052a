"""The optimizer: its learning rate, its update, and its state in the form that checkpoints hold."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from configs.groups import TrainingOptions
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.decoder import Runtime
from tpu_jobs.model.weight_specs import weight_specs
from tpu_jobs.training.muon import scale_by_muon_and_adam


def learning_rate(options: TrainingOptions, schedule_steps: int, step: int) -> float:
    """Computed on the host, so that a change of schedule needs no new compilation."""
    warmup = max(int(options.warmup_steps_fraction * schedule_steps), options.min_warmup_steps or 0)
    if step < warmup:
        return options.peak_rate * (step + 1) / warmup
    if options.lr_schedule_type == "cosine":
        left = (1 + math.cos(math.pi * min((step - warmup) / max(schedule_steps - 1 - warmup, 1), 1))) / 2
    else:
        decay = min(int(options.wsd_decay_steps_fraction * schedule_steps), schedule_steps - warmup)
        left = min(max(schedule_steps - 1 - step, 0) / decay, 1) if decay else 1.0
    final = options.learning_rate_final_fraction
    return options.peak_rate * (final + (1 - final) * left)


def _clip(limit: float) -> optax.GradientTransformation:
    """Optax's own selects between two copies of each gradient, which takes several more passes over memory."""
    return optax.stateless(lambda tree, _: optax.tree.scale(limit / jnp.maximum(optax.tree.norm(tree), limit), tree))


def optimizer_for(
    options: TrainingOptions, shape: Architecture, runtime: Runtime, rate: Any
) -> optax.GradientTransformation:
    """`rate` is this step's, and an argument of the compiled step."""
    limit = options.gradient_clipping_threshold
    decayed = {name: spec.is_matrix for name, spec in weight_specs(shape).items()}
    if options.opt_type == "muon":
        direction = scale_by_muon_and_adam(options, shape, runtime)
    else:
        direction = optax.scale_by_adam(options.adam_b1, options.adam_b2, options.adam_eps)
    return optax.chain(
        _clip(limit) if limit else optax.identity(),
        direction,
        optax.add_decayed_weights(options.adam_weight_decay, decayed),
        optax.scale_by_learning_rate(rate),
    )


def _names(path: Any) -> list[str]:
    """Without the positions in a chain, so that adding a transformation to one leaves checkpoints readable."""
    return [jax.tree_util.keystr((key,), simple=True) for key in path if not isinstance(key, jax.tree_util.SequenceKey)]


def as_named(state: optax.OptState) -> dict[str, Any]:
    """As nested dictionaries: for AdamW, `count`, `mu` and `nu`."""
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        *parents, name = _names(path)
        level = functools.reduce(lambda level, parent: level.setdefault(parent, {}), parents, named)
        if name in level:
            raise ValueError(f"Two transformations keep a {name}. Join them with optax.named_chain.")
        level[name] = leaf
    return named


def from_named(named: dict[str, Any], abstract: optax.OptState) -> optax.OptState:
    return jax.tree.map_with_path(lambda path, _: functools.reduce(operator.getitem, _names(path), named), abstract)
