"""Whether a job may go on from what its folder holds, or has nothing left to do.

Only `prepare_folder` writes, once an attempt has claimed the folder.
"""

import logging
import math

from configs.groups import TrainingOptions
from configs.run_config import RunConfig, setting_names
from headrace import storage
from headrace.curation.options import CurationOptions
from headrace.datasets.manifest import RULES, Manifest
from headrace.errors import DataError, SettingsError
from headrace.registry import records_in
from headrace.run_folder import RunFolder, damage_in
from headrace.schema import Role
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.tokenizer import chat_of
from tasks.starting.defaults import defaults_for
from tasks.starting.starting_point import PreparedData
from tpu_jobs.huggingface.base_model import is_base_of
from tpu_jobs.huggingface.origin import keep_origin
from tpu_jobs.huggingface.sources import is_trained_on_conversations, open_run
from tpu_jobs.objectives import objective_for
from tpu_jobs.progress import Plan, Progress, Rollbacks
from tpu_jobs.protocol.history import Outcome, last_job
from tpu_jobs.protocol.spec import JobResult, JobSpec
from tpu_jobs.run_record import (
    START_ANEW,
    Correction,
    RunRecord,
    data_changes,
    documents_differ,
    may_be_read_otherwise,
    require_same_data,
)

log = logging.getLogger(__name__)


def _has_another_template(folder: RunFolder, spec: JobSpec, data: PreparedData) -> bool:
    if not data.tokenizer or not data.checked.train.is_tuning_data or not storage.stat(folder.tokenizer_report):
        return False
    before, now = (chat_of(load_tokenizer(path)) for path in (folder.tokenizer, data.tokenizer.path))
    return bool(before.template) and (before.template, before.tool_template) != (now.template, now.tool_template)


def _require_continuable(folder: RunFolder, spec: JobSpec, data: PreparedData, plan: Plan, roles: Role) -> None:
    action = f"{'resume' if folder.path == spec.config.run_folder.path else 'branch from'} {folder.path}"
    earlier, now = RunRecord.load(folder.record), RunRecord.of(spec)
    of_data = earlier.differences(now, Role.DATA)
    causes = [of_data[name] for name in CurationOptions.model_fields if name in of_data]
    require_same_data(Manifest.load(folder.manifest).train, data.checked.train, action, causes)
    changes = earlier.differences(now, roles, plan)
    if "load_parameters_path" in changes and is_base_of(folder, spec.config.model.load_parameters_path):
        del changes["load_parameters_path"]
    rows = objective_for(spec.config).rows
    if rows.one_row_a_record:  # then truncation cures a record that is too long, and changes no other
        changes.pop("use_truncation", None)
    if _has_another_template(folder, spec, data):
        changes["chat_template"] = "the chat template is another one"
    if changes:
        raise SettingsError(f"Cannot {action}: {'; '.join(changes.values())}. {START_ANEW}")


def plan_of_branch(spec: JobSpec, data: PreparedData) -> Plan | None:
    """The parent's batches, on a schedule of its own. None if the run is no branch."""
    if not spec.config.model.load_full_state_path:
        return None
    options, parent = spec.config.training, open_run(spec.config.model.load_full_state_path)
    if parent.folder.path == spec.config.run_folder.path:
        raise SettingsError(f"A branch of {parent.folder.path} needs a run_name of its own.")
    if options.steps and options.steps <= parent.step:
        raise SettingsError(f"steps counts from the parent's start, so it must be above {parent.step} for this branch.")
    plan = Plan.load(parent.folder.plan)
    schedule = options.learning_rate_schedule_steps or options.steps or plan.learning_rate_schedule_steps
    plan = plan.replace(learning_rate_schedule_steps=schedule)
    _require_continuable(parent.folder, spec, data, plan, Role.ORDER | Role.OPTIMIZER)
    return plan


