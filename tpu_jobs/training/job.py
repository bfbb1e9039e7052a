"""Puts one host's part of a training job together, and runs it."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from headrace.chat.encoder import ChatEncoder
from headrace.datasets.manifest import GATE, Manifest
from headrace.errors import DataError, HeadraceError, SettingsError, counted
from headrace.pipeline.tally import Tally
from headrace.run_folder import require_intact
from headrace.tokenizers.loading import load_tokenizer
from tpu_jobs import document_scores
from tpu_jobs.checkpoints import Checkpoints, restore
from tpu_jobs.huggingface.sources import is_trained_on_conversations, open_run
from tpu_jobs.huggingface.weight_loading import load_weights
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.sampling import Sampler
from tpu_jobs.model.weight_specs import training_flops, weight_count
from tpu_jobs.model.weights import TrainState, Weights, initial_weights
from tpu_jobs.objectives import Objective
from tpu_jobs.progress import Health, Plan, Progress, Rollbacks, global_batch_size
from tpu_jobs.protocol.history import finished_steps
from tpu_jobs.protocol.host import Host
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import JobResult, JobSpec
from tpu_jobs.step_plan import StepPlan
from tpu_jobs.training.averaging import average_if_better
from tpu_jobs.training.chat_tokens import with_trainable_tokens
from tpu_jobs.training.device_batches import BatchPlacer
from tpu_jobs.training.evaluation import Evaluator, Scores
from tpu_jobs.training.loop import Loop, SaveTimer, StopReason
from tpu_jobs.training.metrics import MetricsWriter
from tpu_jobs.training.pipelines import TFDS_ADVICE, EvalSet, Pipelines
from tpu_jobs.training.predictor import Predictor
from tpu_jobs.training.profiler import Profiler
from tpu_jobs.training.recovery import require_sound_model, roll_back
from tpu_jobs.training.rehearsal import Rehearsal
from tpu_jobs.training.step import StepFunctions

log = logging.getLogger(__name__)

_SAMPLE_TOKENS, _SAMPLE_TEMPERATURE = 48, 0.7


def _step_plan(spec: JobSpec) -> StepPlan:
    chosen, as_set = spec.chosen_plan, StepPlan.as_set(spec.config)
    if chosen and (chosen.device_kind, chosen.devices) == (jax.devices()[0].device_kind, len(jax.devices())):
        if spec.config.model.remat_policy == "auto":
            log.info(f"remat_policy=auto has chosen {chosen.plan}.")
        return chosen.plan
    if spec.config.model.remat_policy == "auto":
        log.warning(f"No plan was compiled for these devices, so remat_policy=auto takes the safe one: {as_set}.")
    return as_set


class Job:
    def __init__(self, spec: JobSpec, objective: Objective, job: JobFolder, host: Host) -> None:
        self._config, self._folder, self._host = spec.config, spec.config.run_folder, host
        self._manifest, self._job = Manifest.load(spec.manifest_path), job
        self._keeps_optimizer, self._gate_bars = spec.keeps_optimizer, spec.gate_bars
        self._scored_on_gates: tuple[TrainState, list[Scores]] | None = None
        self._gates = (spec.gate, *spec.other_gates) if spec.gate else ()
        tokenizer = load_tokenizer(self._folder.tokenizer) if spec.tokenizer_fingerprint else None
        found = Manifest.load(self._folder.manifest).content_fingerprint, tokenizer and tokenizer.fingerprint
        if found != (spec.data_fingerprint, spec.tokenizer_fingerprint):
            raise SettingsError(
                f"Another command wrote into {self._folder.path} just now. Give each run its own run_name."
            )
        hosts = jax.process_index(), jax.process_count()
        vocab_size = spec.architecture.vocab_size
        self._pipelines = Pipelines(self._config, objective.rows, self._manifest, tokenizer, vocab_size, *hosts)
        step_plan = _step_plan(spec)
        mesh = create_mesh(step_plan.mesh, jax.devices())
        self._steps = StepFunctions.from_config(self._config, objective, spec.architecture, mesh, step_plan)
        self._plan = Plan.load_if_present(self._folder.plan) or self._new_plan(mesh.size)
        self._pipelines = self._pipelines.under(self._plan)
        # An evaluation's batch follows the settings, so that `eval_steps` means the same under any plan.
        set_parts = self._config.training.gradient_accumulation_steps
        rows, parts = math.ceil(self._plan.global_batch_size / set_parts), step_plan.gradient_accumulation_steps
        self._evaluator = Evaluator(
            self._steps, self._pipelines, rows, host.stop_requested, lambda *_: self._report(), parts // set_parts
        )
        shape = step_plan.gradient_accumulation_steps, self._pipelines.training_length
        self._placer = BatchPlacer(mesh, self._plan.global_batch_size, *shape, objective.rows, jax.process_count())
        self._builder = self._pipelines.training(self._plan.global_batch_size, self._plan.data_lanes)
        self._profiler = Profiler(self._config.training, self._folder, host.is_first)
        self._knows_the_template = False  # of the starting model, once that is loaded
        self._rehearsal: Rehearsal | None = None
        self._done, self._data_bytes = 0, self._manifest.train.data_bytes
        if self._host.is_first:
            self._plan.save(self._folder.plan)

    def _new_plan(self, devices: int) -> Plan:
        options, plan = self._config.training, self._pipelines.plan(devices, self._keeps_optimizer)
        if plan.global_batch_size != global_batch_size(options, devices) or plan.fill_to:
            tokens = plan.fill_to or plan.row_length or self._config.pipeline.max_target_length
            rows = counted(plan.global_batch_size, "row")
            log.info(f"Chose batches of {rows} of up to {tokens} tokens, to give this small set enough steps.")
        return plan

    def _starting_weights(self) -> Weights:
        options, shape, mesh = self._config.model, self._steps.shape, self._steps.runtime.mesh
        if not options.starting_model:
            return initial_weights(shape, mesh, options.init_weights_seed)
        weights, tokenizer = load_weights(options.starting_model, shape, mesh), self._pipelines.tokenizer
        if not tokenizer or not self._manifest.train.has_messages:
            return weights
        if is_trained_on_conversations(options.starting_model):
            self._knows_the_template = True
            return weights
        encoder = ChatEncoder(tokenizer)
        weights, ids = with_trainable_tokens(weights, [id for id in encoder.own_ids if id < shape.vocab_size], mesh)
        self._knows_the_template = not ids and not self._config.tokenizer.chat_template_path
        if ids and not self._done:
            log.info("%s", f"The model has not learnt {encoder.decode(ids)}, so those start from the others' mean.")
        return weights

    def _prepared_rehearsal(self, weights: Weights) -> Rehearsal | None:
        """A resumed run finds the answers that it began with."""
        wanted, tokenizer = self._config.training.rehearse_chat, self._pipelines.tokenizer
        if not wanted or not tokenizer or not self._config.data.use_sft or not self._manifest.train.has_messages:
            return None
        if stored := Rehearsal.load_if_present(self._folder.rehearsal):
            return stored
        if wanted == "auto" and not self._knows_the_template:
            return None
        log.info("The model first answers general prompts, to rehearse them. rehearse_chat=false turns that off.")
        predictor = Predictor(self._steps.shape, self._steps.runtime, weights, tokenizer.vocab_size, Host())
        made = Rehearsal.answered_by(predictor, ChatEncoder(tokenizer))
        if self._host.is_first:
            made.save(self._folder.rehearsal)
        return made

    def _starting_state(self) -> TrainState:
        parent = open_run(self._config.model.load_parameters_path) if self._keeps_optimizer else None
        if not parent or parent.record.settings["opt_type"] != self._config.training.opt_type:
            return self._steps.initial_state(self._starting_weights())
        wanted = {item: self._steps.abstract_state()[item] for item in ("weights", "optimizer")}
        state = restore(parent.checkpoint, wanted)
        return state | self._steps.loss.extra_state(state["weights"])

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
        plan, mesh, placer = self._plan, self._steps.runtime.mesh, self._placer
        log.info(
            f"Training {weight_count(self._steps.shape):,} weights on {mesh.size} x {jax.devices()[0].device_kind}, "
            f"{counted(jax.process_count(), 'host')}: batches of {plan.global_batch_size} x "
            f"{self._pipelines.training_length}, {counted(plan.data_lanes, 'lane')}."
        )
        if placer.padded_batch_size > plan.global_batch_size:
            log.warning(f"The devices do not divide the batch, so it is padded to {placer.padded_batch_size} rows.")
        end = plan.learning_rate_schedule_steps
        if (self._config.training.steps or 0) > end and not self._keeps_optimizer:
            log.warning(f"The learning rate schedule ends at step {end}; its last rate holds after that.")
        if self._config.pipeline.dataset_type == "tfds":
            log.warning(TFDS_ADVICE)

    def _report(self, done: int | None = None, tally: Tally | None = None) -> None:
        if tally:
            tally.require_tolerable(self._manifest.max_bad_fraction, self._data_bytes)
        self._done = done or self._done
        self._host.on_progress(self._done, self._config.training.steps or self._plan.learning_rate_schedule_steps)

    def _loop(self, batches: Any, rollbacks: Rollbacks, compiled: "Future[Any]") -> Loop:
        options, plan, steps = self._config.training, self._plan, self._steps
        length, sources = self._pipelines.training_length, len(self._manifest.train.sources)
        checkpoints = Checkpoints(self._folder, options.max_num_checkpoints_to_keep, plan.data_lanes, sources)
        checkpoint, progress = self._where_to_start(checkpoints.latest)
        if progress.position:
            batches.set_state(progress.position)
        batches.start_prefetch()
        state = restore(checkpoint, steps.abstract_state()) if checkpoint else self._starting_state()
        self._rehearsal = rehearsal = self._prepared_rehearsal(state["weights"])
        rows = {"size": plan.global_batch_size, "length": length, "fill_to": plan.fill_to}
        flops = training_flops(steps.shape, length) * length * plan.global_batch_size * steps.loss.flops_factor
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
            rehearsal=functools.partial(rehearsal.batch, **rows) if rehearsal else None,
        )

    def _score_gate(self, state: TrainState) -> Scores | None:
        # All of the gate set, whatever the run's own evaluation leaves out: scores of different runs are compared.
        return self._evaluator(state, EvalSet(self._gates[0])) if self._gates else {}

    def _score_gates(self, state: TrainState) -> list[Scores] | None:
        """Each set's figures. It leaves each document's score in the job's folder."""
        if self._scored_on_gates and self._scored_on_gates[0] is state:
            return self._scored_on_gates[1]
        figures, self._scored_on_gates = [], None
        for number, gate in enumerate(self._gates):
            documents = document_scores.DocumentScores(gate)
            if (scores := self._evaluator(state, EvalSet(gate), documents)) is None:
                return None
            path = self._job.document_scores(number, jax.process_index())
            document_scores.save(document_scores.merged(documents.parts), path)
            figures.append(scores)
        self._scored_on_gates = state, figures
        return figures

    def _bits_on_gates(self, state: TrainState) -> list[float] | None:
        figures = self._score_gates(state)
        return None if figures is None else [each["bits_per_byte"] for each in figures]

    def _train(self, loop: Loop) -> StopReason:
        if self._config.model.starting_model and loop.progress.steps == loop.progress.first_step:
            if (scores := loop.evaluate()) is None or (gate := self._score_gate(loop.state)) is None:
                return "stop_request"
            loop.progress = loop.progress.replace(starting_scores=scores | {GATE: gate})
        reason = loop.run()
        if reason in ("steps", "end_of_data"):
            self._judge(loop)
            may_change = self._gate_bars and loop.checkpoints.latest != loop.progress.steps  # unlike a saved model
            if may_change and not average_if_better(loop, self._starting_weights, self._gate_bars, self._bits_on_gates):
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
        require_sound_model(loop, self._folder, batches, self._starting_weights, has_gate=bool(self._gates))

    def _sample(self, state: TrainState) -> str | None:
        prompt, tokenizer = self._config.training.sample_prompt, self._pipelines.tokenizer
        if not prompt or not tokenizer:
            return None
        sampler = Sampler(self._steps.shape, self._steps.runtime, tokenizer, self._config.pipeline.add_bos)
        if self._config.data.use_sft and self._manifest.train.has_messages:
            question = [{"role": "user", "content": prompt}]
            return f"{prompt}\n\n{sampler.answer(state['weights'], question, _SAMPLE_TOKENS, _SAMPLE_TEMPERATURE).text}"
        return prompt + sampler.continue_text(state["weights"], prompt, _SAMPLE_TOKENS, _SAMPLE_TEMPERATURE).text

    def _result(self, loop: Loop, reason: StopReason) -> JobResult | None:
        scored = reason != "stop_request" and loop.evaluate() is not None
        gates, progress = self._score_gates(loop.state) if scored else None, loop.progress
        self._host.on_activity("saving")
        loop.checkpoints.wait()
        if gates is None or reason not in ("steps", "end_of_data"):
            log.info(f"Stopped on request after {counted(progress.steps, 'step')}.")
            return None
        loop.checkpoints.prune(sound_until=progress.steps)
        self._host.on_activity("evaluating")
        last, gate = loop.metrics.last if loop.metrics else {}, gates[0] if gates else {}
        rows = (progress.steps - progress.first_step) * self._plan.global_batch_size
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
            rehearsed_answers=len(self._rehearsal.answers) if self._rehearsal else 0,
            gate_bits_per_byte=gate.get("bits_per_byte"),
            gate_tokens_per_byte=gate["total_weights"] / gate["text_bytes"] if gate.get("text_bytes") else None,
        )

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
                        if (reason := self._train(loop)) != "lasting_spike":
                            return self._result(loop, reason)
                        self._host.on_activity("setup")
                        rollbacks = roll_back(loop, self._folder)
                log.warning(rollbacks.made[-1].describe())
                del loop  # its weights make room for the checkpoint's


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
