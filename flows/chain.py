"""The order of the stages, written once: for the flows, and for the commands that run without Prefect."""

import logging

from configs.run_config import RunConfig
from flows.run import Ending, Run
from headrace.datasets.manifest import Manifest
from headrace.pipeline.tally import Tally
from headrace.stores.registry import Candidate
from headrace.validation.report import ValidationReport
from tasks.planning.earlier_work import look_up_work, require_retrainable
from tasks.runners.stage import StageRunner
from tasks.stages import tokenizer
from tasks.stages.compile import COMPILE
from tasks.stages.discover import DISCOVER
from tasks.stages.drift import DRIFT
from tasks.stages.preflight import PREFLIGHT
from tasks.stages.pretokenize import PRETOKENIZE
from tasks.stages.promote import PROMOTE
from tasks.stages.start import START
from tasks.stages.train import TRAIN, PreparedData
from tasks.stages.validate import VALIDATE
from tpu_jobs.launchers import launcher_for
from tpu_jobs.records.spec import JobResult

log = logging.getLogger(__name__)


def _validate(config: RunConfig, call: StageRunner, manifest: Manifest) -> ValidationReport:
    return call(VALIDATE, config, manifest, call.fan_out("validate", config))


def check_data(config: RunConfig, call: StageRunner) -> Manifest:
    return _validate(config, call, call(DISCOVER, config)).manifest


def prepare_tokens(config: RunConfig, call: StageRunner, checked: Manifest) -> PreparedData:
    report = call(tokenizer.TOKENIZER, config, checked).report if tokenizer.is_needed(config, checked) else None
    if not report or not config.pipeline.pretokenize:
        return PreparedData(checked, checked, report)
    stored = call(PRETOKENIZE, config, checked, report, call.fan_out("pretokenize", config))
    left_out = Tally(skipped_records=stored.skipped_records, withheld_documents=stored.withheld_documents)
    return PreparedData(checked, stored.manifest, report, left_out=left_out)


def _check_cloud(run: Run) -> None:
    if launcher_for(run.config).remote:
        run.call(PREFLIGHT, run.config)


def _check_fit(run: Run) -> None:
    compute = run.config.compute
    if compute.accelerator_type and not launcher_for(run.config).rents_slice:
        log.warning(f"launcher=local trains on this machine's own devices, and asks for no {compute.accelerator_type}.")
    if compute.accelerator_type:
        run.call(COMPILE, run.config)


def _trained(result: JobResult) -> Ending:
    evaluation = result.evaluation or {}
    scores = {"eval_loss": evaluation.get("loss"), "eval_bits_per_byte": evaluation.get("bits_per_byte")}
    return scores | result.model_dump(include={"steps", "stopped_by", "train_loss", "sample", "gate_bits_per_byte"})


def train(run: Run) -> Ending:
    config, call = run.config, run.call
    _check_cloud(run)
    _check_fit(run)
    data = prepare_tokens(config, call, check_data(config, call))
    return _trained(call(TRAIN, config, data, call.show_progress, run.followed).result)


def check(run: Run) -> Ending:
    run.rename(f"check-{run.call.fresh_name}")
    check_data(run.config, run.call)
    return {}


def _skipped(earlier: Candidate) -> Ending:
    return {"status": "skipped", "reason": f"The data and settings are those of {earlier.run_name}."}


def retrain(run: Run) -> Ending:
    call = run.call
    run.rename(own_name := f"{run.config.output.model_name}-{call.fresh_name}")
    require_retrainable(run.config)
    manifest = call(DISCOVER, run.config)
    if (by_stamps := look_up_work(run.config, manifest.fingerprint)).finished:
        return _skipped(by_stamps.finished)
    run.rename(by_stamps.run_name)
    _check_cloud(run)
    checked = _validate(run.config, call, manifest)
    # Files that were only copied or touched have new stamps.
    if (by_content := look_up_work(run.config, checked.manifest.content_fingerprint)).finished:
        run.rename(own_name)
        return _skipped(by_content.finished)
    start = call(START, run.config, checked.manifest)
    run.config = start.config
    _check_fit(run)
    data = prepare_tokens(run.config, call, start.manifest)._replace(gate=start.gate_split)
    drift = call(DRIFT, run.config, checked, data.tokenizer)
    result = call(TRAIN, run.config, data, call.show_progress, run.followed).result
    candidate = call(PROMOTE, start, result, drift, (by_stamps.key, by_content.key)).candidate
    return _trained(result) | {"promotion": candidate.decision, "reason": candidate.reason}
