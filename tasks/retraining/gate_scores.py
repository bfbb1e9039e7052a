"""A model's score on each document of the gate sets, kept in the registry to pair later candidates with."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from configs.run_config import RunConfig, added_settings
from headrace import storage
from headrace.datasets.gate import Gate
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import listed
from headrace.registry import Candidate, Records, Registry
from headrace.run_folder import RunFolder
from headrace.schema import fingerprint
from headrace.tokenizers.report import TokenizerReport
from tasks.evaluation.scores import scores_of
from tasks.evaluation.settings import for_scoring
from tasks.reports.description import Description, Table
from tasks.runners.stage import stage
from tpu_jobs import document_scores
from tpu_jobs.launchers import launcher_for
from tpu_jobs.protocol.history import last_job
from tpu_jobs.protocol.spec import placement_of

Scores = NDArray[np.void]  # one for each document, as `document_scores.SCORE`

_LOSSLESS_ROUND_TRIP = 0.9  # SentencePiece's own U+2581 spoils a few documents
_CHANGE_A_SCORE = ("max_target_length", "dtype", "packing")


def scoring_of(config: RunConfig, folder: RunFolder) -> str:
    """BOS and EOS add or remove predictions, and a tokenizer that loses text leaves less to predict."""
    tokenizer = TokenizerReport.load_if_present(folder.tokenizer_report)
    lossy = tokenizer.fingerprint if tokenizer and tokenizer.round_trip < _LOSSLESS_ROUND_TRIP else None
    return fingerprint(config.pipeline.add_bos, config.pipeline.add_eos, lossy)


def bits_per_byte(documents: Scores) -> float:
    return float(documents["bits"].sum() / documents["bytes"].sum())


def score_model(config: RunConfig, location: str, gates: Mapping[str, Gate]) -> dict[str, Scores]:
    """In a job of its own, unless the cache has the scores."""
    splits = {name: gate.split(config.registry.folder, name) for name, gate in gates.items()}
    nothing = Split(name="", sources=(), columns=next(iter(splits.values())).columns)
    scoring = for_scoring(config, location).replace(eval_tasks=())
    scores = scores_of(scoring, Manifest(train=nothing).with_splits(splits))
    return {name: each.documents() for name, each in scores.sets.items()}


def scores_of_run(config: RunConfig, step: int, gates: Mapping[str, Gate]) -> dict[str, Scores]:
    """As its job left them. A job of the first release left none."""
    job = last_job(config.run_folder)
    assert job is not None
    hosts = range(launcher_for(placement_of(job)).hosts)
    paths = {name: [job.document_scores(at, host) for host in hosts] for at, name in enumerate(gates)}
    if not all(storage.stat(path) for each in paths.values() for path in each):
        return score_model(config, config.run_folder.checkpoint(step), gates)
    return {name: document_scores.merged(map(document_scores.load, each)) for name, each in paths.items()}


def keep(config: RunConfig, candidate: Candidate, gates: Mapping[str, Gate], scores: Mapping[str, Scores]) -> Candidate:
    for name, documents in scores.items():
        document_scores.save(documents, config.registry.scores_path(candidate, gates[name]))
    figures = {gates[name].digest: bits_per_byte(documents) for name, documents in scores.items()}
    return candidate.replace(gate_scores=candidate.gate_scores | figures)


def stored_scores(registry: Registry, candidate: Candidate, gate: Gate) -> Scores | None:
    """None if they are gone, or no longer add up to the score in the registry."""
    try:
        scores: Scores = document_scores.load(registry.scores_path(candidate, gate))
    except (FileNotFoundError, *document_scores.DAMAGE):
        return None
    is_whole = scores.dtype == document_scores.SCORE and len(scores) > 0
    return scores if is_whole and math.isclose(bits_per_byte(scores), candidate.score_on(gate) or 0) else None


def can_be_scored(config: RunConfig, champion: Candidate) -> bool:
    """So that tonight's candidate compares with it."""
    folder = config.registry.run_folder(champion)
    is_there = champion.step in folder.checkpoint_steps() and storage.stat(folder.tokenizer_report)
    return bool(is_there) and champion.scoring in ("", scoring_of(config, folder))


def unscored(config: RunConfig, champion: Candidate, gates: Mapping[str, Gate]) -> dict[str, Gate]:
    """The sets on which it has to be scored before a candidate can be compared with it."""
    if not can_be_scored(config, champion):
        return {}
    return {name: gate for name, gate in gates.items() if stored_scores(config.registry, champion, gate) is None}


def score_champion(
    config: RunConfig, champion: Candidate, gates: Mapping[str, Gate], missing: Mapping[str, Gate]
) -> Candidate:
    """That pins the sets which are new or have grown. The score outlasts tonight's settings, so it takes its own."""
    registry, own = config.registry, added_settings() | champion.lineage.settings
    as_trained = config.replace(**{key: own[key] for key in _CHANGE_A_SCORE})
    scored = keep(config, champion, missing, score_model(as_trained, registry.checkpoint(champion), missing))
    added = {"gate_scores": scored.gate_scores, "scoring": scoring_of(config, registry.run_folder(champion))}

    def with_scores(records: Records) -> Records:
        candidates = (each.replace(**added) if each.id == champion.id else each for each in records.candidates)
        return records.replace(candidates=tuple(candidates)).with_gates(gates)

    registry.change(with_scores)
    return scored


# Stage: score the champion on the gate sets that it has no scores for, as on one that has just joined.


@stage("gate")
def _score_champion(
    config: RunConfig, champion: Candidate, gates: Mapping[str, Gate], missing: Mapping[str, Gate]
) -> tuple[None, Description]:
    scored = score_champion(config, champion, gates, missing)
    rows = [(name, gate.documents, f"{scored.score_on(gate):.4f}") for name, gate in missing.items()]
    headline = f"the champion {champion.run_name} is scored on {listed([*missing])}"
    return None, Description(
        headline, {"sets": [*missing]}, tables=[Table(("Set", "Documents", "Bits per byte"), rows)]
    )


def complete_champion(config: RunConfig, gates: Mapping[str, Gate]) -> None:
    """Most nights there is nothing to do, and then no stage."""
    if (champion := config.registry.read().champion) and (missing := unscored(config, champion, gates)):
        _score_champion(config, champion, gates, missing)
