"""Stage: run the training job, and resume it if its folder holds an earlier start."""

from typing import Any, NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.datasets.blocks import block_sources
from headrace.datasets.manifest import EVAL, Manifest, Split
from headrace.errors import SettingsError, counted
from headrace.pipeline.tally import Tally
from headrace.stores.run_folder import read_lines
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport
from tasks.planning import starting_point
from tasks.reports.charts import line_chart
from tasks.runners.stage import Description, Stage, Table
from tpu_jobs.objectives import objective_for
from tpu_jobs.records.history import outcomes
from tpu_jobs.records.plan import Plan
from tpu_jobs.records.run_record import RunRecord, require_same_data
from tpu_jobs.records.spec import JobResult, JobSpec
from tpu_jobs.watching.attempts import run_job
from tpu_jobs.watching.watcher import OnProgress

_EXCERPT_CHARS = 300


class PreparedData(NamedTuple):
    checked: Manifest
    to_read: Manifest  # the same, or its token shards
    tokenizer: TokenizerReport | None
    gate: Split | None = None
    left_out: Tally = Tally()  # while pretokenizing, so that the job never sees it


class Trained(NamedTuple):
    config: RunConfig
    result: JobResult
    jobs: int  # 0: an earlier job had already done the work
    excerpts: list[str]
    left_out: Tally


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
    folder, now = spec.config.run_folder, RunRecord.of(spec)
    earlier, plan = RunRecord.load_if_present(folder.record), Plan.load_if_present(folder.plan)
    if not earlier or not plan:
        return None
    if not folder.checkpoint_steps():
        return plan if earlier.work == now.work else None
    require_same_data(Manifest.load(folder.manifest).train, data.checked.train, folder.path)
    earlier.require_resumable(now, plan, objective_for(spec.config).rows, folder.path)
    return plan


def _ready_folder(spec: JobSpec, data: PreparedData) -> None:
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


def _excerpts(manifest: Manifest) -> list[str]:
    """The starts of a few training documents, from blocks far apart."""
    if manifest.train.columns.token_ids:
        return []
    sources = block_sources(manifest.train, skip_damage=True)
    parts = (part for source in sources for part in source.read(range(0, len(source), len(source) // 3 + 1)))
    texts = (part.columns[0][0][: 8 * _EXCERPT_CHARS].decode(errors="replace") for part in parts if part)
    return [text[:_EXCERPT_CHARS] + " …" * (len(text) > _EXCERPT_CHARS) for text in texts]


def train_model(config: RunConfig, data: PreparedData, on_progress: OnProgress, followed: set[str]) -> Trained:
    spec = job_spec(config, data)
    finished = run_job(spec, lambda: _ready_folder(spec, data), on_progress, followed)
    return Trained(config, *finished, _excerpts(data.checked), data.left_out)


def attempts_table(config: RunConfig) -> Table:
    rows = [
        (attempt, each.place, f"{each.seconds:,.0f}", f"{each.chip_hours:.3f}", each.record.kind, each.record.message)
        for attempt, each in outcomes(config.run_folder).items()
    ]
    return Table(("Attempt", "Where", "Seconds", "Chip-hours", "Ended", ""), rows)


def curves(config: RunConfig) -> list[str]:
    steps, evaluations = read_lines(config.run_folder.metrics), read_lines(config.run_folder.evaluations)
    evaluations = [line for line in evaluations if line.get("set", EVAL) == EVAL]

    def series(lines: list[dict[str, Any]], name: str) -> list[tuple[float, float]]:
        return [(line["step"], line[name]) for line in lines]

    losses = {"training": series(steps, "loss"), "evaluation": series(evaluations, "loss")}
    speed = {"": series(steps, "tokens_per_second")}
    return [line_chart("Loss", losses), line_chart("Tokens a second", speed, from_zero=True)] if steps else []


def _warnings(config: RunConfig, result: JobResult, tally: Tally) -> list[str]:
    warnings = []
    if config.training.steps and result.stopped_by == "end_of_data":
        warnings.append(
            f"The data ended after {counted(result.steps, 'step')}, before steps={config.training.steps}. "
            "Raise num_epoch, or leave it unset."
        )
    if tally.truncated_tokens:
        share = tally.truncated_tokens / (tally.tokens + tally.truncated_tokens)
        warnings.append(f"use_truncation=true cut off {tally.truncated_tokens:,} tokens, {share:.1%} of those read.")
    if skipped := tally.skipped_records + sum(scores["skipped_records"] for scores in result.evaluations.values()):
        warnings.append(f"Left out: {counted(skipped, 'damaged record')}.")
    return warnings


def describe(trained: Trained) -> Description:
    config, result, jobs, excerpts, left_out = trained
    tally, evaluation = Tally(**result.tally).plus(left_out), result.evaluation or {}
    counts = {
        "steps": result.steps,
        "tokens": tally.tokens,
        "documents": tally.documents,
        "dropped_tokens": tally.dropped_tokens,
        "skipped_records": tally.skipped_records,
        "withheld_documents": tally.withheld_documents,
        "fill": tally.tokens / result.positions,
        "jobs": jobs,
    }
    tokens = [
        ("Tokens trained on", tally.tokens),
        ("Tokens cut off by use_truncation", tally.truncated_tokens),
        ("Tokens alone in their document, with nothing to predict", tally.lone_tokens),
        ("Documents", tally.documents),
        ("Documents longer than a row", tally.cut_documents),
        ("Damaged records left out", tally.skipped_records),
        ("Documents of the gate set left out", tally.withheld_documents),
        ("Rows filled", f"{counts['fill']:.2%}"),
    ]
    headline = (
        f"{counted(result.steps, 'step')}, loss {result.train_loss:.3f}"
        if result.train_loss is not None
        else counted(result.steps, "step")
    )
    headline += f", evaluation loss {evaluation['loss']:.3f}" if evaluation else ""
    tables = [
        Table(("Where the tokens went", ""), tokens),
        Table(("A sample of the model",), [(result.sample,)] * bool(result.sample)),
        Table(("Samples of the training data",), [(text,) for text in excerpts]),
        attempts_table(config),
    ]
    return Description(
        headline,
        counts,
        not jobs,
        [table for table in tables if table.rows],
        _warnings(config, result, tally),
        curves(config),
    )


TRAIN = Stage("train", train_model, describe)
