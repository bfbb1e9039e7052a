import math

import jax
import numpy as np
import optax
import pytest

from configs.groups import TrainingOptions
from tests.support.commands import metrics
from tests.support.model import SHAPE
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.model import Model
from tpu_jobs.training.optimizer import as_named, optimizer_for

RATE = 0.01
OPTIONS = TrainingOptions(opt_type="muon", gradient_clipping_threshold=0)
MATRICES = {"query", "key", "value", "out", "gate", "up", "down"}


@pytest.fixture(scope="module")
def small(devices):
    return Model(SHAPE, create_mesh((1, 1, 1), devices[:1]))


def last_update(optimizer, weights, gradients):
    state, update = optimizer.init(weights), jax.jit(optimizer.update)
    for each in gradients:
        updates, state = update(each, state, weights)
    return updates, state


def random_like(weights, count):
    rng = np.random.default_rng(0)
    return [jax.tree.map(lambda each: rng.normal(size=each.shape).astype("f"), weights) for _ in range(count)]


def test_each_layer_s_matrix_gets_optax_s_muon_and_the_rest_its_adamw(small):
    weights = small.initial_weights(0)
    gradients = random_like(weights, 60)  # by then Optax's correction of the momentum's bias has faded
    updates, state = last_update(optimizer_for(OPTIONS, small, RATE, 0.1), weights, gradients)

    def as_plain_matrices(tree):
        return {f"{name}{layer}": tree[name][layer] for name in MATRICES for layer in range(2)}

    muon = optax.contrib.muon(RATE, beta=0.9, weight_decay=0.1, consistent_rms=0.2)
    expected, _ = last_update(muon, as_plain_matrices(weights), [*map(as_plain_matrices, gradients)])
    for name, update in as_plain_matrices(updates).items():
        np.testing.assert_allclose(update, expected[name], atol=1e-5)

    adamw = optax.adamw(RATE, b2=0.95, weight_decay=0.1, mask={name: "norm" not in name for name in weights})
    expected, _ = last_update(adamw, weights, gradients)
    for name in ("unembedding", "attention_norm", "mlp_norm", "final_norm"):
        np.testing.assert_allclose(updates[name], expected[name], atol=1e-7)
    stored = as_named(state)
    assert {*stored["muon"]["trace"]} == MATRICES and {*stored["adam"]} == {"count", "mu", "nu"}


@pytest.mark.parametrize(("scale", "tied", "factor"), [(1, False, math.sqrt(32)), (0.02, False, 1), (20, True, 1)])
def test_only_a_large_embedding_of_its_own_gets_a_higher_rate(small, scale, tied, factor):
    model = Model(SHAPE.replace(logits_via_embedding=tied), small.mesh)
    weights = model.initial_weights(0)
    weights["embedding"] *= scale
    optimizer = optimizer_for(OPTIONS, model, RATE, 0)
    updates, _ = last_update(optimizer, weights, random_like(weights, 1))
    assert np.median(np.abs(updates["embedding"])) == pytest.approx(RATE * factor, rel=0.02)


@pytest.mark.drill
def test_a_muon_run_resumes_to_the_same_bits_and_keeps_its_optimizer(train, tmp_path):
    muon = {"opt_type": "muon", "learning_rate_schedule_steps": 12}
    whole = train(run_name="whole", **muon).ok()
    train(steps=6, **muon).ok()
    train(steps=12, opt_type="adamw").refused(2, "opt_type was muon and is now adamw")
    train(run_name="branch", opt_type="adamw", load_full_state_path=tmp_path / "run").refused(2, "opt_type was muon")
    assert metrics(train(**muon).ok()["run_dir"], "loss") == metrics(whole["run_dir"], "loss")
    assert whole["train_loss"] < metrics(whole["run_dir"], "loss")[0]
