"""The gate's sets: which a night is judged on, and each model's score on each of their records."""

import functools
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from configs.run_config import RunConfig, added_settings
from headrace import storage
from headrace.datasets.gate import Gate
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import counted, listed
from headrace.formats.interface import Documents
from headrace.registry import Candidate, Records, Registry
from headrace.run_folder import RunFolder
from headrace.schema import fingerprint
from headrace.tokenizers.report import TokenizerReport
from tasks.evaluation.scores import scores_of
from tasks.evaluation.settings import for_scoring
from tasks.reports.description import Description, Table
from tasks.retraining.ledger import Edit
from tasks.retraining.night import Night
from tasks.retraining.seen import Line
from tasks.runners.stage import stage
from tpu_jobs import document_scores
from tpu_jobs.launchers import launcher_for
from tpu_jobs.protocol.history import last_job
from tpu_jobs.protocol.spec import placement_of

Scores = NDArray[np.void]  # one for each document, as `document_scores.SCORE`

_DOCUMENTS_TO_DECIDE = 200  # on fewer, a candidate that is no worse often cannot show it
_LOSSLESS_ROUND_TRIP = 0.9  # SentencePiece's own U+2581 spoils a few documents
_CHANGE_A_SCORE = ("max_target_length", "dtype", "packing")


# The sets.


def has_answers(gate: Gate) -> bool:
    """Unlike text, those can be wrong. So what such a set gains is pinned only by a promotion."""
    return gate.kind != "text" and not (gate.kind == "ids" and len(gate.columns.names) == 1)


def _is_too_small(gate: Gate, records: Records) -> bool:
    last = records.candidates[-1]
    could_not_decide = last.decision == "undecided" and (has_answers(gate) or last.score_on(gate) is not None)
    return gate.documents < _DOCUMENTS_TO_DECIDE or could_not_decide


def redact_gate_sets(night: Night) -> None:
    """Those that were pinned before `redact` named a kind. The champion is then scored on them again."""
    edit, folder = Edit(night.config.data.redact), night.registry.folder
    for name, gate in night.records.gate_sets.items() if edit.redact else ():
        documents = gate.read(folder)
        masked = edit.applied(documents, gate.kind, gate.columns.token_ids)
        if masked.columns != documents.columns:
            night.write(functools.partial(Records.with_gate_replaced, name=name, gate=gate.with_only(masked, folder)))


def choose_gate_sets(night: Night, manifest: Manifest) -> tuple[dict[str, Gate], list[str]]:
    """The pinned sets, grown if they are too small, and one for each evaluation set whose name is new; and warnings."""
    gates = dict(night.records.gate_sets)
    if gates and night.champion and not can_be_scored(night, night.champion):
        return gates, []
    warnings = []

    def unseen(name: str, documents: Documents) -> Documents:
        """On what it has trained on, the champion would set a score that no honest candidate can match."""
        if not night.champion:
            return documents
        line = Line(night.registry, night.records, night.champion)
        left = line.unseen_among(documents, manifest.eval_sets[name].columns.token_ids)
        if len(left) < len(documents):
            seen = counted(len(documents) - len(left), "document")
            warnings.append(f"The champion has trained on {seen} of the set {name}, which the gate leaves out.")
        return left

    most, folder = night.config.retraining.gate_documents, night.registry.folder
    for name, split in manifest.eval_sets.items():
        # A feed of conversations may gain documents, which then are its set `eval`.
        own = name if name not in gates or gates[name].can_grow_by(split) else f"{name}-{split.kind}"
        pinned = gates.get(own)
        if not pinned or (pinned.can_grow_by(split) and _is_too_small(pinned, night.records)):
            drawn = Gate.draw(manifest, most, folder, name, functools.partial(unseen, name), pinned)
            if drawn:
                gates[own] = drawn
    return gates, warnings


# The scores. Those on each document are kept in the registry, to pair later candidates with.


def scoring_of(config: RunConfig, folder: RunFolder) -> str:
    """BOS and EOS add or remove predictions, and a tokenizer that loses text leaves less to predict."""
    tokenizer = TokenizerReport.load_if_present(folder.tokenizer_report)
    lossy = tokenizer.fingerprint if tokenizer and tokenizer.round_trip < _LOSSLESS_ROUND_TRIP else None
    return fingerprint(config.pipeline.add_bos, config.pipeline.add_eos, lossy)


def units(documents: Scores, gate: Gate) -> NDArray[np.float64]:
    """How many bytes, tokens or pairs each one is."""
    return np.ones(len(documents)) if gate.unit == "pair" else documents[f"{gate.unit}s"].astype(np.float64)


def mean_score(documents: Scores, gate: Gate) -> float:
    return float(documents["bits"].sum() / max(units(documents, gate).sum(), 1))


