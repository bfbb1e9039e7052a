"""The settings of scheduled retraining."""

import datetime
import zoneinfo
from typing import Annotated

import pydantic
from cronsim import CronSim, CronSimError
from pydantic import Field

from headrace.roles import Role
from headrace.schema import Options


class RetrainingOptions(Options):
    """When retraining runs, what it starts from, and what it promotes."""

    from_scratch: Annotated[bool, Role.EXECUTION] = False
    """Start from new weights and a new tokenizer, and not from the promoted model."""
    force_retraining: Annotated[bool, Role.EXECUTION] = False
    """Train even if the data and settings are those of a finished run."""
    promotion_tolerance: Annotated[float, Role.EXECUTION] = Field(default=0.005, ge=0)
    """A candidate's bits per byte may exceed the best promoted score by this share."""
    gate_documents: Annotated[int, Role.EXECUTION] = Field(default=2000, ge=1, le=100_000)
    """The most held-out documents that the first promotion pins as the gate set."""
    cron: Annotated[str, Role.EXECUTION] = "0 3 * * *"
    """When `headrace serve` retrains. Empty: only when asked."""
    timezone: Annotated[str, Role.EXECUTION] = "UTC"
    """Of the schedules, such as Europe/Berlin."""
    sweep_cron: Annotated[str, Role.EXECUTION] = "*/15 * * * *"
    """When `headrace serve` releases stray slices. Empty: only when asked."""

    @pydantic.field_validator("cron", "sweep_cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        if cron.lower() in ("", "none"):
            return ""
        if len(cron.split()) != 5:  # libraries disagree on what a sixth means
            raise ValueError("write five fields in quotes, like 'cron=0 3 * * *'")
        try:
            CronSim(cron, datetime.datetime.now())
        except CronSimError as error:
            raise ValueError(f"{str(error).lower()}; the fields are minute, hour, day, month and weekday") from error
        return cron

    @pydantic.field_validator("timezone")
    @classmethod
    def _is_timezone(cls, name: str) -> str:
        if name != "UTC" and name not in zoneinfo.available_timezones():
            raise ValueError("it is no time zone; write it like Europe/Berlin or America/New_York")
        return name
