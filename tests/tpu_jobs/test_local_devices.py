"""A machine with a GPU. The card and the compiler's verdicts are stood in for."""

import json
import types

import jax
import pytest

from configs.loader import load_config
from flows.chain import plan_step
from headrace import HeadraceError, SettingsError
from tests.support import gpus
from tests.support.compiler import compiler_stood_in
from tests.support.in_process import headrace_in_process
from tpu_jobs.accelerators import attached_gpu, gpu_environment, parse_slice
from tpu_jobs.local_devices import unused_gpu
from tpu_jobs.training import job


@pytest.fixture
def compiler(devices):
    with compiler_stood_in() as compiler:
        yield compiler


def plan_for(tmp_path, *settings):
    chosen = plan_step(load_config([*settings, f"cache_dir={tmp_path}"]))
    return chosen and chosen.plan


@pytest.mark.parametrize(
    ("variables", "says", "status", "words", "is_meant"),
    [
        ({"JAX_PLATFORMS": ""}, "NVIDIA L4", 0, ["(NVIDIA L4)", "CUDA plugin", "`cuda` extra"], False),
        ({"JAX_PLATFORMS": "cpu"}, "NVIDIA L4", 0, ["since JAX_PLATFORMS=cpu", "Unset JAX_PLATFORMS"], True),
        ({"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": ""}, "NVIDIA L4", 0, ["Unset CUDA_VISIBLE_DEVICES"], True),
        ({"JAX_PLATFORMS": ""}, "Failed to initialize NVML: Driver/library version mismatch", 18, ["mismatch"], False),
    ],
)
def test_a_card_that_jax_cannot_see_is_named_with_the_cause(
    tmp_path, monkeypatch, variables, says, status, words, is_meant
):
    monkeypatch.setattr("tpu_jobs.local_devices.cuda_plugin_version", lambda: None)
    for name, value in (gpus.with_nvidia_smi(tmp_path, says, status) | variables).items():
        monkeypatch.setenv(name, value)
    unused = unused_gpu(load_config([]))
    assert all(word in f"{unused.problem} {unused.fix}" for word in words) and unused.is_meant == is_meant


