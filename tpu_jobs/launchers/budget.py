"""How long a run may still hold a slice."""

import math

from configs.run_config import RunConfig
from headrace.errors import HeadraceError
from tpu_jobs.accelerators import parse_slice
from tpu_jobs.records.history import chip_hours_used

_SECONDS_WORTH_A_SLICE = 120  # a new one needs longer than this to install the job
_FLEX_START_HOURS = 7 * 24 - 0.25  # Google's limit, less the time to boot and to save


class OutOfChipHours(HeadraceError):
    """The run has used `max_chip_hours`."""


def _seconds_left(config: RunConfig, chip_hours: float) -> float:
    chips = parse_slice(config.compute.accelerator_type).chips
    return ((config.cloud.max_chip_hours or math.inf) - chip_hours) * 3600 / chips


def slice_seconds(config: RunConfig, chip_hours: float) -> int:
    """The next slice's deadline, when the run has used `chip_hours`."""
    hours = config.cloud.max_slice_hours
    if config.cloud.provisioning_model == "flex_start":
        hours = min(hours, _FLEX_START_HOURS)
    return max(math.ceil(min(_seconds_left(config, chip_hours), hours * 3600)), 1)


def require_chip_hours_left(config: RunConfig) -> None:
    used = chip_hours_used(config.run_folder) if config.cloud.max_chip_hours else 0
    if used and _seconds_left(config, used) < _SECONDS_WORTH_A_SLICE:
        raise OutOfChipHours(
            f"The run has used {used:.4g} of max_chip_hours={config.cloud.max_chip_hours:g}, and stops. "
            "Raise it and run again under the same run_name to resume."
        )
