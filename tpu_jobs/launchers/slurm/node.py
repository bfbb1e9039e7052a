"""Runs on each node, under srun: finds out its place in the job, and becomes the host's supervisor."""

import os
import socket
import subprocess
import sys
import time

SECONDS_TO_SAVE = 120


def ask(*command: str) -> list[str]:
    """Nothing if the controller is down, which a running job can do without."""
    done = subprocess.run(
        [*command, "--noheader"], capture_output=True, text=True, env=os.environ | {"SLURM_TIME_FORMAT": "%s"}
    )
    return done.stdout.splitlines()


def seconds_until_the_save(most: float) -> float:
    """Slurm's own warning may come a minute early, and the limit may be another than the one that was asked for."""
    for end in ask("squeue", f"--jobs={os.environ['SLURM_JOB_ID']}", "--format=%e"):
        if end.isdecimal():
            left = int(end) - time.time()
            return min(most, left - min(SECONDS_TO_SAVE, left / 4))
    return most


def own_address() -> str:
    """On the way to another node, since a machine's own name often stands for its loopback. Jobs may share a node."""
    nodes = map(
        str.split, ask("sinfo", "--all", "--Node", f"--nodes={os.environ['SLURM_JOB_NODELIST']}", "--format=%N %o")
    )
    other = next((address for name, address in nodes if name != os.environ["SLURMD_NODENAME"]), socket.gethostname())
    with socket.socket(type=socket.SOCK_DGRAM) as route, socket.socket() as listener:
        route.connect((other, 9))  # this sends nothing
        listener.bind((route.getsockname()[0], 0))
        return "{}:{}".format(*listener.getsockname())


def main() -> None:
    job, hosts, lease_seconds, most_seconds = sys.argv[1:]
    options = [f"--host={os.environ['SLURM_PROCID']}", f"--hosts={hosts}", f"--lease-seconds={lease_seconds}"]
    options.append(f"--deadline-seconds={seconds_until_the_save(float(most_seconds))}")
    if int(hosts) > 1:
        options.append(f"--address={own_address()}")
    if os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS"):
        # Naming the platform makes a card that does not start an error, where JAX would fall back to the CPU.
        os.environ.setdefault("JAX_PLATFORMS", "cuda,cpu")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "tpu_jobs.host", job, *options])


if __name__ == "__main__":
    main()
