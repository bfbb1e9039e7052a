"""`remat_policy=auto`, with a compiler that is stood in for."""

import itertools
import json
import types

import pytest

from configs.loader import load_config
from headrace.errors import HeadraceError
from tasks.stages.compile import compile_step
from tasks.starting.starting_point import architecture
from tests.support.commands import metrics
from tests.support.compiler import CYCLES, compiler_stood_in
from tests.support.meters import heard, moves_to_its_end
from tests.support.slices import spec_for
from tpu_jobs.accelerators import slice_of
from tpu_jobs.compiling.choosing import compile_for_slice


@pytest.fixture
def compiler(monkeypatch):
    with compiler_stood_in() as compiler:
        yield compiler
        monkeypatch.undo()  # first, as a test may patch the same names


def chosen(*settings):
    config = load_config(settings)
    return compile_for_slice(config, architecture(config)).verdict


@pytest.mark.parametrize(("preset", "rows"), [("150m-v5e-8", 32), ("1b-v5p-8", 64), ("8b-v5p-128", 4)])
def test_each_preset_compiles_a_few_plans_that_cut_its_batch_evenly(compiler, preset, rows):
    assert chosen(preset).plan.remat_policy != "full"
    assert compiler.plans[0].remat_policy == "full" and 2 <= len(compiler.plans) <= 4
    assert all(rows % plan.gradient_accumulation_steps == 0 for plan in compiler.plans)


def test_a_plan_without_a_margin_gives_way_to_one_in_more_parts(compiler):
    first = chosen("1b-v5p-8").plan
    assert first.remat_policy == "none" and first.gathers_once
    parts = first.gradient_accumulation_steps
    compiler.percent_used = lambda plan: (
        95 if plan.remat_policy == "none" and plan.gradient_accumulation_steps <= parts else 50
    )
    assert chosen("1b-v5p-8").plan == first.replace(gradient_accumulation_steps=2 * parts)
    compiler.percent_used = lambda plan: 95 if plan.remat_policy == "none" else 50
    assert chosen("1b-v5p-8").plan.remat_policy == "minimal"


def test_repeated_collectives_count_against_a_plan_and_a_chosen_mesh_stays(compiler):
    compiler.cycles = CYCLES | {"none": 3_999_000_000, "minimal": 3_999_000_000}
    assert chosen("1b-v5p-8", "ici_tensor_parallelism=2").plan.remat_policy == "full"
    assert {(plan.mesh, plan.gathers_once) for plan in compiler.plans} == {((1, -1, 2), False)}


def test_with_no_estimate_or_a_compiler_that_fails_on_the_others_it_is_the_safe_plan(compiler):
    compiler.cycles = {}
    assert chosen("1b-v5p-8").plan == compiler.plans[0]

    def aborting(plan):
        if plan.remat_policy != "full":
            raise HeadraceError("The TPU compiler failed")
        return 50

    compiler.cycles, compiler.percent_used = CYCLES, aborting
    assert chosen("1b-v5p-8").plan == compiler.plans[0]


def test_a_default_flag_that_the_compiler_refuses_is_left_out_of_the_check_and_of_the_job(compiler, tmp_path):
    compiler.unknown_flags = ["xla_enable_async_all_gather"]
    for policy in ("auto", "full"):
        config = load_config(["1b-v5p-8", f"remat_policy={policy}", "libtpu_flags=--mine=1", f"cache_dir={tmp_path}"])
        (verdict, plan), _ = compile_step.function(config, slice_of(config))
        spec = spec_for("queued_resource", "v5p-8").replace(config=config, chosen_plan=plan)
        assert verdict.fits and spec.libtpu_environment() == {"LIBTPU_INIT_ARGS": "--mine=1"}
    compiler.unknown_flags = ["mine"]
    with pytest.raises(HeadraceError, match="Unknown command line flag 'mine'"):
        chosen("1b-v5p-8", "libtpu_flags=--mine=1")


def test_no_plan_of_auto_ends_a_run_that_another_plan_would_serve(compiler):
    config = load_config(["1b-v5p-8"])
    kept = chosen("1b-v5p-8").plan

    def aborting(plan):
        if plan.gradient_accumulation_steps > 1:
            raise HeadraceError("The TPU compiler failed")
        return 95

    compiler.percent_used = aborting
    assert chosen("1b-v5p-8").fits and compile_for_slice(config, architecture(config), kept).verdict.fits
    compiler.percent_used = lambda plan: 200 if plan == kept else 50
    assert compile_for_slice(config, architecture(config), kept).verdict.fits


