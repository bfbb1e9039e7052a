import jax
import numpy as np
import optax
import pytest

from configs.groups import TrainingOptions
from tpu_jobs.training.optimizer import as_named, from_named, learning_rate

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


def test_schedules():
    cosine = TrainingOptions(learning_rate=1)
    reference = optax.cosine_decay_schedule(1, 89, alpha=0.1)
    expected = [(step + 1) / 10 for step in range(10)] + [float(reference(step)) for step in range(140)]
    assert [learning_rate(cosine, 100, step) for step in range(150)] == pytest.approx(expected, abs=1e-6)
    wsd = TrainingOptions(learning_rate=1, lr_schedule_type="wsd")
    assert [learning_rate(wsd, 100, step) for step in (0, 9, 89, 94, 99, 500)] == pytest.approx(
        [0.1, 1, 1, 0.55, 0.1, 0.1]
    )
    linear = TrainingOptions(learning_rate=1, lr_schedule_type="linear")
    expected = [*optax.linear_schedule(1, 0, 90)(np.arange(90)).tolist(), 1 / 90]
    assert [learning_rate(linear, 100, step) for step in range(10, 101)] == pytest.approx(expected, abs=1e-6)
    assert learning_rate(cosine, 1, 0) == learning_rate(linear, 1, 0) == 1