def least_score(gate: Gate) -> float:
    """A loss counts as a share of at least this. On a task that is learnt, the score itself is nearly nothing."""
    return float(has_answers(gate))


def score_model(config: RunConfig, location: str, splits: dict[str, Split]) -> dict[str, Scores]:
    """In a job of its own, unless the cache has the scores."""
    nothing = Split(name="", sources=(), columns=next(iter(splits.values())).columns)
    scoring = for_scoring(config, location).replace(eval_tasks=())
    scores = scores_of(scoring, Manifest(train=nothing).with_splits(splits))
    return {name: each.documents() for name, each in scores.sets.items()}


def scores_of_candidate(night: Night, step: int) -> dict[str, Scores]:
    """As its job left them. A job of 0.1.0 left none."""
    folder = night.config.run_folder
    job = last_job(folder)
    assert job is not None
    hosts = range(launcher_for(placement_of(job)).hosts)
    paths = {name: [job.document_scores(at, host) for host in hosts] for at, name in enumerate(night.gates)}
    if not all(storage.stat(path) for each in paths.values() for path in each):
        return score_model(night.config, folder.checkpoint(step), night.registry.gate_splits(night.gates))
    return {name: document_scores.merged(map(document_scores.load, each)) for name, each in paths.items()}


def save_scores(night: Night, model: Candidate, scores: Mapping[str, Scores]) -> dict[str, float]:
    """Returns its `gate_scores`, with these among them."""
    for name, documents in scores.items():
        document_scores.save(documents, night.registry.scores_path(model, night.gates[name]))
    return model.gate_scores | {
        gate.digest: mean_score(scores[name], gate) for name, gate in night.gates.items() if name in scores
    }


def stored_scores(registry: Registry, candidate: Candidate, gate: Gate) -> Scores | None:
    """None if they are gone, or no longer add up to the score in the registry."""
    try:
        scores: Scores = document_scores.load(registry.scores_path(candidate, gate))
    except (FileNotFoundError, *document_scores.DAMAGE):
        return None
    is_whole = scores.dtype == document_scores.SCORE and len(scores) > 0
    return scores if is_whole and math.isclose(mean_score(scores, gate), candidate.score_on(gate) or 0) else None


def can_be_scored(night: Night, champion: Candidate) -> bool:
    """So that tonight's candidate compares with it."""
    folder = night.registry.run_folder(champion)
    reads_the_data = storage.stat(folder.tokenizer_report) or not night.config.data.tokenize_train_data
    is_there = champion.step in folder.checkpoint_steps() and reads_the_data
    return bool(is_there) and champion.scoring in ("", scoring_of(night.config, folder))


@stage("gate")
def _score_champion(night: Night, champion: Candidate, missing: Mapping[str, Gate]) -> tuple[None, Description]:
    """That pins the sets which are new or have grown. The score outlasts tonight's settings, so it takes its own."""
    registry = night.registry
    own = added_settings() | champion.lineage.settings
    as_trained = night.config.replace(**{key: own[key] for key in _CHANGE_A_SCORE})
    scores = score_model(as_trained, registry.checkpoint(champion), registry.gate_splits(missing))
    gate_scores = save_scores(night, champion, scores)
    scoring = scoring_of(night.config, registry.run_folder(champion))
    pinned = {name: gate for name, gate in night.gates.items() if not has_answers(gate)}
    night.write(lambda records: records.with_scores(champion.id, gate_scores, scoring).with_gates(pinned))
    rows = [
        (name, gate.documents, f"{gate_scores[gate.digest]:.4f} bits per {gate.unit}") for name, gate in missing.items()
    ]
    headline = f"the champion {champion.run_name} is scored on {listed(list(missing))}"
    table = Table(("Set", "Documents", "Score"), rows)
    return None, Description(headline, {"sets": list(missing)}, tables=[table])


def score_champion_if_needed(night: Night) -> None:
    """On the sets that it has no scores for, as on one that has just joined. Most nights there is then no stage."""
    champion = night.champion
    if not champion or not can_be_scored(night, champion):
        return
    missing = {
        name: gate for name, gate in night.gates.items() if stored_scores(night.registry, champion, gate) is None
    }
    if missing:
        _score_champion(night, champion, missing)


def bars_for_averaging(night: Night) -> tuple[float, ...]:
    """For each set, the score that uses up half of the tolerance; the interval needs the rest. A night has none if a
    shard stands out, since averaging could hide its harm."""
    selection = night.plan.selection
    if not (night.champion and selection and night.plan.is_on_new_data) or selection.to_blame:
        return ()
    bars = []
    for gate in night.gates.values():
        best = night.records.best_on(gate, night.champion.scoring)
        score = best.score_on(gate) if best else None
        if not score or gate.unit != "byte":
            return ()
        bars.append(score + max(score, least_score(gate)) * night.config.retraining.promotion_tolerance / 2)
    return tuple(bars)
