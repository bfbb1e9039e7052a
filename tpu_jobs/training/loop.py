"""The training loop. Each step is dispatched before the last one's results are fetched."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax
import numpy as np

from configs.groups import TrainingOptions
from headrace.errors import HeadraceError
from headrace.pipeline.batches import State, Step
from headrace.pipeline.tally import Tally
from tpu_jobs.checkpoints import Checkpoints
from tpu_jobs.model.weights import TrainState
from tpu_jobs.records.progress import Progress
from tpu_jobs.training.device_batches import BatchPlacer, read_metadata
from tpu_jobs.training.evaluation import Evaluator
from tpu_jobs.training.metrics import MetricsWriter
from tpu_jobs.training.optimizer import learning_rate
from tpu_jobs.training.pipelines import EvalSet
from tpu_jobs.training.step import Outputs

StopReason = Literal["steps", "end_of_data", "stop_request"]


class _InFlight(NamedTuple):
    outputs: Outputs
    position: State
    rate: float
    waited: float


@dataclasses.dataclass
class Loop:
    options: TrainingOptions
    schedule_steps: int
    state: TrainState
    progress: Progress
    batches: Iterator[Step]
    placer: BatchPlacer
    train_step: Callable[..., tuple[TrainState, Outputs]]
    evaluator: Evaluator
    eval_sets: dict[str, EvalSet]
    checkpoints: Checkpoints
    metrics: MetricsWriter | None  # on the first host only
    stop_requested: Callable[[], bool]
    on_progress: Callable[[int, Tally], None]
    _stop_reason: StopReason | None = None
    _clock: float = 0.0
    _evaluated_at: int = -1

    def run(self) -> StopReason:
        in_flight, self._clock = None, time.perf_counter()
        step = self.progress.steps
        while not self._stop_reason and step < (self.options.steps or math.inf):
            previous, in_flight = in_flight, self._dispatch(step)
            step += 1
            self._finish(previous)
            evaluation_due = self.options.eval_interval and step % self.options.eval_interval == 0
            checkpoint_due = step % self.options.checkpoint_period == 0
            if evaluation_due or checkpoint_due:
                self._finish(in_flight)
                in_flight = None
                self._pause(bool(evaluation_due) and not self._stop_reason, checkpoint_due)
        self._finish(in_flight)
        self._pause(evaluate=False, save=True)
        self._pause(evaluate=self._stop_reason != "stop_request", save=False)
        self.checkpoints.wait()
        return self._stop_reason or "steps"

    def _dispatch(self, step: int) -> _InFlight:
        start = time.perf_counter()
        batch = next(self.batches)
        waited, rate = time.perf_counter() - start, learning_rate(self.options, self.schedule_steps, step)
        arrays, metadata = self.placer.put(batch, self.stop_requested())
        self.state, outputs = self.train_step(self.state, arrays, metadata, np.float32(rate))
        return _InFlight(outputs, batch.state, rate, waited)

    def _finish(self, in_flight: _InFlight | None) -> None:
        if in_flight is None:
            return
        outputs, step = jax.device_get(in_flight.outputs), self.progress.steps
        tally, digest, stop = read_metadata(outputs.metadata)
        if not tally.rows:
            self._stop_reason = "end_of_data"
            return
        means = {name: float(value) / max(int(outputs.terms), 1) for name, value in outputs.sums.items()}
        loss, norm = means["loss"], float(outputs.gradient_norm)
        if not math.isfinite(loss + norm):
            self.checkpoints.wait()  # every host is here at once, and a save under way holds good steps
            kept = f"The checkpoint of step {self.checkpoints.latest} is kept. " if self.checkpoints.latest else ""
            raise HeadraceError(
                f"Training diverged at step {step}: the loss is {loss} and the gradient norm {norm} (NaN or infinite). "
                f"{kept}Lower learning_rate; `headrace batches --start {step}` shows the data."
            )
        seconds, self._clock = (now := time.perf_counter()) - self._clock, now
        if self.metrics:
            line = {"step": step, **means, "total_weights": tally.tokens, "seconds": seconds, "batch_digest": digest}
            line |= {"grad_norm": norm, "learning_rate": in_flight.rate, "data_wait_seconds": in_flight.waited}
            self.metrics.write_step(line)
        total = Tally(**self.progress.tally).plus(tally)
        self.progress = Progress(steps=step + 1, tally=total._asdict(), position=in_flight.position)
        self._stop_reason = self._stop_reason or ("stop_request" if stop else None)
        self.on_progress(step + 1, total)
        self.checkpoints.raise_if_failed()

    def _evaluate(self) -> None:
        self._evaluated_at = self.progress.steps
        for name, chosen in self.eval_sets.items():
            if (scores := self.evaluator(self.state, chosen)) is None:
                self._stop_reason = "stop_request"
                return
            if self.metrics:
                self.metrics.write_evaluation({"step": self.progress.steps - 1, "set": name} | scores)

    def _pause(self, evaluate: bool, save: bool) -> None:
        if evaluate and self._evaluated_at != self.progress.steps:
            self._evaluate()
        if self.metrics:
            self.metrics.publish()  # before the checkpoint, so that a resume finds every earlier step
        if save and self.options.enable_checkpointing:
            self.checkpoints.save(self.state, self.progress)
        self._clock = time.perf_counter()
