import jax
import numpy as np
import optax
import pytest

from tpu_jobs.training.optimizer import as_named, from_named

WEIGHTS = {"matrix": np.ones((4, 3), np.float32), "scale": np.ones(3, np.float32)}


@pytest.mark.parametrize(
    "optimizer",
    [optax.contrib.muon(0.1), optax.named_chain(("a", optax.trace(0.9)), ("b", optax.trace(0.5)))],
    ids=["muon", "named_chain"],
)
def test_a_state_comes_back_from_its_names(optimizer):
    _, state = optimizer.update(WEIGHTS, optimizer.init(WEIGHTS), WEIGHTS)
    back = from_named(as_named(state), jax.eval_shape(optimizer.init, WEIGHTS))
    jax.tree.map(np.testing.assert_array_equal, back, state)


def test_two_states_of_one_name_are_refused():
    with pytest.raises(ValueError, match="named_chain"):
        as_named(optax.chain(optax.trace(0.9), optax.trace(0.5)).init(WEIGHTS))
