"""Scores the model on held-out data, each token once."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import pkgutil
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from headrace.errors import DataError, HeadraceError
from headrace.pipeline.batches import rows_of
from headrace.pipeline.tally import Tally
from tpu_jobs.document_scores import DocumentScores
from tpu_jobs.model.model import TrainState
from tpu_jobs.objectives import Objective, objective_to_score
from tpu_jobs.objectives.losses import ANSWERED, EXACT
from tpu_jobs.training.device_batches import BatchPlacer, read_metadata
from tpu_jobs.training.pipelines import EvalSet, Pipelines
from tpu_jobs.training.step import Outputs, StepFunctions

Scores = dict[str, Any]


class NotFiniteError(HeadraceError):
    """The model gives no score."""


class Evaluator:
    def __init__(
        self,
        steps: StepFunctions,
        pipelines: Pipelines,
        batch_size: int,
        stop_requested: Callable[[], bool],
        on_batch: Callable[[int, int], None],
        parts: int = 1,
    ) -> None:
        """A batch is computed in so many `parts` in turn. `on_batch` gets the documents done, and of how many."""
        self._pipelines, self._batch_size, self._on_batch = pipelines, batch_size, on_batch
        self._stop_requested = stop_requested

        @functools.cache
        def step_for(objective: Objective) -> tuple[Callable[..., Outputs], BatchPlacer]:
            sizes = batch_size, parts, pipelines.config.pipeline.max_target_length
            placer = BatchPlacer(steps.model.mesh, *sizes, objective.rows, pipelines.host_count)
            loss = pkgutil.resolve_name(objective.loss)(steps.options)
            return dataclasses.replace(steps, loss=loss).evaluation(), placer

        self._step_for = step_for

    def __call__(self, state: TrainState, chosen: EvalSet, documents: DocumentScores | None = None) -> Scores | None:
        """None if a stop was requested meanwhile: the time left is the checkpoint's.
        `documents` gets the scores of this host's rows."""
        sums: dict[str, float] = collections.defaultdict(float)
        terms, tally = 0, Tally()
        builder = self._pipelines.evaluation(chosen, self._batch_size)
        step, placer = self._step_for(objective_to_score(chosen.split))
        with contextlib.closing(iter(builder.build_steps(endless=True))) as batches:
            for batch in itertools.islice(batches, chosen.most_batches):
                outputs = jax.device_get(step(state, *placer.put(batch, self._stop_requested())))
                seen = read_metadata(outputs.metadata)
                if seen.stop:
                    return None
                if documents is not None and outputs.details is not None:
                    documents.add(rows_of(batch), np.asarray(outputs.details)[seen.order[placer.first_row :]])
                for name, value in outputs.sums.items():
                    sums[name] += float(value)
                terms, tally = terms + int(outputs.terms), tally.plus(seen.tally)
                tally.require_tolerable(chosen.max_bad_fraction, chosen.split.data_bytes)
                self._on_batch(tally.documents, chosen.split.records or 0)
                if not seen.tally.rows:
                    break
        if not terms:
            kind = "that the run does not train on" if tally.withheld_documents else "of two tokens or more"
            raise DataError(f"{chosen.split.name} holds no document {kind}. Leave it out of evaluation.")
        loss_sum = sums["loss"]
        if not math.isfinite(loss_sum):
            raise NotFiniteError(f"The loss on {chosen.split.name} is {loss_sum} (NaN or infinite).")
        exact = {"exact_match": sums.pop(EXACT) / sums.pop(ANSWERED)} if EXACT in sums else {}
        return (
            {name: value / terms for name, value in sums.items()}
            | exact
            | {
                "bits_per_byte": loss_sum / math.log(2) / tally.text_bytes if tally.text_bytes else None,
                "total_weights": tally.tokens,
                "text_bytes": tally.text_bytes,
                "documents": tally.documents,
                "dropped_tokens": tally.dropped_tokens,
                "skipped_records": tally.skipped_records,
            }
        )
