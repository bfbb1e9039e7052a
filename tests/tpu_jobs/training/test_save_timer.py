import pytest

from configs.loader import load_config
from tpu_jobs.training.loop import SaveTimer


@pytest.mark.parametrize(
    ("settings", "minutes"),
    [
        ([], [10, 20, 30]),
        (["provisioning_model=spot"], [1, 2, 4, 8, 16, 26]),
        (["provisioning_model=spot", "checkpoint_seconds=0"], []),
    ],
)
def test_a_spot_job_saves_early_and_then_as_rarely_as_any(settings, minutes):
    timer, saves = SaveTimer(load_config(["tiny", *settings])), []
    timer.start(5000)
    for second in range(35 * 60):
        if timer.is_due(5000 + second):
            timer.note_save(5000 + second)
            saves.append(second // 60)
    assert saves == minutes
