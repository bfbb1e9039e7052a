"""The gate's verdict. Two models are compared item by item, and the candidate has to prove its case."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from headrace.datasets.gate import Gate
from headrace.errors import counted
from headrace.registry import Candidate, Decision, Records, Registry
from tasks.evaluation.bootstrap import paired_difference, plain_difference
from tasks.retraining.gate import Scores, has_answers, least_score, mean_score, stored_scores, units
from tasks.retraining.gate_tasks import CHAT, stored_result
from tpu_jobs.protocol.spec import ExampleScores, TaskResult

# How far beyond the tolerance a loss is much larger, and so has to be ruled out.
MARGIN = 0.01
_TASK_MARGIN = 0.1  # of a metric's range. A right or wrong answer tells far less than a document's bits do.
CHAT_TOLERANCE = 0.05  # nats a token. At twice that, a model has lost a tenth of the instructions that it followed.
# An interval knows only the kinds of item that are in the set. One more item might have lost this much.
_LOSS_OF_AN_UNSEEN_ITEM = 0.4
_DOCUMENTS_FOR_AN_ESTIMATE = 30  # on fewer, chance alone could hold every later candidate back


class Regression(NamedTuple):
    """By how much a candidate is worse than another model, with the least and the most that the items allow."""

    estimate: float
    least: float
    most: float

    @classmethod
    def of(cls, worse_by: NDArray[np.float64], weights: NDArray[np.float64], is_plain: bool = False) -> Self:
        """The sum of each item's `worse_by` over the sum of `weights`. With the other model's own numbers as weights,
        that is a share of its score, and with ones it is in the numbers' units."""
        estimate, interval = (plain_difference if is_plain else paired_difference)(worse_by, weights)
        if not interval:
            return cls(estimate, -math.inf, math.inf)
        return cls(estimate, interval[0], interval[1] + _LOSS_OF_AN_UNSEEN_ITEM / len(weights))

    def verdict(self, tolerance: float, margin: float = MARGIN) -> Decision:
        if round(self.least, 9) > tolerance:
            return "rejected"
        if round(self.estimate, 9) <= tolerance and self.most <= tolerance + margin:
            return "promoted"
        return "undecided"

    def shown(self, form: str, items: str) -> str:
        if math.isnan(self.estimate):
            return "an unknown amount"
        if self.least == self.most:
            return f"{self.estimate:{form}}"
        if not math.isfinite(self.most) or ("%" in form and self.most - self.least > 1):
            return f"{self.estimate:{form}} (too few {items}s for an interval)"
        return f"{self.estimate:{form}} (from {self.least:{form}} to {self.most:{form}})"


class Comparison(NamedTuple):
    name: str  # like "the set eval"
    rival: str
    items: int
    score: float
    theirs: float
    measure: str
    regression: Regression
    tolerance: float
    margin: float = MARGIN
    is_relative: bool = True  # to the rival's score, and not in the measure's own units
    is_of_answers: bool = False

    @property
    def verdict(self) -> Decision:
        return self.regression.verdict(self.tolerance, self.margin)

    @property
    def change(self) -> str:
        return (
            self.regression.shown("+.2%", "document")
            if self.is_relative
            else f"worse by {self.regression.shown('.3f', 'example')}"
        )

    def amount(self, value: float) -> str:
        return f"{value:.2%}" if self.is_relative else f"{value:.3g}"

    def __str__(self) -> str:
        items = f" ({counted(self.items, 'document' if self.is_relative else 'example')})" if self.items else ""
        scores = f"{self.score:.4f} {self.measure} against {self.rival} {self.theirs:.4f}"
        told = f"on {self.name}{items}, {scores}, {self.change}, with {self.amount(self.tolerance)} tolerated"
        to_rule_out = f" and {self.amount(self.tolerance + self.margin)} to be ruled out"
        return told + (to_rule_out if self.verdict == "undecided" else "")


def on_set(name: str, gate: Gate, rival: str, mine: Scores, theirs: Scores, tolerance: float) -> Comparison:
    """On the documents that both have a score for. A gate set is one file, and grows only at its end."""
    _, my_places, their_places = np.intersect1d(mine["offset"], theirs["offset"], return_indices=True)
    mine, theirs = mine[my_places], theirs[their_places]
    weights = max(theirs["bits"], least_score(gate) * units(theirs, gate), key=np.sum)
    is_of_answers = has_answers(gate)
    regression = Regression.of(mine["bits"] - theirs["bits"], weights, is_plain=is_of_answers)
    scores = mean_score(mine, gate), mean_score(theirs, gate), f"bits per {gate.unit}"
    return Comparison(f"the set {name}", rival, len(mine), *scores, regression, tolerance, is_of_answers=is_of_answers)


