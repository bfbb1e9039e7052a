"""How a run's attempts ended, and what they cost."""

from typing import Annotated, Any, NamedTuple

from headrace import storage
from headrace.growth import Added
from headrace.schema import Stored
from headrace.stores.run_folder import RunFolder, stream_lines
from tpu_jobs.records.job_folder import JobFolder
from tpu_jobs.records.spec import ExitRecord, Heartbeat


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
    held, chip_hours = sum(each.seconds for each in ended), sum(each.chip_hours for each in ended)
    useful = sum(
        line["seconds"] for line in stream_lines(run.metrics) if line["step"] < steps_kept and not line.get("skipped")
    )
    cost = {"attempts": len(ended), "chip_hours": chip_hours, "goodput": min(useful / held, 1) if held else None}
    return cost | {"paid_seconds": _paid_seconds(ended, min(useful, held)) if held else {}}
