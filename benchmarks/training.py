"""The same model on the same data, in MaxText and here."""

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.data import Corpus
from benchmarks.measuring import MAXTEXT_PYTHON, ROOT, Figure, Measures
from headrace.stores.run_folder import read_lines

_STEPS, _WARM_STEPS = 100, 5
_SHARED = (
    f"steps={_STEPS} num_epoch=3 vocab_size=4096 base_emb_dim=128 base_num_decoder_layers=2 base_num_query_heads=4 "
    "base_num_kv_heads=4 "
    "head_dim=32 base_mlp_dim=512 dtype=float32 per_device_batch_size=8 max_target_length=256 learning_rate=3e-3 "
    "remat_policy=none use_truncation=true"  # MaxText's default, so that both see the same text
).split()
_STEP_LINE = re.compile(r"completed step: \d+, .*?total_weights: (\d+), loss: ([\d.]+)")


def _train(command: list[str], environment: dict[str, str] | None = None) -> Measures:
    """Both sides are timed from outside, by when their step lines arrive. Both start with empty caches."""
    started, steps, output = time.perf_counter(), [], []
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | (environment or {}), **streams) as process:
        for line in process.stdout:
            output.append(line)
            if match := _STEP_LINE.search(line):
                steps.append((time.perf_counter() - started, int(match[1]), float(match[2])))
    if len(steps) != _STEPS:
        raise RuntimeError("".join(output[-30:]))
    times, weights, losses = zip(*steps, strict=True)
    rate = sum(weights[_WARM_STEPS + 1 :]) / (times[-1] - times[_WARM_STEPS])
    return {
        "launch": times[0],
        "rate": rate,
        "losses": [statistics.fmean(losses[at - 10 : at]) for at in (30, 60, _STEPS)],
    }


def shared_settings(corpus: Corpus) -> list[str]:
    return [*_SHARED, f"grain_train_files={corpus.shards(8, 0.25)}", f"tokenizer_path={corpus.tokenizer('bpe', 4096)}"]


def run(corpus: Corpus) -> Iterator[Figure]:
    shared = shared_settings(corpus)

    def maxtext(environment: dict[str, str] | None = None) -> Measures:
        folder = corpus.empty_folder("maxtext")
        own = [
            f"base_output_directory={folder}",
            f"jax_cache_dir={folder}/xla",
            "grain_worker_count=0",
            "scan_layers=false",
        ]
        return _train([MAXTEXT_PYTHON, "-m", "benchmarks.maxtext_runner", "train", *shared, *own], environment)

    peer, folder = maxtext(), corpus.empty_folder("runs")
    ours = _train(
        [
            f"{os.path.dirname(sys.executable)}/headrace",
            "train",
            *shared,
            f"base_output_directory={folder}",
            "run_name=b",
            "sample_prompt=",
        ]
    )
    helped = maxtext({"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})
    yield Figure(
        "Tokens a second over MaxText's",
        ours["rate"] / peer["rate"],
        at_least=1.3,
        detail=f"{ours['rate']:.0f} against {peer['rate']:.0f}",
    )
    yield Figure(
        "  when MaxText gets our allocator setting too",
        ours["rate"] / helped["rate"],
        detail=f"against {helped['rate']:.0f}",
    )
    curves = " against ".join(", ".join(f"{loss:.2f}" for loss in side["losses"]) for side in (ours, peer))
    yield Figure(
        "Last loss over MaxText's (steps 30, 60 and 100 beside it)",
        ours["losses"][-1] / peer["losses"][-1],
        at_most=1.01,
        detail=curves,
    )
    launch = min(peer["launch"], helped["launch"])
    yield Figure(
        "Launch to first step over MaxText's",
        ours["launch"] / launch,
        at_most=0.5,
        detail=f"{ours['launch']:.1f} against {launch:.1f} s",
    )
    lines = read_lines(f"{folder}/b/metrics.jsonl")
    yield Figure(
        "Percent of time waiting for data",
        100 * sum(line["data_wait_seconds"] for line in lines) / sum(line["seconds"] for line in lines),
        at_most=2,
    )
