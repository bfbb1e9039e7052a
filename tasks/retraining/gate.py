"""The gate: which sets a night is judged on, each model's scores on them, and the verdict that follows.

A gate set gives each model one number for each item, and the candidate has to prove its case.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from configs.run_config import RunConfig, added_settings
from headrace import storage
from headrace.datasets.gate import Gate
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import counted, listed
from headrace.registry import Candidate, Decision, Records, Registry
from headrace.run_folder import RunFolder
from headrace.schema import fingerprint
from headrace.tokenizers.report import TokenizerReport
from tasks.evaluation.bootstrap import paired_difference
from tasks.evaluation.scores import scores_of
from tasks.evaluation.settings import for_scoring
from tasks.reports.description import Description, Table
from tasks.retraining.night import Night
from tasks.retraining.seen import Line
from tasks.runners.stage import stage
from tpu_jobs import document_scores
from tpu_jobs.launchers import launcher_for
from tpu_jobs.protocol.history import last_job
from tpu_jobs.protocol.spec import placement_of

Scores = NDArray[np.void]  # one for each document, as `document_scores.SCORE`

# How far beyond the tolerance a loss is much larger, and so has to be ruled out.
MARGIN = 0.01
# An interval knows only the kinds of item that are in the set. One more item might have lost this much.
_LOSS_OF_AN_UNSEEN_ITEM = 0.4
_DOCUMENTS_TO_DECIDE = 200  # on fewer, a candidate that is no worse often cannot show it
_DOCUMENTS_FOR_AN_ESTIMATE = 30  # on fewer, chance alone could hold every later candidate back
_LOSSLESS_ROUND_TRIP = 0.9  # SentencePiece's own U+2581 spoils a few documents
_CHANGE_A_SCORE = ("max_target_length", "dtype", "packing")


# The sets.


def _is_too_small(gate: Gate, records: Records) -> bool:
    last = records.candidates[-1]
    could_not_decide = last.decision == "undecided" and last.score_on(gate) is not None
    return gate.documents < _DOCUMENTS_TO_DECIDE or could_not_decide


def choose_gate_sets(night: Night, manifest: Manifest) -> tuple[dict[str, Gate], list[str]]:
    """The pinned sets, grown if they are too small, and one for each evaluation set whose name is new; and warnings."""
    if not manifest.train.is_plain_text:
        return {}, []
    gates = dict(night.records.gate_sets)
    if gates and night.champion and not _can_be_scored(night, night.champion):
        return gates, []
    warnings = []

    def unseen(name: str, texts: list[bytes]) -> list[bytes]:
        """On what it has trained on, the champion would set a score that no honest candidate can match."""
        left = Line(night.registry, night.records, night.champion).unseen_texts(texts) if night.champion else texts
        if len(left) < len(texts):
            seen = counted(len(texts) - len(left), "document")
            warnings.append(f"The champion has trained on {seen} of the set {name}, which the gate leaves out.")
        return left

    most = night.config.retraining.gate_documents
    for name in manifest.eval_sets:
        pinned = gates.get(name)
        if not pinned or _is_too_small(pinned, night.records):
            drawn = Gate.draw(manifest, most, night.registry.folder, name, functools.partial(unseen, name), pinned)
            if drawn:
                gates[name] = drawn
    return gates, warnings


# The scores. Those on each document are kept in the registry, to pair later candidates with.


def scoring_of(config: RunConfig, folder: RunFolder) -> str:
    """BOS and EOS add or remove predictions, and a tokenizer that loses text leaves less to predict."""
    tokenizer = TokenizerReport.load_if_present(folder.tokenizer_report)
    lossy = tokenizer.fingerprint if tokenizer and tokenizer.round_trip < _LOSSLESS_ROUND_TRIP else None
    return fingerprint(config.pipeline.add_bos, config.pipeline.add_eos, lossy)


def _bits_per_byte(documents: Scores) -> float:
    return float(documents["bits"].sum() / documents["bytes"].sum())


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
    return model.gate_scores | {night.gates[name].digest: _bits_per_byte(each) for name, each in scores.items()}


def _stored_scores(registry: Registry, candidate: Candidate, gate: Gate) -> Scores | None:
    """None if they are gone, or no longer add up to the score in the registry."""
    try:
        scores: Scores = document_scores.load(registry.scores_path(candidate, gate))
    except (FileNotFoundError, *document_scores.DAMAGE):
        return None
    is_whole = scores.dtype == document_scores.SCORE and len(scores) > 0
    return scores if is_whole and math.isclose(_bits_per_byte(scores), candidate.score_on(gate) or 0) else None


def _can_be_scored(night: Night, champion: Candidate) -> bool:
    """So that tonight's candidate compares with it."""
    folder = night.registry.run_folder(champion)
    is_there = champion.step in folder.checkpoint_steps() and storage.stat(folder.tokenizer_report)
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
    night.write(lambda records: records.with_scores(champion.id, gate_scores, scoring).with_gates(night.gates))
    rows = [(name, gate.documents, f"{gate_scores[gate.digest]:.4f}") for name, gate in missing.items()]
    headline = f"the champion {champion.run_name} is scored on {listed(list(missing))}"
    table = Table(("Set", "Documents", "Bits per byte"), rows)
    return None, Description(headline, {"sets": list(missing)}, tables=[table])


