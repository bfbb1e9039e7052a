"""Stage: compile the step for the TPU slice, before one is asked for."""

import importlib.metadata

from configs.run_config import RunConfig
from headrace.cache import Cache
from tasks.planning import starting_point
from tasks.runners.stage import Description, Stage
from tpu_jobs.fit import Fit, check_fit, has_libtpu


def compile_step(config: RunConfig) -> Fit | None:
    """None where libtpu is not installed."""
    if not has_libtpu():
        return None
    shape = starting_point.architecture(config)
    versions = [importlib.metadata.version(name) for name in ("headrace", "jax", "libtpu")]
    batch = config.training.model_dump(
        include={"global_batch_size", "per_device_batch_size", "gradient_accumulation_steps"}
    )
    step = [config.model, config.pipeline.max_target_length, config.data.use_dpo, config.compute.mesh_axes]
    entry = Cache(config.cache_dir).entry("fit", 1, versions, config.compute.accelerator_type, shape, batch, step)
    if fit := entry.load(Fit):
        return fit.replace(cached=True)
    entry.save(fit := check_fit(config, shape))
    return fit


def describe(fit: Fit | None) -> Description:
    if not fit:
        return Description(
            "not checked",
            {},
            warnings=[
                "libtpu is not installed, so whether the model fits the slice is not checked. "
                "The `tpu` extra brings it."
            ],
        )
    return Description(str(fit).rstrip("."), fit.model_dump(include={"fits", "bytes_per_device"}), fit.cached)


COMPILE = Stage("compile", compile_step, describe, lambda fit: fit.require_fits() if fit else None)
