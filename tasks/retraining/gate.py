"""Whom a candidate is compared with on each gate set, and what follows from the comparisons."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from configs.run_config import RunConfig
from headrace.datasets.gate import Gate
from headrace.errors import counted
from headrace.registry import Candidate, Decision, Records, Registry
from tasks.evaluation.bootstrap import paired_difference
from tasks.retraining.gate_scores import Scores, bits_per_byte, stored_scores
from tasks.retraining.plan import NightPlan

# The gate's rule. A gate set gives each model one number for each item, and the candidate has to prove its case.


# How far beyond the tolerance a loss is much larger, and so has to be ruled out.
MARGIN = 0.01
# An interval knows only the kinds of item that are in the set. One more item might have lost this much.
_LOSS_OF_AN_UNSEEN_ITEM = 0.4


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


_DOCUMENTS_FOR_AN_ESTIMATE = 30  # on fewer, chance alone could hold every later candidate back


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
    return Comparison(name, rival, len(mine), bits_per_byte(mine), bits_per_byte(theirs), regression)


def best_first(records: Records, gate: Gate, scoring: str) -> list[Candidate]:
    comparable = (each for each in records.rivals() if each.scoring == scoring and each.score_on(gate))
    return sorted(comparable, key=lambda each: each.score_on(gate) or 0)


def bars_for_averaging(config: RunConfig, plan: NightPlan) -> tuple[float, ...]:
    """For each set, the score that uses up half of the tolerance; the interval needs the rest. A night has none if a
    shard stands out, since averaging could hide its harm."""
    records = config.registry.read()
    if not (plan.is_on_new_data and plan.selection and records.champion) or plan.selection.to_blame:
        return ()
    best = [(best_first(records, gate, records.champion.scoring), gate) for gate in plan.gates.values()]
    scores = [score for rivals, gate in best if rivals and (score := rivals[0].score_on(gate))]
    share = 1 + config.retraining.promotion_tolerance / 2
    return tuple(score * share for score in scores) if len(scores) == len(best) else ()


def _worst_of_each_set(comparisons: list[Comparison]) -> str:
    ordered = sorted(comparisons, key=lambda each: each.regression.estimate)
    return "; and ".join(map(str, {each.name: each for each in ordered}.values()))


@dataclasses.dataclass
class GateJudge:
    registry: Registry
    candidate: Candidate
    gates: Mapping[str, Gate]
    scores: Mapping[str, Scores]  # by set
    tolerance: float
    beside_start: list[Comparison] = dataclasses.field(default_factory=list)  # on the sets after the first
    compared: list[Comparison] = dataclasses.field(default_factory=list)  # what the last call found

    def _beside_best(self, records: Records, name: str, gate: Gate) -> Comparison | None:
        """With the promoted model that was best on `gate`, unless that is the champion."""
        best, mine = next(iter(best_first(records, gate, self.candidate.scoring)), None), self.scores[name]
        if not best or best == records.champion:
            return None
        theirs = stored_scores(self.registry, best, gate)
        if theirs is not None:
            return paired(name, "the best promoted", mine, theirs)
        if gate != self.gates[name]:
            return None
        score, their_score = bits_per_byte(mine), best.score_on(gate) or 0  # only its sum is left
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
            best = best_first(records, smaller, self.candidate.scoring)[:1]
            if best and not best[0].score_on(larger) and (found := self._beside_best(records, name, smaller)):
                change = found.regression
                if (
                    change.estimate if found.documents >= _DOCUMENTS_FOR_AN_ESTIMATE else change.least
                ) > self.tolerance:
                    yield found

    def _by_verdicts(self, comparisons: list[Comparison]) -> tuple[Decision, str]:
        self.compared, tolerated = comparisons, f"with {self.tolerance:.2%} tolerated"
        if worse := [each for each in comparisons if each.regression.verdict(self.tolerance) == "rejected"]:
            return "rejected", f"it is surely worse {_worst_of_each_set(worse)}, {tolerated}"
        if unsure := [each for each in comparisons if each.regression.verdict(self.tolerance) == "undecided"]:
            needed = f"{tolerated} and {self.tolerance + MARGIN:.2%} to be ruled out"
            return "undecided", f"it is not shown to be as good {_worst_of_each_set(unsure)}, {needed}"
        closest = max(comparisons, key=lambda each: each.regression.estimate)
        return "promoted", f"it is as good on every set; {closest}, {tolerated}"

    def _as_the_first(self, score: float) -> tuple[Decision, str]:
        """It only has to beat its start, however small the sets are."""
        if score > (start := self.candidate.start_bits_per_byte or math.inf):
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
        if any(gate not in self.gates.values() for gate in records.gates.values()):
            return "undecided", "another gate set was pinned while it trained"
        if not champion:
            return self._as_the_first(candidate.gate_bits_per_byte)
        comparisons: list[Comparison] = []
        for name, gate in self.gates.items():
            of_champion = stored_scores(self.registry, champion, gate)
            if of_champion is None or champion.scoring != candidate.scoring:
                return "undecided", (
                    f"the champion {champion.run_name} has no score that compares on the set {name}; "
                    "promote this one by hand, and later ones are judged again"
                )
            comparisons += self._comparisons(records, name, of_champion)
        return self._by_verdicts(comparisons)
