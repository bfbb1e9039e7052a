"""Puts one host's part of a training job together, and runs it."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from headrace.datasets.manifest import GATE, Manifest
from headrace.errors import DataError, HeadraceError, SettingsError, counted
from headrace.pipeline.tally import Tally
from headrace.run_folder import require_intact
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.tokenizer import Tokenizer
from tpu_jobs.checkpoints import Checkpoints, restore
from tpu_jobs.huggingface.base_model import base_of, base_to_go_on_with, keep
from tpu_jobs.huggingface.sources import open_run
from tpu_jobs.huggingface.weight_loading import load_base
from tpu_jobs.model.kernel_check import with_proven_kernel
from tpu_jobs.model.model import TrainState, Weights
from tpu_jobs.model.predictor import Predictor, Sampling
from tpu_jobs.model.weight_specs import trained_count, training_flops, weight_count
from tpu_jobs.objectives import objective_for
from tpu_jobs.progress import Health, Plan, Progress, Rollbacks, global_batch_size
from tpu_jobs.protocol.history import finished_steps
from tpu_jobs.protocol.host import Host
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import JobResult, JobSpec, TaskResult
from tpu_jobs.run_record import RunRecord
from tpu_jobs.step_plan import StepPlan
from tpu_jobs.training.device_batches import BatchPlacer
from tpu_jobs.training.evaluation import Evaluator
from tpu_jobs.training.gate_scoring import GateScorer
from tpu_jobs.training.loop import Loop, SaveTimer, StopReason
from tpu_jobs.training.metrics import MetricsWriter
from tpu_jobs.training.pipelines import TFDS_ADVICE, Pipelines
from tpu_jobs.training.profiler import Profiler
from tpu_jobs.training.recovery import require_sound_model, roll_back
from tpu_jobs.training.rehearsal import Answers, Rehearsal, divergence_from, own_answers
from tpu_jobs.training.starting_weights import is_chat_model, starting_weights
from tpu_jobs.training.step import StepFunctions

log = logging.getLogger(__name__)

_SAMPLE = Sampling(max_tokens=48, temperature=0.7)


def _step_plan(spec: JobSpec, batch_size: int) -> StepPlan:
    chosen, as_set, devices = spec.chosen_plan, StepPlan.as_set(spec.config), jax.devices()
    on_gpus, least = devices[0].platform == "gpu", as_set.gradient_accumulation_steps
    is_auto = spec.config.model.chooses_its_plan(on_gpus)
    most_parts = least * math.ceil(batch_size / len(devices) / least)
    if not chosen or (chosen.device_kind, chosen.devices) != (devices[0].device_kind, len(devices)):
        if is_auto and on_gpus:  # a GPU's preset counts on accumulation to fit
            as_set = as_set.replace(gradient_accumulation_steps=most_parts)
        if is_auto:
            log.warning(f"No plan was compiled for these devices, so remat_policy=auto takes the safe one: {as_set}.")
        return as_set
    # It was chosen before the data was known. A small set gets a smaller batch, which would leave parts empty.
    plan = chosen.plan.replace(gradient_accumulation_steps=min(chosen.plan.gradient_accumulation_steps, most_parts))
    if is_auto:
        log.info(f"remat_policy=auto has chosen {plan}.")
    return plan


def _tokenizer_of(spec: JobSpec) -> Tokenizer | None:
    folder = spec.config.run_folder
    tokenizer = load_tokenizer(folder.tokenizer) if spec.tokenizer_fingerprint else None
    found = Manifest.load(folder.manifest).content_fingerprint, tokenizer and tokenizer.fingerprint
    if found != (spec.data_fingerprint, spec.tokenizer_fingerprint):
        raise SettingsError(f"Another command wrote into {folder.path} just now. Give each run its own run_name.")
    return tokenizer


def _plan(spec: JobSpec, pipelines: Pipelines) -> Plan:
    config, options, devices = spec.config, spec.config.training, len(jax.devices())
    # Or a run that is resumed with more steps would spend them at a rate of nearly zero.
    ends_with_the_run = options.lr_schedule_type == "linear" and not options.learning_rate_schedule_steps
    if kept := Plan.load_if_present(config.run_folder.plan):
        if not ends_with_the_run:
            return kept
        steps = pipelines.under(kept).schedule_steps(kept.global_batch_size, kept.data_lanes, steps_are_a_limit=True)
        return kept.replace(learning_rate_schedule_steps=steps)
    plan = pipelines.plan(devices, spec.keeps_optimizer or ends_with_the_run)
    if plan.global_batch_size != global_batch_size(config.training, devices) or plan.fill_to:
        tokens = plan.fill_to or plan.row_length or config.pipeline.max_target_length
        rows = counted(plan.global_batch_size, "row")
        log.info(f"Chose batches of {rows} of up to {tokens} tokens, to give this small set enough steps.")
    return plan


class Job:
    """`__init__` goes from the settings to the parts of the step, and `run` compiles that step and trains."""

    def __init__(self, spec: JobSpec, job: JobFolder, host: Host) -> None:
        config = self._config = spec.config
        manifest = self._manifest = Manifest.load(spec.manifest_path)
        self._spec, self._folder, self._host = spec, config.run_folder, host
        objective = objective_for(config, manifest)

        # The data, and how much of it a step gets.
        tokenizer = self._tokenizer = _tokenizer_of(spec)
        self._chat_tokenizer = tokenizer if manifest.train.has_messages else None
        hosts = jax.process_index(), jax.process_count()
        pipelines = Pipelines(config, objective.rows, manifest, tokenizer, spec.architecture.vocab_size, *hosts)
        plan = self._plan = _plan(spec, pipelines)
        pipelines = self._pipelines = pipelines.under(plan)
        self._builder = pipelines.training(plan.global_batch_size, plan.data_lanes)

        # The model on its mesh, its step, and where a batch's rows go.
        step_plan = _step_plan(spec, plan.global_batch_size)
        parts = step_plan.gradient_accumulation_steps
        steps = StepFunctions.from_config(config, objective, spec.architecture, step_plan, jax.devices())
        self._model, kernel_check = with_proven_kernel(steps.model, spec.avoids_cudnn)
        self._steps = dataclasses.replace(steps, model=self._model)
        sizes = plan.global_batch_size, parts, pipelines.training_length
        self._placer = BatchPlacer(self._model.mesh, *sizes, objective.rows, jax.process_count())

        # An evaluation's batch follows the settings, so that `eval_steps` means the same under any plan.
        set_parts = config.training.gradient_accumulation_steps
        rows = math.ceil(plan.global_batch_size / set_parts)
        self._evaluator = Evaluator(
            self._steps, pipelines, rows, host.stop_requested, lambda *_: self._report(), parts // set_parts
        )
        self._gate_scorer = GateScorer((spec.gate, *spec.other_gates) if spec.gate else (), self._evaluator, job)

        self._profiler = Profiler(config.training, self._folder, host.is_first)
        self._done = 0
        self._data_bytes = manifest.train.data_bytes
        if host.is_first:
            plan.save(self._folder.plan)
            devices = {"device_kind": jax.devices()[0].device_kind, "devices": len(jax.devices())}
            RunRecord.load(self._folder.record).replace(attention=kernel_check, **devices).save(self._folder.record)

    def run(self) -> JobResult | None:
        """None if the job was asked to stop, and has saved a checkpoint to resume from."""
        self._announce()
        rollbacks = Rollbacks.of_run(self._folder)
        # Data, compilation and weights get ready side by side.
        with ThreadPoolExecutor(1) as compiler:
            compiled = compiler.submit(lambda: self._steps.lower_training(*self._placer.abstract()).compile())
            while True:
                with contextlib.closing(iter(self._builder.build_steps(endless=True))) as batches:
                    loop = self._loop(batches, rollbacks, compiled)
                    with _keeping_what_is_good(loop):
                        reason = self._train(loop)
                        if reason != "lasting_spike":
                            return self._result(loop, reason)
                        self._host.on_activity("setup")
                        rollbacks = roll_back(loop, self._folder)
                log.warning(rollbacks.made[-1].describe())
                del loop  # its weights make room for the checkpoint's

    def _starting_weights(self, loop: Loop) -> Weights:
        frozen = {name: loop.state["weights"][name] for name in self._model.frozen}
        return starting_weights(self._config, self._model, self._chat_tokenizer, frozen).weights

    def _frozen_weights(self, has_a_checkpoint: bool) -> Weights:
        if not self._model.frozen:
            return {}
        config = self._config
        base = base_to_go_on_with(config) if has_a_checkpoint else base_of(config.model.starting_model)
        if self._host.is_first:
            keep(base, self._folder)
        return load_base(base, self._model)

    def _restored(self, checkpoint: str, frozen: Weights, items: Iterable[str] = ()) -> TrainState:
        """All items, unless some are named."""
        saved = self._model.as_saved(self._steps.abstract_state())
        state = restore(checkpoint, {item: saved[item] for item in items or saved})
        return state | {"weights": frozen | state["weights"]}

    def _starting_state(self, frozen: Weights) -> tuple[TrainState, bool]:
        """And whether it has new rows for tokens of its chat template."""
        parent = open_run(self._config.model.load_parameters_path) if self._spec.keeps_optimizer else None
        mine = self._config.training.opt_type, self._model.shape.lora_rank
        if parent and (parent.record.settings["opt_type"], parent.record.architecture.lora_rank) == mine:
            state = self._restored(parent.checkpoint, frozen, ("weights", "optimizer"))
            return state | self._steps.loss.extra_state(self._model.trained(state["weights"])), False
        start = starting_weights(self._config, self._model, self._chat_tokenizer, frozen)
        if start.untrained_tokens and not self._done:
            log.info("%s", f"The model has not learnt {start.untrained_tokens}, so those start from the others' mean.")
        return self._steps.initial_state(frozen | start.weights), bool(start.untrained_tokens)

    def _first_answers(
        self, state: TrainState, tokenizer: Tokenizer, is_as_it_came: bool, has_text: bool
    ) -> Answers | None:
        """A model answers once. One that learns to chat from a line's own conversations is not held to its start."""
        config, train = self._config, self._manifest.train
        continued = config.model.load_parameters_path if self._spec.keeps_answers else config.model.load_full_state_path
        parent = open_run(continued).folder if continued else None
        if parent and (kept := Answers.load_if_present(parent.rehearsal)):
            return kept
        may_be_one = is_as_it_came and not (parent and train.has_messages)
        if config.training.rehearse_chat is not True and not (
            may_be_one and is_chat_model(config, self._model, tokenizer, state["weights"])
        ):
            return None
        log.info("The model first answers general prompts, to rehearse them. rehearse_chat=false turns that off.")
        return own_answers(self._steps, state, tokenizer, has_text)

    def _rehearsal(self, state: TrainState, is_as_it_came: bool) -> Rehearsal | None:
        """A resumed run finds the answers that it began with."""
        wanted, train = self._config.training.rehearse_chat, self._manifest.train
        is_all_text = train.is_plain_text or (train.kind == "ids" and bool(train.tokenized_by))
        has_text = is_all_text or train.has_text
        is_wanted = is_all_text if wanted is None else wanted
        is_possible = has_text or (train.kind == "conversations" and train.has_messages)
        if not is_wanted or not is_possible or not self._tokenizer:
            return None
        answers = Answers.load_if_present(self._folder.rehearsal)
        if not answers:
            answers = self._first_answers(state, self._tokenizer, is_as_it_came, has_text)
            if answers and self._host.is_first:
                answers.save(self._folder.rehearsal)
        schedule_steps = self._plan.learning_rate_schedule_steps
        return Rehearsal(self._steps, answers, schedule_steps, has_text) if answers else None

    def _where_to_start(self, latest: int) -> tuple[str | None, Progress]:
        """The checkpoint to restore, if any: the run's own, or else the one that it branches from."""
        if latest:
            log.info(f"Resuming after step {latest - 1}.")
            progress = Progress.of_checkpoint(self._folder, latest)
            if latest in finished_steps(self._folder):
                progress = progress.replace(health=progress.health.replace(sound_until=latest))
            return self._folder.checkpoint(latest), progress
        if not (path := self._config.model.load_full_state_path):
            return None, Progress()
        parent = open_run(path)
        require_intact(parent.checkpoint)
        log.info(f"Branching from {parent.checkpoint}.")
        theirs = Progress.of_checkpoint(parent.folder, parent.step)
        health = Health(recent=theirs.health.recent, first_loss=theirs.health.first_loss)
        return parent.checkpoint, Progress(
            steps=parent.step, first_step=parent.step, position=theirs.position, health=health
        )

    def _announce(self) -> None:
        plan, mesh, placer = self._plan, self._model.mesh, self._placer
        beside = f" of adapters beside {weight_count(self._model.shape):,} frozen ones" if self._model.frozen else ""
        log.info(
            f"Training {trained_count(self._model.shape):,} weights{beside} on "
            f"{mesh.size} x {jax.devices()[0].device_kind}, "
            f"{counted(jax.process_count(), 'host')}: batches of {plan.global_batch_size} x "
            f"{self._pipelines.training_length}, {counted(plan.data_lanes, 'lane')}, {self._model.kernel} attention."
        )
        if placer.padded_batch_size > plan.global_batch_size:
            log.warning(f"The devices do not divide the batch, so it is padded to {placer.padded_batch_size} rows.")
        end = plan.learning_rate_schedule_steps
        if (self._config.training.steps or 0) > end and not self._spec.keeps_optimizer:
            log.warning(f"The learning rate schedule ends at step {end}; its last rate holds after that.")
        if self._config.pipeline.dataset_type == "tfds":
            log.warning(TFDS_ADVICE)

    def _report(self, done: int | None = None, tally: Tally | None = None) -> None:
        if tally:
            tally.require_tolerable(self._manifest.max_bad_fraction, self._data_bytes)
        self._done = done or self._done
        self._host.on_progress(self._done, self._config.training.steps or self._plan.learning_rate_schedule_steps)

    def _loop(self, batches: Any, rollbacks: Rollbacks, compiled: "Future[jax.stages.Compiled]") -> Loop:
        options, plan, steps = self._config.training, self._plan, self._steps
        length, sources = self._pipelines.training_length, len(self._manifest.train.sources)
        checkpoints = Checkpoints(self._folder, options.max_num_checkpoints_to_keep, plan.data_lanes, sources)
        checkpoint, progress = self._where_to_start(checkpoints.latest)
        if progress.position:
            batches.set_state(progress.position)
        batches.start_prefetch()
        frozen = self._frozen_weights(has_a_checkpoint=checkpoints.latest > 0)
        if checkpoint:
            state, is_changed = self._restored(checkpoint, frozen), True
        else:
            state, is_changed = self._starting_state(frozen)
        rehearsal = self._rehearsal(state, is_as_it_came=not is_changed)
        flops = training_flops(self._model.shape, length) * length * plan.global_batch_size * steps.loss.flops_factor
        self._host.on_activity("compiling")  # whatever is left of it
        return Loop(
            steps=steps,
            schedule_steps=plan.learning_rate_schedule_steps,
            sources=sources,
            state=state,
            progress=progress,
            rollbacks=rollbacks,
            batches=batches,
            placer=self._placer,
            train_step=compiled.result(),
            evaluator=self._evaluator,
            eval_sets=self._pipelines.eval_sets,
            checkpoints=checkpoints,
            metrics=MetricsWriter(self._folder, progress.steps, options, flops) if self._host.is_first else None,
            profiler=self._profiler,
            save_timer=SaveTimer(self._config),
            stop_requested=self._host.stop_requested,
            on_activity=self._host.on_activity,
            on_progress=self._report,
            rehearsal=rehearsal,
        )

    def _train(self, loop: Loop) -> StopReason:
        if self._config.model.starting_model and loop.progress.steps == loop.progress.first_step:
            scores = loop.evaluate()
            gate = None if scores is None else self._gate_scorer.on_first_set(loop.state)
            if scores is None or gate is None:
                return "stop_request"
            loop.progress = loop.progress.replace(starting_scores=scores | {GATE: gate})
        reason = loop.run()
        if reason in ("steps", "end_of_data"):
            self._judge(loop)
            bars, start = self._spec.gate_bars, functools.partial(self._starting_weights, loop)
            is_saved = loop.checkpoints.latest == loop.progress.steps  # and so may not change
            if bars and not is_saved and not self._gate_scorer.average_if_better(loop, start, bars):
                reason = "stop_request"
        if reason != "lasting_spike":
            loop.save()
        self._profiler.finish(loop.progress.steps, is_the_end=reason in ("steps", "end_of_data"))
        return reason

    def _judge(self, loop: Loop) -> None:
        if loop.progress.steps == loop.progress.first_step:
            if loop.progress.steps:
                raise SettingsError(
                    "The data had ended at the checkpoint to branch from. Raise num_epoch, or set steps."
                )
            raise DataError("The data holds no document of two tokens or more, so there is nothing to train on.")
        self._host.on_activity("evaluating")
        batches = [*loop.last_trained_on]
        if not batches:  # this attempt had no step left to do
            with contextlib.closing(iter(self._builder.build_steps(endless=True))) as from_the_start:
                batches = [self._placer.put(next(from_the_start))]
        start = functools.partial(self._starting_weights, loop)
        require_sound_model(loop, self._folder, batches, start, has_gate=bool(self._spec.gate))

    def _sample(self, state: TrainState) -> str | None:
        prompt = self._config.training.sample_prompt
        if not prompt or not self._tokenizer:
            return None
        predictor = Predictor(self._model, self._steps.computed_weights(state), self._tokenizer)
        if self._chat_tokenizer and self._manifest.train.kind == "conversations":
            (answer,) = predictor.answers([[{"role": "user", "content": prompt}]], _SAMPLE)
            return f"{prompt}\n\n{answer.text}"
        return prompt + predictor.continue_text(prompt, _SAMPLE, self._config.pipeline.add_bos).text

    def _tasks(self, loop: Loop) -> dict[str, TaskResult]:
        """Now, while the job has its machines and the weights are on them."""
        if not self._config.training.eval_tasks or not self._tokenizer:
            return {}
        from tpu_jobs.lm_eval.harness import run_tasks

        weights = self._steps.computed_weights(loop.state)
        predictor = Predictor(self._model, weights, self._tokenizer, lambda *_: self._report())
        return run_tasks(
            predictor, self._config.replace(load_parameters_path=self._folder.checkpoint(loop.progress.steps))
        )

    def _result(self, loop: Loop, reason: StopReason) -> JobResult | None:
        scored = reason != "stop_request" and loop.evaluate() is not None
        gates = self._gate_scorer.on_all_sets(loop.state) if scored else None
        progress = loop.progress
        self._host.on_activity("saving")
        loop.checkpoints.wait()
        if gates is None or reason not in ("steps", "end_of_data"):
            log.info(f"Stopped on request after {counted(progress.steps, 'step')}.")
            return None
        loop.checkpoints.prune(sound_until=progress.steps)
        self._host.on_activity("evaluating")
        last = loop.metrics.last if loop.metrics else {}
        gate = gates[0] if gates else {}
        rows = (progress.steps - progress.first_step) * self._plan.global_batch_size
        held_out = loop.rehearsal.held_out if loop.rehearsal else []
        return JobResult(
            steps=progress.steps,
            stopped_by=reason,
            train_loss=last.get("train", {}).get("loss"),
            evaluations={name: last[name] for name in self._manifest.eval_sets if name in last},
            starting_scores=progress.starting_scores or {},
            tally=progress.tally,
            averaged=progress.averaged,
            skipped_steps=progress.health.skipped_steps,
            skipped_tokens=progress.health.skipped_tokens,
            positions=rows * self._pipelines.rows.sequences_per_row * self._pipelines.training_length,
            sample=self._sample(loop.state),
            rehearsed_answers=len(loop.rehearsal.answers) if loop.rehearsal else 0,
            task_results=self._tasks(loop),
            chat=divergence_from(held_out, self._steps, loop.state) if held_out else None,
            gate_bits_per_byte=gate.get("bits_per_byte"),
            gate_tokens_per_byte=gate["total_weights"] / gate["text_bytes"] if gate.get("text_bytes") else None,
        )


@contextlib.contextmanager
def _keeping_what_is_good(loop: Loop) -> Iterator[None]:
    try:
        yield
    except HeadraceError:
        # A save that is under way holds good steps. With several hosts it may wait for one that is gone.
        with contextlib.suppress(HeadraceError, OSError):
            if loop.metrics:
                loop.metrics.publish()
            if jax.process_count() == 1:
                loop.checkpoints.wait()
        raise