def test_train_says_so_but_not_for_a_driver_without_a_card_or_a_card_that_is_seen(train, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", gpus.with_nvidia_smi(tmp_path)["PATH"])
    assert "warning: This machine has a GPU (NVIDIA H100 80GB HBM3), and JAX cannot see it" in train(steps=1).stderr
    gpus.with_nvidia_smi(tmp_path, "No devices were found", 6)
    assert unused_gpu(load_config([])) is None
    gpus.with_nvidia_smi(tmp_path)
    gpus.attach(monkeypatch)
    assert unused_gpu(load_config([])) is None


def test_auto_is_the_default_on_a_gpu_and_takes_the_fastest_plan_with_a_margin(compiler, monkeypatch, tmp_path):
    assert plan_for(tmp_path, "1b-h100-1", "accelerator_type=") is None and not compiler.plans
    gpus.attach(monkeypatch)
    fastest = plan_for(tmp_path, "1b-h100-1", "accelerator_type=")
    assert compiler.plans == [fastest] and fastest.remat_policy == "none"
    assert plan_for(tmp_path, "1b-h100-1", "remat_policy=full") is None and compiler.plans[-1].remat_policy == "full"

    compiler.percent_used = lambda plan: 95 if plan == fastest else 50
    assert plan_for(tmp_path / "anew", "1b-h100-1") not in (fastest, None)


def test_the_attached_cards_count_whatever_a_preset_names(compiler, monkeypatch, tmp_path):
    gpus.attach(monkeypatch)
    on_a_large_card = plan_for(tmp_path, "150m-v5e-8")
    gpus.attach(monkeypatch, "NVIDIA GeForce RTX 3060", capability="8.6", gib=12)
    assert plan_for(tmp_path, "150m-v5e-8").gradient_accumulation_steps > on_a_large_card.gradient_accumulation_steps
    assert headrace_in_process("compile", "tiny").ok()["fits"]


def test_a_step_that_does_not_fit_the_attached_card_is_refused_before_discovery(compiler, monkeypatch, train, tmp_path):
    gpus.attach(monkeypatch)
    compiler.percent_used = lambda plan: 200
    assert [*train().refused(2, "does not fit", "Set remat_policy=auto")["stages"]] == ["compile"]
    train(remat_policy="").refused(2, "No plan needs less")
    train(hosts=2).refused(2, "leave hosts unset")
    trials = "--vary", "learning_rate=1e-3,1e-4", "--at-once", 2
    headrace_in_process("tune", "tiny", *trials, base_output_directory=tmp_path).refused(2, "cannot run at once")


def test_a_compiler_that_fails_without_the_card_does_not_end_the_run(compiler, monkeypatch, tmp_path):
    def aborting(plan):
        raise HeadraceError("The GPU compiler failed")

    gpus.attach(monkeypatch)
    compiler.percent_used = aborting
    plan = plan_for(tmp_path, "1b-h100-1")
    assert plan.remat_policy == "full" and plan.gradient_accumulation_steps > 1


@pytest.mark.drill
def test_a_small_set_s_batch_is_not_cut_into_empty_parts_and_other_cards_get_a_new_plan(
    compiler, monkeypatch, train, tmp_path
):
    def chosen_plan():
        return json.loads((tmp_path / "run/run.json").read_text())["chosen_plan"]["plan"]

    start = train(run_name="start", steps=1).ok()["run_dir"]
    gpus.attach(monkeypatch, jax.devices()[0].device_kind)
    compiler.percent_used = lambda plan: 50 if plan.gradient_accumulation_steps == 8 else 200
    small = {"load_parameters_path": start, "train_split": "train[:4]", "global_batch_size": "", "remat_policy": "auto"}
    done = train(steps=2, **small)
    assert chosen_plan()["gradient_accumulation_steps"] == 8 and "padded" not in done.stderr
    assert "auto has chosen remat_policy=full, 1 accumulation step" in done.stderr

    gpus.attach(monkeypatch, "NVIDIA H200", gib=139)
    compiler.percent_used = lambda plan: 50
    assert train(steps=3, **small).ok() and chosen_plan()["remat_policy"] == "none"


def test_the_job_takes_most_of_a_card_unless_the_user_has_chosen(monkeypatch):
    small, card = attached_gpu("NVIDIA GeForce RTX 4060", "8.9", 8 << 30), parse_slice("h100-1").device
    for each in (small, card):
        share = float(gpu_environment(each.memory_bytes)["XLA_CLIENT_MEM_FRACTION"])
        assert each.usable_bytes == int(share * each.memory_bytes) < each.memory_bytes - (1 << 30)
    assert attached_gpu("NVIDIA A100-SXM4-40GB", "8.0", 39 << 30).name == "a100_40gb"
    assert card.usable_bytes > 0.9 * card.memory_bytes
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5")
    assert "XLA_CLIENT_MEM_FRACTION" not in gpu_environment(0) and card.usable_bytes == card.memory_bytes // 2
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "50%")
    with pytest.raises(SettingsError, match="XLA_PYTHON_CLIENT_MEM_FRACTION must be a share"):
        assert card.usable_bytes


@pytest.mark.parametrize("launcher", ["queued_resource", "compute_engine"])
def test_a_launcher_that_rents_only_tpus_refuses_gpus(launcher):
    cloud = {"project": "p", "zones": "us-east5-a", "base_output_directory": "gs://b/r", "dataset_path": "gs://b/d"}
    answer = headrace_in_process("train", "1b-h100-1", "--dry-run", launcher=launcher, **cloud)
    answer.refused(2, "h100-1 is no TPU slice", "launcher=local")


def test_a_job_with_no_plan_for_its_cards_takes_one_row_at_a_time(monkeypatch):
    cards = [types.SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3")] * 2
    monkeypatch.setattr(job.jax, "devices", lambda: cards)
    for settings, parts in ([], 128), (["remat_policy=full"], 1):
        spec = types.SimpleNamespace(config=load_config(["1b-h100-1", *settings]), chosen_plan=None)
        plan = job._step_plan(spec, batch_size=256)
        assert (plan.remat_policy, plan.gradient_accumulation_steps) == ("full", parts)
