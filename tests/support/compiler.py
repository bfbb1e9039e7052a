"""Stands in for the TPU compiler."""

import contextlib
from unittest import mock

from headrace.errors import HeadraceError
from tests.support.cloud import libtpu
from tpu_jobs.accelerators import libtpu_environment
from tpu_jobs.compiling.step import Compiled
from tpu_jobs.step_plan import Verdict

CYCLES = {"none": 3_000_000_000, "minimal": 3_500_000_000, "full": 4_000_000_000}


class Compiler:
    def __init__(self):
        self.plans, self.percent_used, self.cycles, self.devices = [], lambda plan: 50, CYCLES, 1
        self.unknown_flags = ()

    def __call__(self, config, shape, plan, target):
        flags = libtpu_environment(config)["LIBTPU_INIT_ARGS"]
        if complaint := libtpu.complaint(config.compute.accelerator_type, flags, self.unknown_flags):
            raise HeadraceError(f"The TPU compiler failed: {complaint}")
        self.plans.append(plan)
        used = self.percent_used(plan)
        memory = {"fits": used <= 100, "bytes_per_device": used, "bytes_available": 100}
        moved = 10**9 * (2 if plan.gathers_once else 3 * plan.gradient_accumulation_steps)
        cost = {"estimated_cycles": self.cycles.get(plan.remat_policy), "collective_bytes": moved}
        about = {"accelerator_type": "v5p-8", "device_kind": "cpu", "devices": self.devices}
        return Compiled(Verdict(plan=plan, **memory, **cost, **about))


@contextlib.contextmanager
def compiler_stood_in():
    with (
        mock.patch("tpu_jobs.compiling.choosing.compile_apart", Compiler()) as compiler,
        mock.patch("tasks.stages.compile.compiler_version", lambda target: "1"),
        mock.patch("importlib.metadata.version", lambda name: "1"),
    ):
        yield compiler
