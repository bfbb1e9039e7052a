"""The training loop. Each step is dispatched before the last one's results are fetched."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from configs.groups import TrainingOptions
from configs.run_config import RunConfig
from headrace.pipeline.batches import State, Step
from headrace.pipeline.tally import Tally
from tpu_jobs.checkpoints import Checkpoints
from tpu_jobs.model.model import TrainState
from tpu_jobs.progress import NO_UPDATE, Limits, Progress, Rollbacks
from tpu_jobs.protocol.host import Activity
from tpu_jobs.protocol.job_folder import SECONDS_OF_AN_OUTAGE
from tpu_jobs.training.device_batches import BatchMetadata, BatchPlacer, Inputs, read_metadata
from tpu_jobs.training.evaluation import Evaluator, NotFiniteError, Scores
from tpu_jobs.training.metrics import MetricsWriter
from tpu_jobs.training.optimizer import learning_rate
from tpu_jobs.training.pipelines import EvalSet
from tpu_jobs.training.profiler import Profiler
from tpu_jobs.training.rehearsal import Rehearsal
from tpu_jobs.training.step import Outputs, StepFunctions, step_controls

_FIRST_SPOT_SECONDS = 60.0
_SECONDS_OF_A_SLOW_STEP = 1.0

StopReason = Literal["steps", "end_of_data", "stop_request", "lasting_spike"]


class SaveTimer:
    """When to save by the clock.

    A spot slice may not last for one whole interval, so its first save comes soon and the gaps then double."""

    def __init__(self, config: RunConfig) -> None:
        self._interval = config.training.checkpoint_seconds or math.inf
        is_eager = config.cloud.provisioning_model == "spot" and config.training.checkpoint_seconds
        self._first_interval = _FIRST_SPOT_SECONDS if is_eager else self._interval
        self._started_at = self._saved_at = math.inf

    def start(self, now: float) -> None:
        self._started_at = self._saved_at = now

    def note_save(self, now: float) -> None:
        self._saved_at = now

    def is_due(self, now: float) -> bool:
        return now - self._saved_at > min(max(self._saved_at - self._started_at, self._first_interval), self._interval)


class _InFlight(NamedTuple):
    outputs: Outputs
    inputs: Inputs
    position: State
    rate: float
    waited: float


@dataclasses.dataclass
class Loop:
    steps: StepFunctions
    schedule_steps: int
    sources: int
    state: TrainState
    progress: Progress
    rollbacks: Rollbacks
    batches: Iterator[Step]
    placer: BatchPlacer
    train_step: Callable[..., tuple[TrainState, Outputs]]
    evaluator: Evaluator
    eval_sets: dict[str, EvalSet]
    checkpoints: Checkpoints
    metrics: MetricsWriter | None  # on the first host only
    profiler: Profiler
    save_timer: SaveTimer
    stop_requested: Callable[[], bool]
    on_activity: Callable[[Activity], None]
    on_progress: Callable[[int, Tally], None]
    rehearsal: Rehearsal | None = None

    def __post_init__(self) -> None:
        self.options: TrainingOptions = self.steps.options
        self.last_trained_on: collections.deque[Inputs] = collections.deque(maxlen=2)
        self.last_spike = ""
        self._stop_reason: StopReason | None = None
        self._clock, self._step_seconds, self._steps_are_slow = time.perf_counter(), 0.0, False
        self._save_due, self._evaluated_at = False, -1

    def run(self) -> StopReason:
        """Trains. What is saved and scored at the end is the caller's to decide."""
        in_flight, self._clock = None, time.perf_counter()
        self.save_timer.start(self._clock)
        self.on_activity("training")
        step, end = self.progress.steps, self.options.steps or math.inf
        while not self._stop_reason and step < end:
            self.profiler.before_step(step)
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                previous, in_flight = in_flight, self._dispatch(step, in_flight)
            step += 1
            self._finish(previous)
            if not in_flight:
                return self._stop_reason or "stop_request"
            if self.rehearsal and self.rehearsal.follows(step - 1):
                self._finish_and_rehearse(self.rehearsal, step - 1, in_flight)
                in_flight = None
            evaluation_due = self.options.eval_interval and step % self.options.eval_interval == 0
            checkpoint_due = self._save_due or step % self.options.checkpoint_period == 0
            if step < end and (evaluation_due or checkpoint_due or self.profiler.needs_pause):
                self._finish(in_flight)
                in_flight = None
                if self.profiler.needs_pause and not self._stop_reason:  # a checkpoint would come first
                    self.profiler.pause(self.progress.steps)
                if evaluation_due and not self._stop_reason:
                    with contextlib.suppress(NotFiniteError):  # the next steps will show it too, and go back
                        self.evaluate()
                if checkpoint_due and not self._stop_reason:
                    self.save()
                self.on_activity("training")
                self._clock = time.perf_counter()
        self._finish(in_flight)
        return self._stop_reason or "steps"

    def _limits(self, step: int) -> Limits:
        if self.rollbacks.pass_over(step):
            return NO_UPDATE  # the step still runs, so that step N has batch N whatever is passed over
        watched = self.options.skip_step_on_spikes and self.steps.loss.has_steady_range
        return self.progress.health.limits(step) if watched else Limits()

    def _stops_after(self, running: _InFlight | None) -> bool:
        """A notice that rides through the steps takes up to three of them. Between slow ones, the hosts ask around."""
        if not running or not self._steps_are_slow:
            return False
        jax.block_until_ready(running.outputs)
        if jax.process_count() == 1:
            return self.stop_requested()
        return bool(multihost_utils.process_allgather(np.bool_(self.stop_requested())).any())

    def _dispatch(self, step: int, running: _InFlight | None) -> _InFlight | None:
        """None if the job is to stop instead."""
        start = time.perf_counter()
        batch = next(self.batches)
        waited, skipped = time.perf_counter() - start, self.progress.health.skipped_before(step)
        # The schedule is laid over the updates, or skipped steps would use up the part of it that they fall into.
        rate = learning_rate(self.options, max(self.schedule_steps - skipped, 1), step - skipped)
        is_slow = self._step_seconds > _SECONDS_OF_A_SLOW_STEP
        inputs = self.placer.put(batch, self.stop_requested(), self.save_timer.is_due(start), is_slow)
        if self._stops_after(running):
            return None
        controls = step_controls(rate, self.options.weight_decay, self._limits(step))
        self.state, outputs = self.train_step(self.state, *inputs, controls)
        return _InFlight(outputs, inputs, batch.state, rate, waited)

    def _finish_and_rehearse(self, rehearsal: Rehearsal, step: int, in_flight: _InFlight) -> None:
        """No checkpoint lies between the two, and the rehearsal's time is no step's."""
        self._finish(in_flight)
        if jax.device_get(in_flight.outputs.accepted):
            self.state = jax.block_until_ready(rehearsal.after(step, self.state, in_flight.rate))
            self._clock = time.perf_counter()

    def _finish(self, in_flight: _InFlight | None) -> None:
        if in_flight is None or self._stop_reason == "lasting_spike":
            return
        outputs, step, health = jax.device_get(in_flight.outputs), self.progress.steps, self.progress.health
        seen = read_metadata(outputs.metadata)
        if not seen.tally.rows:
            self._stop_reason = "end_of_data"
            return
        means = {name: float(value) / max(int(outputs.terms), 1) for name, value in outputs.sums.items()}
        loss, norm, skipped = means["loss"], float(outputs.gradient_norm), None
        if self.rollbacks.pass_over(step):
            health, skipped = health.after_skip(step, seen.tally.tokens, is_spike=False), "rollback"
        elif outputs.accepted:
            guessing = self.steps.loss.of_guessing(self.steps.model.shape)
            health = health.after_update(step, loss, norm, int(outputs.terms), guessing)
            self.last_trained_on.append(in_flight.inputs)
        elif outputs.terms:
            health = health.after_skip(step, seen.tally.tokens, is_spike=True)
            skipped = "spike" if math.isfinite(loss + norm) else "not_finite"
            why = "far above the recent ones" if skipped == "spike" else "NaN or infinite"
            self.last_spike = f"the loss is {loss:.4g} and the gradient norm {norm:.4g} ({why})"
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        self._step_seconds, self._steps_are_slow = seconds, seen.slow
        if self.metrics:
            line = {"step": step, **means, "total_weights": seen.tally.tokens, "seconds": seconds, "skipped": skipped}
            line |= {"batch_digest": seen.digest, "grad_norm": norm, "learning_rate": in_flight.rate}
            self.metrics.write_step(line | {"data_wait_seconds": in_flight.waited} | self._by_source(outputs, seen))
            if (held_up := time.perf_counter() - now) > SECONDS_OF_AN_OUTAGE:  # is no part of the next step
                self._clock += held_up
        total = Tally(**self.progress.tally).plus(seen.tally)
        changes = {"tally": total._asdict(), "position": in_flight.position, "rollbacks": len(self.rollbacks.made)}
        self.progress = self.progress.replace(steps=step + 1, health=health, **changes)
        self._save_due = self._save_due or seen.save
        if health.spikes_in_a_row >= self.rollbacks.lasting_steps:
            self._stop_reason = "lasting_spike"
        elif seen.stop:
            self._stop_reason = self._stop_reason or "stop_request"
        self.on_progress(step + 1, total)
        self.checkpoints.raise_if_failed()

    def _by_source(self, outputs: Outputs, seen: BatchMetadata) -> dict[str, list[Any]]:
        if self.sources == 1 or outputs.details is None:
            return {}
        rows, tokens = Tally(*seen.tallies.T)[:2]
        terms = rows if self.placer.row_maker.one_row_a_record else tokens
        by_row = tokens, terms, outputs.details.ravel()[seen.order]
        tokens, terms, sums = (np.bincount(seen.sources, each, self.sources).tolist() for each in by_row)
        losses = [
            loss / count if count and math.isfinite(loss) else None for loss, count in zip(sums, terms, strict=True)
        ]
        return {"source_tokens": [*map(int, tokens)], "source_losses": losses}

    def evaluate(self) -> dict[str, Scores] | None:
        """Each set's scores, unless this step has them already. None if a stop was requested meanwhile."""
        found = {}
        self.on_activity("evaluating")
        for name, chosen in self.eval_sets.items() if self._evaluated_at != self.progress.steps else ():
            if (scores := self.evaluator(self.state, chosen)) is None:
                self._stop_reason = "stop_request"
                return None
            found[name] = scores
            if self.metrics:
                self.metrics.write_evaluation({"step": self.progress.steps - 1, "set": name} | scores)
        self._evaluated_at = self.progress.steps
        if self.metrics:
            self.metrics.publish()
        return found

    def take_average(self, state: TrainState) -> None:
        self.state, self._evaluated_at = state, -1
        self.progress = self.progress.replace(averaged=True)

    def save(self) -> None:
        self.on_activity("saving")
        if self.metrics:
            self.metrics.publish()  # before the checkpoint, so that a resume finds every earlier step
        if self.options.enable_checkpointing and self.progress.steps > self.progress.first_step:
            self.checkpoints.save(self.steps.model.as_saved(self.state), self.progress)
        self._save_due = False
        self.save_timer.note_save(time.perf_counter())
