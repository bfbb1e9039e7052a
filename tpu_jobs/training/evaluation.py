"""Scores the model on held-out data, each token once."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax

from headrace.errors import DataError, HeadraceError
from headrace.pipeline.tally import Tally
from tpu_jobs.checkpoints import TrainState
from tpu_jobs.training.feed import Feed, read_ledger
from tpu_jobs.training.inputs import Inputs
from tpu_jobs.training.step import Steps


class Evaluator:
    def __init__(
        self,
        steps: Steps,
        inputs: Inputs,
        batch_size: int,
        stop_requested: Callable[[], bool],
        on_batch: Callable[[], None],
    ) -> None:
        length = inputs.config.pipeline.max_target_length
        self._feed = Feed(steps.runtime.mesh, batch_size, 1, length, steps.pairs, inputs.host_count)
        self._inputs, self._batch_size, self._on_batch = inputs, batch_size, on_batch
        self._stop_requested = stop_requested
        self._step, self._most_batches = steps.evaluation(), inputs.config.training.eval_steps or None

    def __call__(self, state: TrainState) -> dict[str, Any] | None:
        """None if a stop was requested meanwhile: the time left is the checkpoint's."""
        manifest, loss_sum, terms, tally = self._inputs.manifest, 0.0, 0, Tally()
        assert manifest.eval is not None
        with contextlib.closing(iter(self._inputs.evaluation(self._batch_size).build_steps(endless=True))) as batches:
            for batch in itertools.islice(batches, self._most_batches):
                outputs = jax.device_get(self._step(state, *self._feed.put(batch, self._stop_requested())))
                counts, _, stop = read_ledger(outputs.ledger)
                if stop:
                    return None
                loss_sum, terms, tally = (
                    loss_sum + float(outputs.loss_sum),
                    terms + int(outputs.terms),
                    tally.plus(counts),
                )
                tally.require_tolerable(manifest.max_bad_fraction, manifest.eval.data_bytes)
                self._on_batch()
                if not counts.rows:
                    break
        if not terms:
            raise DataError(f"{manifest.eval.name} holds no document of two tokens or more. Set eval_split=none.")
        if not math.isfinite(loss_sum):
            raise HeadraceError(f"The evaluation loss is {loss_sum} (NaN or infinite). Lower learning_rate.")
        return {
            "loss": loss_sum / terms,
            "bits_per_byte": loss_sum / math.log(2) / tally.text_bytes if tally.text_bytes else None,
            "total_weights": tally.tokens,
            "text_bytes": tally.text_bytes,
            "documents": tally.documents,
            "dropped_tokens": tally.dropped_tokens,
            "skipped_records": tally.skipped_records,
        }
