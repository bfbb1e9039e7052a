"""The kinds of device, the slices of them that `accelerator_type` names, and the variables that a job gets for them."""

import dataclasses
import os
import re
from typing import NamedTuple

import psutil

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

_GPUS_A_HOST, _MOST_GPUS = 8, 4096
_SHARE_OF_A_GPU = 0.92  # JAX's own is 0.75
_BYTES_FOR_CUDA = 3 << 29  # its libraries and NCCL's buffers need as much on a small card
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX refuses both at once


@dataclasses.dataclass(frozen=True, kw_only=True)
class Device:
    """A kind of chip, with what matters wherever it stands."""

    name: str
    jax_kind: str  # a part of JAX's `device_kind`
    jax_extra: str  # with which JAX is installed for it
    peak_tflops: int  # dense bfloat16, as its maker publishes it
    memory_bytes: int

    @property
    def usable_bytes(self) -> int:
        return self.memory_bytes

    def slice_name(self, chips: int) -> str:
        return f"{self.name}-{chips}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuGeneration(Device):
    """With what libtpu and Google's services need to know of it."""

    jax_extra: str = "tpu"
    topologies: dict[int, str]  # by chips
    libtpu_flags: tuple[str, ...]
    api_name: str
    cores_per_chip: int  # as counted in a slice's name
    runtime_version: str  # in the Cloud TPU API
    machine_family: str | None  # in Compute Engine, which offers only some
    gke_name: str

    def slice_name(self, chips: int) -> str:
        return f"{self.api_name}-{chips * self.cores_per_chip}"


def _share_of_a_gpu(memory_bytes: int) -> float:
    """The usual one if the card's memory is not known."""
    return min(_SHARE_OF_A_GPU, max(round(1 - _BYTES_FOR_CUDA / memory_bytes, 2), 0.5) if memory_bytes else 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu(Device):
    """One of NVIDIA's cards."""

    jax_extra: str = "cuda13"
    capability: str

    @property
    def usable_bytes(self) -> int:
        name = next(filter(os.environ.get, _SHARE_VARIABLES), None)
        try:
            return int(self.memory_bytes * (float(os.environ[name]) if name else _share_of_a_gpu(self.memory_bytes)))
        except ValueError as error:
            raise SettingsError(f"{name} must be a share of the GPU's memory, such as 0.9.") from error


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
    Gpu(name="a100", jax_kind="A100", peak_tflops=312, memory_bytes=81_150 << 20, capability="8.0"),
    Gpu(name="a100_40gb", jax_kind="A100", peak_tflops=312, memory_bytes=40_350 << 20, capability="8.0"),
    Gpu(name="l40s", jax_kind="L40S", peak_tflops=362, memory_bytes=45_400 << 20, capability="8.9"),
    Gpu(name="l4", jax_kind="L4", peak_tflops=121, memory_bytes=22_500 << 20, capability="8.9"),
    Gpu(name="rtx4090", jax_kind="RTX 4090", peak_tflops=165, memory_bytes=24_000 << 20, capability="8.9"),
    Gpu(name="h100pcie", jax_kind="H100 PCIe", peak_tflops=756, memory_bytes=80_990 << 20, capability="9.0"),
    Gpu(name="h100", jax_kind="H100", peak_tflops=989, memory_bytes=80_990 << 20, capability="9.0"),
    Gpu(name="h200", jax_kind="H200", peak_tflops=989, memory_bytes=143_100 << 20, capability="9.0"),
    Gpu(name="gh200", jax_kind="GH200", peak_tflops=989, memory_bytes=96_700 << 20, capability="9.0"),
    Gpu(name="b200", jax_kind="B200", peak_tflops=2250, memory_bytes=182_600 << 20, capability="10.0"),
)
# What a cluster gives where no `accelerator_type` is named. That card's size only decides the job's share of it.
ANY_GPU = Gpu(name="gpu", jax_kind="", peak_tflops=0, memory_bytes=80 << 30, capability="")
NODE = Device(name="node", jax_kind="", jax_extra="", peak_tflops=0, memory_bytes=0)


def known_device(device_kind: str, memory_bytes: int = 0) -> Device | None:
    """One kind of card may come in several sizes."""
    named = [each for each in (*_TPUS, *_GPUS) if re.search(rf"\b{each.jax_kind}(?!\d)", device_kind)]
    sizes = (each for each in named if each.jax_kind == named[0].jax_kind)
    return min(sizes, key=lambda each: abs(each.memory_bytes - memory_bytes), default=None)


