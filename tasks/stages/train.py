"""Stage: run the training job, and resume it if its folder holds an earlier start."""

from typing import Any

from configs.run_config import RunConfig
from headrace.errors import counted
from headrace.pipeline.tally import Tally
from headrace.pipeline.windows import repetition_warnings
from headrace.tokenizers.loading import load_tokenizer
from tasks.reports.description import Description, Table
from tasks.reports.quotations import excerpts, without_quotations
from tasks.reports.summary import eval_data_of, evaluations_of
from tasks.reports.training import attempts_table, curves, mixture_figures, rollbacks, sets_table
from tasks.runners.stage import current_runner, stage
from tasks.starting.defaults import announce_recipe, defaults_for, filled
from tasks.starting.resuming import finished_result, prepare_folder
from tasks.starting.starting_point import PreparedData, job_spec
from tpu_jobs.protocol.spec import JobResult
from tpu_jobs.run_record import RunRecord
from tpu_jobs.watching.attempts import Work, run_job

_FOR_CONVERSATIONS = {
    "Tokens cut off by use_truncation": "Tokens lost in conversations longer than a row",
    "Tokens alone in their document, with nothing to predict": "Tokens with no answer, or that prompts lack",
    "Rows filled": "Positions that are targets",
}


def _warnings(config: RunConfig, data: PreparedData, result: JobResult, tally: Tally) -> list[str]:
    warnings = [] if config.training.epochs else repetition_warnings(data.checked.train)
    is_night = data.keeps_optimizer  # for which `steps` is only a limit
    if config.training.steps and result.stopped_by == "end_of_data" and not is_night:
        ended = f"The data ended after {counted(result.steps, 'step')}, before steps={config.training.steps}."
        warnings.append(f"{ended} Raise num_epoch, or leave it unset.")
    if tally.truncated_tokens and data.checked.train.kind != "conversations":  # their own stage has told of those
        share = tally.truncated_tokens / (tally.tokens + tally.truncated_tokens)
        warnings.append(f"use_truncation=true cut off {tally.truncated_tokens:,} tokens, {share:.1%} of those read.")
    skipped = tally.skipped_records + sum(scores["skipped_records"] for scores in result.evaluations.values())
    if skipped:
        warnings.append(f"Left out: {counted(skipped, 'damaged record')}.")
    if result.skipped_steps:
        warnings.append(
            f"{counted(result.skipped_steps, 'step')} with {result.skipped_tokens:,} tokens changed nothing, for a "
            "spike or a rollback. Each has the reason as `skipped` in metrics.jsonl."
        )
    return warnings + rollbacks(config)


def _describe(config: RunConfig, data: PreparedData, result: JobResult, jobs: int) -> Description:
    tally = Tally(**result.tally).plus(data.left_out)
    trained_on = tally.tokens - result.skipped_tokens
    counts: dict[str, Any] = {
        "steps": result.steps,
        "tokens": trained_on,
        "documents": tally.documents,
        "dropped_tokens": tally.dropped_tokens,
        "skipped_records": tally.skipped_records,
        "withheld_documents": tally.withheld_documents,
        "skipped_steps": result.skipped_steps,
        "skipped_tokens": result.skipped_tokens,
        "averaged": result.averaged,
        "fill": tally.tokens / result.positions,
        "jobs": jobs,
        "rehearsed_answers": result.rehearsed_answers,
        "opt_type": config.training.opt_type,
        "learning_rate": config.training.peak_rate,
    }
    attention = RunRecord.load(config.run_folder.record).attention
    warnings = _warnings(config, data, result, tally)
    if attention:
        counts["attention"] = attention.kernel
        warnings += [attention.problem] if attention.problem else []
    tokens = [
        ("Tokens trained on", trained_on),
        ("Tokens of skipped steps", result.skipped_tokens),
        ("Tokens cut off by use_truncation", tally.truncated_tokens),
        ("Tokens alone in their document, with nothing to predict", tally.lone_tokens),
        ("Documents", tally.documents),
        ("Documents longer than a row", tally.cut_documents),
        ("Damaged records left out", tally.skipped_records),
        ("Documents left out for being in an evaluation or gate set", tally.withheld_documents),
        ("Rows filled", f"{counts['fill']:.2%}"),
    ]
    if data.checked.train.kind == "conversations":
        counts["long_conversations"] = tally.cut_documents
        tokens = [(_FOR_CONVERSATIONS.get(label, label), count) for label, count in tokens]
    sources = mixture_figures(config)
    if sources:
        counts["sources"] = sources
    by_source = [(each["source"], each["tokens"], each["loss"] and f"{each['loss']:.4f}") for each in sources]
    headline = counted(result.steps, "step")
    if result.train_loss is not None:
        headline += f", loss {result.train_loss:.3f}"
    if result.evaluation:
        headline += f", evaluation loss {result.evaluation['loss']:.3f}"
    if result.rehearsed_answers:
        headline += f", rehearsing {result.rehearsed_answers} of its own answers"
    if result.averaged:
        headline += ", averaged with the champion"
    tables = [
        sets_table(evaluations_of(result), eval_data_of(config.run_folder)),
        Table(("Source", "Tokens", "Loss at the end"), by_source),
        Table(("Where the tokens went", ""), tokens),
    ]
    if config.output.report_text:
        tables.append(Table(("A sample of the model",), [(result.sample,)] if result.sample else []))
        tables.append(Table(("Samples of the training data",), [(text,) for text in excerpts(data.checked.train)]))
    tables = [table for table in (*tables, attempts_table(config)) if table.rows]
    return Description(headline, counts, not jobs, tables, warnings, curves(config))


@stage("train")
def train_model(config: RunConfig, data: PreparedData) -> tuple[JobResult, Description]:
    runner, defaults = current_runner(), defaults_for(config, data)
    data = data._replace(defaults=defaults)
    runner.config = config = filled(config, defaults)
    if defaults.is_recipe:
        announce_recipe(config, data, defaults)
    spec = job_spec(config, data)
    work = Work(spec, lambda: finished_result(spec, data), lambda: prepare_folder(spec, data))

    def on_progress(done: int, planned: int) -> None:
        runner.tracking.start(config)
        runner.show_progress(done, planned, "steps")

    result, jobs = run_job(work, on_progress, runner.followed_jobs)
    runner.tracking.start(config)  # a finished run may have something left to send
    if result.sample and data.tokenizer and not config.output.report_text:
        prompt = config.training.sample_prompt
        tokenizer = load_tokenizer(data.tokenizer.path)
        result = result.replace(sample=without_quotations(result.sample, prompt, data.checked.train, tokenizer))
    return result, _describe(config, data, result, jobs)
