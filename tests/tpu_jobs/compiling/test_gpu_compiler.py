"""The real GPU compiler, which needs no GPU. It shows what a step holds, and not that cuDNN computes it rightly."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import families, gpus
from tests.support.commands import headrace
from tests.support.gpus import WITH_GPU_COMPILER, needs_gpu_compiler

pytestmark = [pytest.mark.drill, needs_gpu_compiler]
GIB = 1 << 30


def compiled(tmp_path, *arguments, **settings):
    fit = headrace("compile", *arguments, "--hlo", tmp_path / "step.txt", env=WITH_GPU_COMPILER, **settings).ok()
    return fit, (tmp_path / "step.txt").read_text()


def attention_calls(text):
    """For each: whether it goes backward, has a mask, and takes packed rows; and its window."""
    found = set()
    for name, options in re.findall(r'custom_call_target="__cudnn\$fmha(\w+)".*?backend_config=(\{.*)', text):
        kernel = json.JSONDecoder().raw_decode(options)[0]["cudnn_fmha_backend_config"]
        found.add(
            ("Backward" in name, "Bias" in name, kernel["max_seg_per_batch"] > 1, kernel["sliding_window_length"])
        )
    return found


@pytest.mark.parametrize("cards", [1, 8])
@pytest.mark.parametrize(
    ("family", "windows"), [("llama", [0]), ("mistral", [7]), ("qwen2", [0, 7]), ("qwen3", [0]), ("gemma3", [0, 7])]
)
def test_each_family_s_step_holds_the_packed_kernel_both_ways_and_no_square(tmp_path, family, windows, cards):
    families.write_without_torch(family, model := tmp_path / "model")
    # Between them, the families go through each way of recomputing.
    policy = {"llama": "", "mistral": "minimal", "qwen2": "none"}.get(family, "full")
    settings = {"accelerator_type": f"h100-{cards}", "max_target_length": 1152, "remat_policy": policy}
    fit, text = compiled(tmp_path, load_parameters_path=model, **settings)
    assert attention_calls(text) == {(back, False, True, window) for back in (False, True) for window in windows}
    assert "1152,1152]" not in text and fit["devices"] == cards and bool(fit["collective_bytes"]) == (cards > 1)
    assert fit["plan"]["remat_policy"] == (policy or "none")


def test_the_1_1b_model_takes_a_row_of_32_768_in_under_30_gib_with_16_bit_products_only(tmp_path):
    fit, text = compiled(tmp_path, "1b-h100-1", global_batch_size=1, max_target_length=32768, remat_policy="full")
    assert 13 * GIB < fit["bytes_per_device"] < 30 * GIB and 0.9 * 79 * GIB < fit["bytes_available"] < 79 * GIB
    types = dict(re.findall(r"%([\w.-]+) = \(?(\w+)\[", text))
    products = re.findall(r'custom-call\(%([\w.-]+), %([\w.-]+).*custom_call_target="__cublas', text)
    assert {types[name] for operands in products for name in operands} == {"bf16"}


def test_adapters_of_rank_16_on_llama_3_8b_fit_in_24_gib(tmp_path):
    settings = {"accelerator_type": "h100-1", "global_batch_size": 1, "max_target_length": 4096, "vocab_size": 128256}
    fit, _ = compiled(tmp_path, "8b-h100-8", lora_rank=16, remat_policy="full", **settings)
    assert 15 * GIB < fit["bytes_per_device"] < 24 * GIB


REFUSING_CUDNN = """if True:
    import jax
    compile = jax.stages.Lowered.compile
    def refusing(lowered, *options):
        if "@__cudnn$fmha" in lowered.as_text():  # as JAX 0.12.2 words it
            raise jax.errors.JaxRuntimeError("failed to resolve cuDNN support for custom call: __cudnn$fmhaSoftmax")
        return compile(lowered, *options)
    jax.stages.Lowered.compile = refusing