def by_example(
    name: str, metric: str, rival: str, mine: ExampleScores, theirs: ExampleScores, tolerance: float
) -> Comparison:
    """A metric that is no mean over examples has no interval. One above 1, such as a perplexity, changes by shares."""
    sign, count = -1 if mine.higher_is_better else 1, len(mine.examples)
    if count and count == len(theirs.examples):
        regression = Regression.of(sign * np.subtract(mine.examples, theirs.examples), np.ones(count), is_plain=True)
    else:
        regression = Regression(*[sign * (mine.value - theirs.value) / max(abs(theirs.value), 1)] * 3)
    margin = _TASK_MARGIN * max([1, *map(abs, theirs.examples)])
    scores = mine.value, theirs.value, metric
    return Comparison(name, rival, count, *scores, regression, tolerance, margin, is_relative=False, is_of_answers=True)


def _on_chat(result: TaskResult) -> Iterator[Comparison]:
    """Always beside the model whose answers they are, so that small moves cannot add up."""
    for mine in result.metrics.values():
        theirs = mine.replace(value=0.0, examples=(0.0,) * len(mine.examples))
        measure, rival = "nats a token of divergence", "its starting model's"
        found = by_example(f"the set {CHAT}", measure, rival, mine, theirs, CHAT_TOLERANCE)
        yield found._replace(is_of_answers=False)  # a loss here says nothing about labels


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
    start_scores: Mapping[str, Scores] = dataclasses.field(default_factory=dict)  # where its job gave no sum
    tasks: Mapping[str, TaskResult] = dataclasses.field(default_factory=dict)
    start_tasks: Mapping[str, TaskResult] = dataclasses.field(default_factory=dict)
    task_tolerance: float = 0.0
    chat: TaskResult | None = None
    compared: list[Comparison] = dataclasses.field(default_factory=list)  # what the last call found

    def _beside_best(self, records: Records, name: str, gate: Gate) -> Comparison | None:
        """With the promoted model that was best on `gate`, unless that is the champion."""
        best = records.best_on(gate, self.candidate.scoring)
        if not best or best == records.champion:
            return None
        mine = self.scores[name]
        theirs = stored_scores(self.registry, best, gate)
        if theirs is not None:
            return on_set(name, gate, "the best promoted", mine, theirs, self.tolerance)
        if gate != self.gates[name]:
            return None
        score, their_score = mean_score(mine, gate), best.score_on(gate) or 0  # only its sum is left
        regression = Regression(*[(score - their_score) / max(their_score, least_score(gate))] * 3)
        scores = score, their_score, f"bits per {gate.unit}"
        return Comparison(f"the set {name}", "the best promoted", len(mine), *scores, regression, self.tolerance)

    def _comparisons(self, records: Records, name: str, of_champion: Scores) -> Iterator[Comparison]:
        """Not only with the champion, or tolerated losses would add up."""
        yield on_set(name, self.gates[name], "the champion's", self.scores[name], of_champion, self.tolerance)
        if beside_best := self._beside_best(records, name, self.gates[name]):
            yield beside_best
        for found in filter(None, self._on_smaller_sets(records, name)):
            is_large_enough = found.items >= _DOCUMENTS_FOR_AN_ESTIMATE
            loss = found.regression.estimate if is_large_enough else found.regression.least
            if loss > self.tolerance:
                yield found

    def _on_smaller_sets(self, records: Records, name: str) -> Iterator[Comparison | None]:
        """Only the champion is scored on a set when it grows. What is known of the others can still show a loss.
        And learning the wrong answers that came tonight must not make up for losing the pinned ones."""
        pinned, sizes = records.gate_sets.get(name), [*records.outgrown.get(name, ()), self.gates[name]]
        if pinned and pinned != self.gates[name] and records.champion:
            sizes.insert(-1, pinned)
            if (theirs := stored_scores(self.registry, records.champion, pinned)) is not None:
                yield on_set(name, pinned, "the champion's", self.scores[name], theirs, self.tolerance)
        for smaller, larger in itertools.pairwise(sizes):
            best = records.best_on(smaller, self.candidate.scoring)
            if best and not best.score_on(larger):
                yield self._beside_best(records, name, smaller)

    def _on_task(self, name: str, rival: str, theirs: TaskResult) -> Iterator[Comparison]:
        for metric, scores in theirs.metrics.items():
            mine = self.tasks[name].metrics.get(metric) or scores.replace(value=math.nan, examples=())
            yield by_example(f"the task {name}", metric, rival, mine, scores, self.task_tolerance)

    def _sure_losses_to_the_best(self, records: Records, name: str) -> Iterator[Comparison]:
        """The best of many scores on few examples is partly luck, so only a sure loss counts."""
        mine = self.tasks[name]
        for best in filter(None, (records.best_on_task(mine.key, metric) for metric in mine.metrics)):
            theirs = stored_result(self.registry, best, mine.key) if best != records.champion else None
            found = self._on_task(name, "the best promoted", theirs) if theirs else ()
            yield from (each for each in found if each.verdict == "rejected")

    def _by_verdicts(self, comparisons: list[Comparison]) -> tuple[Decision, str]:
        self.compared = comparisons
        if worse := [each for each in comparisons if each.verdict == "rejected"]:
            return "rejected", f"it is surely worse {_worst_of_each_set(worse)}"
        if unsure := [each for each in comparisons if each.verdict == "undecided"]:
            return "undecided", f"it is not shown to be as good {_worst_of_each_set(unsure)}"
        closest = max(comparisons, key=lambda each: (each.regression.estimate - each.tolerance) / each.margin)
        return "promoted", f"it is as good on every set{' and task' if self.tasks else ''}; {closest}"

    def _as_the_first(self, on_chat: list[Comparison]) -> tuple[Decision, str]:
        """It only has to beat its start, however small the sets are."""
        score, start = self.candidate.gate_bits_per_byte, self.candidate.start_bits_per_byte
        if score and start and score > start and next(iter(self.gates)) not in self.start_scores:
            rival = "the model that it started from" if self.candidate.lineage.parent else "guessing"
            on_first = f"on the set {next(iter(self.gates))}"
            return "rejected", f"{on_first}, {score:.4f} bits per byte is worse than the {start:.4f} of {rival}"
        rival = "its starting model's"
        self.compared = [
            *(
                on_set(name, self.gates[name], rival, self.scores[name], theirs, self.tolerance)
                for name, theirs in self.start_scores.items()
            ),
            *(each for name, theirs in self.start_tasks.items() for each in self._on_task(name, rival, theirs)),
            *on_chat,
        ]
        if worse := [each for each in self.compared if not round(each.regression.estimate, 9) <= each.tolerance]:
            return self._by_verdicts(worse)
        return "promoted", f"it is the first, with {score:.4f} bits per byte" if score else "it is the first"

    def __call__(self, records: Records) -> tuple[Decision, str]:
        candidate, champion = self.candidate, records.champion
        if not self.scores and not any(each.metrics for each in self.tasks.values()):
            return "undecided", "there is no held-out data or task to score it on"
        if records.has_withdrawn_parent(candidate):
            return "undecided", "the model that it started from was rolled back"
        known = {digest for gate in self.gates.values() for digest in (gate.digest, gate.grown_from)}
        if any(gate.digest not in known for gate in records.gate_sets.values()):
            return "undecided", "another gate set was pinned while it trained"
        comparisons = [*_on_chat(self.chat)] if self.chat else []
        if not champion:
            return self._as_the_first(comparisons)
        unscored = f"the champion {champion.run_name} has no score that compares on the "
        remedy = "promote this one by hand, and later ones are judged again"
        for name, gate in self.gates.items():
            of_champion = stored_scores(self.registry, champion, gate)
            if of_champion is None or champion.scoring != candidate.scoring:
                return "undecided", f"{unscored}set {name}; {remedy}"
            comparisons += self._comparisons(records, name, of_champion)
        for name, mine in self.tasks.items():
            theirs = stored_result(self.registry, champion, mine.key)
            if not theirs:
                return "undecided", f"{unscored}task {name}; {remedy}"
            comparisons += [
                *self._on_task(name, "the champion's", theirs),
                *self._sure_losses_to_the_best(records, name),
            ]
        return self._by_verdicts(comparisons)
