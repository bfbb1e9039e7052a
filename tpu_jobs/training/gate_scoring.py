"""Scores a night's model on its gate sets, and averages one that just fails with the champion."""

import logging
from collections.abc import Callable, Sequence

import jax

from headrace.datasets.manifest import Split
from tpu_jobs import document_scores
from tpu_jobs.model.model import TrainState, Weights
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.training.evaluation import Evaluator, Scores
from tpu_jobs.training.loop import Loop
from tpu_jobs.training.pipelines import EvalSet

log = logging.getLogger(__name__)

_LARGEST_NEAR_MISS = 0.05  # a greater loss has a cause, which the gate should name
_MOST_HALVINGS = 2  # with more, too little of the night would be left


def _halfway(start: Weights, end: Weights) -> Weights:
    return {name: (start[name] + end[name]) / 2 for name in start}


class GateScorer:
    """It scores all of each set, whatever the run's own evaluation leaves out, since runs are compared by it.

    A score of None means that a stop was requested meanwhile."""

    def __init__(self, gates: Sequence[Split], evaluator: Evaluator, job: JobFolder) -> None:
        self.gates = gates
        self._evaluator = evaluator
        self._job = job
        self._last: tuple[TrainState, list[Scores]] | None = None

    def on_first_set(self, state: TrainState) -> Scores | None:
        return self._evaluator(state, EvalSet(self.gates[0])) if self.gates else {}

    def on_all_sets(self, state: TrainState) -> list[Scores] | None:
        """It leaves each document's score in the job's folder."""
        if self._last and self._last[0] is state:
            return self._last[1]
        self._last = None
        figures = []
        for number, gate in enumerate(self.gates):
            documents = document_scores.DocumentScores(gate)
            if (scores := self._evaluator(state, EvalSet(gate), documents)) is None:
                return None
            path = self._job.document_scores(number, jax.process_index())
            document_scores.save(document_scores.merged(documents.parts), path)
            figures.append(scores)
        self._last = state, figures
        return figures

    def _excess(self, state: TrainState, bars: Sequence[float]) -> float | None:
        if (figures := self.on_all_sets(state)) is None:
            return None
        return max(float(each["bits_per_byte"]) / bar - 1 for each, bar in zip(figures, bars, strict=True))

    def average_if_better(self, loop: Loop, start: Callable[[], Weights], bars: Sequence[float]) -> bool:
        """False if a stop was requested meanwhile.

        A model that just fails often passes halfway back to the champion (arXiv 2501.05559). Much of such a loss is the
        noise of the last steps, and the mean of two models has less of that than either."""
        if (so_far := self._excess(loop.state, bars)) is None:
            return False
        for _ in range(_MOST_HALVINGS):
            if not 0 < so_far <= _LARGEST_NEAR_MISS:
                break
            weights = loop.state["weights"]
            state = loop.state | {"weights": weights | jax.jit(_halfway, donate_argnums=0)(start(), weights)}
            if (averaged := self._excess(state, bars)) is None:
                return False
            if averaged >= so_far:
                break
            log.info(f"Averaged with its start, the model does {so_far - averaged:.2%} better on its worst gate set.")
            loop.take_average(state)
            so_far = averaged
        return True
