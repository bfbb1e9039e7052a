import jax.numpy as jnp
import numpy as np
import pytest

from tpu_jobs.model.rounding import dithered


def test_whole_bfloat16_values_stay_and_a_change_too_small_for_them_shows_on_average():
    whole = np.random.default_rng(0).uniform(0.1, 0.4, (3, 200, 300)).astype(jnp.bfloat16).astype(np.float32)
    whole[1] *= -1
    moved = whole + np.float32(5e-5)
    assert (dithered(whole) == whole).all() and (moved.astype(jnp.bfloat16) == whole).all()
    seen = np.asarray(dithered(moved))
    assert (seen.astype(jnp.bfloat16) == seen).all()
    assert (seen - whole).mean((1, 2)) == pytest.approx(5e-5, rel=0.1)