def peak_flops(device_kind: str) -> float | None:
    """What MFU is measured against."""
    known = known_device(device_kind)
    return known.peak_tflops * 1e12 if known else None


def attached_gpu(device_kind: str, capability: str, memory_bytes: int) -> Gpu:
    """Any card, as JAX describes it."""
    known = known_device(device_kind, memory_bytes)
    name, peak = (known.name, known.peak_tflops) if known else (device_kind, 0)
    return Gpu(name=name, jax_kind=device_kind, peak_tflops=peak, memory_bytes=memory_bytes, capability=capability)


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
    def has_gpus(self) -> bool:
        return isinstance(self.device, Gpu)

    @property
    def generation(self) -> TpuGeneration:
        """For what works only with TPUs."""
        if not isinstance(self.device, TpuGeneration):
            raise SettingsError(
                f"{self.name} is no TPU slice. To train on GPUs, set launcher=slurm or launcher=kubernetes, "
                "or run on their machine with launcher=local."
            )
        return self.device

    @property
    def topology(self) -> str:
        return self.generation.topologies[self.chips]


def _gpus(card: Gpu, count: int, most: int) -> Slice:
    if not 0 < count <= _MOST_GPUS or (count > most and count % most):
        raise SettingsError(
            f"accelerator_type={card.slice_name(count)}: give 1 to {most} cards, or whole hosts of {most}. "
            "For hosts of another size, set chips_per_host."
        )
    return Slice(card, count, min(count, most))


def parse_slice(accelerator_type: str, gpus_a_host: int | None = None) -> Slice:
    match = re.fullmatch(r"(\w+)-(\d{1,6})", accelerator_type.lower())
    card = next((each for each in _GPUS if match and match[1] == each.name), None)
    if match and card:
        return _gpus(card, int(match[2]), gpus_a_host or _GPUS_A_HOST)
    generation = next((each for each in _TPUS if match and match[1] in (each.name, each.api_name)), None)
    if not match or not generation:
        raise SettingsError(
            f"accelerator_type={accelerator_type or '(unset)'} names no TPU slice and no GPUs. "
            "Write a slice like v4-8, v5litepod-16 (or v5e-16), v5p-8 or v6e-256, and GPUs by kind and count, like "
            f"h100-1. The kinds are: {', '.join(each.name for each in _GPUS)}."
        )
    sizes = [chips * generation.cores_per_chip for chips in generation.topologies]
    if int(match[2]) not in sizes:
        raise SettingsError(f"accelerator_type={accelerator_type}: {match[1]} comes in {', '.join(map(str, sizes))}.")
    chips = int(match[2]) // generation.cores_per_chip
    return Slice(generation, chips, chips if generation.topologies is _FLAT and chips <= 8 else 4)


def slice_of(config: RunConfig) -> Slice:
    chosen = config.cloud.chips_per_host
    named = parse_slice(config.compute.accelerator_type, chosen)
    if named.has_gpus:
        return named
    offered = (4, 8) if named.topology == "2x4" else (named.chips_per_host,)
    if chosen is not None and chosen not in offered:
        raise SettingsError(f"chips_per_host={chosen}: a host of {named.name} has {' or '.join(map(str, offered))}.")
    return named._replace(chips_per_host=chosen or named.chips_per_host)


def _default_flags(config: RunConfig) -> tuple[str, ...]:
    if not config.compute.accelerator_type or "none" in config.cloud.libtpu_flags.split():
        return ()
    device = parse_slice(config.compute.accelerator_type, config.cloud.chips_per_host).device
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


def gpu_environment(memory_bytes: int) -> dict[str, str]:
    """What a job on cards of this size adds to its own, unless the user has said otherwise."""
    is_given = any(map(os.environ.get, _SHARE_VARIABLES))
    share = {} if is_given else {_SHARE_VARIABLES[0]: str(_share_of_a_gpu(memory_bytes))}
    # A save copies the whole state into pinned memory, of which XLA would allow 64 GB.
    limit = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
    return share | {limit: os.environ.get(limit) or str(max(psutil.virtual_memory().total >> 30, 64))}
