"""Faults of the hardware, and flags and plans that it will not take. Most run on the simulation's clock."""

import json
import shutil
import signal

import pytest
from jax.errors import JaxRuntimeError

from headrace.errors import HeadraceError, SettingsError
from tests.support.cloud import libtpu
from tests.support.commands import Started, metrics
from tests.support.simulation.calm import CalmWorld
from tests.support.simulation.hosts import ABORTED, Luck
from tests.support.simulation.wiring import living_in
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import ExitRecord, JobSpec
from tpu_jobs.step_plan import ChosenPlan, StepPlan

HALTED = ExitRecord.of_error(JaxRuntimeError(libtpu.CORE_HALTED))
TOO_BIG = ExitRecord.of_error(JaxRuntimeError(libtpu.OUT_OF_MEMORY))
A_BUG = ExitRecord.of_error(KeyError("embedding"))
FAST = StepPlan(remat_policy="none", gradient_accumulation_steps=4, mesh=(-1, 1, 1), gathers_once=True)


def specs(world):
    with living_in(world):
        return [JobSpec.load(job.spec) for job in JobFolder.all_of(world.config.run_folder)]


def halted_while_saving():
    try:
        raise HeadraceError("Cannot write a checkpoint.") from JaxRuntimeError(libtpu.CORE_HALTED)
    except HeadraceError as error:
        return ExitRecord.of_error(error)


@pytest.mark.parametrize("launcher", ["queued_resource", "kubernetes"])
@pytest.mark.parametrize("record", [ABORTED, HALTED, halted_while_saving()])
def test_after_its_first_step_a_job_that_the_hardware_ends_is_lost_and_resumed_as_it_was(launcher, record):
    world = CalmWorld(launcher, "v5p-16")
    world.lucks = [Luck(fails_at_step=5, failure=record)]
    assert world.run() == ["lost", "completed"] and specs(world) == [world.spec] * 2


def test_so_is_a_job_that_has_trained_before_and_fails_while_it_starts_again():
    world = CalmWorld("queued_resource", "v5p-8", "libtpu_flags=none")
    world.lucks = [Luck(preempted_after=120), Luck(fails_at_step=0)]
    assert world.run() == ["preempted", "lost", "completed"]


@pytest.mark.parametrize(
    ("luck", "settings", "words", "slices"),
    [
        (Luck(fails_at_step=2), ["max_preemptions=3"], "SIGABRT.*over max_preemptions=3", 4),
        (Luck(fails_at_step=0), ["libtpu_flags=none"], "SIGABRT", 1),
        (Luck(fails_at_step=0), [], "SIGABRT", 2),
        (Luck(fails_at_step=2, failure=A_BUG), [], "KeyError", 1),
    ],
)
def test_a_failure_that_comes_back_or_is_our_own_ends_the_run(luck, settings, words, slices):
    world = CalmWorld("queued_resource", "v5p-16", *settings)
    world.lucks = [luck] * 20
    with pytest.raises(HeadraceError, match=words):
        world.run()
    assert len(world.created) == slices and not world.left_behind()


def test_libtpu_takes_the_default_flags_of_a_v6e():
    assert CalmWorld("queued_resource", "v6e-8").run() == ["completed"]


def test_a_default_flag_that_libtpu_refuses_is_dropped_and_the_user_s_own_stay():
    world = CalmWorld("queued_resource", "v5p-16", "libtpu_flags=--mine=1")
    world.unknown_flags = ["xla_enable_async_all_gather"]
    assert world.run() == ["crashed", "completed"]
    assert specs(world)[1].config.cloud.libtpu_flags.split() == ["none", "--mine=1"]


@pytest.mark.parametrize(
    ("lucks", "endings"),
    [
        ([Luck(fails_at_step=0)], ["crashed"]),
        ([Luck(fails_at_step=0, failure=TOO_BIG)], ["settings"]),
        ([Luck(fails_at_step=2, failure=TOO_BIG)], ["settings"]),
        ([Luck(fails_at_step=2, failure=HALTED)] * 2, ["lost", "lost"]),
        ([Luck(has_bad_chip=True)] * 2, ["lost", "lost"]),
    ],
)
def test_a_plan_of_auto_that_fails_on_the_slice_gives_way_to_the_safe_one(lucks, endings):
    world = CalmWorld("queued_resource", "v5p-8", "remat_policy=auto", "libtpu_flags=none")
    world.spec = world.spec.replace(chosen_plan=ChosenPlan(plan=FAST, device_kind="TPU v5", devices=4))
    world.lucks = [*lucks]
    assert world.run() == [*endings, "completed"]
    *before, last = (each.chosen_plan.plan for each in specs(world))
    assert before == [FAST] * len(lucks)
    assert last == StepPlan(remat_policy="full", gradient_accumulation_steps=4, mesh=(1, -1, 1))


def test_a_job_that_dies_on_a_gpu_gives_up_its_plan_and_only_then_cudnn():
    world = CalmWorld("queued_resource", "v5p-8", "remat_policy=auto", "libtpu_flags=none")
    world.spec = world.spec.replace(chosen_plan=ChosenPlan(plan=FAST, device_kind="H100", devices=4), gpu_bytes=1 << 36)
    world.lucks = [Luck(fails_at_step=0)] * 2
    assert world.run() == ["crashed", "crashed", "completed"]
    tried = [(each.chosen_plan.plan.remat_policy, each.avoids_cudnn) for each in specs(world)]
    assert tried == [("none", False), ("full", False), ("full", True)]


def test_a_step_that_does_not_fit_with_any_flags_is_still_a_wrong_setting():
    world = CalmWorld("queued_resource", "v5p-8")
    world.lucks = [Luck(fails_at_step=0, failure=TOO_BIG)] * 20
    with pytest.raises(SettingsError, match="does not fit"):
        world.run()
    assert len(world.created) == 2


@pytest.mark.drill
def test_a_real_trainer_outlasts_a_refused_default_flag_and_an_abort(micro, tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    shutil.copy(libtpu.__file__, tmp_path / "jax_plugins/picky.py")
    settings = {"base_output_directory": tmp_path, "run_name": "run", "eval_split": "none", "checkpoint_period": 10**6}
    settings |= {"accelerator_type": "v5p-8", "steps": 10**6}
    with Started("train", "tiny", env={"PYTHONPATH": str(tmp_path)}, **micro | settings) as command:
        command.wait_for(lambda: len(metrics(tmp_path / "run")) > 2)
        command.trainers()[0].send_signal(signal.SIGABRT)
        command.wait_for((tmp_path / "run/jobs/0003/launch.json").exists)
        command.process.terminate()
        said = command.finish().stderr
    first, second = (json.loads((tmp_path / f"run/jobs/000{n}/outcome.json").read_text())["record"] for n in (1, 2))
    assert (first["kind"], second["kind"]) == ("crashed", "lost")
    assert "Unknown command line flag" in said and "libtpu_flags=none" in said
