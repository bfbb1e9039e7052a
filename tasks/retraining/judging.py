"""Whether a candidate passes the gate."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from headrace import storage
from headrace.datasets.gate import Gate
from headrace.stores.candidates import Candidate, Decision
from headrace.stores.records import Records
from headrace.stores.registry import Registry
from tasks.evaluation.bootstrap import compare
from tasks.retraining.gate_scores import bits_per_byte
from tpu_jobs.records import document_scores


class Comparison(NamedTuple):
    name: str  # of the set
    rival: str
    score: float
    theirs: float
    interval: tuple[float, float] | None  # of the difference, in bits per byte

    @property
    def surely_worse_by(self) -> float:
        """As a share of the rival's score."""
        return (self.interval[0] if self.interval else self.score - self.theirs) / self.theirs

    @property
    def change(self) -> str:
        change = f"{self.score / self.theirs - 1:+.2%}"
        if not self.interval:
            return change
        return f"{change} (from {self.interval[0] / self.theirs:+.2%} to {self.interval[1] / self.theirs:+.2%})"

    def __str__(self) -> str:
        scores = f"{self.score:.4f} bits per byte against {self.rival} {self.theirs:.4f}"
        return f"on the set {self.name}, {scores}, {self.change}"


def paired(name: str, rival: str, mine: Any, theirs: Any) -> Comparison:
    found = compare(mine, theirs)
    return Comparison(name, rival, bits_per_byte(mine), bits_per_byte(theirs), found.interval if found else None)


def best_first(records: Records, gate: Gate, scoring: str) -> list[Candidate]:
    comparable = (each for each in records.rivals() if each.scoring == scoring and each.score_on(gate))
    return sorted(comparable, key=lambda each: each.score_on(gate) or 0)


@dataclasses.dataclass
class GateJudge:
    registry: Registry
    candidate: Candidate
    gates: Mapping[str, Gate]
    scores: Mapping[str, Any]  # each document's, by set
    tolerance: float
    beside_start: list[Comparison] = dataclasses.field(default_factory=list)  # on the sets after the first
    compared: list[Comparison] = dataclasses.field(default_factory=list)  # what the last call found

    def _beside_promoted(self, records: Records, name: str, champion: Candidate) -> Iterator[Comparison]:
        """With the best of all promoted models, and not only the champion: tolerances must not add up."""
        gate, mine = self.gates[name], self.scores[name]
        ranked = best_first(records, gate, self.candidate.scoring)
        best = next((each for each in ranked if storage.stat(self.registry.scores_path(each, gate))), None)
        if not best:  # promoted by the first release, and its checkpoint is gone
            yield Comparison(name, "the best promoted", bits_per_byte(mine), ranked[0].score_on(gate) or 0, None)
            return
        yield paired(name, "the best promoted", mine, document_scores.load(self.registry.scores_path(best, gate)))
        if best.id != champion.id and storage.stat(path := self.registry.scores_path(champion, gate)):
            yield paired(name, "the champion's", mine, document_scores.load(path))

    def _by_intervals(self, comparisons: list[Comparison]) -> tuple[Decision, str]:
        self.compared, tolerated = comparisons, f"with {self.tolerance:.2%} tolerated"
        ordered = sorted(comparisons, key=lambda each: each.surely_worse_by)
        if failed := {each.name: each for each in ordered if each.surely_worse_by > self.tolerance}:
            return "rejected", f"it is surely worse {'; and '.join(map(str, failed.values()))}, {tolerated}"
        closest = max(comparisons, key=lambda each: each.score / each.theirs)
        return "promoted", f"it is surely worse on no set; {closest}, {tolerated}"

    def _as_the_first(self, score: float) -> tuple[Decision, str]:
        if score > (start := self.candidate.start_bits_per_byte or math.inf):
            rival = "the model that it started from" if self.candidate.lineage.parent else "guessing"
            on_set = f"on the set {next(iter(self.gates))}"
            return "rejected", f"{on_set}, {score:.4f} bits per byte is worse than the {start:.4f} of {rival}"
        if self.beside_start and (verdict := self._by_intervals(self.beside_start))[0] == "rejected":
            return verdict
        return "promoted", f"it is the first, with {score:.4f} bits per byte"

    def __call__(self, records: Records) -> tuple[Decision, str]:
        candidate, champion = self.candidate, records.champion
        if candidate.gate_bits_per_byte is None:
            return "undecided", "there is no held-out text to score it on"
        if records.has_withdrawn_parent(candidate):
            return "undecided", "the model that it started from was rolled back"
        if any(gate not in self.gates.values() for gate in records.gates.values()):
            return "undecided", "another gate set was pinned while it trained"
        if not champion:
            return self._as_the_first(candidate.gate_bits_per_byte)
        names = [name for name, gate in self.gates.items() if champion.score_on(gate)]
        if champion.scoring != candidate.scoring or not names:
            return "undecided", (
                f"the champion {champion.run_name} has no score that compares; "
                "promote this one by hand, and later ones are judged again"
            )
        return self._by_intervals([each for name in names for each in self._beside_promoted(records, name, champion)])
