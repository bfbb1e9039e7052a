"""Gates drawn at random from real scores, for a candidate whose true loss is known."""

import numpy as np

from configs.retraining import RetrainingOptions
from tasks.retraining.verdict import Regression

TOLERANCE = RetrainingOptions().promotion_tolerance
SOUND = ("an ordinary night", "a small night", "another seed")
HARMED = ("ten times the rate", "scrambled words", "one topic without replay")


def _shifted(champion, candidate, loss):
    """The candidate's bits, all multiplied alike so that it is worse by exactly `loss` over all the documents."""
    return candidate * (1 + loss) * champion.sum() / candidate.sum()


def _scaled(champion, candidate, loss):
    """The same for a candidate that is worse, by scaling its differences. They stay in the documents that had them."""
    return champion + (candidate - champion) * loss * champion.sum() / (candidate - champion).sum()


def worse_by(loss, scores):
    """Candidates of every kind, by name."""
    champion = scores["champion"]
    worse = (name for name in HARMED if scores[name].sum() > (1 + loss) * champion.sum())
    scaled = {f"{name}, scaled": _scaled(champion, scores[name], loss) for name in worse}
    return {name: _shifted(champion, scores[name], loss) for name in SOUND + HARMED} | scaled


def no_worse(scores):
    """The sound candidates, with all of their gain taken away."""
    return {name: _shifted(scores["champion"], scores[name], 0) for name in SOUND}


def share_promoted(champion, candidate, size, trials, seed=0):
    rng, promoted = np.random.default_rng([seed, size]), 0
    for _ in range(trials):
        gate = rng.integers(len(champion), size=size)
        promoted += Regression.of(candidate[gate] - champion[gate], champion[gate]).verdict(TOLERANCE) == "promoted"
    return promoted / trials
