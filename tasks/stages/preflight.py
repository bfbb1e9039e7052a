"""Stage: what can be checked before a slice is paid for."""

import logging
import math
import os

from configs.run_config import RunConfig
from headrace import model_files, storage
from headrace.datasets.options import BUILTIN_DATASET, parse_mixture
from headrace.errors import SettingsError
from headrace.registry import Registry
from tasks.reports.description import Description
from tasks.runners.stage import stage
from tasks.starting import starting_point
from tpu_jobs.accelerators import Slice
from tpu_jobs.bundle import bundle_for
from tpu_jobs.huggingface.sources import run_at
from tpu_jobs.launchers import launcher_for
from tpu_jobs.launchers.interface import hub_model_to_download
from tpu_jobs.local_devices import attached_gpus, unused_gpu
from tpu_jobs.model.weight_specs import trained_count, weight_count

log = logging.getLogger(__name__)

_PACKAGES_GB, _PACKAGES_WITH_CUDA_GB = 5, 10
_SAVED_BYTES_A_WEIGHT = 12  # with AdamW's two moments


def read_by_hosts(config: RunConfig) -> list[tuple[str, str]]:
    data = config.data
    model = config.model.starting_model
    paths = [("base_output_directory", config.output.base_output_directory), ("cache_dir", config.output.cache_dir)]
    for key in ("grain_train_files", "grain_eval_files"):
        if files := getattr(data, key):
            paths += [(key, part.pattern) for part in parse_mixture(files)]
    paths += [("eval_sets", part.pattern) for files in data.eval_patterns.values() for part in parse_mixture(files)]
    paths.append(("eval_task_path", config.training.eval_task_path))
    if data.dataset_path != BUILTIN_DATASET and (not data.grain_train_files or data.eval_dataset_name):
        paths.append(("dataset_path", data.dataset_path))
    if not model_files.on_hub(model):
        paths.append(("load_full_state_path" if config.model.load_full_state_path else "load_parameters_path", model))
    return paths


def check_settings(config: RunConfig, trains: bool = True) -> None:
    """Contacts nothing."""
    launcher = launcher_for(config)
    settings = config.flat()
    missing = (key for key in launcher.needed_settings if not settings[key])
    problems = [f"launcher={config.compute.launcher} needs {key}." for key in missing]
    if trains and not config.data.dataset_path and not config.data.grain_train_files:
        problems.append("No data is set. Give dataset_path or grain_train_files.")
    problems += filter(None, (launcher.out_of_reach(key, path) for key, path in read_by_hosts(config) if path))
    if config.compute.hosts > 1 and config.compute.accelerator_type and config.compute.hosts != launcher.hosts:
        problems.append(f"Leave hosts unset: accelerator_type and chips_per_host make it {launcher.hosts}.")
    if trains and not config.training.enable_checkpointing and config.cloud.provisioning_model == "spot":
        problems.append("A spot slice with enable_checkpointing=false would start anew at every preemption.")
    if problems:
        raise SettingsError("\n".join(problems))
    launcher.dry_run()


def require_writable(folder: str) -> None:
    probe = f"{folder}/.writable-{os.urandom(4).hex()}"
    storage.create(probe, b"probe")  # which a server that ignores conditions cannot do
    storage.remove(probe)


def _staged_bytes(config: RunConfig) -> int:
    """Of the largest checkpoint that passes through the hosts' disks."""
    sizes = [0]
    if not storage.is_native(config.output.base_output_directory):
        sizes.append(_SAVED_BYTES_A_WEIGHT * trained_count(starting_point.architecture(config)))
    if not storage.is_native(start := config.model.starting_model) and run_at(start):
        sizes.append(4 * weight_count(starting_point.architecture(config)))
    return max(sizes)


def _require_disk(config: RunConfig) -> None:
    launcher, model = launcher_for(config), hub_model_to_download(config)
    available = launcher.disk_gb()
    if available == math.inf:
        return
    needs: dict[str, float] = {
        "the job's packages": _PACKAGES_WITH_CUDA_GB if launcher.slice.has_gpus else _PACKAGES_GB
    }
    if model:  # every host downloads all of it, and a weight takes at least two bytes
        needs[model] = 2 * weight_count(starting_point.architecture(config)) / (1 << 30)
    if staged := _staged_bytes(config):
        sharers = launcher.hosts if config.compute.mesh_axes[0] == 1 else 1  # else each may hold a whole copy
        needs["its part of a checkpoint"] = staged / sharers / (1 << 30)
    needed = math.ceil(sum(needs.values()))
    if available < needed:
        raise SettingsError(
            f"Each host would have {available:g} GB of disk, too little for {' and '.join(needs)}. "
            f"Set disk_gb={needed} or more{', or copy the model to the bucket' if model else ''}."
        )


def check_hosts(config: RunConfig) -> None:
    """What would otherwise fail only on the hosts, once they are paid for."""
    # A night starts from the champion. Each job's own model is checked as it starts.
    if Registry.of(config.output).read().champion:
        config = config.replace(load_parameters_path="")
    launcher = launcher_for(config)
    buckets = {storage.bucket_of(path) for _, path in read_by_hosts(config)}
    if launcher.ships_code:
        bundle_for(config)
    for bucket in sorted(buckets - {""}):
        launcher.check_bucket(bucket)
    launcher.check_model()
    _require_disk(config)


def check_this_machine(config: RunConfig) -> None:
    unused = unused_gpu(config)
    if unused:
        log.warning("%s", f"{unused.problem} The job runs on the CPU. {unused.fix}")
    if config.compute.hosts > 1 and attached_gpus(config):
        raise SettingsError("One process drives all of this machine's GPUs, so leave hosts unset.")


@stage("preflight")
def check_cloud(config: RunConfig, trains: bool = True) -> tuple[Slice, Description]:
    check_settings(config, trains)
    for folder in (config.output.base_output_directory, config.cache_dir):
        require_writable(folder)
    # Missing credentials or a disabled API show now, not after hours of validation.
    launcher = launcher_for(config)
    launcher.check_access()
    check_hosts(config)
    wanted = launcher.slice
    return wanted, Description(f"ready to ask for {wanted.name}", {"chips": wanted.chips, "hosts": wanted.hosts})
