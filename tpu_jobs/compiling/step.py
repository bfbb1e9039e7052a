"""Compiles one plan for a slice's devices. It runs only in the process that `compilers.py` starts."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from configs.run_config import RunConfig
from tpu_jobs.accelerators import Gpu, Slice
from tpu_jobs.compiling.cost import UnreadableProgramError, cost_of
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.kernels import kernel_for, scratch_bytes
from tpu_jobs.objectives import objective_for
from tpu_jobs.progress import global_batch_size
from tpu_jobs.step_plan import StepPlan, Verdict

_UNITS = {"B": 0, "K": 10, "M": 20, "G": 30, "T": 40}

# XLA's description of a card. Beside the memory and the capability, these only steer how it tiles its own kernels.
_CARD = """
platform_name: "CUDA"
device_description_str: "{kind}"
dnn_version_info {{ major: 9 minor: 12 }}
runtime_version {{ major: 13 }}
gpu_device_info {{
  device_memory_size: {memory}
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 101376  shared_memory_per_core: 102400
}}
"""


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


def _gpu_devices(card: Gpu, target: Slice) -> Any:
    from jax._src.cudnn import fused_attention_stablehlo as cudnn
    from jax.experimental import topologies

    # JAX would ask an attached card.
    cudnn.check_compute_capability = lambda capability: float(card.capability) >= float(capability)
    major, minor = card.capability.split(".")
    described = _CARD.format(kind=card.jax_kind, memory=card.memory_bytes, major=major, minor=minor)
    layout = f"1x{target.hosts}x{target.chips_per_host}"
    return topologies.get_topology_desc(card.name, "cuda", target_config=described, topology=layout).devices


def devices_of(target: Slice) -> Any:
    """They can be compiled for, and run nothing."""
    from jax.experimental import topologies

    if isinstance(target.device, Gpu):
        return _gpu_devices(target.device, target)
    one_chip = {"chips_per_host_bounds": (1, 1, 1)} if target.chips == 1 else {}
    return topologies.get_topology_desc(f"{target.generation.name}:{target.topology}", "tpu", **one_chip).devices


def kernel_scratch(config: RunConfig, shape: Architecture, plan: StepPlan, target: Slice) -> int:
    """For one device. Tensor parallelism gives it more rows and as many fewer heads."""
    if not isinstance(target.device, Gpu):
        return 0
    rows = math.ceil(global_batch_size(config.training, target.chips) / target.chips / plan.gradient_accumulation_steps)
    positions = rows * objective_for(config).rows.sequences_per_row * config.pipeline.max_target_length
    return scratch_bytes(kernel_for(config, shape, "gpu", target.device.capability), shape, positions)


def lower_plan(config: RunConfig, shape: Architecture, plan: StepPlan, devices: Any, hosts: int) -> Any:
    from tpu_jobs.training.device_batches import BatchPlacer
    from tpu_jobs.training.step import StepFunctions

    objective = objective_for(config)
    steps = StepFunctions.from_config(config, objective, shape, plan, devices)
    batch = global_batch_size(config.training, len(devices)), plan.gradient_accumulation_steps
    placer = BatchPlacer(steps.model.mesh, *batch, config.pipeline.max_target_length, objective.rows, hosts)
    return steps.lower_training(*placer.abstract())


def _without_asking_cudnn(lower: Callable[[], Any]) -> Any:
    """Later compilers have cuDNN build its kernels, which takes a card. Under another name a call has the same arrays,
    and the compiler can be told to leave it empty."""
    import jax
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    own_name: Any = cudnn.get_custom_call_name
    cudnn.get_custom_call_name = lambda *kind, **more: f"unbuilt{own_name(*kind, **more)}"
    jax.clear_caches()
    return lower().compile({"xla_gpu_mock_custom_calls": True})


def _compiled(lower: Callable[[], Any]) -> Any:
    import jax

    try:
        return lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "__cudnn$fmha" not in str(error):
            raise
        return _without_asking_cudnn(lower)


def compile_plan(config: RunConfig, shape: Architecture, plan: StepPlan, target: Slice) -> Compiled:
    import jax

    devices = devices_of(target)
    about: Any = {"accelerator_type": target.name, "device_kind": devices[0].device_kind, "devices": len(devices)}
    try:
        compiled = _compiled(lambda: lower_plan(config, shape, plan, devices, target.hosts))
    except jax.errors.JaxRuntimeError as error:
        if not (figures := _overflow(str(error))):
            raise
        return Compiled(
            Verdict(fits=False, bytes_per_device=figures[0], bytes_available=figures[1], plan=plan, **about)
        )
    memory, text = compiled.memory_analysis(), compiled.as_text()
    need, have = memory.peak_memory_in_bytes + memory.generated_code_size_in_bytes, target.device.usable_bytes
    if target.has_gpus:  # the temporary arrays are one allocation there, gaps and all
        need = max(need, memory.argument_size_in_bytes + memory.temp_size_in_bytes)
        need += kernel_scratch(config, shape, plan, target)
    verdict = Verdict(fits=need <= have, bytes_per_device=need, bytes_available=have, plan=plan, **about)
    try:
        cost = cost_of(text)
    except UnreadableProgramError:  # a later compiler's new spelling must not stop a run that fits
        return Compiled(verdict, text)
    totals = {"estimated_cycles": cost.cycles.total() or None, "collective_bytes": cost.collective_bytes.total()}
    return Compiled(verdict.replace(**totals), text)
