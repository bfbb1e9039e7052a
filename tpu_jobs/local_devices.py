"""This machine's own accelerators. JAX is asked in a process of its own, since it would keep hold of them."""

import functools
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

from configs.run_config import RunConfig
from headrace.errors import how_to_install
from tpu_jobs.accelerators import Slice, attached_gpu, known_device, libtpu_environment

_ASKING = """
import json, jax
first = jax.devices()[0]
memory = (first.memory_stats() or {}).get("bytes_limit", 0)
print(json.dumps([first.device_kind, jax.device_count(), getattr(first, "compute_capability", ""), memory]))
"""
# It then reports all of a card's memory, and takes none of it from a job that is running.
_WITHOUT_MEMORY = {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "bfc",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "",
    "XLA_CLIENT_MEM_FRACTION": "1",
}
_SECONDS_TO_ANSWER = 120  # a card that has hung holds up whoever asks about it


class Found(NamedTuple):
    kind: str = ""
    devices: int = 0
    capability: str = ""  # only of an NVIDIA card
    memory_bytes: int = 0
    complaint: str = ""  # the last thing that JAX said


def _run(command: list[str], environment: dict[str, str]) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command, env=os.environ | environment, capture_output=True, errors="replace", timeout=_SECONDS_TO_ANSWER
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", f"{command[0]} did not answer ({type(error).__name__}).")


@functools.cache
def _ask_jax(libtpu_flags: str) -> Found:
    done = _run([sys.executable, "-P", "-c", _ASKING], _WITHOUT_MEMORY | {"LIBTPU_INIT_ARGS": libtpu_flags})
    answer = json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else ()
    return Found(*answer)._replace(complaint=done.stderr.strip().rpartition("\n")[2])


def devices_that_jax_finds(config: RunConfig) -> Found:
    return _ask_jax(libtpu_environment(config)["LIBTPU_INIT_ARGS"])


def cuda_plugin_version() -> str | None:
    """Of JAX's plugin for NVIDIA's cards, if that is installed."""
    for name in ("jax-cuda13-pjrt", "jax-cuda12-pjrt"):
        for found in importlib.metadata.distributions(name=name):
            return found.version
    return None


def _setting_that_hides_gpus() -> str | None:
    platforms, visible = os.environ.get("JAX_PLATFORMS", ""), os.environ.get("CUDA_VISIBLE_DEVICES")
    if platforms and platforms.split(",")[0] not in ("cuda", "gpu"):
        return "JAX_PLATFORMS"
    return "CUDA_VISIBLE_DEVICES" if visible in ("", "-1") else None


def attached_gpus(config: RunConfig) -> Slice | None:
    """Those that a local job would train on."""
    if _setting_that_hides_gpus() or not cuda_plugin_version():
        return None
    found = devices_that_jax_finds(config)
    if not found.capability:
        return None
    return Slice(attached_gpu(found.kind, found.capability, found.memory_bytes), found.devices, found.devices)


def attached_tpus(config: RunConfig) -> Slice | None:
    if os.environ.get("JAX_PLATFORMS", "").startswith("cpu") or not importlib.util.find_spec("libtpu"):
        return None
    found = devices_that_jax_finds(config)
    device = known_device(found.kind)
    return Slice(device, found.devices, found.devices) if device else None


def attached_gpu_bytes(config: RunConfig) -> int:
    """Each card's memory, or 0 if there is none."""
    gpus = attached_gpus(config)
    return gpus.device.memory_bytes if gpus else 0


class UnusedGpu(NamedTuple):
    problem: str
    fix: str
    is_meant: bool = False


def unused_gpu(config: RunConfig) -> UnusedGpu | None:
    """Why a job would train on the CPU, though NVIDIA's driver is installed and does not say that it has no card."""
    if not shutil.which("nvidia-smi") or attached_gpus(config):
        return None
    listed = _run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], {})
    first = (listed.stdout + listed.stderr).strip().partition("\n")[0]
    if not first or first.startswith("No devices"):
        return None
    hidden_by = _setting_that_hides_gpus()
    if listed.returncode:
        fix = "Install the driver again, or restart the machine if it was just upgraded."
        return UnusedGpu(f"NVIDIA's driver does not work, so JAX cannot see a GPU: {first}", fix, bool(hidden_by))
    problem = f"This machine has a GPU ({first}), and JAX cannot see it"
    if hidden_by:
        return UnusedGpu(f"{problem}, since {hidden_by}={os.environ[hidden_by]}.", f"Unset {hidden_by}.", is_meant=True)
    if not cuda_plugin_version():
        return UnusedGpu(f"{problem} without its CUDA plugin.", how_to_install("cuda"))
    fix = "CUDA 13 needs driver 580 or later. With an older one, install jax[cuda12] in place of the `cuda` extra."
    return UnusedGpu(f"{problem}. {devices_that_jax_finds(config).complaint}".strip(), fix)
