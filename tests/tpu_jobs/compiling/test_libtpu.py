import os
import types

import pytest
from jax.experimental import topologies

from configs.loader import PRESETS, load_config
from tests.support.commands import headrace
from tests.support.in_process import headrace_in_process
from tests.support.model import SHAPE
from tpu_jobs.accelerators import slice_of
from tpu_jobs.compiling import compilers, step
from tpu_jobs.compiling.compilers import libtpu_version
from tpu_jobs.model.weight_specs import weight_count
from tpu_jobs.step_plan import StepPlan, Verdict

needs_libtpu = pytest.mark.skipif(not libtpu_version(), reason="libtpu is not installed")


@needs_libtpu
@pytest.mark.drill
def test_a_sharded_step_with_splash_attention_compiles_for_a_pod_slice():
    shape = {"head_dim": 128, "dtype": "bfloat16", "remat_policy": "full", "ici_tensor_parallelism": 2}
    fit = headrace("compile", "tiny", accelerator_type="v6e-16", **shape).ok()
    assert fit["fits"] and 0 < fit["bytes_per_device"] < 1 << 30
    assert fit["estimated_cycles"] > 0 and fit["collective_bytes"] > 0
    assert {"format_version", "accelerator_type", "bytes_available"} < set(fit)


@needs_libtpu
@pytest.mark.slow
@pytest.mark.parametrize("preset", [name for name in PRESETS if "-v" in name])
def test_every_tpu_preset_compiles_for_its_slice(preset):
    fit = headrace("compile", preset, env={"XLA_FLAGS": ""}).ok()
    assert fit["fits"] and 1 << 30 < fit["bytes_per_device"] < fit["bytes_available"]


@needs_libtpu
@pytest.mark.drill
def test_a_model_that_is_too_big_is_refused_with_the_figure():
    answer = headrace("compile", "1b-v5p-8", accelerator_type="v5e-4", remat_policy="none", base_num_decoder_layers=8)
    fit = answer.refused(2, "does not fit v5litepod-4", f"{answer.json['bytes_per_device'] / 2**30:.2f} GiB")
    assert not fit["fits"] and fit["bytes_per_device"] > 16 << 30


@pytest.mark.parametrize("objective", [[], ["use_dpo=true", "train_data_columns=a,b"]])
def test_the_check_builds_the_run_s_own_step(devices, monkeypatch, objective):
    """With CPU devices standing in for the slice, so that it runs without libtpu too."""
    monkeypatch.setattr(topologies, "get_topology_desc", lambda *_: types.SimpleNamespace(devices=devices))
    config = load_config(["tiny", "accelerator_type=v5p-8", *objective])
    use = step.compile_plan(config, SHAPE, StepPlan.as_set(config), slice_of(config)).verdict
    copies = 4 if objective else 3  # weights, two moments and a reference, as float32 on four devices
    assert use.fits and use.bytes_per_device > copies * weight_count(SHAPE)


@pytest.fixture
def compile_with(monkeypatch):
    """The command, with a function in place of the one that its child process runs."""
    monkeypatch.setattr(compilers, "libtpu_version", lambda: "1")

    def command(function, *flags, **settings):
        monkeypatch.setattr(step, "compile_plan", function)
        return headrace_in_process("compile", "tiny", *flags, accelerator_type="v5p-8", **settings)

    return command


@pytest.mark.drill
def test_the_command_gives_the_child_process_s_answer_or_its_complaint(compile_with, tmp_path):
    def on_cpu_devices(*arguments):
        import jax
        from jax.experimental import topologies

        from tpu_jobs.compiling.step import compile_plan

        jax.config.update("jax_num_cpu_devices", 4)
        topologies.get_topology_desc = lambda *_: types.SimpleNamespace(devices=jax.devices())
        return compile_plan(*arguments)

    fit = compile_with(on_cpu_devices, "--hlo", tmp_path / "step.txt").ok()
    assert set(fit) > {"format_version", "accelerator_type", "fits", "bytes_per_device", "bytes_available"}
    assert fit["plan"]["remat_policy"] == "none" and fit["estimated_cycles"] is None and fit["collective_bytes"] > 0
    assert (tmp_path / "step.txt").read_text().startswith("HloModule")
    assert fit["fits"] and fit["bytes_available"] == 95 << 30
    compile_with(on_cpu_devices, ici_tensor_parallelism=3).refused(2, "cannot cover the job's 4 device(s)")


def test_a_step_that_does_not_fit_and_a_compiler_that_aborts_are_told_apart(compile_with):
    too_big = Verdict(accelerator_type="v5p-8", fits=False, bytes_per_device=100 << 30, bytes_available=95 << 30)
    assert compile_with(lambda *_: step.Compiled(too_big)).refused(2, "100.00 GiB")["bytes_per_device"] == 100 << 30
    compile_with(lambda *_: (os.write(2, b"Check failed: layout"), os._exit(134))).refused(1, "Check failed: layout")
