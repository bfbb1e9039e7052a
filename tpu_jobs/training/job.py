"""Puts one host's part of a training job together, and runs it."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from headrace.datasets.manifest import Manifest
from headrace.errors import DataError, HeadraceError, SettingsError, counted
from headrace.pipeline.tally import Tally
from headrace.tokenizers.loading import load_tokenizer
from tpu_jobs.checkpoints import Checkpoints
from tpu_jobs.exchange.weight_loading import load_weights
from tpu_jobs.model.families import training_flops, weight_count
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.sampling import Sampler
from tpu_jobs.model.weights import TrainState, initial_weights
from tpu_jobs.objectives import Objective
from tpu_jobs.records.plan import Plan
from tpu_jobs.records.progress import Progress
from tpu_jobs.records.spec import JobResult, JobSpec
from tpu_jobs.training.device_batches import BatchPlacer
from tpu_jobs.training.evaluation import Evaluator
from tpu_jobs.training.loop import Loop
from tpu_jobs.training.metrics import MetricsWriter
from tpu_jobs.training.pipelines import TFDS_ADVICE, EvalSet, Pipelines
from tpu_jobs.training.step import StepFunctions

log = logging.getLogger(__name__)

_SAMPLE_TOKENS, _SAMPLE_TEMPERATURE = 48, 0.7


class Host(NamedTuple):
    is_first: bool = True  # by the launcher's count, which on a TPU slice need not be JAX's
    stop_requested: Callable[[], bool] = lambda: False
    on_progress: Callable[[int, int], None] = lambda done, planned: None


class Job:
    def __init__(self, spec: JobSpec, objective: Objective, host: Host) -> None:
        self._config, self._folder, self._host = spec.config, spec.config.run_folder, host
        self._manifest, self._gate = Manifest.load(spec.manifest_path), spec.gate
        tokenizer = load_tokenizer(self._folder.tokenizer) if spec.tokenizer_fingerprint else None
        found = Manifest.load(self._folder.manifest).content_fingerprint, tokenizer and tokenizer.fingerprint
        if found != (spec.data_fingerprint, spec.tokenizer_fingerprint):
            raise SettingsError(
                f"Another command wrote into {self._folder.path} just now. Give each run its own run_name."
            )
        hosts = jax.process_index(), jax.process_count()
        vocab_size = spec.architecture.vocab_size
        self._pipelines = Pipelines(self._config, objective.rows, self._manifest, tokenizer, vocab_size, *hosts)
        mesh = create_mesh(self._config.compute.mesh_axes, jax.devices())
        self._steps = StepFunctions.from_config(self._config, objective, spec.architecture, mesh)
        self._plan = Plan.load_if_present(self._folder.plan) or self._pipelines.plan(mesh.size)
        self._pipelines = dataclasses.replace(self._pipelines, order_version=self._plan.order_version)
        rows = math.ceil(self._plan.global_batch_size / self._config.training.gradient_accumulation_steps)
        self._evaluator = Evaluator(self._steps, self._pipelines, rows, host.stop_requested, self._report)
        self._done, self._data_bytes = 0, self._manifest.train.data_bytes
        if self._host.is_first:
            self._plan.save(self._folder.plan)

    def _starting_state(self, checkpoints: Checkpoints) -> tuple[TrainState, Progress]:
        if checkpoints.latest:
            log.info(f"Resuming after step {checkpoints.latest - 1}.")
            return checkpoints.restore(self._steps.abstract_state())
        options, shape, mesh = self._config.model, self._steps.shape, self._steps.runtime.mesh
        if options.load_parameters_path:
            weights = load_weights(options.load_parameters_path, shape, mesh)
        else:
            weights = initial_weights(shape, mesh, options.init_weights_seed)
        return self._steps.initial_state(weights), Progress()

    def _announce(self, placer: BatchPlacer) -> None:
        plan, mesh = self._plan, self._steps.runtime.mesh
        log.info(
            f"Training {weight_count(self._steps.shape):,} weights on {mesh.size} x {jax.devices()[0].device_kind}, "
            f"{counted(jax.process_count(), 'host')}: batches of {plan.global_batch_size} x "
            f"{self._config.pipeline.max_target_length}, {counted(plan.data_lanes, 'lane')}."
        )
        if placer.padded_batch_size > plan.global_batch_size:
            log.warning(f"The devices do not divide the batch, so it is padded to {placer.padded_batch_size} rows.")
        if (self._config.training.steps or 0) > (end := plan.learning_rate_schedule_steps):
            log.warning(f"The learning rate schedule ends at step {end}; its last rate holds after that.")
        if self._config.pipeline.dataset_type == "tfds":
            log.warning(TFDS_ADVICE)

    def _report(self, done: int | None = None, tally: Tally | None = None) -> None:
        if tally:
            tally.require_tolerable(self._manifest.max_bad_fraction, self._data_bytes)
        self._done = done or self._done
        self._host.on_progress(self._done, self._config.training.steps or self._plan.learning_rate_schedule_steps)

    def _loop(self, batches: Any) -> Loop:
        options, plan, steps = self._config.training, self._plan, self._steps
        length, parts = self._config.pipeline.max_target_length, options.gradient_accumulation_steps
        rows, hosts = self._pipelines.rows, jax.process_count()
        placer = BatchPlacer(steps.runtime.mesh, plan.global_batch_size, parts, length, rows, hosts)
        self._announce(placer)
        sources = len(self._manifest.train.sources)
        checkpoints = Checkpoints(self._folder, options.max_num_checkpoints_to_keep, plan.data_lanes, sources)
        if checkpoints.latest:
            batches.set_state(Progress.of_checkpoint(self._folder, checkpoints.latest).position)
        batches.start_prefetch()
        # Data, compilation and weights get ready side by side.
        with ThreadPoolExecutor(1) as compiler:
            train_step = compiler.submit(lambda: steps.lower_training(*placer.abstract()).compile())
            state, progress = self._starting_state(checkpoints)
        flops = training_flops(steps.shape, length) * length * plan.global_batch_size * steps.loss.flops_factor
        metrics = MetricsWriter(self._folder, progress.steps, options, flops) if self._host.is_first else None
        return Loop(
            options=options,
            schedule_steps=plan.learning_rate_schedule_steps,
            state=state,
            progress=progress,
            batches=batches,
            placer=placer,
            train_step=train_step.result(),
            evaluator=self._evaluator,
            eval_sets=self._pipelines.eval_sets,
            checkpoints=checkpoints,
            metrics=metrics,
            stop_requested=self._host.stop_requested,
            on_progress=self._report,
        )

    def _sample(self, state: TrainState) -> str | None:
        prompt, tokenizer = self._config.training.sample_prompt, self._pipelines.tokenizer
        if not prompt or not tokenizer:
            return None
        sampler = Sampler(self._steps.shape, self._steps.runtime, tokenizer, self._config.pipeline.add_bos)
        return prompt + sampler.continue_text(state["weights"], prompt, _SAMPLE_TOKENS, _SAMPLE_TEMPERATURE).text

    def run(self) -> JobResult | None:
        """None if the job was asked to stop, and has saved a checkpoint to resume from."""
        plan = self._plan
        builder = self._pipelines.training(plan.global_batch_size, plan.data_lanes)
        with contextlib.closing(iter(builder.build_steps(endless=True))) as batches:
            loop = self._loop(batches)
            try:
                reason = loop.run()
            except HeadraceError:
                # A save that is under way holds good steps. With several hosts it may wait for one that is gone.
                with contextlib.suppress(HeadraceError, OSError):
                    if loop.metrics:
                        loop.metrics.publish()
                    if jax.process_count() == 1:
                        loop.checkpoints.wait()
                raise
        # All of the gate set, whatever the run's own evaluation leaves out: scores of different runs are compared.
        gate = self._evaluator(loop.state, EvalSet(self._gate)) if self._gate and reason != "stop_request" else {}
        if reason == "stop_request" or gate is None:
            log.info(f"Stopped on request after {counted(loop.progress.steps, 'step')}.")
            return None
        if not loop.progress.steps:
            raise DataError("The data holds no document of two tokens or more, so there is nothing to train on.")
        last = loop.metrics.last if loop.metrics else {}
        sequences = loop.progress.steps * plan.global_batch_size * self._pipelines.rows.sequences_per_row
        return JobResult(
            steps=loop.progress.steps,
            stopped_by=reason,
            train_loss=last.get("train", {}).get("loss"),
            evaluations={name: last[name] for name in self._manifest.eval_sets if name in last},
            tally=loop.progress.tally,
            positions=sequences * self._config.pipeline.max_target_length,
            sample=self._sample(loop.state),
            gate_bits_per_byte=gate.get("bits_per_byte"),
        )
