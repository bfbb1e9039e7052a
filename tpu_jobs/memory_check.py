"""Says whether the training step fits a TPU slice, by compiling it with libtpu and no hardware."""

import importlib.util
import os
import re
import tempfile

import loky

from configs.run_config import RunConfig
from headrace.errors import HeadraceError, SettingsError
from headrace.schema import Stored
from tpu_jobs.accelerators import libtpu_environment, parse_slice
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.objectives import objective_for

_UNITS = {"B": 0, "K": 10, "M": 20, "G": 30, "T": 40}
# No metadata server is asked, and no TPU of this machine is taken or locked.
_WITHOUT_HARDWARE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}


class MemoryUse(Stored):
    accelerator_type: str
    fits: bool
    bytes_per_device: int
    bytes_available: int

    def __str__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        need, have = (f"{size / (1 << 30):.2f} GiB" for size in (self.bytes_per_device, self.bytes_available))
        return f"The step {verdict} {self.accelerator_type}: it needs {need} on each device, of {have}."

    def require_fits(self) -> None:
        if not self.fits:
            raise SettingsError(
                f"{self} Take a larger slice or a smaller batch, raise gradient_accumulation_steps, or set "
                "remat_policy=full."
            )


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def _overflow(message: str) -> tuple[int, int] | None:
    """The compiler's own figures: what the step needs, and what a device has."""
    size = r"([\d.]+)([BKMGT])"
    if match := re.search(rf"Used {size} of {size} hbm", message) or re.search(
        rf"\({size}\) exceeds available HBM \({size}\)", message
    ):
        return int(float(match[1]) * (1 << _UNITS[match[2]])), int(float(match[3]) * (1 << _UNITS[match[4]]))
    match = re.search(r"size=(\d+)\) would exceed memory \(size=(\d+)", message)
    return (int(match[1]), int(match[2])) if match else None


def _compile(config: RunConfig, shape: Architecture) -> MemoryUse:
    import jax
    from jax.experimental import topologies

    from tpu_jobs.model.mesh import create_mesh
    from tpu_jobs.records.plan import global_batch_size
    from tpu_jobs.training.device_batches import BatchPlacer
    from tpu_jobs.training.step import StepFunctions

    tpu = parse_slice(config.compute.accelerator_type)
    one_chip = {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    devices = topologies.get_topology_desc(f"{tpu.generation.name}:{tpu.topology}", "tpu", **one_chip).devices
    mesh, options = create_mesh(config.compute.mesh_axes, devices), config.training
    objective = objective_for(config)
    batch = global_batch_size(options, len(devices)), options.gradient_accumulation_steps
    placer = BatchPlacer(mesh, *batch, config.pipeline.max_target_length, objective.rows, tpu.hosts)
    try:
        steps = StepFunctions.from_config(config, objective, shape, mesh)
        memory = steps.lower_training(*placer.abstract()).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if not (figures := _overflow(str(error))):
            raise
        return MemoryUse(accelerator_type=tpu.name, fits=False, bytes_per_device=figures[0], bytes_available=figures[1])
    need, have = memory.peak_memory_in_bytes + memory.generated_code_size_in_bytes, tpu.generation.memory_bytes
    return MemoryUse(accelerator_type=tpu.name, fits=need <= have, bytes_per_device=need, bytes_available=have)


def _write_output_to(path: str) -> None:
    for stream in (1, 2):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream)


def check_memory(config: RunConfig, shape: Architecture) -> MemoryUse:
    """Compiles in a process of its own: libtpu cannot be unloaded, and aborts on what it does not like."""
    tpu = parse_slice(config.compute.accelerator_type)
    if not has_libtpu():
        raise HeadraceError("Compiling for a TPU needs libtpu. Install Headrace with its `tpu` extra (Linux, x86-64).")
    environment = _WITHOUT_HARDWARE | libtpu_environment(config) | {"TPU_ACCELERATOR_TYPE": tpu.name}
    with tempfile.NamedTemporaryFile("r", errors="replace") as output:
        process = loky.ProcessPoolExecutor(1, initializer=_write_output_to, initargs=(output.name,), env=environment)
        try:
            return process.submit(_compile, config, shape).result()  # type: ignore[no-any-return]
        except SettingsError:
            raise
        except Exception as error:
            raise HeadraceError(f"The TPU compiler failed for {tpu.name}: {error}\n{output.read()[-1500:]}") from error
        finally:
            process.shutdown(kill_workers=True)
