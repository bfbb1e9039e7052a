"""Checks what a first run needs, and rents nothing."""

from collections.abc import Iterator

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError, how_to_install
from tasks.runners.stage import StageRunner
from tasks.stages.discover import discover_dataset
from tasks.stages.preflight import check_hosts, check_settings, require_writable
from tasks.tracking.services import require_trackers
from tpu_jobs.compiling.compilers import libtpu_version
from tpu_jobs.launchers import launcher_for
from tpu_jobs.launchers.cloud.slices import region_of
from tpu_jobs.launchers.interface import Check, checked


def _bucket_advice(config: RunConfig) -> Iterator[Check]:
    from headrace.storage.gcs import bucket_settings

    bucket = storage.bucket_of(config.output.base_output_directory)
    try:
        settings = bucket_settings(bucket)
    except (HeadraceError, OSError):
        yield Check(
            "the bucket's region and soft delete", None, "They could not be checked without storage.buckets.get."
        )
        return
    if days := int(settings.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)) / 86400:
        cost = f"Each checkpoint that is removed is still billed for {days:g} days."
        yield Check("soft delete", None, cost, f"gcloud storage buckets update {bucket} --clear-soft-delete")
    location = settings.get("location", "").lower()
    elsewhere = [zone for zone in config.cloud.zones if region_of(zone) != location]
    if elsewhere and launcher_for(config).rents_slice:
        cost = f"It is in {location}, so a slice in {', '.join(elsewhere)} pays to move each checkpoint."
        yield Check("the bucket's region", None, cost, "Use a bucket in the slices' region.")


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
    if output.ok and storage.backend_of(config.output.base_output_directory) is storage.GCS:
        yield from _bucket_advice(config)
    yield from launcher.diagnose()
    # Where the service is out of reach, this would only say so again.
    if launcher.remote and output.ok and checked("", launcher.check_access).ok:
        yield checked("the hosts can get the packages, the model and the buckets", lambda: check_hosts(config))
    if launcher.rents_slice and not libtpu_version():
        yield Check(
            "libtpu", None, "Without it, a step that does not fit shows only on the slice.", how_to_install("tpu")
        )
