"""A few seeds of the simulation. `python -m benchmarks cloud` runs a thousand for each launcher."""

from unittest import mock

import pytest

from headrace.errors import HeadraceError
from tests.support.simulation.faults import LAUNCHERS, simulate
from tests.support.simulation.spot import share_of_paid_time_in_kept_steps
from tpu_jobs.launchers.cloud.launcher import CloudLauncher
from tpu_jobs.protocol.history import Usage


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_no_leak_no_second_job_no_false_success_and_no_giving_up(launcher):
    seen = [simulate(launcher, seed) for seed in range(8)]
    assert sum(each["completed runs"] for each in seen) >= 5 and simulate(launcher, 3) == seen[3]


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (mock.patch.object(CloudLauncher, "release", lambda self, job: Usage()), AssertionError, "leaked|two jobs"),
        (mock.patch("tpu_jobs.protocol.job_folder.WATCHER_OUTAGE_TIMEOUT_SECONDS", 30), HeadraceError, "keeps failing"),
    ],
)
def test_the_simulation_notices_a_watcher_that_is_wrong(fault, error, words):
    with fault, pytest.raises(error, match=words):
        for seed in range(20):
            simulate("queued_resource", seed)


@pytest.mark.drill
def test_a_spot_run_of_the_8b_preset_keeps_most_of_what_it_pays_for():
    share, checkpoint_bytes = share_of_paid_time_in_kept_steps("queued_resource", hours=7)
    assert 0.85 <= share < 1 and checkpoint_bytes > 90e9
