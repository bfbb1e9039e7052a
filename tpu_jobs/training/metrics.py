"""Writes each step once: as a log line, a JSON line and a TensorBoard event."""

import json
import logging
import time
from typing import Any

from headrace.storage.appending import GrowingFile
from headrace.stores.run_folder import RunFolder, read_lines
from tpu_jobs.training import tensorboard

log = logging.getLogger(__name__)


def _json_line(line: dict[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"


class MetricsWriter:
    """Forgets what an earlier job wrote past the checkpoint, since those steps are about to run again."""

    def __init__(self, folder: RunFolder, first_step: int, with_tensorboard: bool) -> None:
        paths = {"train": folder.metrics, "eval": folder.evaluations}
        kept = {name: [line for line in read_lines(path) if line["step"] < first_step] for name, path in paths.items()}
        self.last = {name: lines[-1] for name, lines in kept.items() if lines}
        self._files = {name: GrowingFile(paths[name], b"".join(map(_json_line, kept[name]))) for name in paths}
        if with_tensorboard:
            events = b"".join(tensorboard.scalars(name, line) for name in paths for line in kept[name])
            self._files["events"] = GrowingFile(
                f"{folder.tensorboard}/{tensorboard.FILE_NAME}", tensorboard.file_start() + events
            )

    def _write(self, section: str, line: dict[str, Any]) -> None:
        self.last[section] = line = line | {"time": round(time.time(), 3)}
        self._files[section].append(_json_line(line))
        if "events" in self._files:
            self._files["events"].append(tensorboard.scalars(section, line))

    def write_step(self, line: dict[str, Any], devices: int) -> None:
        self._write("train", line)
        log.info(
            f"completed step: {line['step']}, seconds: {line['seconds']:.3f}, "
            f"TFLOP/s/device: {line['tflops_per_device']:.4g}, "
            f"Tokens/s/device: {line['tokens_per_second'] / devices:.0f}, "
            f"total_weights: {line['total_weights']}, loss: {line['loss']:.3f}"
        )

    def write_evaluation(self, line: dict[str, Any]) -> None:
        if self.last.get("eval", {}).get("step") == line["step"]:  # a finished run, evaluated again
            self.last["eval"] = line
        else:
            self._write("eval", line)
        bits = f", bits per byte: {line['bits_per_byte']:.4f}" if line["bits_per_byte"] else ""
        log.info(
            f"evaluated after step: {line['step']}, total_weights: {line['total_weights']}, loss: "
            f"{line['loss']:.3f}{bits}"
        )

    def publish(self) -> None:
        for file in self._files.values():
            file.publish()
