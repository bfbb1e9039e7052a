"""Runs a job under Slurm. Waiting, losing and releasing its nodes go as they do with a slice in the cloud."""

import contextlib
import functools
import logging
import math
import os
import time

from headrace import storage
from headrace.errors import HeadraceError, SettingsError, how_to_install
from tpu_jobs.accelerators import ANY_GPU, NODE, Slice, slice_of
from tpu_jobs.launchers.cloud.failures import classify
from tpu_jobs.launchers.cloud.launcher import CloudLauncher
from tpu_jobs.launchers.cloud.slices import Launch
from tpu_jobs.launchers.interface import Check, DryRun, Status, checked
from tpu_jobs.launchers.slurm import commands, jobs
from tpu_jobs.launchers.slurm.commands import Partition
from tpu_jobs.local_devices import cuda_plugin_version
from tpu_jobs.protocol.history import Usage
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import ExitRecord

log = logging.getLogger(__name__)

_SECONDS_TO_COMPLETE = 1200  # an epilog may check each GPU
_SECONDS_TO_NOTICE = 10


class SlurmLauncher(CloudLauncher):
    needed_settings = place_settings = ()
    reaches = (storage.DISK, *storage.OBJECT_STORES)
    ships_code = False
    _advice_without_capacity = "Raise it, or choose another partition."
    _advice_without_report = "Check that the nodes see this folder, and the environment that Headrace is installed in."
    _shortest_poll_seconds = 2.0  # a controller serves all of a cluster's users

    @functools.cached_property
    def provisioner(self) -> jobs.SlurmJobs:
        return jobs.SlurmJobs()

    @functools.cached_property
    def _partition(self) -> Partition:
        return commands.partition(self._options.partition)

    def _nodes(self, gpus_of_a_node: int) -> Slice:
        if not self._config.compute.accelerator_type:
            gpus = self._options.chips_per_host or gpus_of_a_node
            return Slice(ANY_GPU if gpus else NODE, self._config.compute.hosts * (gpus or 1), gpus or 1)
        named = slice_of(self._config)
        if not named.has_gpus:
            raise SettingsError(f"launcher=slurm takes GPUs, such as h100-8, and {named.name} is a TPU slice.")
        return named

    @functools.cached_property
    def slice(self) -> Slice:
        return self._nodes(self._partition.gpus_per_node)

    @property
    def hosts(self) -> int:
        return self._nodes(0).hosts

    def devices(self) -> Slice:
        if not self._config.compute.accelerator_type:
            with contextlib.suppress(HeadraceError):  # a dry run needs no Slurm
                return self.slice
        return self._nodes(0)

    def zones(self) -> tuple[str, ...]:
        return (self.provisioner.cluster,)

    def dry_run(self) -> DryRun:
        """What the partition would tell, its time limit and its nodes' GPUs, is left out."""
        wanted = self.first_request("slurm", self._nodes(0))
        return DryRun("Slurm", self.provisioner.requests(wanted), {"batch": jobs.script(wanted)})

    def check_access(self) -> None:
        wanted = self.first_request(self.provisioner.cluster)
        try:
            commands.run(*jobs.sbatch(wanted, self._partition), "--test-only", script=jobs.script(wanted))
        except commands.Refused as refusal:
            if classify("sbatch", str(refusal)).state == "failed":
                raise SettingsError(
                    f"{refusal} Check partition, slurm_options, max_slice_hours and the GPUs."
                ) from refusal
        is_on_the_cpu = os.environ.get("JAX_PLATFORMS", "").startswith("cpu")
        if self.slice.has_gpus and is_on_the_cpu:
            log.warning("JAX_PLATFORMS=cpu goes to the job too, which will hold GPUs and train on the CPU. Unset it.")
        elif self.slice.has_gpus and not cuda_plugin_version():
            raise SettingsError(f"The job runs in this environment, which cannot use a GPU. {how_to_install('cuda')}")

    def disk_gb(self) -> float:
        return math.inf  # `disk_gb` only chooses the nodes

    def diagnose(self) -> list[Check]:
        answers = checked("Slurm answers", self.zones)
        if not answers.ok:
            return [answers]
        unknown = "Only a job tells whether they see this environment, the data and the runs."
        return [answers, checked("Slurm accepts the job", self.check_access), Check("the nodes", None, unknown)]

    def poll(self, job: JobFolder, fresh: bool = False) -> Status:
        if fresh:  # as the watcher asks ten times a second, once a host has ended
            time.sleep(min(max(self._next_poll - time.monotonic(), 0), self._shortest_poll_seconds / 2))
        return super().poll(job, fresh)

    def explain(self, job: JobFolder, host: int, record: ExitRecord) -> ExitRecord:
        """To a host, an administrator's scancel is a SIGTERM like a preemption. Slurm tells once the job has ended."""
        launch = Launch.load_if_present(job.launch)
        if not launch or record.kind not in ("preempted", "lost", "crashed") or job.is_stopped():
            return record
        started = time.monotonic()
        patience = {"COMPLETING": _SECONDS_TO_COMPLETE, "RUNNING": _SECONDS_TO_NOTICE * (record.kind == "lost")}
        while not job.is_stopped() and any(
            time.monotonic() - started < patience.get(each.state, 0)
            for each in self.provisioner.named(launch.name, launch.zone)
        ):
            time.sleep(self._shortest_poll_seconds)
        seen = self.provisioner.status(self._request(launch, job))
        is_the_cause = seen.state in ("cancelled", "preempted", "node_failed", "out_of_memory")
        return (is_the_cause and self._gone(job, launch, seen).exit_record) or record

    def release(self, job: JobFolder) -> Usage:
        usage = super().release(job)
        launch = Launch.load_if_present(job.launch)
        output = launch and jobs.output_path(self._request(launch, job))
        if output and output != job.launcher_log and storage.stat(output):
            storage.write(job.launcher_log, storage.read(output))
            storage.remove(output)
        return usage
