"""Slices as batch jobs. Where Google's APIs have a zone, these have the cluster's name."""

import functools
import importlib.resources
import math
import os
import shlex
import sys
import urllib.parse
from typing import Any

from headrace import storage
from headrace.cache import Cache
from headrace.errors import HeadraceError
from tpu_jobs.accelerators import NODE
from tpu_jobs.launchers.cloud.failures import SliceStatus, classify
from tpu_jobs.launchers.cloud.slices import OWNER, LabelledSlice, SliceRequest, grace_seconds, is_ours
from tpu_jobs.launchers.slurm import commands
from tpu_jobs.launchers.slurm.commands import Partition, QueuedJob

_COMMENT = f"{OWNER}:"
# What takes a whole node, and the options by which a user asks for a share of it instead.
_WHOLE_NODE = {"--exclusive": ("--cpus", "-c", "--oversubscribe", "--exclusive"), "--mem=0": ("--mem",)}
_LAST_LINES = 4


def output_path(wanted: SliceRequest) -> str:
    """What srun and Slurm themselves say. They cannot write into a bucket, and a home folder is usually shared."""
    if storage.is_local(wanted.job.path):
        return wanted.job.launcher_log
    return f"{Cache().folder}/slurm/{wanted.name}.log"


def script(wanted: SliceRequest) -> str:
    """Paths stand only here, in quotes, since sbatch would take a % in one for a pattern."""
    output, node = output_path(wanted), importlib.resources.files(__package__).joinpath("node.py")
    arguments = wanted.job.path, wanted.tpu.hosts, wanted.options.unwatched_seconds, wanted.deadline_seconds
    srun = ["srun", "--export=ALL", "--cpu-bind=none", "--kill-on-bad-exit=1", sys.executable, "-P", node, *arguments]
    return (
        "#!/bin/sh\n"
        f"mkdir -p {shlex.quote(os.path.dirname(output))} && exec >>{shlex.quote(output)} 2>&1\n"
        "trap : TERM  # the job lasts until its hosts have saved\n"
        # Since 22.05, srun no longer takes this over from sbatch.
        '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"\n'
        f"{shlex.join(map(str, srun))}\n"
    )


def sbatch(wanted: SliceRequest, partition: Partition) -> list[str]:
    """The user's own options come last, so that they win."""
    options, nodes, own = wanted.options, wanted.tpu, shlex.split(wanted.options.slurm_options)
    with_a_save = math.ceil((wanted.deadline_seconds + grace_seconds(options)) / 60)
    minutes = min(with_a_save, math.ceil(options.max_slice_hours * 60), partition.minutes or with_a_save)
    command = ["sbatch", f"--job-name={wanted.name}", f"--comment={_COMMENT}{urllib.parse.quote(wanted.job.path)}"]
    command += [f"--nodes={nodes.hosts}", "--ntasks-per-node=1", f"--time={minutes}"]
    # One host cannot rejoin a running job, and each attempt has a folder of its own.
    command += ["--no-requeue", "--export=ALL", "--chdir=/tmp", "--output=/dev/null"]
    gpus = 0 if nodes.device == NODE else nodes.chips_per_host
    command += [f"--gres=gpu:{gpus}"] if gpus else []
    if gpus >= partition.gpus_per_node:
        command += [whole for whole, shares in _WHOLE_NODE.items() if not any(word.startswith(shares) for word in own)]
    command += [f"--partition={options.partition}"] if options.partition else []
    command += [f"--tmp={options.disk_gb}G"] if options.disk_gb else []
    return command + own


def _is_in_the_queue(job: QueuedJob) -> bool:
    return classify("slurm", job.state).state in ("waiting", "starting", "running", "held") and job.state != "COMPLETED"


class SlurmJobs:
    def __init__(self) -> None:
        self._running: dict[str, str] = {}  # ids by name. To find a name, squeue loads all of the cluster's jobs.

    @functools.cached_property
    def cluster(self) -> str:
        return commands.cluster_name()

    def named(self, name: str, cluster: str) -> list[QueuedJob]:
        """The first is the job. A request whose answer was lost may have made another."""
        if cluster != self.cluster:
            raise HeadraceError(
                f"{name} was started on the cluster {cluster}, and this is {self.cluster}. Run it there."
            )
        known = [f"--jobs={self._running[name]}"] if name in self._running else []
        return commands.queue("--states=all", f"--name={name}", *known)

    def requests(self, wanted: SliceRequest) -> list[dict[str, Any]]:
        return [{"type": "sbatch", "body": {"command": sbatch(wanted, Partition()), "script": script(wanted)}}]

    def create(self, wanted: SliceRequest) -> SliceStatus:
        """A busy controller may carry out a request long after sbatch has given up. So every job is submitted on
        hold, and only the first of its name is ever released."""
        if not self.named(wanted.name, wanted.zone):
            command = sbatch(wanted, commands.partition(wanted.options.partition))
            try:
                commands.run(*command, "--hold", script=script(wanted))
            except commands.Refused as refusal:
                return classify("sbatch", str(refusal).rstrip("."))
        for job in self.named(wanted.name, wanted.zone)[:1]:
            if job.reason == "JobHeldUser":
                commands.run("scontrol", "release", job.id)
        return self.status(wanted)

    def _cancel(self, jobs: list[QueuedJob]) -> None:
        for job in jobs:
            if _is_in_the_queue(job) and job.state != "COMPLETING":
                commands.run("scancel", "--quiet", job.id)  # it may have ended just now

    def status(self, wanted: SliceRequest) -> SliceStatus:
        if not (jobs := self.named(wanted.name, wanted.zone)):
            return SliceStatus("absent")
        job, *copies = jobs
        self._cancel(copies)
        if job.state == "RUNNING":
            self._running[wanted.name] = job.id
        state = f"{job.state} as job {job.id}" + ("" if job.reason == "None" else f", for the reason {job.reason}")
        if _is_in_the_queue(job):
            return classify("slurm", state)
        said = storage.read_from(output_path(wanted), 0).decode(errors="replace").splitlines()
        if (seen := classify("slurm", state, *(f"it said: {line}" for line in said))).state == "crashed" and said:
            return seen._replace(detail=f"{seen.detail}, after saying: {' '.join(said[-_LAST_LINES:])[-600:]}")
        return seen

    def delete(self, name: str, zone: str) -> bool:
        self._running.pop(name, None)
        self._cancel(jobs := self.named(name, zone))
        return not any(map(_is_in_the_queue, jobs))

    def list_slices(self, zone: str) -> list[LabelledSlice]:
        ours = {job.name: job for job in commands.queue(f"--user={os.getuid()}") if is_ours(job.name)}
        paths = {name: job.comment.partition(_COMMENT)[2] for name, job in ours.items()}
        return [LabelledSlice(name, zone, urllib.parse.unquote(path)) for name, path in paths.items()]
