"""What the step asks of a slice, as far as it shows without the TPU compiler."""

import re

import jax
import pytest

from configs.loader import load_config
from tests.support.model import SHAPE
from tpu_jobs.compiling.cost import cost_of
from tpu_jobs.compiling.step import lower_plan
from tpu_jobs.model.model import Model
from tpu_jobs.model.weight_specs import weight_count
from tpu_jobs.step_plan import StepPlan


def copies_of_the_weights_moved(devices, **plan):
    config = load_config(["tiny", "global_batch_size=16", "max_target_length=16", "remat_policy=full"])
    text = lower_plan(config, SHAPE, StepPlan.as_set(config).replace(**plan), devices, 1).compile().as_text()
    return cost_of(text).collective_bytes.total() / (4 * weight_count(SHAPE))


def test_slicing_the_logits_does_not_gather_the_output_layer_again(devices, monkeypatch):
    monkeypatch.setattr("tpu_jobs.objectives.losses.LOGITS_AT_ONCE", 4 * 512)  # sixteen slices
    assert copies_of_the_weights_moved(devices) < 3


def test_with_weights_gathered_once_accumulation_repeats_no_collective(devices):
    moved = copies_of_the_weights_moved(devices, gathers_once=True, gradient_accumulation_steps=4)
    assert moved == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("plan", [{}, {"gathers_once": True, "gradient_accumulation_steps": 2}], ids=str)
def test_lowered_for_a_tpu_the_step_has_no_conditional_and_no_kernel_but_splash(devices, monkeypatch, plan):
    monkeypatch.setattr(Model, "platform", "tpu")
    monkeypatch.setattr(
        jax.stages.Traced,
        "lower",
        lambda self, real=jax.stages.Traced.lower, **_: real(self, lowering_platforms=("tpu",)),
    )
    config = load_config(["tiny", "dtype=bfloat16", "opt_type=muon", "remat_policy=full"])
    shape = SHAPE.replace(head_dim=128)
    text = lower_plan(config, shape, StepPlan.as_set(config).replace(**plan), devices, 1).as_text()
    kernels = re.findall(r'kernel_name = "(\w+)"', text)
    assert kernels and all(name.startswith("splash_mha") for name in kernels)
    assert not re.search(r"stablehlo\.(case|if)\b", text)
