"""The figures that a run's first start fixes, because they depend on the devices or on the data."""

import math
from typing import Any

from configs.groups import TrainingOptions
from headrace.errors import SettingsError
from headrace.schema import Stored

_DEFAULT_PER_DEVICE = 8


class Plan(Stored):
    global_batch_size: int
    data_lanes: int
    learning_rate_schedule_steps: int


def global_batch_size(options: TrainingOptions, devices: int) -> int:
    if options.global_batch_size:
        return options.global_batch_size
    rows = (options.per_device_batch_size or _DEFAULT_PER_DEVICE) * devices
    if not math.isclose(rows, round(rows)):
        raise SettingsError(
            f"per_device_batch_size={options.per_device_batch_size:g} on {devices} device(s) is no whole number "
            "of rows."
        )
    return round(rows) * options.gradient_accumulation_steps


def make_plan(inputs: Any, devices: int) -> Plan:
    config = inputs.config
    options, batch_size = config.training, global_batch_size(config.training, devices)
    builder = inputs.training(batch_size, config.pipeline.data_lanes, "grain")
    steps = options.learning_rate_schedule_steps or options.steps
    return Plan(
        global_batch_size=batch_size,
        data_lanes=builder.count_lanes()
        if config.pipeline.dataset_type == "grain"
        else config.pipeline.data_lanes or 1,
        learning_rate_schedule_steps=steps or max(math.ceil(builder.estimate_steps_per_epoch() * options.epochs), 1),
    )
