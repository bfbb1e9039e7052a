"""A real Slurm on loopback: its controller, munge, and a slurmd for each node. `.ci/run` installs them."""

import contextlib
import getpass
import os
import pathlib
import shutil
import socket
import subprocess
import tempfile

import psutil
import pytest

from tests.support.commands import free_port, wait_for

_PATH = f"{os.environ['PATH']}:/usr/sbin"
NODES = "n1", "n2", "g1", "g2"  # the last two have two devices each that Slurm takes for GPUs
_CONFIGURATION = """
ClusterName=loop
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=2
JobAcctGatherParams=OverMemoryKill
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
EnforcePartLimits=NO
ReturnToService=2
GresTypes=gpu
{nodes}
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=2-00:00:00
PartitionName=short Nodes=n1,n2 MaxTime=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=9 PreemptMode=off
PartitionName=gpu Nodes=g1,g2
"""


class Slurm:
    def __init__(self):
        if not all(shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
            pytest.skip("needs Slurm and munge, which `.ci/run` installs with apt")
        self.folder = folder = pathlib.Path(tempfile.mkdtemp(prefix="slurm-"))  # a socket's path has to be short
        self.environment, self._daemons = {"SLURM_CONF": str(folder / "slurm.conf")}, {}
        node = "NodeName={} NodeHostname=localhost NodeAddr=127.0.0.1 Port={} CPUs=4 RealMemory=16000 {}"
        nodes = "\n".join(node.format(name, free_port(), "Gres=gpu:h100:2" * (name < "n")) for name in NODES)
        places = {"host": socket.gethostname().split(".")[0], "port": free_port(), "user": getpass.getuser()}
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(**places, folder=folder, nodes=nodes))
        (folder / "gres.conf").write_text("NodeName=g1,g2 Name=gpu Type=h100 File=/dev/full,/dev/zero\n")
        (key := folder / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed"))
        self._start("munge", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, 30)
        self._start("controller", "slurmctld", "-D")
        self.bring_back()
        self._wait_until_idle()

    def _start(self, name, *command):
        with open(self.folder / f"{name}.out", "ab") as log:
            environment = os.environ | self.environment | {"PATH": _PATH}
            self._daemons[name] = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def run(self, *command):
        done = subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True, cwd="/tmp")
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def bring_back(self):
        """The nodes that are off."""
        for name in NODES:
            if name not in self._daemons:
                self._start(name, "slurmd", "-D", "-c", "-N", name)

    def _wait_until_idle(self):
        wait_for(lambda: {*self.run("sinfo", "-h", "-o", "%T").split()} == {"idle"}, 120, 0.3)

    def queue(self, columns="%i", *filters):
        return self.run("squeue", "--noheader", "--sort=i", f"--format={columns}", *filters).splitlines()

    def processes(self, *nodes, with_steps=True):
        """Of this cluster's jobs, with the slurmstepd that each step has."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                variables = process.environ()
                is_ours = variables.get("SLURM_CONF") == self.environment["SLURM_CONF"]
                if is_ours and variables.get("SLURMD_NODENAME") in (nodes or NODES):
                    parent = process.parent()
                    found += [process, parent] if with_steps and parent.name() == "slurmstepd" else [process]
        return found

    def _kill(self, processes):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def cut_off(self, node):
        """As a power cut would. The controller would notice after five minutes, and is told at once."""
        self._kill([daemon := self._daemons.pop(node), *self.processes(node)])
        daemon.wait()
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=Not responding")

    def clear(self):
        self.run("scancel", f"--user={getpass.getuser()}")
        self._kill(self.processes(with_steps=False))
        self.bring_back()
        self._wait_until_idle()

    def stop(self):
        self._kill([*self.processes(), *self._daemons.values()])
        for daemon in self._daemons.values():
            daemon.wait()
        shutil.rmtree(self.folder)