def score_champion_if_needed(night: Night) -> None:
    """On the sets that it has no scores for, as on one that has just joined. Most nights there is then no stage."""
    champion = night.champion
    if not champion or not _can_be_scored(night, champion):
        return
    missing = {
        name: gate for name, gate in night.gates.items() if _stored_scores(night.registry, champion, gate) is None
    }
    if missing:
        _score_champion(night, champion, missing)


# The verdict.


class Regression(NamedTuple):
    """By how much a candidate is worse than another model, with the least and the most that the items allow."""

    estimate: float
    least: float
    most: float

    @classmethod
    def of(cls, worse_by: NDArray[np.float64], weights: NDArray[np.float64]) -> Self:
        """The sum of each item's `worse_by` over the sum of `weights`. With the other model's own numbers as weights,
        that is a share of its score, and with ones it is in the numbers' units."""
        estimate, interval = paired_difference(worse_by, weights)
        if not interval:
            return cls(estimate, -math.inf, math.inf)
        return cls(estimate, interval[0], interval[1] + _LOSS_OF_AN_UNSEEN_ITEM / len(weights))

    def verdict(self, tolerance: float) -> Decision:
        if self.least > tolerance:
            return "rejected"
        if self.estimate <= tolerance and self.most <= tolerance + MARGIN:
            return "promoted"
        return "undecided"

    def __str__(self) -> str:
        if self.least == self.most:
            return f"{self.estimate:+.2%}"
        if self.most - self.least > 1:
            return f"{self.estimate:+.2%} (too few documents for an interval)"
        return f"{self.estimate:+.2%} (from {self.least:+.2%} to {self.most:+.2%})"


class Comparison(NamedTuple):
    name: str  # of the set
    rival: str
    documents: int
    score: float
    theirs: float
    regression: Regression  # as a share of the rival's score

    def __str__(self) -> str:
        scores = f"{self.score:.4f} bits per byte against {self.rival} {self.theirs:.4f}"
        return f"on the set {self.name} ({counted(self.documents, 'document')}), {scores}, {self.regression}"


def paired(name: str, rival: str, mine: Scores, theirs: Scores) -> Comparison:
    """On the documents that both have a score for. A gate set is one file, and grows only at its end."""
    _, my_places, their_places = np.intersect1d(mine["offset"], theirs["offset"], return_indices=True)
    mine, theirs = mine[my_places], theirs[their_places]
    regression = Regression.of(mine["bits"] - theirs["bits"], theirs["bits"])
    return Comparison(name, rival, len(mine), _bits_per_byte(mine), _bits_per_byte(theirs), regression)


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
        if not score:
            return ()
        bars.append(score * (1 + night.config.retraining.promotion_tolerance / 2))
    return tuple(bars)


def _worst_of_each_set(comparisons: list[Comparison]) -> str:
    ordered = sorted(comparisons, key=lambda each: each.regression.estimate)
    return "; and ".join(map(str, {each.name: each for each in ordered}.values()))


