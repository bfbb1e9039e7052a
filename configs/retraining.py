"""The settings of scheduled retraining."""

import datetime
import re
import zoneinfo
from typing import Annotated, Literal

import pydantic
from cronsim import CronSim, CronSimError
from pydantic import Field

from headrace.datasets.options import PathText
from headrace.schema import Added, Options, Role

ExportFormat = Literal["safetensors", "adapter", "gguf"]


class RetrainingOptions(Options):
    """When retraining runs, what it starts from, and what it promotes."""

    retrain_on: Annotated[Literal["new", "all"] | None, Role.EXECUTION | Role.SELECTION, Added(None)] = None
    """Only new documents with some replay, or all. Unset: `new`."""
    replay_fraction: Annotated[float, Role.EXECUTION | Role.SELECTION, Added(0.33)] = Field(default=0.33, ge=0, lt=1)
    """Under `retrain_on=new`, the share of a night's text that is drawn from documents trained on before."""
    from_scratch: Annotated[bool, Role.EXECUTION | Role.SELECTION] = False
    """Start from `load_parameters_path`, or else from new weights and a new tokenizer, and not from the champion."""
    force_retraining: Annotated[bool, Role.EXECUTION] = False
    """Train even if the data and settings are those of a finished run."""
    promotion_tolerance: Annotated[float, Role.EXECUTION] = Field(default=0.005, ge=0)
    """On each gate set, a candidate's bits per byte may exceed the best promoted score by this share."""
    task_tolerance: Annotated[float, Role.EXECUTION, Added(0.02)] = Field(default=0.02, ge=0)
    """On each of `eval_tasks`, a candidate may be worse than the champion by this much, in the metric's own units."""
    max_stalled_nights: Annotated[int | None, Role.EXECUTION, Added(None)] = Field(default=3, ge=1)
    """Retraining fails once so many nights have had new data and no promotion. `none`: it goes on regardless."""
    gate_documents: Annotated[int, Role.EXECUTION] = Field(default=2000, ge=1, le=100_000)
    """The most documents of each evaluation set that are pinned as a gate set."""
    max_data_age_hours: Annotated[float | None, Role.EXECUTION, Added(None)] = Field(default=None, gt=0)
    """Retraining fails once no new data has come for this long. Unset: it goes on skipping."""
    keep_runs: Annotated[int | None, Role.EXECUTION, Added(None)] = Field(default=None, ge=1)
    """After each night, remove the model's retraining runs but for this many, and unused cache. Unset: keep all."""
    publish_to: Annotated[PathText, Role.EXECUTION, Added("")] = ""
    """A folder, on disk or in a bucket, into which each champion is exported. `current` there names the present one."""
    publish_format: Annotated[ExportFormat, Role.EXECUTION, Added("safetensors")] = "safetensors"
    """As `export --format`: for transformers and vLLM, a LoRA adapter alone, or for llama.cpp and Ollama."""
    alert_block: Annotated[str, Role.EXECUTION, Added("")] = ""
    """A Prefect notification block, like `slack-webhook/ml`, that is told of failures, rejections and quarantines."""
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

    @pydantic.field_validator("alert_block")
    @classmethod
    def _names_a_block(cls, slug: str) -> str:
        if slug and not re.fullmatch(r"[\w-]+/[\w-]+", slug):
            raise ValueError("write the block's type and name, like slack-webhook/ml; `prefect block ls` lists them")
        return slug

    @pydantic.field_validator("timezone")
    @classmethod
    def _is_timezone(cls, name: str) -> str:
        if name != "UTC" and name not in zoneinfo.available_timezones():
            raise ValueError("it is no time zone; write it like Europe/Berlin or America/New_York")
        return name