def test_where_nothing_has_a_margin_the_smallest_is_taken_or_refused(compiler):
    compiler.percent_used = lambda plan: 92 + 64 // plan.gradient_accumulation_steps
    verdict = chosen("1b-v5p-8")
    assert verdict.fits and verdict.plan.gradient_accumulation_steps == 64
    compiler.percent_used = lambda plan: 200
    assert not chosen("1b-v5p-8").fits


def test_the_stage_s_verdict_is_cached_until_the_code_changes(compiler, monkeypatch, tmp_path):
    config = load_config(["tiny", "accelerator_type=v5p-8", f"cache_dir={tmp_path}"])
    assert [compile_step.function(config, slice_of(config))[1].cached for _ in range(2)] == [False, True]
    monkeypatch.setattr("tpu_jobs.bundle._source_files", lambda: {"tpu_jobs/model/decoder.py": b"edited"})
    assert not compile_step.function(config, slice_of(config))[1].cached


@pytest.mark.drill
def test_a_run_trains_by_its_plan_and_keeps_it_when_resumed(compiler, train, tmp_path, monkeypatch):
    auto = {"remat_policy": "auto", "accelerator_type": "v5p-8", "cache_dir": tmp_path / "cache"}
    auto |= {"learning_rate_schedule_steps": 12, "eval_split": "validation", "eval_steps": 2}
    compiler.percent_used = lambda plan: 50 if plan.gradient_accumulation_steps > 1 else 200
    started = train(steps=4, **auto)
    plan = started.ok()["stages"]["compile"]["plan"]
    assert "auto has chosen remat_policy=none, 2 accumulation steps" in started.stderr
    assert json.loads((tmp_path / "run/run.json").read_text())["chosen_plan"]["plan"] == plan

    compiler.cycles = CYCLES | {"minimal": 1}
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2")
    assert train(steps=8, **auto).ok()["stages"]["compile"]["plan"] == plan
    monkeypatch.setattr("tasks.stages.compile.compiler_version", lambda target: None)
    resumed = train(**auto)
    assert "auto has chosen remat_policy=none" in resumed.stderr and "falls back" not in resumed.stderr

    fresh = train(run_name="fresh", **auto)
    assert "remat_policy=auto falls back to the safe plan: remat_policy=full" in fresh.stderr
    assert metrics(tmp_path / "run", "loss") == pytest.approx(metrics(fresh.ok()["run_dir"], "loss"), rel=1e-4)
    assert resumed.ok()["evaluations"]["eval"] == pytest.approx(fresh.ok()["evaluations"]["eval"], rel=1e-4)


def test_a_plan_for_other_devices_is_not_used(compiler, train, tmp_path):
    compiler.devices = 4
    done = train(remat_policy="auto", accelerator_type="v5p-8", cache_dir=tmp_path / "cache", steps=2)
    assert done.ok() and "No plan was compiled for these devices" in done.stderr


@pytest.mark.parametrize("percent_used", [lambda plan: 50, lambda plan: 95 if plan.gathers_once else 50, lambda _: 200])
def test_the_progress_ends_at_the_number_of_plans_that_were_compiled(compiler, percent_used):
    compiler.percent_used = percent_used
    with heard() as steps:
        chosen("1b-v5p-8")
    assert moves_to_its_end(steps[""]) and steps[""][-1].done == len(compiler.plans)


def test_the_time_left_of_a_single_plan_goes_by_the_last_like_it_on_this_machine(compiler, tmp_path, monkeypatch):
    def seconds_expected(preset="1b-v5p-8"):
        with heard() as steps:
            chosen(preset, "remat_policy=full")
        assert steps[""][-1][1:3] == (1, 1)
        return round(1 / steps[""][0].usual_rate)

    monkeypatch.setattr(
        "tpu_jobs.compiling.choosing.time",
        types.SimpleNamespace(perf_counter=itertools.accumulate(itertools.cycle([0, 17, 0, 5, 0, 9])).__next__),
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [seconds_expected(), seconds_expected("150m-v5e-8"), seconds_expected()] == [60, 17, 17]
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))  # a home that cannot be written
    assert [seconds_expected(), seconds_expected()] == [60, 60]
