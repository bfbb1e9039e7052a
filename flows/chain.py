"""The order of the stages, written once: for the flows, and for the commands that run without Prefect.

Retraining has its own, in `retraining.py`.
"""

import logging
from collections.abc import Mapping

from configs.run_config import RunConfig
from headrace.curation.curate import require_curatable
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import SettingsError
from headrace.tokenizers.loading import load_tokenizer
from tasks.evaluation.settings import for_scoring
from tasks.reports.summary import SummaryFields, of_result
from tasks.retraining.ledger import write_ledger_of_run
from tasks.retraining.task_examples import without_task_examples
from tasks.runners.stage import current_runner, named
from tasks.stages.compile import compile_step
from tasks.stages.conversations import check_conversations, has_conversations
from tasks.stages.curate import curate_documents
from tasks.stages.discover import discover_dataset, discover_sets
from tasks.stages.evaluate import evaluate_model, require_known_tasks
from tasks.stages.preflight import check_cloud, check_this_machine
from tasks.stages.tokenizer import needs_tokenizer, prepare_tokenizer, write_token_shards
from tasks.stages.train import train_model
from tasks.stages.validate import validate_shards
from tasks.starting.defaults import with_defaults
from tasks.starting.starting_point import PreparedData, require_base_for_adapters, with_champions
from tasks.starting.withholding import without_evaluation_documents
from tasks.tracking.services import require_trackers
from tpu_jobs.accelerators import Slice, slice_of
from tpu_jobs.huggingface.sources import open_run
from tpu_jobs.launchers import launcher_for
from tpu_jobs.lm_eval.task_files import require_template_for_tasks
from tpu_jobs.local_devices import attached_gpus
from tpu_jobs.protocol.spec import JobResult
from tpu_jobs.step_plan import ChosenPlan

log = logging.getLogger(__name__)


def train(config: RunConfig) -> SummaryFields:
    config = with_defaults(with_champions(named(config, config.output.run_name)))
    require_trackers(config)
    check_tasks(config)
    check_launcher(config)
    chosen_plan = plan_step(config)
    checked = checked_manifest(config)
    data = prepare_tokens(config, curated(config, checked))._replace(chosen_plan=chosen_plan)
    result = train_model(config, data)
    write_ledger_of_run(config, checked, data.checked)
    return with_further_scores(config, checked, result)


def check(config: RunConfig) -> SummaryFields:
    config = named(config, config.output.run_name, "check-")
    validate_shards(config, discover_dataset(config))
    return ended_by("validate")


def ended_by(stage: str) -> SummaryFields:
    """For a run that trains nothing."""
    return {"reason": f"{stage.capitalize()}: {current_runner().records[stage].description.headline}."}


def checked_manifest(config: RunConfig) -> Manifest:
    manifest = discover_dataset(config)
    require_curatable(manifest, config.curation)
    return without_evaluation_documents(config, validate_shards(config, manifest))


def sets_to_score(config: RunConfig) -> Manifest:
    """What comes before the evaluate stage, when it runs alone."""
    require_known_tasks(config)
    check_launcher(config, trains=False)
    return validate_shards(config, discover_sets(config)).manifest


def with_further_scores(config: RunConfig, checked: Manifest, result: JobResult) -> SummaryFields:
    """Records the job's scores on the tasks, and scores what a finished run was given only now."""
    folder, fields = config.run_folder, of_result(result)
    scored = {name: split.content_fingerprint for name, split in Manifest.load(folder.manifest).eval_sets.items()}
    new = {name: split for name, split in checked.eval_sets.items() if split.content_fingerprint != scored.get(name)}
    if not new and not config.training.eval_tasks:
        return fields
    scoring = for_scoring(config, open_run(folder.path).checkpoint)
    added = evaluate_model(scoring, checked.with_only(new), known=result.task_results)
    evaluations = added.recorded["evaluations"] | fields["evaluations"]
    return fields | {"evaluations": evaluations, "tasks": added.recorded["tasks"], "task_score": added.task_score}


def check_tasks(config: RunConfig) -> None:
    if config.training.eval_tasks and not config.training.enable_checkpointing:
        raise SettingsError("eval_tasks needs enable_checkpointing=true: the tasks are run on the last checkpoint.")
    require_known_tasks(config)


def curated(config: RunConfig, checked: Manifest, gates: Mapping[str, Split] = {}) -> Manifest:
    kept = curate_documents(config, checked, gates).manifest if config.curation.is_wanted else checked
    return without_task_examples(config, kept)


def prepare_tokens(config: RunConfig, checked: Manifest) -> PreparedData:
    tokenizer = prepare_tokenizer(config, checked) if needs_tokenizer(config, checked) else None
    if tokenizer and config.training.eval_tasks and config.training.apply_chat_template:
        require_template_for_tasks(load_tokenizer(tokenizer.path))
    if tokenizer and has_conversations(config, checked):
        check_conversations(config, checked, tokenizer)
    if tokenizer and config.pipeline.pretokenize:
        return write_token_shards(config, checked, tokenizer)
    return PreparedData(checked, checked, tokenizer)


def check_launcher(config: RunConfig, trains: bool = True) -> None:
    if launcher_for(config).remote:
        check_cloud(config, trains)
    else:
        check_this_machine(config)


def _devices_to_plan_for(config: RunConfig) -> Slice | None:
    named = slice_of(config) if config.compute.accelerator_type else None
    if launcher_for(config).rents_slice:
        return named
    attached = attached_gpus(config)
    if named and (not attached or attached.name != named.name):
        log.warning(
            f"launcher={config.compute.launcher} trains on this machine's own devices, and asks for no {named.name}."
        )
    return attached or named


def plan_step(config: RunConfig) -> ChosenPlan | None:
    """Refuses a step that does not fit its devices. Gives what `remat_policy=auto` has chosen, if it could choose."""
    require_base_for_adapters(config)
    target = _devices_to_plan_for(config)
    return compile_step(config, target)[1] if target else None
