import optax
import pytest

from configs.groups import TrainingOptions
from tpu_jobs.training.schedule import learning_rate


def test_schedules():
    cosine = TrainingOptions(learning_rate=1)
    reference = optax.cosine_decay_schedule(1, 89, alpha=0.1)
    expected = [(step + 1) / 10 for step in range(10)] + [float(reference(step)) for step in range(140)]
    assert [learning_rate(cosine, 100, step) for step in range(150)] == pytest.approx(expected, abs=1e-6)
    wsd = TrainingOptions(learning_rate=1, lr_schedule_type="wsd")
    assert [learning_rate(wsd, 100, step) for step in (0, 9, 89, 94, 99, 500)] == pytest.approx(
        [0.1, 1, 1, 0.55, 0.1, 0.1]
    )
    assert learning_rate(cosine, 1, 0) == 1
