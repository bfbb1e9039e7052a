import math

import numpy as np
import pytest

from tpu_jobs.progress import Health, Limits, has_forgotten, is_ruined


def after(losses, guessing=10):
    health = Health()
    for step, loss in enumerate(losses):
        health = health.after_update(step, loss, 0.5, 1000, guessing)
    return health


@pytest.mark.parametrize("noise", [0.01, 0.2, 0.6])
def test_a_falling_noisy_loss_stays_inside_its_limits_and_a_spike_does_not(noise):
    rng, health = np.random.default_rng(0), Health()
    for step in range(1500):
        loss, limits = 3 + 7 * math.exp(-step / 50) + noise * rng.normal(), health.limits(step)
        assert loss < limits.top_loss + limits.margin
        health = health.after_update(step, loss, 0.5, 1000, 10)
    assert limits.top_loss + limits.margin < 4.6 + 10 * noise and len(health.recent) <= 33


def test_limits_do_not_depend_on_whether_the_step_before_has_been_fetched():
    losses = np.random.default_rng(0).uniform(3, 4, 60).tolist()
    assert all(after(losses[:step]).limits(step) == after(losses[: step - 1]).limits(step) for step in range(1, 60))
    assert after(losses[:10]).limits(10) == Limits() != after(losses[:11]).limits(11)


def test_only_good_steps_after_a_checkpoint_show_it_to_be_sound():
    assert after([9] * 8).sound_until == after([9] * 8 + [300, 9, 9, 300]).sound_until == 5
    assert after([9, 300, 300, 300]).sound_until == 0


@pytest.mark.parametrize(
    ("loss", "starting", "highest", "ruined"),
    [
        (6.0, 2, 50, False),
        (6.2, 2, 6.2, True),
        (7.3, 7, 7.4, False),
        (7.4, 7, 7.4, True),
        (6.2, 7, 7.1, False),
        (6.2, 7, 50, True),
        (math.nan, 7, 7, True),
    ],
)
def test_ruin_is_no_better_than_guessing_after_having_got_worse(loss, starting, highest, ruined):
    assert is_ruined(loss, 6.2, starting, highest) == ruined


def test_a_trained_model_may_lose_some_of_its_lead_over_guessing_but_not_most():
    assert [has_forgotten(loss, 6.2, 2) for loss in (2.5, 4, 4.2)] == [False, False, True]
    assert not has_forgotten(6.15, 6.2, 6)
