"""Training under a real Slurm, whose nodes are on loopback."""

import json
import signal

import pytest

from headrace import storage
from headrace.run_folder import RunFolder, read_lines
from tests.support.commands import Started, headrace, wait_for
from tests.support.in_process import headrace_in_process
from tpu_jobs.protocol.history import outcomes

pytestmark = pytest.mark.drill

ENDLESS = {"steps": 10**6, "checkpoint_period": 10**6}


@pytest.fixture
def run(micro, tmp_path, slurm):
    class Run:
        name = "a b$(touch x)'`id`%j"  # that a shell, or sbatch, would act on
        settings = micro | {"eval_split": "none", "data_lanes": 4, "base_output_directory": tmp_path}

        @property
        def folder(self):
            return RunFolder(f"{self.settings['base_output_directory']}/{self.name}")

        def start(self, command="train", env=None, **changes):
            own = {"launcher": "slurm", "hosts": 2, "run_name": self.name}
            return Started(command, "tiny", env=env, **self.settings | own | changes)

        def training(self, attempt=1):
            path = f"{self.folder.jobs}/{attempt:04d}/host-0.heartbeat.json"
            return lambda: storage.stat(path) and json.loads(storage.read(path))["steps_done"]

        def endings(self):
            return [(each.record.kind, each.record.message) for each in outcomes(self.folder).values()]

        def has_the_local_batches_and_left_nothing(self, steps):
            digests = headrace_in_process("batches", "tiny", **self.settings, steps=steps).ok()["batch_digests"]
            assert [line["batch_digest"] for line in read_lines(self.folder.metrics)] == digests
            assert not slurm.queue() and not slurm.processes()
            return True

    return Run()


def test_two_hosts_reach_their_time_limit_lose_a_node_and_end_with_the_batches_of_a_local_run(run, slurm):
    with run.start(**ENDLESS, partition="short") as command:
        command.wait_for(run.training(2), 0.5)
        (saved,) = run.folder.checkpoint_steps()
        slurm.cut_off("n2")
        command.wait_for(lambda: slurm.queue("%T") == ["PENDING"], 0.5)
        slurm.bring_back()
        command.wait_for(run.training(3), 0.5)
        cancelled = headrace("cancel", run.folder.path).ok()
        assert command.finish().refused(1)["status"] == "cancelled"
    (limit, why), (loss, how), _ = run.endings()
    assert (limit, loss) == ("preempted", "lost") and "time limit" in why and "NODE_FAIL" in how
    assert f"Resuming after step {saved - 1}" in headrace("logs", run.folder.path, "--host", 1, as_json=False).stdout
    done = run.start(steps=cancelled["steps"] + 5, checkpoint_period=10**6).finish()
    assert "2 hosts" in done.stderr and run.has_the_local_batches_and_left_nothing(done.ok()["steps"])


def test_a_preempted_job_saves_waits_and_goes_on_but_an_administrator_s_scancel_ends_the_run(run, slurm):
    with run.start(**ENDLESS, grain_worker_count=1) as command:
        command.wait_for(run.training(1), 0.5)
        urgent = slurm.run("sbatch", "--parsable", "-p", "urgent", "-N2", "-o", "/dev/null", "--wrap", "sleep 600")
        command.wait_for(lambda: slurm.queue("%P %T") == ["urgent RUNNING", "main PENDING"], 0.5)
        (saved,) = run.folder.checkpoint_steps()
        slurm.run("scancel", urgent)
        command.wait_for(run.training(2), 0.5)
        slurm.run("scancel", *slurm.queue())
        result = command.finish()
    result.refused(1, "Somebody has cancelled the job")
    (kind, why), _ = run.endings()
    assert kind == "preempted" and "PREEMPTED" in why and run.folder.steps_saved() > saved
    assert run.has_the_local_batches_and_left_nothing(run.folder.steps_saved())


def test_a_killed_flow_is_attached_to_and_then_its_job_saves_and_ends_by_itself(run, slurm, clock):
    with run.start(**ENDLESS, unwatched_seconds=60) as command:
        command.wait_for(run.training(), 0.5)
    (job,) = slurm.queue()
    with run.start(**ENDLESS, unwatched_seconds=60) as again:
        lease = storage.stat(f"{run.folder.jobs}/0001/lease")
        again.wait_for(lambda: storage.stat(lease.path) != lease, 0.5)
        assert slurm.queue() == [job]
        assert headrace("sweep", launcher="slurm").ok()["slices"][0]["reason"] == "its run is live"
        again.process.send_signal(signal.SIGKILL)
        assert "Attaching to the live job" in again.finish().stderr
    wait_for(lambda: clock.advance(30) or not slurm.queue(), 120, 0.5)
    assert run.has_the_local_batches_and_left_nothing(run.folder.steps_saved())


def test_a_job_that_runs_out_of_memory_says_so_and_is_not_tried_again(run, slurm):
    run.start(slurm_options="--mem=150M").finish().refused(1, "ran out of memory", "slurm_options")
    assert len(run.endings()) == 1 and not slurm.queue()


def test_runs_in_a_bucket_gpus_and_the_limit_on_chip_hours(run, slurm, s3):
    run.settings = run.settings | {"base_output_directory": s3.root}
    with run.start(**ENDLESS, partition="gpu", max_chip_hours=4 * 45 / 3600) as command:
        command.wait_for(run.training(), 0.5)
        trainers = [each.environ() for each in slurm.processes() if "tpu_jobs.trainer" in each.cmdline()]
        assert [each["CUDA_VISIBLE_DEVICES"] for each in trainers] == ["0,1", "0,1"]
        summary = command.finish().refused(1, "max_chip_hours")
    assert summary["stopped_by"] == "max_chip_hours" and 4 * 45 <= summary["chip_hours"] * 3600 < 4 * (45 + 120)
    assert storage.stat(f"{run.folder.jobs}/0001/launcher.log")
    assert run.has_the_local_batches_and_left_nothing(run.folder.steps_saved())


def test_pause_empties_the_queue_resume_goes_on_and_cancel_leaves_nothing(run, slurm, server):
    with run.start("run", server.environment, **ENDLESS, hosts=1) as command:
        command.wait_for(run.training(1), 0.5)
        server.pause(flow_run := server.run_named(run.name))
        command.wait_for(server.has_saved_for_a_pause(flow_run), 0.5)
        assert run.has_the_local_batches_and_left_nothing(saved := run.folder.steps_saved())
        server.post(f"flow_runs/{flow_run['id']}/resume")
        command.wait_for(run.training(2), 0.5)
        server.post(f"flow_runs/{flow_run['id']}/set_state", state={"type": "CANCELLING"}, force=True)
        summary = command.finish().refused(1)
    assert summary["status"] == "cancelled" and summary["steps"] > saved
    assert run.has_the_local_batches_and_left_nothing(summary["steps"])
