"""The ways to run a job, by the value of the setting `launcher`."""

from configs.run_config import RunConfig
from tpu_jobs.launchers.cloud.launcher import PROVISIONERS, CloudLauncher
from tpu_jobs.launchers.interface import Launcher
from tpu_jobs.launchers.kubernetes.launcher import KubernetesLauncher
from tpu_jobs.launchers.local import LocalLauncher
from tpu_jobs.launchers.slurm.launcher import SlurmLauncher

LAUNCHERS: dict[str, type[Launcher]] = {
    "local": LocalLauncher,
    **dict.fromkeys(PROVISIONERS, CloudLauncher),
    "kubernetes": KubernetesLauncher,
    "slurm": SlurmLauncher,
}


def launcher_for(config: RunConfig) -> Launcher:
    return LAUNCHERS[config.compute.launcher](config)
