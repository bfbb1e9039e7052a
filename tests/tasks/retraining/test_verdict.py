"""The gate's rule, on real models' scores. `benchmarks/gate.py` made them, and says of what."""

import itertools
import math
import pathlib

import numpy as np
import pytest

from tasks.retraining.verdict import Regression, by_example
from tests.support.gate_draws import HARMED, SOUND, TOLERANCE, no_worse, share_promoted, worse_by
from tpu_jobs.protocol.spec import ExampleScores

SCORES = {
    name: bits.astype(float) for name, bits in np.load(pathlib.Path(__file__).with_name("gate_scores.npz")).items()
}
CHAMPION = SCORES["champion"]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7, 10, 15, 20, 50, 200, 2000])
def test_a_candidate_that_is_2_percent_worse_is_promoted_at_most_once_in_40(size):
    trials = 200 if size <= 50 else 40 if size <= 200 else 5
    for name, candidate in worse_by(0.02, SCORES).items():
        assert share_promoted(CHAMPION, candidate, size, trials) <= 1 / 40, name


@pytest.mark.parametrize(("size", "trials"), [(200, 60), (2000, 10)])
def test_from_200_documents_on_one_that_is_no_worse_is_promoted_9_times_in_10(size, trials):
    for name, candidate in no_worse(SCORES).items():
        assert share_promoted(CHAMPION, candidate, size, trials) >= 0.9, name


@pytest.mark.parametrize(
    ("regression", "verdict"),
    [
        ((0.17, -14.1, 14.44), "undecided"),
        ((0.10, 0.004, 0.196), "undecided"),
        ((0.002, -0.02, 0.029), "undecided"),
        ((0.002, -0.003, 0.009), "promoted"),
        ((0.031, 0.022, 0.043), "rejected"),
    ],
)
def test_a_wide_interval_proves_nothing(regression, verdict):
    assert Regression(*regression).verdict(TOLERANCE) == verdict


@pytest.mark.parametrize("size", [1, 3, 15, 100])
def test_a_candidate_that_is_better_by_the_same_share_on_every_document_never_fares_worse(size):
    rng, order = np.random.default_rng(size), ["promoted", "undecided", "rejected"]
    for name in (*SOUND, *HARMED):
        gate = rng.integers(len(CHAMPION), size=size)
        theirs, mine = CHAMPION[gate], SCORES[name][gate]
        noise = mine - theirs * mine.sum() / theirs.sum()
        verdicts = (
            Regression.of(noise + loss * theirs, theirs).verdict(TOLERANCE) for loss in np.arange(-10, 11) / 200
        )
        assert all(order.index(one) <= order.index(other) for one, other in itertools.pairwise(verdicts))


@pytest.mark.parametrize(
    ("lost", "won", "count", "verdict"),
    [
        (0, 0, 10, "promoted"),
        (0, 1, 50, "promoted"),
        (1, 0, 50, "promoted"),
        (3, 3, 100, "promoted"),
        (2, 0, 50, "undecided"),
        (8, 8, 30, "undecided"),
        (0, 0, 1, "undecided"),
        (10, 0, 50, "rejected"),
        (5, 0, 5, "rejected"),
    ],
)
@pytest.mark.parametrize("higher_is_better", [True, False])
def test_a_task_is_judged_example_by_example(lost, won, count, verdict, higher_is_better):
    def scores(wrong):
        values = tuple(float((at not in wrong) == higher_is_better) for at in range(count))
        return ExampleScores(value=np.mean(values), higher_is_better=higher_is_better, examples=values)

    mine, theirs = scores(range(lost)), scores(range(lost, lost + won))
    assert by_example("the task", "acc", "theirs", mine, theirs, 0.02).verdict == verdict


@pytest.mark.parametrize(("mine", "verdict"), [(20.3, "promoted"), (20.5, "rejected"), (math.nan, "undecided")])
def test_a_perplexity_is_judged_by_its_share(mine, verdict):
    scores = (ExampleScores(value=each, higher_is_better=False, examples=()) for each in (mine, 20))
    assert by_example("the task", "perplexity", "theirs", *scores, 0.02).verdict == verdict