def plan_to_keep(spec: JobSpec, data: PreparedData) -> Plan | None:
    """The earlier start's plan. With a checkpoint, any change that it cannot follow is refused;
    without one, a change simply starts the run anew."""
    folder = spec.config.run_folder
    earlier, plan = RunRecord.load_if_present(folder.record), Plan.load_if_present(folder.plan)
    if not earlier or not plan:
        return None
    if folder.checkpoint_steps():
        _require_continuable(folder, spec, data, plan, Role.FIXED)
        return plan
    before, now = Manifest.load(folder.manifest).train, data.checked.train
    same_data = before.content_fingerprint == now.content_fingerprint
    if not same_data and may_be_read_otherwise(before):
        same_data = not any(data_changes(before, now))
    return plan if same_data and not earlier.differences(RunRecord.of(spec), Role.FIXED | Role.OPTIMIZATION) else None


def _asks_for_more(options: TrainingOptions, before: TrainingOptions, result: JobResult) -> bool:
    more_data = result.stopped_by == "steps" or (options.epochs or math.inf) > (before.epochs or math.inf)
    return more_data and (options.steps or math.inf) > result.steps


def _require_not_past_the_end(spec: JobSpec, data: PreparedData, done: int) -> None:
    folder, options, records = spec.config.run_folder, spec.config.training, data.checked.train.records
    if options.steps and options.steps < done:
        problem = f"{done} steps, more than steps={options.steps}"
    elif (
        options.epochs
        and records
        and Progress.of_checkpoint(folder, done).tally["documents"] > options.epochs * records
    ):
        problem = f"more epochs than num_epoch={options.epochs}"
    else:
        return
    raise SettingsError(f"{folder.path} has already trained {problem}. Choose another run_name.")


def _require_same_training(spec: JobSpec, before: TrainingOptions) -> None:
    folder = spec.config.run_folder
    changes = RunRecord.load(folder.record).differences(RunRecord.of(spec), Role.OPTIMIZATION)
    if spec.config.training.epochs == before.epochs:  # one epoch can be asked for in two ways
        changes.pop("num_epoch", None)
    if changes:
        raise SettingsError(
            f"{folder.path} is finished, so nothing would be trained with this change: {'; '.join(changes.values())}. "
            "Choose another run_name, or ask for more steps or epochs to go on."
        )


def _require_promoted_model_intact(folder: RunFolder) -> None:
    """Otherwise the run would go back behind it, and save another model under its name."""
    base, _, name = folder.path.rpartition("/")
    promoted = {id for records in records_in(base).values() for id in records.promotions}
    steps = folder.pinned_steps() | {int(id.rpartition("/")[2]) for id in promoted if id.startswith(f"{name}/")}
    if not steps:
        return
    checkpoint = folder.checkpoint(max(steps))
    is_there = max(steps) in folder.checkpoint_steps()
    if problem := damage_in(checkpoint) if is_there else f"The checkpoint {checkpoint} is gone or damaged.":
        raise SettingsError(
            f"{problem} It was promoted, so it is never written over. Restore it, or choose another run_name."
        )


def finished_result(spec: JobSpec, data: PreparedData) -> JobResult | None:
    """The earlier job's result, if there is nothing to train. Raises if the folder cannot take this job."""
    folder, options = spec.config.run_folder, spec.config.training
    _require_promoted_model_intact(folder)
    if not plan_to_keep(spec, data):
        plan_of_branch(spec, data)  # for its refusals
        return None
    job = last_job(folder)
    outcome = Outcome.load_if_present(job.outcome) if job else None
    result = outcome.record.result if outcome else None
    done = folder.steps_saved()
    if not done:
        return None if options.enable_checkpointing else result
    is_damaged = bool(damage_in(folder.checkpoint(done)))
    if job and result and (result.steps == done or not options.enable_checkpointing):
        before = JobSpec.load(job.spec).config.training
        if not _asks_for_more(options, before, result) and (options.steps or math.inf) >= done:
            _require_same_training(spec, before)
            return None if is_damaged else result
    if not is_damaged:
        _require_not_past_the_end(spec, data, done)
    return None


def _last_usable_checkpoint(folder: RunFolder) -> int:
    """Sets damaged ones aside, and finishes a rollback that was recorded and then cut off."""
    folder.remove_unfinished_checkpoints()
    rollbacks = Rollbacks.of_run(folder).made
    for step in reversed(folder.checkpoint_steps()):
        if damage := damage_in(folder.checkpoint(step)):
            log.warning("%s", f"{damage} The run falls back to the one before, or to its start if there is none.")
            folder.set_aside(step, damage)
        elif any(each.back_to < step for each in rollbacks[Progress.of_checkpoint(folder, step).rollbacks :]):
            folder.remove_checkpoints([step])
        else:
            return step
    return 0


