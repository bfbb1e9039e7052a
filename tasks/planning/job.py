"""The job that a run's settings and data describe, and what its folder must hold before it starts."""

from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import SettingsError
from headrace.pipeline.tally import Tally
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport
from tasks.planning import starting_point
from tpu_jobs.objectives import objective_for
from tpu_jobs.records.history import last_job
from tpu_jobs.records.plan import Plan
from tpu_jobs.records.run_record import RunRecord, require_same_data
from tpu_jobs.records.spec import JobSpec


class PreparedData(NamedTuple):
    checked: Manifest
    to_read: Manifest  # the same, or its token shards
    tokenizer: TokenizerReport | None
    gate: Split | None = None
    left_out: Tally = Tally()  # while pretokenizing, so that the job never sees it


def job_spec(config: RunConfig, data: PreparedData) -> JobSpec:
    folder, tokenizer = config.run_folder, data.tokenizer
    return JobSpec(
        config=config,
        architecture=starting_point.architecture(config, tokenizer.vocab_size if tokenizer else None),
        manifest_path=folder.manifest if data.to_read is data.checked else folder.token_manifest,
        data_fingerprint=data.checked.content_fingerprint,
        tokenizer_fingerprint=tokenizer.fingerprint if tokenizer else None,
        gate=data.gate,
    )


def plan_to_keep(spec: JobSpec, data: PreparedData) -> Plan | None:
    """The earlier start's plan. With a checkpoint, any change that it cannot follow is refused;
    without one, a change simply starts the run anew."""
    folder = spec.config.run_folder
    earlier, plan = RunRecord.load_if_present(folder.record), Plan.load_if_present(folder.plan)
    if not earlier or not plan:
        return None
    if not folder.checkpoint_steps():
        job = last_job(folder)  # its work is hashed anew, as an earlier release may have counted other settings
        return plan if job and JobSpec.load(job.spec).work == spec.work else None
    require_same_data(Manifest.load(folder.manifest).train, data.checked.train, folder.path)
    earlier.require_resumable(RunRecord.of(spec), plan, objective_for(spec.config).rows, folder.path)
    return plan


def prepare_folder(spec: JobSpec, data: PreparedData) -> None:
    folder = spec.config.run_folder
    if not plan_to_keep(spec, data):
        storage.remove(folder.plan)
    done, steps = max(folder.checkpoint_steps(), default=0), spec.config.training.steps
    if steps and steps < done:
        raise SettingsError(
            f"{folder.path} has already trained {done} steps, more than steps={steps}. Choose another run_name."
        )
    folder.remove_unfinished_checkpoints()
    for stale in (folder.summary, folder.report):  # they must not say "completed" while a job changes the run
        storage.remove(stale)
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
    RunRecord.of(spec).save(folder.record)
