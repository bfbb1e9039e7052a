"""The real GPU compiler, and stand-ins for a machine that has a card."""

import os
import pathlib

import pytest

from tpu_jobs import local_devices

_PLUGIN = pathlib.Path(__file__).parents[2] / ".tools/cuda"
needs_gpu_compiler = pytest.mark.skipif(not (_PLUGIN / "ready").exists(), reason="`make test-drills` installs it")
# The tests' own flags would turn the compiler's optimizations off.
WITH_GPU_COMPILER = {"PYTHONPATH": str(_PLUGIN), "XLA_FLAGS": ""}


def with_nvidia_smi(folder, says="NVIDIA H100 80GB HBM3", status=0):
    """The variables for a machine on which it answers so."""
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '{says}'\nexit {status}\n")
    program.chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def attach(monkeypatch, kind="NVIDIA H100 80GB HBM3", count=1, capability="9.0", gib=79):
    """For commands in this process, whose own JAX has long since chosen the CPU."""
    monkeypatch.setenv("JAX_PLATFORMS", "")
    monkeypatch.setattr(local_devices, "cuda_plugin_version", lambda: "1")
    monkeypatch.setattr(local_devices, "_ask_jax", lambda _: local_devices.Found(kind, count, capability, gib << 30))
