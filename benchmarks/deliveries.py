"""Corpora as they come: compressed JSON Lines, wide Parquet, and documents or runs that are very long."""

import contextlib
import io
import itertools
import json
import resource
from collections.abc import Iterator

import headrace
from benchmarks.data import Corpus
from benchmarks.measuring import Figure, Measures, measure, medians, peak_megabytes, timed
from benchmarks.pipeline import LENGTH, ROWS, builder_for
from headrace.limits import MAX_RECORD_BYTES

_ROUNDS = 3


def _checked(pattern: str, cache_dir: str) -> headrace.Manifest:
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=pattern))
    return headrace.validate(manifest, cache_dir=cache_dir).require_ok()


def _peak_of_any_process() -> float:
    return max(peak_megabytes(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)


def streaming(pattern: str, tokenizer: str, cache_dir: str, steps: int | None = None) -> Measures:
    """Only the reading is timed; the peak includes validation, and the copy that it makes."""
    dataset, measures = (
        builder_for(_checked(pattern, cache_dir), tokenizer).with_batching(ROWS, LENGTH).build_steps(),
        {},
    )
    with timed(measures):
        measures["tokens"] = sum(step.tally.tokens for step in itertools.islice(dataset, steps))
    return measures | {"peak_mb": _peak_of_any_process()}


def command(*words: str) -> Measures:
    from flows.cli import app
    from flows.cli.output import run_command

    with contextlib.redirect_stdout(out := io.TextIOWrapper(io.BytesIO(), write_through=True)):
        assert run_command(app, [*words, "--json"]) == 0
    return json.loads(out.buffer.getvalue()) | {"peak_mb": _peak_of_any_process()}


def resume_and_report(folder: str, steps: int) -> Measures:
    from configs.loader import load_config
    from tasks.reports.training import curves, mixture_figures
    from tpu_jobs.protocol.history import cost_of
    from tpu_jobs.training.metrics import MetricsWriter

    config = load_config(["tiny", f"base_output_directory={folder}", "run_name=long", "grain_train_files=a,1;b,1"])
    figures = dict.fromkeys(("loss", "seconds", "learning_rate", "grad_norm", "tokens_per_second", "time"), 1.2345678)
    line = figures | {"source_losses": [1.0, 2.0], "source_tokens": [5, 5], "batch_digest": "0" * 16, "skipped": None}
    with headrace.storage.writing(config.run_folder.metrics) as scratch, open(scratch, "w") as out:
        out.writelines(json.dumps(line | {"step": step}) + "\n" for step in range(steps))
    MetricsWriter(config.run_folder, steps, config.training, 1.0)
    assert curves(config) and mixture_figures(config) and cost_of(config.run_folder, steps)
    return {"peak_mb": peak_megabytes()}


def run(corpus: Corpus) -> Iterator[Figure]:
    tokenizer, cache = corpus.tokenizer("unigram"), corpus.empty_folder("cache")
    patterns = corpus.shards(8, 8), corpus.as_json_lines(corpus.shards(8, 8))
    rounds = [tuple(measure(streaming, each, tokenizer, cache, cores=1) for each in patterns) for _ in range(_ROUNDS)]
    frames, lines = medians(rounds)
    assert frames["tokens"] == lines["tokens"]
    yield Figure("Streaming from .jsonl.zst, CPU time over TFRecord's", lines["cpu"] / frames["cpu"], at_most=1.15)

    few, many = (
        measure(streaming, corpus.like_fineweb(count), tokenizer, corpus.empty_folder("cache"), 600)
        for count in (100, 1000)
    )
    name, detail = "Peak memory, 1,000 FineWeb-shaped shards over 100", f"{many['peak_mb']:.0f} MB"
    yield Figure(name, many["peak_mb"] / few["peak_mb"], at_most=1.1, detail=detail)

    settings = [f"tokenizer_path={tokenizer}", "steps=-1", "global_batch_size=64", "max_target_length=1024"]

    def batches(path: str) -> Measures:
        return measure(
            command,
            "batches",
            "tiny",
            f"grain_train_files={path}",
            f"cache_dir={corpus.empty_folder('cache')}",
            *settings,
        )

    for file_format, size in itertools.product(("tfrecord", "jsonl", "parquet"), (10**8, MAX_RECORD_BYTES - (1 << 20))):
        peak = batches(corpus.with_long_document(size, 1, file_format))["peak_mb"]
        name = f"Peak MB for an epoch with a document of {size / 1e6:.0f} MB, {file_format}"
        yield Figure(name, peak, at_most=1000 if size == 10**8 else None)
    skewed = batches(corpus.with_long_document(32 << 20, 96, "tfrecord"))
    detail = f"{skewed['steps']} steps for {skewed['tokens']:,} tokens"
    yield Figure(
        "Rows filled, percent, with a quarter of the text in one document",
        100 * skewed["fill"],
        at_least=95,
        detail=detail,
    )

    short, long = (measure(resume_and_report, corpus.empty_folder("runs"), steps) for steps in (10_000, 100_000))
    name, detail = "Peak memory to resume and report, 100,000 steps over 10,000", f"{long['peak_mb']:.0f} MB"
    yield Figure(name, long["peak_mb"] / short["peak_mb"], at_most=1.05, detail=detail)
