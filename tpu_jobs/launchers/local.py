"""Runs each host of a job as processes on this machine."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time

import psutil

from configs.run_config import RunConfig
from headrace import storage
from headrace.schema import Stored
from tpu_jobs.launchers.interface import Check, Launcher, Status
from tpu_jobs.local_devices import attached_gpu_bytes, devices_that_jax_finds, unused_gpu
from tpu_jobs.protocol.history import Usage
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import ExitKind, ExitRecord

# A job outlives its watcher this long, so that a restarted flow can attach; then it saves and ends.
LEASE_SECONDS = 20.0


class _Launch(Stored):
    machine: str
    started_at: float
    submitter: tuple[int, float]
    supervisors: tuple[tuple[int, float], ...] = ()  # process id and start time, since ids are used again


def _identify(process: psutil.Process) -> tuple[int, float]:
    return process.pid, process.create_time()


def _alive(pid: int, started: float) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        # Linux derives a start time from the boot time, which moves when the clock is set.
        if abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class LocalLauncher(Launcher):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self._children: list[subprocess.Popen[bytes]] = []
        self._created_at = time.time()
        self._empty_folder: tempfile.TemporaryDirectory[str] | None = None

    @property
    def hosts(self) -> int:
        return self._config.compute.hosts

    def gpu_bytes(self) -> int:
        return attached_gpu_bytes(self._config)

    def diagnose(self) -> list[Check]:
        found = devices_that_jax_finds(self._config)
        if found.devices:
            checks = [Check("JAX finds its devices", True, f"{found.devices} x {found.kind}")]
        else:
            fix = "Install the `tpu` or `cuda` extra, end what else uses the devices, or set JAX_PLATFORMS=cpu."
            checks = [Check("JAX finds its devices", False, found.complaint, fix)]
        unused = unused_gpu(self._config)
        if unused:
            checks.append(Check("JAX sees the GPU", None if unused.is_meant else False, unused.problem, unused.fix))
        return checks

    def submit(self, job: JobFolder) -> None:
        launch = _Launch(
            machine=socket.gethostname(), started_at=self._created_at, submitter=_identify(psutil.Process())
        )
        # The file may be this launcher's own, from a write whose answer was lost.
        if not storage.create(job.launch, launch.model_dump_json().encode()) and _Launch.load(job.launch) != launch:
            return
        self._children = self._children or self._start_hosts(job)
        supervisors = tuple(_identify(psutil.Process(child.pid)) for child in self._children)
        launch.replace(supervisors=supervisors).save(job.launch)

    def _start_hosts(self, job: JobFolder) -> list["subprocess.Popen[bytes]"]:
        command = [sys.executable, "-P", "-m", "tpu_jobs.host", job.path, f"--hosts={self.hosts}"]
        command.append(f"--lease-seconds={LEASE_SECONDS}")
        if self.hosts > 1:
            command.append(f"--coordinator={_free_address()}")
        self._empty_folder = tempfile.TemporaryDirectory(prefix="headrace-job-")
        # They stay in our process group, which is what a Prefect worker ends, but hold none of our streams.
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        # On a CPU, XLA maps its scratch memory anew for each step; huge pages make that a third faster.
        environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} | os.environ
        return [
            subprocess.Popen([*command, f"--host={host}"], cwd=self._empty_folder.name, env=environment, **streams)  # type: ignore[call-overload]
            for host in range(self.hosts)
        ]

    def _supervisor_error(self) -> ExitRecord | None:
        for child in self._children:
            if (child.poll() or 0) > 0 and child.stderr:
                lines = child.stderr.read().decode(errors="replace").strip().splitlines() or ["no message"]
                kind: ExitKind = "transient" if child.returncode == os.EX_TEMPFAIL else "failed"
                return ExitRecord(kind=kind, message="\n".join(lines[-12:]))
        return None

    def poll(self, job: JobFolder, fresh: bool = False) -> Status:
        launch = _Launch.load_if_present(job.launch)
        if not launch:
            return Status("unknown")
        if launch.machine != socket.gethostname():
            return Status("unknown", f"it was started on {launch.machine}")  # only its heartbeat can tell
        if not launch.supervisors and _alive(*launch.submitter):
            return Status("waiting")
        gone = [host for host, each in enumerate(launch.supervisors) if not _alive(*each)]
        if launch.supervisors and all(storage.stat(job.exit(host)) for host in gone):
            return Status("running")
        killed = ExitRecord(kind="lost", message="The job's processes were killed.")
        return Status("ended", exit_record=self._supervisor_error() or killed)

    def release(self, job: JobFolder) -> Usage:
        launch = _Launch.load_if_present(job.launch)
        recorded = launch.supervisors if launch and launch.machine == socket.gethostname() else ()
        running = [psutil.Process(child.pid) for child in self._children if child.poll() is None]
        for supervisor in [*running, *filter(None, (_alive(*each) for each in recorded))]:
            with contextlib.suppress(psutil.Error):
                family = [_identify(process) for process in (supervisor, *supervisor.children(recursive=True))]
                for member in family:
                    while process := _alive(*member):
                        with contextlib.suppress(psutil.NoSuchProcess):
                            process.kill()
                        time.sleep(0.01)
        for child in self._children:
            child.communicate()
        if self._empty_folder:
            self._empty_folder.cleanup()
        ours, self._children = bool(self._children), []
        return Usage(
            seconds=time.time() - launch.started_at if launch and ours else 0,
            since=launch.started_at if launch else None,
        )
