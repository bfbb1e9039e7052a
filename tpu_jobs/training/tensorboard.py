"""TensorBoard's scalar events, which are TFRecords. Its own writers would import TensorFlow or PyTorch."""

import time
from collections.abc import Mapping
from typing import Any

from headrace.formats.frames import frame
from headrace.formats.messages import declare

_Event: Any = declare(
    "tensorboard",
    {
        "Value": {1: "string tag", 2: "oneof float simple_value"},
        "Summary": {1: "repeated Value value"},
        "Event": {1: "double wall_time", 2: "int64 step", 3: "string file_version", 5: "Summary summary"},
    },
)["Event"]

FILE_NAME = "events.out.tfevents.headrace"


def file_start() -> bytes:
    return frame(_Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())


def scalars(section: str, line: Mapping[str, Any]) -> bytes:
    """An event with each number of a metrics line."""
    event = _Event(wall_time=line["time"], step=line["step"])
    for name, value in line.items():
        if name not in ("step", "time") and isinstance(value, int | float):
            event.summary.value.add(tag=f"{section}/{name}", simple_value=value)
    return frame(event.SerializeToString())
