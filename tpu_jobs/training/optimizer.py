"""The optimizer: its learning rate, its update, and its state in the form that checkpoints hold."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from configs.groups import TrainingOptions
from tpu_jobs.model.mesh import AXES, constrain
from tpu_jobs.model.model import Model, Weights

_SIZE_OF_ADAM_S_UPDATE = 0.2  # its usual root mean square, as arXiv 2502.16982 measured it


def _orthogonalized(stacks: Weights) -> Weights:
    """Optax's iteration alone: the momentum is kept apart, where its weight lies and in float32.

    Matrices of one size go through it together, since each loop takes long to compile."""
    each_layer = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=each_layer)
    tall = {name for name, stack in stacks.items() if stack.shape[1] > stack.shape[2]}
    wide = {name: stack.mT if name in tall else stack for name, stack in stacks.items()}
    done: Weights = {}
    for size in sorted({stack.shape for stack in wide.values()}):
        names = [name for name, stack in wide.items() if stack.shape == size]
        joined = jnp.concatenate([wide[name] for name in names])
        done |= zip(names, jnp.split(muon.update(joined, muon.init(joined))[0], len(names)), strict=True)
    return {name: stack.mT if name in tall else stack for name, stack in done.items()}


def _matrix_updates(momenta: Weights, model: Model) -> Weights:
    """Each device takes whole layers, since a matrix in pieces would need collectives in every iteration."""
    mesh, by_layer = model.mesh, PartitionSpec(AXES)
    layers = model.shape.base_num_decoder_layers

    def where_its_weight_lies(stacks: Weights) -> Weights:
        return {name: constrain(stack, mesh, *model.specs[name].mesh_axes) for name, stack in stacks.items()}

    padding = (0, -layers % mesh.size), (0, 0), (0, 0)
    stacks = {name: jnp.pad(each.astype(model.dtype), padding) for name, each in momenta.items()}
    mapped = jax.shard_map(_orthogonalized, mesh=mesh, in_specs=by_layer, out_specs=by_layer, check_vma=False)
    stacks = where_its_weight_lies(mapped(where_its_weight_lies(stacks)))
    return {
        name: stack[:layers].astype(jnp.float32) * (_SIZE_OF_ADAM_S_UPDATE * math.sqrt(max(stack.shape[1:])))
        for name, stack in stacks.items()
    }


def _embedding_factor(embedding_VxD: jax.Array) -> jax.Array:
    """A rate that suits a matrix, whose entries are near 1/sqrt(width), hardly moves an embedding with entries near 1.

    It goes by the entries that are there, since those of a model from elsewhere are often as small as a matrix's."""
    root_of_width = math.sqrt(embedding_VxD.shape[1])
    return jnp.clip(jnp.sqrt(jnp.mean(embedding_VxD**2)) * root_of_width, 1, root_of_width)


def scale_by_muon_and_adam(options: TrainingOptions, model: Model) -> optax.GradientTransformation:
    """Muon for the layers' matrices, and Adam for the embedding, the output layer and the norms.

    Not `optax.partition`, whose private names would become the checkpoints' format."""
    matrices = [name for name, spec in model.trained(model.specs).items() if spec.is_stacked and spec.is_matrix]
    momentum = optax.trace(options.momentum, nesterov=True)
    adam = optax.scale_by_adam(options.momentum, options.adam_b2, options.adam_eps)

    def split(tree: Weights) -> tuple[Weights, Weights]:
        return {name: tree[name] for name in matrices}, {name: tree[name] for name in tree if name not in matrices}

    def init(weights: Any) -> Any:
        for_muon, for_adam = split(weights)
        return {"muon": momentum.init(for_muon), "adam": adam.init(for_adam)}

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        for_muon, for_adam = split(gradients)
        momenta: Any
        updates: Any
        momenta, muon_state = momentum.update(for_muon, state["muon"])
        updates, adam_state = adam.update(for_adam, state["adam"])
        updates |= _matrix_updates(momenta, model)
        if "embedding" in updates and not model.shape.logits_via_embedding:
            updates["embedding"] *= _embedding_factor(weights["embedding"])
        return updates, {"muon": muon_state, "adam": adam_state}

    return optax.GradientTransformation(init, update)


def learning_rate(options: TrainingOptions, schedule_steps: int, step: int) -> float:
    """Computed on the host, so that a change of schedule needs no new compilation."""
    warmup = max(int(options.warmup_share * schedule_steps), options.min_warmup_steps or 0)
    if step < warmup:
        return options.peak_rate * (step + 1) / warmup
    if options.lr_schedule_type == "linear":  # zero comes after the last step, so that no batch is wasted
        left = max(schedule_steps - step, 1) / max(schedule_steps - warmup, 1)
    elif options.lr_schedule_type == "wsd":
        decay = min(int(options.wsd_decay_steps_fraction * schedule_steps), schedule_steps - warmup)
        left = min(max(schedule_steps - 1 - step, 0) / decay, 1) if decay else 1.0
    else:
        left = (1 + math.cos(math.pi * min((step - warmup) / max(schedule_steps - 1 - warmup, 1), 1))) / 2
    final = options.final_share
    return options.peak_rate * (final + (1 - final) * left)


def _clip(limit: float) -> optax.GradientTransformation:
    """Optax's own selects between two copies of each gradient, which takes several more passes over memory."""
    return optax.stateless(lambda tree, _: optax.tree.scale(limit / jnp.maximum(optax.tree.norm(tree), limit), tree))


def optimizer_for(
    options: TrainingOptions, model: Model, rate: jax.Array | float, weight_decay: jax.Array | float
) -> optax.GradientTransformation:
    """The last two are arguments of the compiled step, so that a night with other values compiles nothing."""
    limit = options.gradient_clipping_threshold
    decayed = {name: spec.is_matrix for name, spec in model.trained(model.specs).items()}
    if options.opt_type == "muon":
        direction = scale_by_muon_and_adam(options, model)
    else:
        direction = optax.scale_by_adam(options.momentum, options.adam_b2, options.adam_eps)
    return optax.chain(
        _clip(limit) if limit else optax.identity(),
        direction,
        optax.add_decayed_weights(weight_decay, decayed),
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
