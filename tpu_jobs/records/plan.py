"""The figures that a run's first start fixes, because they depend on the devices, the data or the release."""

import math
from typing import Annotated

from configs.groups import TrainingOptions
from headrace.errors import SettingsError
from headrace.growth import Added
from headrace.schema import Stored

_DEFAULT_PER_DEVICE = 8


class Plan(Stored):
    global_batch_size: int
    data_lanes: int
    learning_rate_schedule_steps: int
    order_version: Annotated[int, Added(1)]
    row_length: Annotated[int, Added(0)] = 0
    """For a small set, if all its records are shorter than `max_target_length`."""
    fill_to: Annotated[int, Added(0)] = 0
    """For a set that would fill too few rows: packing adds nothing to a row beyond so many tokens."""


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
