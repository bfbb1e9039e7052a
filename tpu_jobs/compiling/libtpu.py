"""Runs the TPU compiler in a process of its own: libtpu cannot be unloaded, and aborts on what it does not like."""

import importlib.util
import os
import tempfile

import loky

from configs.run_config import RunConfig
from headrace.errors import HeadraceError, SettingsError, how_to_install
from tpu_jobs.accelerators import libtpu_environment, parse_slice
from tpu_jobs.compiling import step
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.step_plan import StepPlan

# No metadata server is asked, and no TPU of this machine is taken or locked.
_WITHOUT_HARDWARE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def compiler_environment(config: RunConfig) -> dict[str, str]:
    tpu = parse_slice(config.compute.accelerator_type)
    return _WITHOUT_HARDWARE | libtpu_environment(config) | {"TPU_ACCELERATOR_TYPE": tpu.name}


def _write_output_to(path: str) -> None:
    for stream in (1, 2):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream)


def compile_apart(config: RunConfig, shape: Architecture, plan: StepPlan) -> step.Compiled:
    environment = compiler_environment(config)
    if not has_libtpu():
        raise HeadraceError(f"Compiling for a TPU needs libtpu, on Linux and x86-64. {how_to_install('tpu')}")
    with tempfile.NamedTemporaryFile("r", errors="replace") as output:
        process = loky.ProcessPoolExecutor(1, initializer=_write_output_to, initargs=(output.name,), env=environment)
        try:
            return process.submit(step.compile_plan, config, shape, plan).result()  # type: ignore[no-any-return]
        except SettingsError:
            raise
        except Exception as error:
            slice_name, said = environment["TPU_ACCELERATOR_TYPE"], output.read()[-1500:]
            raise HeadraceError(f"The TPU compiler failed for {slice_name}: {error}\n{said}") from error
        finally:
            process.shutdown(kill_workers=True)
