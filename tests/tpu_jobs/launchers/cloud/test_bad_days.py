"""Late hosts, bad chips and outages, with the real startup script and the real job."""

import signal
import time

import pytest

from headrace import storage
from tests.support.cloud.resources import Fate
from tpu_jobs.protocol.job_folder import JobFolder

pytestmark = pytest.mark.drill


def test_hosts_that_start_apart_meet_and_a_notice_and_a_bad_chip_each_mean_another_slice(run, cloud, digests):
    cloud.fates = [Fate(ready_after=3, hosts_after=(0, 10**6), runs_shutdown_script=False)]
    cloud.worker_metadata_is_late, (first, second) = True, (JobFolder.of_attempt(run.folder, n) for n in (1, 2))
    settings = {"steps": 10**6, "checkpoint_period": 10**6, "max_preemptions": 2, "stall_timeout_seconds": 3000}
    with run.start("compute_engine", "v5p-16", **settings) as command:
        command.wait_for(lambda: cloud.created and cloud.created[0].state == "RUNNING", 0.2)
        cloud.worker_metadata_is_late = False
        command.wait_for(lambda: b"Waiting for 1 host" in storage.read_from(first.log(0), 0), 0.5)
        cloud.machines[1].boot()
        command.wait_for(run.training(1), 0.5)
        cloud.created[0].preempt()
        command.wait_for(run.training(2), 0.5)
        (saved,) = run.folder.checkpoint_steps()
        (cloud.machines[3].home / "tpu-logs/tpu_driver.INFO").write_text("the driver's last words")
        (trainer,) = (each for each in cloud.machines[3].processes() if "tpu_jobs.trainer" in each.cmdline())
        trainer.send_signal(signal.SIGSEGV)
        command.wait_for(lambda: len(cloud.created) == 3, 0.5)
        command.process.terminate()
        assert command.finish().refused(1)["status"] == "cancelled" and cloud.is_empty()
    preempted, bad_chip, _ = run.endings()
    assert preempted["kind"] == "preempted" and bad_chip["kind"] == "lost" and second.tpu_log(1) in bad_chip["message"]
    assert b"the driver's last words" in storage.read(second.tpu_log(1))
    assert [line["batch_digest"] for line in run.lines()][:saved] == digests(saved)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("seconds", "begins_at"),
    [
        (50, "/host-0.log"),  # between checkpoints, where the loop uploads its metrics
        pytest.param(600, "/checkpoints/300", marks=pytest.mark.slow),
        pytest.param(600, "/checkpoints/300/weights/up/", marks=pytest.mark.slow),
    ],
)
def test_an_outage_of_storage_costs_no_step_and_no_slice(run, cloud, emulator, digests, seconds, begins_at):
    began = []

    def outage(method, path, byte_range):
        if not began and begins_at in path:
            began.append(time.monotonic())
        return 503 if began and time.monotonic() < began[0] + seconds else None

    with run.start("queued_resource", "v5p-16", steps=400, checkpoint_period=300) as command:
        command.wait_for(run.training(), 0.2)
        emulator.fault = outage
        result = command.finish(seconds + 400)
    assert result.ok()["attempts"] == len(cloud.created) == 1 and cloud.is_empty()
    assert "Cloud Storage is failing, and is waited for" in result.stderr
    assert [line["batch_digest"] for line in run.lines()] == digests(400)
