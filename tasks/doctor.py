"""Checks what a first run needs, and rents nothing."""

from collections.abc import Iterator

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import how_to_install
from tasks.runners.stage import StageRunner
from tasks.stages.discover import discover_dataset
from tasks.stages.preflight import check_hosts, check_settings, require_writable
from tasks.tracking.services import require_trackers
from tpu_jobs.accelerators import slice_of
from tpu_jobs.compiling.compilers import libtpu_version
from tpu_jobs.launchers import launcher_for
from tpu_jobs.launchers.interface import Check, checked


def examine(config: RunConfig) -> Iterator[Check]:
    config = config.replace(run_name=config.output.run_name or "doctor")
    launcher = launcher_for(config)
    settings = checked("settings", lambda: check_settings(config, trains=True) if launcher.remote else None)
    yield settings
    if not settings.ok:  # the other checks would fail for the same reason, or write where the run never will
        return
    if config.output.trackers:
        yield checked("the trackers are set up", lambda: require_trackers(config))
    yield checked("the data is found", lambda: StageRunner(config).run(discover_dataset, config))
    output = checked("base_output_directory is writable", lambda: require_writable(config.output.base_output_directory))
    yield output
    if config.output.cache_dir:
        yield checked("cache_dir is writable", lambda: require_writable(config.cache_dir))
    if output.ok:
        advice = storage.advice(config.output.base_output_directory, config.cloud.zones if launcher.rents_slice else ())
        yield from (Check(each.name, None, each.detail, each.fix) for each in advice)
    yield from launcher.diagnose()
    # Where the service is out of reach, this would only say so again.
    if launcher.remote and output.ok and checked("", launcher.check_access).ok:
        yield checked("the hosts can get the packages, the model and the buckets", lambda: check_hosts(config))
    is_a_tpu = launcher.rents_slice and config.compute.accelerator_type and not slice_of(config).has_gpus
    if is_a_tpu and not libtpu_version():
        yield Check(
            "libtpu", None, "Without it, a step that does not fit shows only on the slice.", how_to_install("tpu")
        )
