"""Runs the TPU or GPU compiler without its hardware, in a process of its own: neither can be unloaded, and each aborts
on what it does not like."""

import importlib.metadata
import os
import tempfile

import loky

from configs.run_config import RunConfig
from headrace.errors import HeadraceError, SettingsError, how_to_install
from tpu_jobs.accelerators import Slice, libtpu_environment
from tpu_jobs.compiling import step
from tpu_jobs.local_devices import cuda_plugin_version
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.step_plan import StepPlan

# No metadata server is asked, and no TPU of this machine is taken or locked.
_WITHOUT_A_TPU = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}
# A card of this machine is left to the job, which may be running on it.
_WITHOUT_A_GPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}


def libtpu_version() -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name="libtpu")), None)


def compiler_version(target: Slice) -> str | None:
    """None if it is not installed."""
    return cuda_plugin_version() if target.has_gpus else libtpu_version()


def missing_compiler(target: Slice) -> str:
    if target.has_gpus:
        return f"Compiling for a GPU needs JAX's CUDA plugin, on Linux. {how_to_install('cuda')}"
    return f"Compiling for a TPU needs libtpu, on Linux and x86-64. {how_to_install('tpu')}"


def compiler_environment(config: RunConfig, target: Slice) -> dict[str, str]:
    if target.has_gpus:
        return _WITHOUT_A_GPU
    return _WITHOUT_A_TPU | libtpu_environment(config) | {"TPU_ACCELERATOR_TYPE": target.name}


def _write_output_to(path: str) -> None:
    for stream in (1, 2):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream)


def compile_apart(config: RunConfig, shape: Architecture, plan: StepPlan, target: Slice) -> step.Compiled:
    environment = compiler_environment(config, target)
    if not compiler_version(target):
        raise HeadraceError(missing_compiler(target))
    with tempfile.NamedTemporaryFile("r", errors="replace") as output:
        process = loky.ProcessPoolExecutor(1, initializer=_write_output_to, initargs=(output.name,), env=environment)
        try:
            return process.submit(step.compile_plan, config, shape, plan, target).result()  # type: ignore[no-any-return]
        except SettingsError:
            raise
        except Exception as error:
            kind, said = "GPU" if target.has_gpus else "TPU", output.read()[-1500:]
            raise HeadraceError(f"The {kind} compiler failed for {target.name}: {error}\n{said}") from error
        finally:
            process.shutdown(kill_workers=True)
