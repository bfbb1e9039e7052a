"""Slurm's commands, with a time limit and errors that say whether a retry can help.

Many clusters are old and keep no accounts, so nothing here needs `--json` or `sacct`.
"""

import os
import re
import subprocess
from typing import NamedTuple

from headrace.errors import HeadraceError, SettingsError, TransientError

_TIMEOUT_SECONDS = 120
_OUTAGE = re.compile(
    "timed out|unable to contact|zero bytes|temporarily|connect|communication|standby mode|try again|socket"
    "|unexpected message|authentication|configuration source",
    re.IGNORECASE,
)
# A user's own filters would hide our job, and a job that the flow runs in would lend the new one its shape.
_LEFT_OUT = re.compile(r"(SQUEUE|SINFO|SCANCEL|SRUN|SLURM(?!_CONF)|SLURMD)_|SBATCH_(WAIT|ARRAY_INX|CLUSTERS)$")


class Refused(HeadraceError): ...


def run(*command: str, script: str = "") -> str:
    environment = {name: value for name, value in os.environ.items() if not _LEFT_OUT.match(name)}
    try:
        done = subprocess.run(
            command, input=script, env=environment, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except FileNotFoundError as error:
        raise SettingsError(f"launcher=slurm needs {command[0]} on the PATH. Run it on a login node.") from error
    except subprocess.TimeoutExpired as error:
        raise TransientError(f"{command[0]} has not answered for {_TIMEOUT_SECONDS} seconds.") from error
    if not done.returncode or "Invalid job id" in done.stderr:  # which is a job that Slurm has forgotten
        return done.stdout
    words = " ".join((done.stderr or done.stdout).split()).rstrip(".")[-600:]
    # A question cannot be wrong, and a passing fault must not end the run that it asks about.
    if done.returncode < 0 or _OUTAGE.search(words) or command[0] not in ("sbatch", "scancel"):
        raise TransientError(f"Slurm does not answer: {words or f'{command[0]} was killed'}.")
    raise Refused(f"Slurm refused: {words}.")


def cluster_name() -> str:
    found = re.search(r"^ClusterName\s*= (\S+)", run("scontrol", "show", "config"), re.MULTILINE)
    return found[1] if found else "Slurm"


class QueuedJob(NamedTuple):
    id: str
    name: str
    state: str
    reason: str
    comment: str


def queue(*filters: str) -> list[QueuedJob]:
    """The oldest first. Slurm remembers a job that has ended for some minutes."""
    listed = run("squeue", "--all", "--noheader", "--sort=i", "--format=%i|%j|%T|%r|%k", *filters)
    return [QueuedJob(*line.split("|", 4)) for line in listed.splitlines() if line.count("|") >= 4]


class Partition(NamedTuple):
    gpus_per_node: int = 0  # of its largest nodes
    minutes: int | None = None  # its time limit


def _minutes(limit: str) -> int | None:
    found = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", limit)
    return (int(found[1] or 0) * 24 + int(found[2] or 0)) * 60 + int(found[3]) if found else None


def partition(names: str) -> Partition:
    """The default one, which sinfo marks with a star, if none is named."""
    names = names or os.environ.get("SBATCH_PARTITION", "")
    rows = [
        line.split("|") for line in run("sinfo", "--all", "--noheader", "--exact", "--format=%P|%l|%G").splitlines()
    ]
    own = [row for row in rows if (row[0].rstrip("*") in names.split(",") if names else row[0].endswith("*"))]
    gpus = (sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=[,(]|$)", gres))) for _, _, gres in own)
    limits = filter(None, (_minutes(limit) for _, limit, _ in own))
    return Partition(max(gpus, default=0), min(limits, default=None))