"""


def test_a_compiler_that_wants_a_card_for_cudnn_still_tells_the_same_size(tmp_path):
    settings = {"accelerator_type": "h100-1", "dtype": "bfloat16", "max_target_length": 4096}
    usual, _ = compiled(tmp_path, "tiny", **settings)
    (tmp_path / "sitecustomize.py").write_text(REFUSING_CUDNN)
    env = WITH_GPU_COMPILER | {"PYTHONPATH": f"{tmp_path}:{WITH_GPU_COMPILER['PYTHONPATH']}"}
    fit = headrace("compile", "tiny", "--hlo", tmp_path / "step.txt", env=env, **settings).ok()
    assert "unbuilt__cudnn$fmha" in (tmp_path / "step.txt").read_text()
    assert fit["bytes_per_device"] == pytest.approx(usual["bytes_per_device"], rel=0.02)


def test_an_older_card_gets_the_masked_kernel_and_float32_plain_attention_in_blocks(tmp_path):
    sharded = {"accelerator_type": "a100-4", "ici_tensor_parallelism": 2, "attention": "flash", "dtype": "bfloat16"}
    assert attention_calls(compiled(tmp_path, "tiny", **sharded)[1]) == {
        (False, True, False, 0),
        (True, True, False, 0),
    }
    fit, text = compiled(tmp_path, "tiny", accelerator_type="h100-1", attention="flash", max_target_length=32768)
    assert not attention_calls(text) and "splash" not in text and fit["bytes_per_device"] < 10 * GIB  # a square: 128


@pytest.mark.parametrize("settings", [{"use_dpo": True, "train_data_columns": "a,b"}, {"opt_type": "muon"}], ids=str)
def test_dpo_and_muon_compile_for_several_cards(tmp_path, settings):
    fit, text = compiled(tmp_path, "tiny", accelerator_type="h100-2", dtype="bfloat16", **settings)
    assert fit["fits"] and (True, False, True, 0) in attention_calls(text)


def test_a_model_that_does_not_fit_is_refused_with_the_bytes_and_the_remedy_before_its_data_is_read(tmp_path):
    settings = {"accelerator_type": "l4-1", "dataset_path": "builtin:python", "base_output_directory": tmp_path}
    refused = headrace("train", "8b-h100-8", env=WITH_GPU_COMPILER, **settings).refused(2, "more or larger devices")
    needed = refused["stages"]["compile"]["bytes_per_device"]
    assert [*refused["stages"]] == ["compile"] and needed > 120 * GIB and f"{needed / GIB:.2f} GiB" in refused["error"]


def test_xla_knows_our_options_and_one_that_it_has_dropped_is_left_out():
    program = """
from tpu_jobs.accelerators import parse_slice
from tpu_jobs.compiling.step import devices_of
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.training import gpu_options

gpu_options._ALWAYS["xla_gpu_renamed_since"] = True
print(*gpu_options.gpu_options(create_mesh((1, -1, 1), devices_of(parse_slice("h100-2")))))
"""
    environment = os.environ | WITH_GPU_COMPILER | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["xla_gpu_enable_triton_gemm", "xla_gpu_enable_latency_hiding_scheduler"], done.stderr
    assert "does not take the option xla_gpu_renamed_since" in done.stderr


def test_doctor_misses_a_card_that_the_installed_plugin_cannot_use(tmp_path):
    environment = WITH_GPU_COMPILER | gpus.with_nvidia_smi(tmp_path) | {"JAX_PLATFORMS": ""}
    answer = headrace("doctor", "demo", base_output_directory=tmp_path, env=environment).refused(2, "JAX sees the GPU")
    (miss,) = [each for each in answer["checks"] if not each["ok"]]
    assert "NVIDIA H100 80GB HBM3" in miss["detail"] and "driver" in miss["fix"]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["1b-h100-1", "8b-h100-8"])
def test_each_gpu_preset_fits_without_recomputing_its_products(tmp_path, preset):
    assert compiled(tmp_path, preset)[0]["plan"]["remat_policy"] != "full"
