"""Compiles one plan for a slice's devices. It loads libtpu, so it runs only in the process that `libtpu.py` starts."""

import re
from typing import Any, NamedTuple

from configs.run_config import RunConfig
from tpu_jobs.accelerators import Slice, slice_of
from tpu_jobs.compiling.cost import UnreadableProgramError, cost_of
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.objectives import objective_for
from tpu_jobs.progress import global_batch_size
from tpu_jobs.step_plan import StepPlan, Verdict

_UNITS = {"B": 0, "K": 10, "M": 20, "G": 30, "T": 40}


class Compiled(NamedTuple):
    verdict: Verdict
    text: str = ""  # empty if the compiler gave up
    is_settled: bool = True  # not if the compiler failed on a plan that might have been better


def _overflow(message: str) -> tuple[int, int] | None:
    """The compiler's own figures: what the step needs, and what a device has."""
    size = r"([\d.]+)([BKMGT])"
    if match := re.search(rf"Used {size} of {size} hbm", message) or re.search(
        rf"\({size}\) exceeds available HBM \({size}\)", message
    ):
        return int(float(match[1]) * (1 << _UNITS[match[2]])), int(float(match[3]) * (1 << _UNITS[match[4]]))
    match = re.search(r"size=(\d+)\) would exceed memory \(size=(\d+)", message)
    return (int(match[1]), int(match[2])) if match else None


def _devices(tpu: Slice) -> Any:
    from jax.experimental import topologies

    one_chip = {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    return topologies.get_topology_desc(f"{tpu.generation.name}:{tpu.topology}", "tpu", **one_chip).devices


def lower_plan(config: RunConfig, shape: Architecture, plan: StepPlan, devices: Any, hosts: int) -> Any:
    from tpu_jobs.training.device_batches import BatchPlacer
    from tpu_jobs.training.step import StepFunctions

    objective = objective_for(config)
    steps = StepFunctions.from_config(config, objective, shape, plan, devices)
    batch = global_batch_size(config.training, len(devices)), plan.gradient_accumulation_steps
    placer = BatchPlacer(steps.model.mesh, *batch, config.pipeline.max_target_length, objective.rows, hosts)
    return steps.lower_training(*placer.abstract())


def compile_plan(config: RunConfig, shape: Architecture, plan: StepPlan) -> Compiled:
    import jax

    tpu = slice_of(config)
    devices = _devices(tpu)
    about: Any = {"accelerator_type": tpu.name, "device_kind": devices[0].device_kind, "devices": len(devices)}
    try:
        compiled = lower_plan(config, shape, plan, devices, tpu.hosts).compile()
    except jax.errors.JaxRuntimeError as error:
        if not (figures := _overflow(str(error))):
            raise
        return Compiled(
            Verdict(fits=False, bytes_per_device=figures[0], bytes_available=figures[1], plan=plan, **about)
        )
    memory, text = compiled.memory_analysis(), compiled.as_text()
    need, have = memory.peak_memory_in_bytes + memory.generated_code_size_in_bytes, tpu.generation.memory_bytes
    verdict = Verdict(fits=need <= have, bytes_per_device=need, bytes_available=have, plan=plan, **about)
    try:
        cost = cost_of(text)
    except UnreadableProgramError:  # a later compiler's new spelling must not stop a run that fits
        return Compiled(verdict, text)
    totals = {"estimated_cycles": cost.cycles.total() or None, "collective_bytes": cost.collective_bytes.total()}
    return Compiled(verdict.replace(**totals), text)
