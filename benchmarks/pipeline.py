"""Batches of 48 x 2,048, against the bare tokenizer and MaxText."""

import pathlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import sentencepiece

import headrace
from benchmarks.data import Corpus
from benchmarks.measuring import MAXTEXT_PYTHON, Figure, Measures, last_json_line, measure, medians, timed
from headrace.cache import Cache
from headrace.parallel import usable_cores
from headrace.pipeline.pretokenize import pretokenize
from tests.support.bucket import Emulator
from tests.support.s3 import S3Server

ROWS, LENGTH = 48, 2048
_ROUNDS = 3
_LATENCY_SECONDS = 0.05


def builder_for(manifest: headrace.Manifest, tokenizer: str, workers: int | None = None, **hosts: int) -> Any:
    builder = headrace.PipelineBuilder(manifest, **hosts).with_tokenization(headrace.load_tokenizer(tokenizer))
    return builder.with_shuffling(order_version=2).with_shift().with_prefetch(2, workers=workers or usable_cores())


def bare_tokenizer(pattern: str, tokenizer: str) -> Measures:
    texts = [example["text"][0] for example in headrace.read_examples(pattern)]
    processor, measures = sentencepiece.SentencePieceProcessor(tokenizer), {}
    with timed(measures):
        parts = (
            processor.encode(texts[at : at + 1000], return_type="numpy", num_threads=1)
            for at in range(0, len(texts), 1000)
        )
        measures["tokens"] = sum(len(ids) + 1 for part in parts for ids in part)  # with EOS, as in a batch
    return measures


def one_epoch(pattern: str, tokenizer: str, workers: int | None = None, token_cache: str | None = None) -> Measures:
    """A whole epoch, so that nothing computed ahead goes uncounted."""
    manifest, measures = headrace.discover(headrace.DataOptions(grain_train_files=pattern)), {}
    if token_cache:
        checked = headrace.validate(manifest, cache_dir=token_cache).require_ok()
        report = headrace.train_tokenizer(
            checked, headrace.TokenizerOptions(tokenizer_path=tokenizer), cache_dir=token_cache
        )
        manifest = pretokenize(checked, report, Cache(token_cache)).manifest
    dataset = builder_for(manifest, tokenizer, workers).with_batching(ROWS, LENGTH).build()
    with timed(measures):
        weights = [int((batch["targets_segmentation"] > 0).sum()) for batch in dataset]
    return measures | {"tokens": sum(weights), "fill": sum(weights[:-10]) / (len(weights[:-10]) * ROWS * LENGTH)}


def _maxtext(corpus: Corpus, pattern: str, tokenizer: str, *settings: str) -> Measures:
    shared = [
        f"grain_train_files={pattern}",
        f"tokenizer_path={tokenizer}",
        f"base_output_directory={corpus.empty_folder('maxtext')}",
    ]
    shape = [f"per_device_batch_size={ROWS}", f"max_target_length={LENGTH}", "vocab_size=8192"]
    return last_json_line([MAXTEXT_PYTHON, "-m", "benchmarks.maxtext_runner", "pipeline", *shared, *shape, *settings])


def _from_slow_bucket(server: Any, prefix: str, pattern: str, tokenizer: str) -> Measures:
    try:
        server.upload(pathlib.Path(pattern).parent, f"{prefix}bucket/data")
        server.fault = lambda *request: time.sleep(_LATENCY_SECONDS)
        measures = measure(one_epoch, f"{prefix}bucket/data/c4-*", tokenizer, 1, environment=server.environment)
        return measures | {"requests": len(server.requests)}
    finally:
        server.stop()


def from_buckets(corpus: Corpus) -> Iterator[Figure]:
    """One worker on both sides, which leaves the other core to the server."""
    pattern, tokenizer = corpus.shards(8, 8), corpus.tokenizer("bpe")
    servers = {
        "gs://": lambda: Emulator(corpus.folder),
        "s3://": lambda: S3Server("minio", pathlib.Path(corpus.empty_folder("minio"))),
    }
    for prefix, server in servers.items():
        rounds = [
            (measure(one_epoch, pattern, tokenizer, 1), _from_slow_bucket(server(), prefix, pattern, tokenizer))
            for _ in range(3)
        ]
        local, remote = medians(rounds)
        assert local["tokens"] == remote["tokens"]
        name = f"From {prefix} with 50 ms a request, rate over the local rate"
        yield Figure(name, local["wall"] / remote["wall"], at_least=0.8, detail=f"{remote['requests']} requests")


def _rate(measures: Measures, clock: str = "cpu") -> float:
    return measures["tokens"] / measures[clock]


def run(corpus: Corpus) -> Iterator[Figure]:
    pattern, tokenizer = corpus.shards(8, 8), corpus.tokenizer("bpe")
    rounds = [
        (
            measure(bare_tokenizer, pattern, tokenizer, cores=1),
            *(measure(one_epoch, pattern, tokenizer, cores=cores) for cores in (1, 2)),
        )
        for _ in range(_ROUNDS)
    ]
    bare, one, two = medians(rounds)
    assert bare["tokens"] == one["tokens"] == two["tokens"]
    detail = f"{_rate(one) / 1e6:.2f} against {_rate(bare) / 1e6:.2f} M tokens a CPU-second"
    yield Figure(
        "Streaming, CPU time over bare SentencePiece BPE's", one["cpu"] / bare["cpu"], at_most=1.2, detail=detail
    )
    yield Figure("Streaming, 2 cores over 1", one["wall"] / two["wall"], at_least=1.7)
    yield Figure("Rows filled, percent", 100 * one["fill"], at_least=99)

    variants = [(f"grain_worker_count={count}",) for count in range(3)]
    variants.append(("grain_worker_count=0", "use_truncation=false", "grain_packing_type=concat_then_split"))
    peers = [_rate(_maxtext(corpus, pattern, tokenizer, *variant)) for variant in variants]
    detail = f"MaxText with 0, 1, 2 workers and lossless: {', '.join(f'{rate / 1e6:.2f}' for rate in peers)} M"
    yield Figure(
        "Streaming, tokens a CPU-second over MaxText's best", _rate(one) / max(peers), at_least=1.6, detail=detail
    )
    stored = statistics.median(
        _rate(measure(one_epoch, pattern, tokenizer, 1, str(corpus.folder / "tokens"), cores=1)) for _ in range(5)
    )
    yield Figure(
        "Pretokenized, tokens a CPU-second over MaxText's best",
        stored / max(peers),
        at_least=30,
        detail=f"{stored / 1e6:.1f} M",
    )
