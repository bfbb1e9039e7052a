"""What a step costs one chip, for each TPU preset, in MaxText and here.

With libtpu, the figures are the TPU compiler's. Without it, CPU devices stand in for the chips, and the program is
read as XLA's partitioner leaves it. That shows the collectives and the matrix products, but no cycles.
"""

import collections
import math
import os
import pathlib
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.data import Corpus
from benchmarks.measuring import MAXTEXT_PYTHON, ROOT, Figure
from configs.loader import PRESETS, load_config
from tasks.starting.starting_point import architecture
from tpu_jobs.accelerators import parse_slice, slice_of
from tpu_jobs.compiling.choosing import Candidates, compile_for_slice
from tpu_jobs.compiling.compilers import compiler_environment, libtpu_version
from tpu_jobs.compiling.cost import Cost, Instruction, Program, cost_of
from tpu_jobs.compiling.step import lower_plan
from tpu_jobs.step_plan import StepPlan

_WITH_TARGETS, _LISTED = "1b-v5p-8", 5


def _numbers(instruction: Instruction, attribute: str) -> list[int]:
    return [int(each) for each in (instruction.find(attribute + r"=\{([\d,]*)") or "").split(",") if each]


class Side(NamedTuple):
    cost: Cost
    flops: int

    @classmethod
    def of(cls, text: str) -> "Side":
        """Without attention's products, since those are a kernel on a TPU."""
        flops = 0
        for each, times, _ in Program(text).runs():
            if each.opcode == "dot" and len(_numbers(each, "lhs_batch_dims")) < 2:
                summed = math.prod(each.operands[0].sizes[at] for at in _numbers(each, "lhs_contracting_dims"))
                flops += 2 * times * math.prod(each.sizes) * summed
        return cls(cost_of(text), flops)


def _partitioned(command: list[str], chips: int, folder: str) -> str:
    dumping = f"--xla_dump_to={folder} --xla_dump_hlo_pass_re=spmd-partitioning --xla_backend_optimization_level=0"
    _run(command, {"XLA_FLAGS": dumping, "JAX_NUM_CPU_DEVICES": str(chips), "STEP_TEXT": os.devnull})
    (dump,) = pathlib.Path(folder).glob("*train*.after_spmd-partitioning.*")
    return dump.read_text()


def _run(command: list[str], environment: dict[str, str]) -> None:
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])


def _maxtext(corpus: Corpus, preset: str) -> Side:
    config, folder = load_config([preset]), corpus.empty_folder("step")
    tpu, shape = parse_slice(config.compute.accelerator_type), architecture(config)
    settings = shape.model_dump(exclude={"rope_max_timescale"}, exclude_defaults=True) | {
        "max_target_length": config.pipeline.max_target_length,
        "per_device_batch_size": config.training.global_batch_size // tpu.chips,
        "compile_topology": tpu.name.replace("v5litepod", "v5e"),
        "compile_topology_num_slices": 1,
        "remat_policy": "full",
        "dataset_type": "synthetic",
        "base_output_directory": folder,
        "jax_cache_dir": f"{folder}/xla",
    }
    command = [MAXTEXT_PYTHON, "-m", "benchmarks.maxtext_runner", "compile", *(f"{k}={v}" for k, v in settings.items())]
    if not libtpu_version():
        return Side.of(_partitioned(command, tpu.chips, folder))
    pathlib.Path(folder).mkdir(parents=True)
    _run(
        [*command, "attention=flash", "hardware=tpu"],
        compiler_environment(config, tpu) | {"STEP_TEXT": f"{folder}/step"},
    )
    return Side.of(pathlib.Path(folder, "step").read_text())


def _ours(corpus: Corpus, *settings: str) -> Side:
    config = load_config(settings)
    if libtpu_version():
        return Side.of(compile_for_slice(config, architecture(config)).text)
    chips, command = parse_slice(config.compute.accelerator_type).chips, [sys.executable, "-m", __name__, *settings]
    return Side.of(_partitioned(command, chips, corpus.empty_folder("step")))


def _compile_on_cpu_devices(settings: list[str]) -> None:
    """For `auto`, the first plan with weights gathered once that it would try."""
    import jax

    config = load_config(settings)
    shape, plan = architecture(config), StepPlan.as_set(config)
    if config.model.remat_policy == "auto":
        plan = next(
            plans[0]
            for plans in Candidates(config, shape, slice_of(config)).faster()
            if plans and plans[0].gathers_once
        )
    lower_plan(config, shape, plan, jax.devices(), 1).compile()


def _compared(name: str, ours: Side, other: Side, most: tuple[float | None, float | None]) -> Iterator[Figure]:
    def ratio(what: str, mine: int, theirs: int, unit: float, at_most: float | None) -> Figure:
        return Figure(f"{name}: {what}", mine / theirs, None, at_most, f"{mine / unit:.6g} against {theirs / unit:.6g}")

    if libtpu_version():
        yield ratio("billions of cycles", ours.cost.cycles.total(), other.cost.cycles.total(), 1e9, most[0])
    else:
        yield ratio("TFLOPs in products", ours.flops, other.flops, 1e12, None)
    yield ratio(
        "GB in collectives", ours.cost.collective_bytes.total(), other.cost.collective_bytes.total(), 1e9, most[1]
    )


def _list_costliest(name: str, counter: collections.Counter[str]) -> None:
    for description, amount in counter.most_common(_LISTED):
        print(f"      {name} {amount / 1e9:7.3f}  {description}")


def run(corpus: Corpus) -> Iterator[Figure]:
    if not libtpu_version():
        print("  libtpu is not installed: CPU devices stand in for the chips, and there are no cycles.")
    slices = {name: load_config([name]).compute.accelerator_type for name in PRESETS}
    for preset in (name for name, named in slices.items() if named and not parse_slice(named).has_gpus):
        peer, equal = _maxtext(corpus, preset), _ours(corpus, preset, "remat_policy=full")
        has_targets = preset == _WITH_TARGETS
        yield from _compared(f"{preset} over MaxText", equal, peer, (1, 1) if has_targets else (None, None))
        yield from _compared("  with auto", _ours(corpus, preset), peer, (0.85 if has_targets else None, None))
        muon = _ours(corpus, preset, "remat_policy=full", "opt_type=muon")
        yield from _compared("  Muon over AdamW", muon, equal, (None, None))
        for name, side in (("MaxText ", peer), ("Headrace", equal)):
            _list_costliest(f"{name} G cycles", side.cost.cycles)
            _list_costliest(f"{name} GB", side.cost.collective_bytes)


if __name__ == "__main__":
    _compile_on_cpu_devices(sys.argv[1:])
