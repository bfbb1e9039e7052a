"""Writes each step once: as a log line, a JSON line and a TensorBoard event."""

import itertools
import json
import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from configs.groups import TrainingOptions
from headrace.datasets.manifest import EVAL
from headrace.formats.frames import frame
from headrace.formats.protos import declare
from headrace.run_folder import RunFolder, stream_lines
from headrace.storage.appending import GrowingFile
from tpu_jobs.accelerators import peak_flops

log = logging.getLogger(__name__)


# TensorBoard's scalar events, which are TFRecords. Its own writers would import TensorFlow or PyTorch.
_Event: Any = declare(
    "tensorboard",
    {
        "Value": {1: "string tag", 2: "oneof float simple_value"},
        "Summary": {1: "repeated Value value"},
        "Event": {1: "double wall_time", 2: "int64 step", 3: "string file_version", 5: "Summary summary"},
    },
)["Event"]

_EVENTS_FILE = "events.out.tfevents.headrace"


def _first_event() -> bytes:
    return frame(_Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())


def _event(section: str, line: Mapping[str, Any]) -> bytes:
    """An event with each number of a metrics line."""
    event = _Event(wall_time=line["time"], step=line["step"])
    for name, value in line.items():
        if name not in ("step", "time") and isinstance(value, int | float):
            event.summary.value.add(tag=f"{section}/{name}", simple_value=value)
    return frame(event.SerializeToString())


def _json_line(line: dict[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _section(kind: str, line: dict[str, Any]) -> str:
    """`train`, or an evaluation's set. The first release had one set, and its lines do not name it."""
    return line.get("set", EVAL) if kind == "eval" else kind


class MetricsWriter:
    """Forgets what an earlier job wrote past the checkpoint, since those steps are about to run again."""

    def __init__(self, folder: RunFolder, first_step: int, options: TrainingOptions, flops_per_step: float) -> None:
        self._flops_per_step, self._peak_flops = flops_per_step, peak_flops(jax.devices()[0].device_kind)
        paths = {"train": folder.metrics, "eval": folder.evaluations}
        self.last: dict[str, dict[str, Any]] = {}
        self._files = {kind: GrowingFile(path, self._kept(kind, path, first_step)) for kind, path in paths.items()}
        if options.enable_tensorboard:
            events = (_event(_section(kind, line), line) for kind in paths for line in stream_lines(paths[kind]))
            content = itertools.chain([_first_event()], events)
            self._files["events"] = GrowingFile(f"{folder.tensorboard}/{_EVENTS_FILE}", content)

    def _kept(self, kind: str, path: str, first_step: int) -> Iterator[bytes]:
        for line in stream_lines(path):
            if line["step"] < first_step:
                self._note(kind, line)
                yield _json_line(line)

    def _note(self, kind: str, line: dict[str, Any]) -> None:
        if not line.get("skipped"):
            self.last[_section(kind, line)] = line

    def _write(self, kind: str, line: dict[str, Any]) -> None:
        line = {name: _finite(value) for name, value in line.items()} | {"time": round(time.time(), 3)}
        self._note(kind, line)
        self._files[kind].append(_json_line(line))
        if "events" in self._files:
            self._files["events"].append(_event(_section(kind, line), line))

    def write_step(self, line: dict[str, Any]) -> None:
        """Adds the speeds that follow from its `seconds`."""
        devices = jax.device_count()
        flops = self._flops_per_step / devices / line["seconds"]
        line = line | {"tokens_per_second": line["total_weights"] / line["seconds"], "tflops_per_device": flops / 1e12}
        self._write("train", line | {"mfu": flops / self._peak_flops if self._peak_flops else None})
        log.info(
            f"completed step: {line['step']}, seconds: {line['seconds']:.3f}, "
            f"TFLOP/s/device: {line['tflops_per_device']:.4g}, "
            f"Tokens/s/device: {line['tokens_per_second'] / devices:.0f}, "
            f"total_weights: {line['total_weights']}, loss: {line['loss']:.3f}"
            + (f", skipped: {line['skipped']}" if line["skipped"] else "")
        )

    def write_evaluation(self, line: dict[str, Any]) -> None:
        name = line["set"]
        if self.last.get(name, {}).get("step") == line["step"]:  # a finished run, evaluated again
            self.last[name] = line
        else:
            self._write("eval", line)
        which = "evaluated" if name == EVAL else f"evaluated {name}"
        bits = f", bits per byte: {line['bits_per_byte']:.4f}" if line["bits_per_byte"] else ""
        figures = f"total_weights: {line['total_weights']}, loss: {line['loss']:.3f}{bits}"
        when = f"after step: {line['step']}" if line["step"] >= 0 else "before step: 0"
        log.info(f"{which} {when}, {figures}")

    def publish(self) -> None:
        for file in self._files.values():
            file.publish()
