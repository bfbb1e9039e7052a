"""How a run's attempts ended, what they cost, and how long the run may still hold a slice."""

import math
from typing import Annotated, Any, NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError
from headrace.run_folder import RunFolder, stream_lines
from headrace.schema import Added, Stored
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import ExitRecord, Heartbeat

_SECONDS_WORTH_A_SLICE = 120  # a new one needs longer than this to install the job
_FLEX_START_HOURS = 7 * 24 - 0.25  # Google's limit, less the time to boot and to save


class Usage(NamedTuple):
    """What an attempt held, as far as its launcher saw."""

    place: str = "local"
    seconds: float = 0.0
    chips: int = 0  # that are paid for by the hour
    since: float | None = None  # by the wall clock


def _seconds_and_their_use(heartbeat: Heartbeat | None, usage: Usage) -> tuple[float, dict[str, float] | None]:
    """Where nobody watched, or the slice went between two looks, the host's own count is the longer one."""
    if not heartbeat:
        return usage.seconds, {"setup": usage.seconds}
    if not heartbeat.started_at:
        return max(usage.seconds, heartbeat.seconds), None
    booting = min(max(heartbeat.started_at - usage.since, 0), usage.seconds) if usage.since else 0
    spent = heartbeat.spent | {"setup": heartbeat.spent["setup"] + booting}
    return max(usage.seconds, booting + heartbeat.seconds), spent


class Outcome(Stored):
    record: ExitRecord
    place: str
    seconds: float
    chip_hours: float
    spent: Annotated[dict[str, float] | None, Added(None)] = None
    """The first host's seconds by activity, with the time before it started as set-up."""

    @classmethod
    def of(cls, job: JobFolder, record: ExitRecord, usage: Usage) -> "Outcome":
        seconds, spent = _seconds_and_their_use(Heartbeat.load_if_present(job.heartbeat(0)), usage)
        chip_hours = usage.chips * seconds / 3600
        return cls(record=record, place=usage.place, seconds=seconds, chip_hours=chip_hours, spent=spent)


def last_job(run: RunFolder) -> JobFolder | None:
    return next((job for job in reversed(JobFolder.all_of(run)) if storage.stat(job.spec)), None)


def outcomes(run: RunFolder) -> dict[int, Outcome]:
    found = {job.attempt: Outcome.load_if_present(job.outcome) for job in JobFolder.all_of(run)}
    return {attempt: outcome for attempt, outcome in found.items() if outcome}


def finished_steps(run: RunFolder) -> set[int]:
    """Where the run has ended with a model that was judged sound."""
    return {each.record.result.steps for each in outcomes(run).values() if each.record.result}


def chip_hours_used(run: RunFolder) -> float:
    return sum(outcome.chip_hours for outcome in outcomes(run).values())


def _paid_seconds(ended: list[Outcome], useful: float) -> dict[str, float]:
    """What is left over is lost: steps that were not kept, and the time to notice a loss and give a slice back."""
    names = ("setup", "compiling", "saving", "evaluating")
    paid = {name: sum((each.spent or {}).get(name, 0) for each in ended) for name in names} | {"training": useful}
    rest = "lost" if all(each.spent for each in ended) else "unknown"  # the first release kept no account
    return paid | {rest: max(sum(each.seconds for each in ended) - sum(paid.values()), 0)}


def cost_of(run: RunFolder, steps_kept: int) -> dict[str, Any]:
    """For the summary. Goodput is the share of the machines' time that went into steps which were kept."""
    ended = [*outcomes(run).values()]
    held = sum(each.seconds for each in ended)
    chip_hours = sum(each.chip_hours for each in ended)
    useful = sum(
        line["seconds"] for line in stream_lines(run.metrics) if line["step"] < steps_kept and not line.get("skipped")
    )
    cost = {"attempts": len(ended), "chip_hours": chip_hours, "goodput": min(useful / held, 1) if held else None}
    return cost | {"paid_seconds": _paid_seconds(ended, min(useful, held)) if held else {}}


class OutOfChipHours(HeadraceError):
    """The run has used `max_chip_hours`."""


def _seconds_left(config: RunConfig, chips: int, chip_hours: float) -> float:
    return ((config.cloud.max_chip_hours or math.inf) - chip_hours) * 3600 / chips


def slice_seconds(config: RunConfig, chips: int, chip_hours: float) -> int:
    """The next slice's deadline, when the run has used `chip_hours`."""
    hours = config.cloud.max_slice_hours
    if config.cloud.provisioning_model == "flex_start":
        hours = min(hours, _FLEX_START_HOURS)
    return max(math.ceil(min(_seconds_left(config, chips, chip_hours), hours * 3600)), 1)


def require_chip_hours_left(config: RunConfig, chips: int) -> None:
    used = chip_hours_used(config.run_folder)
    if used and _seconds_left(config, chips, used) < _SECONDS_WORTH_A_SLICE:
        raise OutOfChipHours(
            f"The run has used {used:.4g} of max_chip_hours={config.cloud.max_chip_hours:g}, and stops. "
            "Raise it and run again under the same run_name to resume."
        )