@dataclasses.dataclass
class GateJudge:
    """Gives the decision and its reason for the registry as it is, and is called again if that changes meanwhile."""

    registry: Registry
    candidate: Candidate
    gates: Mapping[str, Gate]
    scores: Mapping[str, Scores]  # by set
    tolerance: float
    beside_start: list[Comparison] = dataclasses.field(default_factory=list)  # on the sets after the first
    compared: list[Comparison] = dataclasses.field(default_factory=list)  # what the last call found

    def _beside_best(self, records: Records, name: str, gate: Gate) -> Comparison | None:
        """With the promoted model that was best on `gate`, unless that is the champion."""
        best = records.best_on(gate, self.candidate.scoring)
        if not best or best == records.champion:
            return None
        mine = self.scores[name]
        theirs = _stored_scores(self.registry, best, gate)
        if theirs is not None:
            return paired(name, "the best promoted", mine, theirs)
        if gate != self.gates[name]:
            return None
        score, their_score = _bits_per_byte(mine), best.score_on(gate) or 0  # only its sum is left
        change = score / their_score - 1
        return Comparison(name, "the best promoted", len(mine), score, their_score, Regression(change, change, change))

    def _comparisons(self, records: Records, name: str, of_champion: Scores) -> Iterator[Comparison]:
        """Not only with the champion, or tolerated losses would add up."""
        yield paired(name, "the champion's", self.scores[name], of_champion)
        if beside_best := self._beside_best(records, name, self.gates[name]):
            yield beside_best
        yield from self._losses_on_outgrown_sets(records, name)

    def _losses_on_outgrown_sets(self, records: Records, name: str) -> Iterator[Comparison]:
        """Only the champion is scored on a set when it grows. What is known of the others can still show a loss."""
        for smaller, larger in itertools.pairwise((*records.outgrown.get(name, ()), self.gates[name])):
            best = records.best_on(smaller, self.candidate.scoring)
            found = self._beside_best(records, name, smaller) if best and not best.score_on(larger) else None
            if not found:
                continue
            is_large_enough = found.documents >= _DOCUMENTS_FOR_AN_ESTIMATE
            loss = found.regression.estimate if is_large_enough else found.regression.least
            if loss > self.tolerance:
                yield found

    def _by_verdicts(self, comparisons: list[Comparison]) -> tuple[Decision, str]:
        self.compared = comparisons
        tolerated = f"with {self.tolerance:.2%} tolerated"
        if worse := [each for each in comparisons if each.regression.verdict(self.tolerance) == "rejected"]:
            return "rejected", f"it is surely worse {_worst_of_each_set(worse)}, {tolerated}"
        if unsure := [each for each in comparisons if each.regression.verdict(self.tolerance) == "undecided"]:
            needed = f"{tolerated} and {self.tolerance + MARGIN:.2%} to be ruled out"
            return "undecided", f"it is not shown to be as good {_worst_of_each_set(unsure)}, {needed}"
        closest = max(comparisons, key=lambda each: each.regression.estimate)
        return "promoted", f"it is as good on every set; {closest}, {tolerated}"

    def _as_the_first(self, score: float) -> tuple[Decision, str]:
        """It only has to beat its start, however small the sets are."""
        start = self.candidate.start_bits_per_byte or math.inf
        if score > start:
            rival = "the model that it started from" if self.candidate.lineage.parent else "guessing"
            on_set = f"on the set {next(iter(self.gates))}"
            return "rejected", f"{on_set}, {score:.4f} bits per byte is worse than the {start:.4f} of {rival}"
        if worse := [each for each in self.beside_start if each.regression.estimate > self.tolerance]:
            return self._by_verdicts(worse)
        self.compared = self.beside_start
        return "promoted", f"it is the first, with {score:.4f} bits per byte"

    def __call__(self, records: Records) -> tuple[Decision, str]:
        candidate, champion = self.candidate, records.champion
        if candidate.gate_bits_per_byte is None:
            return "undecided", "there is no held-out text to score it on"
        if records.has_withdrawn_parent(candidate):
            return "undecided", "the model that it started from was rolled back"
        if any(gate not in self.gates.values() for gate in records.gate_sets.values()):
            return "undecided", "another gate set was pinned while it trained"
        if not champion:
            return self._as_the_first(candidate.gate_bits_per_byte)
        comparisons: list[Comparison] = []
        for name, gate in self.gates.items():
            of_champion = _stored_scores(self.registry, champion, gate)
            if of_champion is None or champion.scoring != candidate.scoring:
                return "undecided", (
                    f"the champion {champion.run_name} has no score that compares on the set {name}; "
                    "promote this one by hand, and later ones are judged again"
                )
            comparisons += self._comparisons(records, name, of_champion)
        return self._by_verdicts(comparisons)
