"""Asking a real Slurm for nodes, mostly without a job on them."""

import os
import re
import shutil
import subprocess
import threading
from unittest import mock

import pytest

from headrace import storage
from headrace.errors import HeadraceError, TransientError
from tests.support.commands import wait_for
from tests.support.in_process import headrace_in_process
from tests.support.slices import spec_for, started, submitted
from tpu_jobs.launchers import launcher_for
from tpu_jobs.launchers.cloud.failures import classify
from tpu_jobs.launchers.slurm import commands
from tpu_jobs.launchers.sweep import sweep
from tpu_jobs.protocol.spec import ExitRecord
from tpu_jobs.watching.attempts import Work, run_job

drill = pytest.mark.drill


@pytest.fixture
def job_of(tmp_path):
    return lambda *more: spec_for("slurm", "", "project=", "zones=", f"base_output_directory={tmp_path}/runs", *more)


@pytest.fixture
def busy(slurm):
    """So that our job stays pending."""
    slurm.run("sbatch", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 600")
    wait_for(lambda: slurm.queue("%T") == ["RUNNING"], 30)
    return slurm


@pytest.fixture
def in_place_of(tmp_path, monkeypatch):
    def in_place_of(program, script):
        (path := tmp_path / program).write_text(f"#!/bin/bash\nREAL={shutil.which(program)}\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return in_place_of


def dry_run(**settings):
    return headrace_in_process("run", "tiny", "--dry-run", dataset_path="builtin:python", launcher="slurm", **settings)


def test_the_dry_run_needs_no_slurm_and_shows_the_command(monkeypatch):
    monkeypatch.setenv("PATH", "")
    own = {"accelerator_type": "a100-12", "chips_per_host": 4, "partition": "a,b", "max_slice_hours": 2}
    (request,) = dry_run(**own, slurm_options="--exclude=x,y --comment 'a b' --mem-per-gpu=9G").ok()["requests"]
    command = request["body"]["command"]
    assert {"--nodes=3", "--gres=gpu:4", "--partition=a,b", "--time=120", "--exclusive"} <= {*command}
    assert "--mem=0" not in command
    assert command[-4:] == ["--exclude=x,y", "--comment", "a b", "--mem-per-gpu=9G"]
    headrace_in_process("train", "tiny", dataset_path="builtin:python", launcher="slurm").refused(2, "on the PATH")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"accelerator_type": "v5p-8"}, "takes GPUs"),
        ({"accelerator_type": "h100-16", "hosts": 3}, "make it 2"),
        ({"accelerator_type": "h100-12"}, "set chips_per_host"),
        *(({"slurm_options": each}, "sets .* itself") for each in ("--nodes=4", "-A ml -N4", "--job-name x")),
        ({"slurm_options": "--partition=gpu"}, "the setting partition"),
        ({"slurm_options": "--gpus=8"}, "as accelerator_type"),
        ({"slurm_options": "account=ml"}, "not an option"),
        ({"slurm_options": "--comment='a"}, "quotation"),
    ],
)
def test_what_cannot_be_asked_for_is_refused(settings, words):
    assert re.search(words, dry_run(**settings).refused(2)["error"])


@pytest.mark.parametrize(
    ("sayings", "state"),
    [
        (["OUT_OF_MEMORY as job 7, for the reason OutOfMemory"], "out_of_memory"),
        (["FAILED as job 7", "it said: slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."], "out_of_memory"),
        (["FAILED as job 7", "it said: srun: error: n1: task 0: Out Of Memory"], "out_of_memory"),
        (["TIMEOUT as job 7, for the reason TimeLimit"], "preempted"),
        (["PENDING as job 7, for the reason QOSMaxWallDurationPerJobLimit"], "failed"),
        (["PENDING as job 7, for the reason QOSMaxGRESPerJob"], "failed"),
        (["PENDING as job 7, for the reason InvalidAccount"], "waiting"),  # as 23.11 says without accounts
        (["PENDING as job 7, for the reason QOSMaxGRESPerUser"], "waiting"),
        (["PENDING as job 7, for the reason ReqNodeNotAvail, Reserved for maintenance"], "waiting"),
    ],
)
def test_what_only_a_cluster_with_cgroups_or_accounts_says(sayings, state):
    assert classify("slurm", *sayings).state == state


@drill
def test_the_partition_tells_its_limit_and_its_gpus(slurm, monkeypatch):
    found = [commands.partition(name) for name in ("", "short", "gpu", "gpu,main")]
    assert found == [(0, 2 * 24 * 60), (0, 1), (2, None), (2, 2 * 24 * 60)]
    monkeypatch.setenv("SBATCH_PARTITION", "gpu")
    assert commands.partition("") == (2, None)


@drill
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["capacity_wait_seconds=3"], "No capacity .* PENDING as job .* reason Resources"),
        (["slurm_options=--time=9-0"], "PartitionTimeLimit.* lower max_slice_hours"),
        (["partition=absent"], "invalid partition specified: absent"),
    ],
)
def test_a_job_that_cannot_start_says_why_and_leaves_nothing(job_of, busy, overrides, words):
    with pytest.raises(HeadraceError, match=words):
        run_job(Work(job_of(*overrides)), print, set())
    assert len(busy.queue()) == 1


