"""Readies a run's folder for an attempt that has claimed it."""

import logging

from configs.run_config import setting_names
from headrace import storage
from headrace.roles import Role
from headrace.stores.checksums import damage_in
from headrace.stores.run_folder import RunFolder
from headrace.tokenizers.loading import load_tokenizer
from tasks.planning.job import PreparedData
from tasks.planning.learning_rate import default_learning_rate
from tasks.planning.resuming import plan_of_branch, plan_to_keep
from tpu_jobs.exchange.origin import keep_origin
from tpu_jobs.exchange.sources import is_trained_on_conversations
from tpu_jobs.records.health import Rollbacks
from tpu_jobs.records.progress import Progress
from tpu_jobs.records.run_record import RunRecord
from tpu_jobs.records.spec import JobSpec

log = logging.getLogger(__name__)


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


def _record(spec: JobSpec, data: PreparedData, done: int) -> RunRecord:
    config, folder = spec.config, spec.config.run_folder
    earlier, start = RunRecord.load_if_present(folder.record), config.model.starting_model
    if earlier and done:  # its start may be gone by now
        rate, for_chat = earlier.default_learning_rate, earlier.trained_on_conversations
    else:
        rate = default_learning_rate(config, is_night=bool(storage.stat(folder.retraining)))
        for_chat = data.checked.train.has_messages or bool(start and is_trained_on_conversations(start))
    now = RunRecord.of(spec).replace(default_learning_rate=rate, trained_on_conversations=for_chat)
    if not earlier:
        return now
    remedies = {*setting_names(Role.OPTIMIZATION), "skip_step_on_spikes"} - {"steps", "num_epoch"}
    if any(earlier.settings[key] != now.settings[key] for key in remedies):
        _forget_rollbacks_from(folder, done)
    return earlier.resumed_as(now, done) if done else now


def prepare_folder(spec: JobSpec, data: PreparedData) -> None:
    folder = spec.config.run_folder
    if not (plan := plan_to_keep(spec, data)):
        plan = plan_of_branch(spec, data)
        results = folder.rollbacks, folder.metrics, folder.evaluations, folder.tracking
        for of_another_start in (folder.plan, folder.rehearsal, *results):
            storage.remove(of_another_start)
    for stale in (folder.summary, folder.report):  # they must not say "completed" while a job changes the run
        storage.remove(stale)
    record = _record(spec, data, done := _last_usable_checkpoint(folder))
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
