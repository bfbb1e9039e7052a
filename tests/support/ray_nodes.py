"""Runs a command beside a Ray cluster of two nodes, and cuts the second off while it works on some stage.

`python -m tests.support.ray_nodes FOLDER STAGE COMMAND...`, in network and process namespaces of its own. That
network is the head's, and the other node gets a second one. It prints the stages that the lost node had worked on.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import httpx
import psutil

from tests.support.commands import BIN, wait_for

HEAD, NODE = "10.77.0.1", "10.77.0.2"
# The processes end with the namespace, and its network leads nowhere else.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def _network_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def _ip(pid, step):
    subprocess.run(["nsenter", "-t", str(pid), "-n", "ip", *step.split()], check=True)


def _second_network():
    """Returns the process that holds it."""
    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"]).pid
    wait_for(lambda: _network_of(holder) != _network_of("self"))
    subprocess.run(["ip", "link", "add", "cable", "type", "veth", "peer", "cable", "netns", str(holder)], check=True)
    for pid, address in ((os.getpid(), HEAD), (holder, NODE)):
        # On loopback too, so that a node still reaches itself without the cable.
        steps = [f"address add {address}/32 dev lo", f"address add {address}/24 dev cable"]
        steps += ["link set lo up", "link set cable up"]
        for step in steps:
            _ip(pid, step)
    return holder


def _processes_in(network):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if _network_of(process.pid) == network:
                yield process, " ".join(process.cmdline())


def _stages_at_work(network, holding):
    """A worker on that stage is left frozen, or it might finish before its node is lost."""
    for process, title in _processes_in(network):
        with contextlib.suppress(psutil.Error):
            if title.startswith(f"ray::{holding}-shards"):
                process.suspend()
                time.sleep(0.1)
                title = " ".join(process.cmdline())
                if holding not in title:
                    process.resume()
            if title.startswith("ray::") and "-shards" in title:
                yield title.removeprefix("ray::").partition("-shards")[0]


def _answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success


def main(folder, stage, *command):
    holder, api = _second_network(), f"http://{HEAD}:4200/api"
    os.environ.update(PREFECT_HOME=f"{folder}/prefect", PREFECT_API_URL=api, no_proxy="*")
    # Ray takes half a minute to give a silent node up.
    os.environ.update(RAY_health_check_period_ms="1000", RAY_health_check_timeout_ms="3000")
    subprocess.Popen([BIN / "prefect", "server", "start", "--host", HEAD, "--no-ui"], stdout=sys.stderr)
    start = [BIN / "ray", "start", "--num-cpus=1", "--object-store-memory=100000000"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # for its sockets
        head = ["--head", f"--node-ip-address={HEAD}", "--include-dashboard=false", f"--temp-dir={short}"]
        subprocess.run([*start, *head], stdout=sys.stderr, check=True)
        joining = [f"--address={HEAD}:6379", f"--node-ip-address={NODE}"]
        subprocess.run(["nsenter", "-t", str(holder), "-n", *start, *joining], stdout=sys.stderr, check=True)
        wait_for(lambda: _answers(api), pause=0.5)

        flow, network, seen = subprocess.Popen(command, stdout=sys.stderr), _network_of(holder), set()
        while flow.poll() is None and stage not in seen:
            seen |= {*_stages_at_work(network, holding=stage)}
            time.sleep(0.05)
        _ip(holder, "link set cable down")
        for process in (each for each, _ in [*_processes_in(network)] if each.pid != holder):
            with contextlib.suppress(psutil.Error):
                process.kill()
        print(*sorted(seen))
        sys.exit(flow.wait())


if __name__ == "__main__":
    main(*sys.argv[1:])
