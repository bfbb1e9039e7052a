"""The kinds of device, the slices of them that `accelerator_type` names, and the flags that libtpu gets."""

import dataclasses
import os
import re
from typing import NamedTuple

from configs.run_config import RunConfig
from headrace.errors import SettingsError

_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {
    4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8",
    256: "4x8x8", 512: "8x8x8", 1024: "8x8x16", 2048: "8x16x16",
}  # fmt: skip


# They overlap the gathering of sharded weights with computation. libtpu takes the fused kind only on v5e.
_ASYNC = ("--xla_enable_async_all_gather=true",)
_OVERLAPPED = (*_ASYNC, "--xla_tpu_overlap_compute_collective_tc=true")
_FUSED = (
    *_OVERLAPPED,
    "--xla_tpu_enable_async_collective_fusion=true",
    "--xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
    "--xla_tpu_enable_async_collective_fusion_multiple_steps=true",
)
_UNFUSED = (*_OVERLAPPED, "--xla_tpu_enable_async_collective_fusion=false")
_WITH_ROOM = (*_UNFUSED, "--xla_tpu_scoped_vmem_limit_kib=98304")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Device:
    """A kind of chip, with what matters wherever it stands."""

    name: str
    jax_kind: str  # a part of JAX's `device_kind`
    jax_extra: str  # with which JAX is installed for it
    peak_tflops: int  # dense bfloat16, as its maker publishes it

    def slice_name(self, chips: int) -> str:
        return f"{self.name}-{chips}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuGeneration(Device):
    """With what libtpu and Google's services need to know of it."""

    jax_extra: str = "tpu"
    memory_bytes: int
    topologies: dict[int, str]  # by chips
    libtpu_flags: tuple[str, ...]
    api_name: str
    cores_per_chip: int  # as counted in a slice's name
    runtime_version: str  # in the Cloud TPU API
    machine_family: str | None  # in Compute Engine, which offers only some
    gke_name: str

    def slice_name(self, chips: int) -> str:
        return f"{self.api_name}-{chips * self.cores_per_chip}"


# In both tables, the first whose `jax_kind` matches is the one.
_TPUS = (
    TpuGeneration(
        name="v4", jax_kind="TPU v4", peak_tflops=275, memory_bytes=32 << 30, topologies=_CUBIC,
        libtpu_flags=_ASYNC, api_name="v4", cores_per_chip=2,
        runtime_version="tpu-ubuntu2204-base", machine_family=None, gke_name="tpu-v4-podslice",
    ),
    TpuGeneration(
        name="v5e", jax_kind="TPU v5 lite", peak_tflops=197, memory_bytes=16 << 30, topologies=_FLAT,
        libtpu_flags=_FUSED, api_name="v5litepod", cores_per_chip=1,
        runtime_version="v2-alpha-tpuv5-lite", machine_family=None, gke_name="tpu-v5-lite-podslice",
    ),
    TpuGeneration(
        name="v5p", jax_kind="TPU v5", peak_tflops=459, memory_bytes=95 << 30, topologies=_CUBIC,
        libtpu_flags=_UNFUSED, api_name="v5p", cores_per_chip=2,
        runtime_version="v2-alpha-tpuv5", machine_family="ct5p-hightpu", gke_name="tpu-v5p-slice",
    ),
    TpuGeneration(
        name="v6e", jax_kind="TPU v6", peak_tflops=918, memory_bytes=32 << 30, topologies=_FLAT,
        libtpu_flags=_WITH_ROOM, api_name="v6e", cores_per_chip=1,
        runtime_version="v2-alpha-tpuv6e", machine_family="ct6e-standard", gke_name="tpu-v6e-slice",
    ),
)  # fmt: skip
_GPUS = (
    Device(name="a100", jax_kind="A100", jax_extra="cuda13", peak_tflops=312),
    Device(name="h100pcie", jax_kind="H100 PCIe", jax_extra="cuda13", peak_tflops=756),
    Device(name="h100", jax_kind="H100", jax_extra="cuda13", peak_tflops=989),
    Device(name="h200", jax_kind="H200", jax_extra="cuda13", peak_tflops=989),
)


def peak_flops(device_kind: str) -> float | None:
    """What MFU is measured against."""
    return next((each.peak_tflops * 1e12 for each in (*_TPUS, *_GPUS) if each.jax_kind in device_kind), None)


class Slice(NamedTuple):
    """The chips of one job, on one host or several."""

    device: Device
    chips: int
    chips_per_host: int

    @property
    def name(self) -> str:
        return self.device.slice_name(self.chips)

    @property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host

    @property
    def generation(self) -> TpuGeneration:
        """For what works only with TPUs."""
        if not isinstance(self.device, TpuGeneration):
            raise SettingsError(f"{self.name} is no TPU slice.")
        return self.device

    @property
    def topology(self) -> str:
        return self.generation.topologies[self.chips]


def parse_slice(accelerator_type: str) -> Slice:
    match = re.fullmatch(r"(\w+)-(\d{1,6})", accelerator_type.lower())
    generation = next((each for each in _TPUS if match and match[1] in (each.name, each.api_name)), None)
    if not match or not generation:
        raise SettingsError(
            f"accelerator_type={accelerator_type or '(unset)'} names no TPU slice. "
            "Write it like v4-8, v5litepod-16 (or v5e-16), v5p-8 or v6e-256."
        )
    sizes = [chips * generation.cores_per_chip for chips in generation.topologies]
    if int(match[2]) not in sizes:
        raise SettingsError(f"accelerator_type={accelerator_type}: {match[1]} comes in {', '.join(map(str, sizes))}.")
    chips = int(match[2]) // generation.cores_per_chip
    return Slice(generation, chips, chips if generation.topologies is _FLAT and chips <= 8 else 4)


def slice_of(config: RunConfig) -> Slice:
    tpu = parse_slice(config.compute.accelerator_type)
    chosen = config.cloud.chips_per_host
    offered = (4, 8) if tpu.topology == "2x4" else (tpu.chips_per_host,)
    if chosen is not None and chosen not in offered:
        raise SettingsError(f"chips_per_host={chosen}: a host of {tpu.name} has {' or '.join(map(str, offered))}.")
    return tpu._replace(chips_per_host=chosen or tpu.chips_per_host)


def _default_flags(config: RunConfig) -> tuple[str, ...]:
    if not config.compute.accelerator_type or "none" in config.cloud.libtpu_flags.split():
        return ()
    device = parse_slice(config.compute.accelerator_type).device
    return device.libtpu_flags if isinstance(device, TpuGeneration) else ()


def without_default_flags(config: RunConfig) -> RunConfig:
    if not _default_flags(config):
        return config
    return config.replace(libtpu_flags=f"none {config.cloud.libtpu_flags}".strip())


def libtpu_environment(config: RunConfig) -> dict[str, str]:
    """The generation's flags, then the variable's own, then the setting's. Of two with one name, the later stays."""
    chosen = [flag for flag in config.cloud.libtpu_flags.split() if flag != "none"]
    flags = [*_default_flags(config), *os.environ.get("LIBTPU_INIT_ARGS", "").split(), *chosen]
    return {"LIBTPU_INIT_ARGS": " ".join({flag.partition("=")[0]: flag for flag in flags}.values())}
