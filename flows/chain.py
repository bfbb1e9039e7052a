"""The order of the stages, written once: for the flows, and for the commands that run without Prefect."""

import logging

from configs.run_config import RunConfig
from headrace import storage
from headrace.curation.curate import require_curatable
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import SettingsError
from headrace.validation.report import ValidationReport
from tasks.evaluation.settings import for_scoring
from tasks.planning.earlier_work import look_up_by_stamps, look_up_work, require_retrainable
from tasks.planning.job import PreparedData
from tasks.planning.starting_point import data_rules
from tasks.reports.summary import SummaryFields, of_result, of_skipped
from tasks.runners.stage import named
from tasks.stages.compile import compile_step
from tasks.stages.curate import curate_documents
from tasks.stages.discover import discover_dataset, discover_sets
from tasks.stages.drift import measure_drift
from tasks.stages.evaluate import evaluate_model, require_known_tasks
from tasks.stages.preflight import check_cloud
from tasks.stages.pretokenize import write_token_shards
from tasks.stages.promote import submit_candidate
from tasks.stages.start import choose_start
from tasks.stages.tokenizer import needs_tokenizer, prepare_tokenizer
from tasks.stages.train import train_model
from tasks.stages.validate import validate_shards
from tpu_jobs.exchange.sources import open_run
from tpu_jobs.launchers import launcher_for

log = logging.getLogger(__name__)


def train(config: RunConfig) -> SummaryFields:
    config = named(config, config.output.run_name)
    _check_tasks(config)
    _check_launcher(config)
    _check_memory(config)
    checked = _checked(config, discover_dataset(config))
    data = prepare_tokens(config, _curated(config, checked.manifest))
    return _with_further_scores(config, checked.manifest, of_result(train_model(config, data)))


def check(config: RunConfig) -> SummaryFields:
    config = named(config, prefix="check-")
    validate_shards(config, discover_dataset(config))
    return {}


def checked_manifest(config: RunConfig) -> Manifest:
    return _checked(config, discover_dataset(config)).manifest


def retrain(config: RunConfig) -> SummaryFields:
    require_retrainable(config)
    manifest = discover_dataset(config)
    if (by_stamps := look_up_by_stamps(config, manifest)).finished:
        return of_skipped(by_stamps.finished)
    config = config.replace(run_name=by_stamps.run_name)
    _check_tasks(config)
    _check_launcher(config)
    checked = _checked(config, manifest.with_rules(data_rules(config)))
    curated = _curated(config, checked.manifest, _gate_to_avoid(config))
    # Files that were only copied or touched have new stamps, and a new one may hold nothing that is kept.
    if (by_content := look_up_work(config, curated.content_fingerprint)).finished:
        return of_skipped(by_content.finished)
    start = choose_start(named(config, by_stamps.run_name), curated)
    _check_memory(start.config)
    data = prepare_tokens(start.config, start.manifest)._replace(gate=start.gate_split)
    profile = measure_drift(start.config, checked, data)
    result = train_model(start.config, data)
    fields = _with_further_scores(start.config, checked.manifest, of_result(result))
    candidate = submit_candidate(start, result, profile, by_stamps.key, by_content.key)
    return fields | {"promotion": candidate.decision, "reason": candidate.reason}


def sets_to_score(config: RunConfig) -> Manifest:
    """What comes before the evaluate stage, when it runs alone."""
    require_known_tasks(config)
    if launcher_for(config).remote:
        check_cloud(config, trains=False)
    return validate_shards(config, discover_sets(config)).manifest


def _with_further_scores(config: RunConfig, checked: Manifest, fields: SummaryFields) -> SummaryFields:
    """The job scores its own sets. Left are the tasks, and sets that a finished run was given only now."""
    folder = config.run_folder
    scored = {name: split.content_fingerprint for name, split in Manifest.load(folder.manifest).eval_sets.items()}
    new = {name: split for name, split in checked.eval_sets.items() if split.content_fingerprint != scored.get(name)}
    if not new and not config.training.eval_tasks:
        return fields
    added = evaluate_model(for_scoring(config, open_run(folder.path).checkpoint), checked.with_only(new)).recorded
    return fields | {"evaluations": added["evaluations"] | fields["evaluations"], "tasks": added["tasks"]}


def _check_tasks(config: RunConfig) -> None:
    if config.training.eval_tasks and not config.training.enable_checkpointing:
        raise SettingsError("eval_tasks needs enable_checkpointing=true: the tasks are run on the last checkpoint.")
    require_known_tasks(config)


def _checked(config: RunConfig, manifest: Manifest) -> ValidationReport:
    require_curatable(manifest, config.curation)
    return validate_shards(config, manifest)


def _curated(config: RunConfig, checked: Manifest, gate: Split | None = None) -> Manifest:
    return curate_documents(config, checked, gate).manifest if config.curation.is_wanted else checked


def _gate_to_avoid(config: RunConfig) -> Split | None:
    gate = config.registry.read().gate if config.curation.decontaminate else None
    return gate.split(config.registry.folder) if gate else None


def manifest_to_train_on(config: RunConfig) -> Manifest:
    is_retraining = config.output.run_name and storage.stat(config.run_folder.retraining)
    return _curated(config, checked_manifest(config), _gate_to_avoid(config) if is_retraining else None)


def prepare_tokens(config: RunConfig, checked: Manifest) -> PreparedData:
    tokenizer = prepare_tokenizer(config, checked) if needs_tokenizer(config, checked) else None
    if tokenizer and config.pipeline.pretokenize:
        return write_token_shards(config, checked, tokenizer)
    return PreparedData(checked, checked, tokenizer)


def _check_launcher(config: RunConfig) -> None:
    if launcher_for(config).remote:
        check_cloud(config)


def _check_memory(config: RunConfig) -> None:
    launcher, tpu = config.compute.launcher, config.compute.accelerator_type
    if tpu:
        if not launcher_for(config).rents_slice:
            log.warning(f"launcher={launcher} trains on this machine's own devices, and asks for no {tpu}.")
        compile_step(config)
