"""One host's part of scoring a model."""

import dataclasses
import logging

import jax

from headrace import storage
from headrace.datasets.manifest import Manifest
from headrace.tokenizers.loading import load_tokenizer
from tpu_jobs import document_scores
from tpu_jobs.checkpoints import restore
from tpu_jobs.huggingface.sources import run_at
from tpu_jobs.huggingface.weight_loading import load_weights
from tpu_jobs.model.kernel_check import with_proven_kernel
from tpu_jobs.model.model import TrainState
from tpu_jobs.model.predictor import Predictor
from tpu_jobs.objectives import objective_for
from tpu_jobs.progress import global_batch_size
from tpu_jobs.protocol.host import Host
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import JobResult, JobSpec
from tpu_jobs.step_plan import StepPlan
from tpu_jobs.training.evaluation import Evaluator
from tpu_jobs.training.pipelines import Pipelines
from tpu_jobs.training.step import StepFunctions

log = logging.getLogger(__name__)


def _state(location: str, steps: StepFunctions) -> TrainState:
    """What the loss keeps beside the weights comes from the checkpoint if it is there, as DPO's reference does."""
    model, run = steps.model, run_at(location)
    weights = load_weights(location, model)
    items = {*storage.list_folder(run.checkpoint).folders} - {"weights", "optimizer"} if run else set()
    kept = {item: tree for item, tree in steps.abstract_state().items() if item in items}
    extra = restore(run.checkpoint, kept) if run and kept else steps.loss.extra_state(model.trained(weights))
    return {"weights": weights} | extra


def score(spec: JobSpec, job: JobFolder, host: Host) -> JobResult | None:
    """None if the job was asked to stop. Each host leaves its documents' scores in the job's folder."""
    config, manifest = spec.config, Manifest.load(spec.manifest_path)
    objective = objective_for(config, manifest)
    tokenizer = load_tokenizer(config.run_folder.tokenizer) if spec.tokenizer_fingerprint else None
    hosts, devices = (jax.process_index(), jax.process_count()), jax.devices()
    pipelines = Pipelines(config, objective.rows, manifest, tokenizer, spec.architecture.vocab_size, *hosts)
    steps = StepFunctions.from_config(config, objective, spec.architecture, StepPlan.as_set(config), devices)
    steps = dataclasses.replace(steps, model=with_proven_kernel(steps.model, spec.avoids_cudnn)[0])
    state, options = _state(config.model.load_parameters_path, steps), config.training
    rows = global_batch_size(options, len(devices)) // options.gradient_accumulation_steps
    # Its batch may fit only in the parts that the plan cuts it into.
    if config.model.chooses_its_plan(steps.model.platform == "gpu"):
        rows = min(rows, len(devices))
    evaluator = Evaluator(steps, pipelines, rows, host.stop_requested, host.on_progress)
    host.on_activity("evaluating")
    evaluations, tasks = {}, {}
    for number, (name, chosen) in enumerate(pipelines.eval_sets.items()):
        documents = document_scores.DocumentScores(chosen.split)
        if (scores := evaluator(state, chosen, documents)) is None:
            return None
        document_scores.save(document_scores.merged(documents.parts), job.document_scores(number, hosts[0]))
        log.info(f"evaluated {name}, total_weights: {scores['total_weights']}, loss: {scores['loss']:.3f}")
        evaluations[name] = scores
    if options.eval_tasks and tokenizer:
        from tpu_jobs.lm_eval.harness import run_tasks

        tasks = run_tasks(Predictor(steps.model, steps.computed_weights(state), tokenizer, host.on_progress), config)
    return JobResult(
        steps=0,
        stopped_by="end_of_data",
        train_loss=None,
        tally={},
        positions=0,
        sample=None,
        evaluations=evaluations,
        task_results=tasks,
    )
