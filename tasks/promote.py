"""Stage: enter a retrained model in the registry, which promotes it if it passes the gate."""

from typing import NamedTuple

from configs.loader import load_config
from headrace.stores.registry import Candidate, Records, Registry
from tasks.drift import Drift
from tasks.lineage import lineage_of
from tasks.retraining import Start
from tasks.stage import Description, Stage, Table
from tpu_jobs.exchange.sources import open_run
from tpu_jobs.spec import JobResult

_LISTED_CANDIDATES = 10


class Judged(NamedTuple):
    candidate: Candidate
    records: Records


def submit_candidate(start: Start, result: JobResult, drift: Drift, work: tuple[str, ...]) -> Judged:
    config = start.config
    candidate = Candidate(
        run_name=config.output.run_name,
        step=result.steps,
        lineage=lineage_of(config.run_folder),
        gate=start.gate,
        gate_bits_per_byte=result.gate_bits_per_byte,
        work=work,
        data_profile=drift.profile,
    )
    return Judged(*config.registry.submit(candidate, config.retraining.promotion_tolerance))


def promote_by_hand(path: str, model_name: str | None) -> tuple[Registry, Records]:
    """`path` is a run's folder or one of its checkpoints. By default it joins the model that it was trained as."""
    folder, step, record = open_run(path)
    base, _, run_name = folder.path.rpartition("/")
    registry = (
        load_config([f"model_name={model_name or record.settings['model_name']}"])
        .replace(base_output_directory=base)
        .registry
    )
    return registry, registry.promote(Candidate(run_name=run_name, step=step, lineage=lineage_of(folder)))[1]


def standing(candidate: Candidate, records: Records) -> str:
    return "champion" if candidate == records.champion else candidate.decision.replace("_", " ")


def describe(judged: Judged) -> Description:
    candidate, records = judged
    rows = [
        (
            each.run_name,
            standing(each, records),
            each.gate_bits_per_byte and f"{each.gate_bits_per_byte:.4f}",
            each.reason,
        )
        for each in reversed(records.candidates[-_LISTED_CANDIDATES:])
    ]
    return Description(
        f"{candidate.decision}: {candidate.reason}",
        {"decision": candidate.decision, "champion": records.champion.run_name if records.champion else None},
        tables=[Table(("Run", "Standing", "Bits per byte on the gate", "Why"), rows)],
        warnings=["The model is kept. `headrace promote` promotes it anyway."] * (candidate.decision != "promoted"),
    )


PROMOTE = Stage("promote", submit_candidate, describe)
