"""Stage: compile the step for the TPU slice, before one is asked for."""

import importlib.metadata

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.roles import Role
from tasks.planning import starting_point
from tasks.reports.description import Description
from tasks.runners.stage import stage
from tpu_jobs.bundle import code_version
from tpu_jobs.memory_check import MemoryUse, check_memory, has_libtpu


@stage("compile", lambda fit: fit.require_fits() if fit else None)
def compile_step(config: RunConfig) -> tuple[MemoryUse | None, Description]:
    if not has_libtpu():
        warning = "libtpu is not installed, so whether the model fits the slice is not checked."
        return None, Description("not checked", {}, warnings=[f"{warning} The `tpu` extra brings it."])
    shape = starting_point.architecture(config)
    versions = code_version(), importlib.metadata.version("jax"), importlib.metadata.version("libtpu")
    entry = Cache(config.cache_dir).entry("fit", 1, versions, shape, config.settings_with(Role.COMPILED))
    cached = entry.load(MemoryUse)
    if not (fit := cached):
        entry.save(fit := check_memory(config, shape))
    return fit, Description(str(fit).rstrip("."), fit.model_dump(include={"fits", "bytes_per_device"}), bool(cached))