def _forget_rollbacks_from(folder: RunFolder, step: int) -> None:
    """With other settings, the batches that are still to come get another chance."""
    if made := Rollbacks.of_run(folder).made:
        begun = (each.replace(last_step=min(each.last_step, step - 1)) for each in made if each.first_step < step)
        Rollbacks(made=tuple(begun)).save(folder.rollbacks)


def _correction(config: RunConfig, folder: RunFolder, step: int, data: PreparedData) -> Correction | None:
    """For a job that goes on from this checkpoint, if an earlier release saved it."""
    position = Progress.of_checkpoint(folder, step).position
    if not position or position.get("rules", 1) == RULES:
        return None
    before = Manifest.load(folder.manifest).train
    # A saved place counts windows over all epochs, and Parquet has more of them if more columns are read.
    if before.data_bytes != data.checked.train.data_bytes and (config.training.epochs or 0) > 1:
        raise DataError(
            f"The release that began {folder.path} read other columns of its files, so its place does not tell how "
            "many epochs are left. Give steps in place of num_epoch, or start a new run with load_parameters_path."
        )
    differ = documents_differ(before, data.checked.train)
    if differ:
        log.warning(
            f"The release that began this run read its records wrongly. From step {step} they are read rightly, so "
            "some of the present epoch may be repeated or passed over."
        )
    return Correction(from_step=step, earlier_rules=before.rules, documents_differ=differ)


def _record(spec: JobSpec, data: PreparedData, done: int) -> RunRecord:
    config, folder = spec.config, spec.config.run_folder
    earlier, start = RunRecord.load_if_present(folder.record), config.model.starting_model
    if earlier and done:  # its start may be gone by now
        defaults, for_chat = earlier.defaults, earlier.trained_on_conversations
        correction = earlier.correction or _correction(config, folder, done, data)
    else:
        defaults = defaults_for(config, data)
        for_chat = data.checked.train.has_messages or bool(start and is_trained_on_conversations(start))
        parent = open_run(start) if config.model.load_full_state_path else None
        correction = _correction(config, parent.folder, parent.step, data) if parent else None
    now = RunRecord.of(spec).replace(defaults=defaults, trained_on_conversations=for_chat, correction=correction)
    if not earlier:
        return now
    remedies = {*setting_names(Role.OPTIMIZATION | Role.RECOVERY)} - {*setting_names(Role.DURATION)}
    if any(earlier.settings[key] != now.settings[key] for key in remedies):
        _forget_rollbacks_from(folder, done)
    return earlier.resumed_as(now, done) if done else now


def prepare_folder(spec: JobSpec, data: PreparedData) -> None:
    folder = spec.config.run_folder
    plan = plan_to_keep(spec, data)
    if not plan:
        plan = plan_of_branch(spec, data)
        results = folder.rollbacks, folder.metrics, folder.evaluations, folder.tracking
        for of_another_start in (folder.plan, folder.base, folder.rehearsal, *results):
            storage.remove(of_another_start)
    for stale in (folder.summary, folder.report):  # they must not say "completed" while a job changes the run
        storage.remove(stale)
    done = _last_usable_checkpoint(folder)
    record = _record(spec, data, done)
    keep_origin(folder, spec.config.model.starting_model, spec.config.tokenizer.tokenizer_path, is_resumed=done > 0)
    if data.tokenizer:
        path = load_tokenizer(data.tokenizer.path).save(folder.tokenizer)
        for file in storage.list_folder(folder.tokenizer).files:  # of an earlier start with another kind
            if file.name.startswith("tokenizer.") and file.path != path:
                storage.remove(file.path)
        data.tokenizer.replace(path=path).save(folder.tokenizer_report)
    data.checked.save(folder.manifest)
    if data.to_read is not data.checked:
        data.to_read.save(folder.token_manifest)
    storage.write(folder.settings, spec.config.to_yaml().encode())
    record.save(folder.record)
    if plan:
        plan.save(folder.plan)