@drill
def test_nodes_that_lack_the_environment_say_so(job_of, slurm, monkeypatch):
    monkeypatch.setattr("sys.executable", "/only/here/python")
    with pytest.raises(HeadraceError, match="never wrote .* the environment .*/only/here/python: No such file"):
        run_job(Work(job_of()), print, set())


@drill
@pytest.mark.parametrize("is_late", [False, True])
def test_a_lost_answer_from_sbatch_never_gives_two_jobs(job_of, busy, in_place_of, tmp_path, is_late):
    once = tmp_path / "lost"
    request = f'cat >{once}; printf "%q " $REAL "$@" >{once}.command'
    in_place_of(
        "sbatch",
        f'[ -e {once} ] && exec $REAL "$@"\n{request}\n'
        "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1",
    )
    job, launcher = submitted(job_of())
    with pytest.raises(TransientError, match="Socket timed out"):
        launcher.poll(job)
    if is_late:
        launcher.poll(job, fresh=True)
    subprocess.run(["bash", f"{once}.command"], input=once.read_bytes(), check=True)  # the controller gets to it
    assert busy.queue("%r")[-1] == "JobHeldUser"
    wait_for(lambda: "Resources" in launcher.poll(job, fresh=True).detail, 30, 0.3)
    assert busy.queue("%r") == ["None", "Resources"]
    launcher.release(job)
    assert len(busy.queue()) == 1


@drill
def test_a_user_s_own_variables_hide_no_job_and_a_pending_one_may_be_cancelled(job_of, busy, monkeypatch):
    job, launcher = submitted(job_of())
    with monkeypatch.context() as patch:
        for name, value in {"SQUEUE_PARTITION": "gpu", "SLURM_JOB_ID": "999", "SBATCH_WAIT": "1"}.items():
            patch.setenv(name, value)
        assert "PENDING" in launcher.poll(job).detail
    busy.run("scancel", busy.queue()[-1])
    record = launcher.poll(job, fresh=True).exit_record
    assert record.kind == "failed" and "Somebody has cancelled" in record.message


@drill
def test_a_running_job_outlasts_any_fault_of_squeue_a_suspension_and_a_slow_end(job_of, slurm, in_place_of, tmp_path):
    (sleeper := tmp_path / "python").write_text("#!/bin/sh\ntrap '' TERM; sleep 600")
    sleeper.chmod(0o755)
    with mock.patch("sys.executable", str(sleeper)):
        job, launcher = started(job_of())
    (number,), broken = slurm.queue(), tmp_path / "broken"
    in_place_of("squeue", f'[ -e {broken} ] && echo "error: Insane message length" >&2 && exit 1; exec $REAL "$@"')
    broken.touch()
    assert launcher.poll(job, fresh=True).state == "running"
    broken.unlink()
    wait_for(slurm.processes, 30)
    for words, state in (("scontrol suspend", "waiting"), ("scontrol resume", "running"), ("scancel", "waiting")):
        slurm.run(*words.split(), number)
        assert launcher.poll(job, fresh=True).state == state
    threading.Timer(3, slurm.clear).start()
    assert launcher.explain(job, 0, ExitRecord(kind="preempted")).kind == "failed"


@drill
def test_another_cluster_never_takes_a_job_for_gone(job_of, busy, in_place_of):
    job, launcher = submitted(spec := job_of())
    launcher.poll(job)
    in_place_of("scontrol", '$REAL "$@" | sed "s/= loop$/= other/"')
    with pytest.raises(HeadraceError, match="started on the cluster loop, and this is other"):
        launcher_for(spec.config).poll(job)


@drill
def test_the_sweep_takes_only_our_jobs_that_no_run_owns(job_of, busy):
    jobs = [submitted(job_of(f"run_name={name}")) for name in ("live", "gone|\u00e9")]
    for job, launcher in jobs:
        launcher.poll(job)
    storage.remove(jobs[1][0].path)
    found = sweep(job_of().config)
    assert {each.job: each.stray for each in found.slices} == {jobs[0][0].path: False, jobs[1][0].path: True}
    assert len(busy.queue()) == 2 and not found.errors


@drill
def test_doctor_asks_slurm_and_submits_nothing(slurm, micro, monkeypatch):
    def misses(**settings):
        checks = headrace_in_process("doctor", "tiny", **micro, launcher="slurm", **settings).json["checks"]
        return " ".join(each["fix"] for each in checks if not each["ok"])

    assert not misses(hosts=2) and "invalid partition" in misses(partition="absent")
    assert "configuration is not available" in misses(partition="gpu", accelerator_type="h100-8")
    monkeypatch.delenv("JAX_PLATFORMS")
    assert "`cuda` extra" in misses(partition="gpu") and not slurm.queue()
