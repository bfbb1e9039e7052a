"""The same model on the same data, in MaxText and here."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from benchmarks.data import Corpus
from benchmarks.measuring import MAXTEXT_PYTHON, ROOT, Figure
from benchmarks.recipe import OF_0_2_0
from headrace.run_folder import read_lines

_STEPS, _WARM_STEPS = 100, 5
_SHAPE = (
    "vocab_size=4096 base_emb_dim=128 base_num_decoder_layers=2 base_num_query_heads=4 base_num_kv_heads=4 "
    "head_dim=32 base_mlp_dim=512 dtype=float32 per_device_batch_size=8 max_target_length=256 "
    "remat_policy=none use_truncation=true"  # MaxText's default, so that both see the same text
)
SHAPE = _SHAPE.split()
_STEP_LINE = re.compile(r"completed step: \d+, .*?total_weights: (\d+), loss: ([\d.]+)")
_ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # our local jobs set it, so both sides get it


class TimedRun(NamedTuple):
    times: tuple[float, ...]  # of each step, since the launch
    weights: tuple[int, ...]
    losses: tuple[float, ...]
    output: str
    peak_mb: float  # of all its processes together

    @property
    def tokens_per_second(self) -> float:
        return sum(self.weights[_WARM_STEPS + 1 :]) / (self.times[-1] - self.times[_WARM_STEPS])

    def loss_before(self, step: int) -> float:
        return statistics.fmean(self.losses[step - 10 : step])


def _watch_memory(process: psutil.Process, peak: list[int], done: threading.Event) -> None:
    while not done.wait(0.1):
        with contextlib.suppress(psutil.Error):
            peak[0] = max(peak[0], sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))


def timed_run(command: list[str]) -> TimedRun:
    """Both sides are timed from outside, by when their step lines arrive. Both start with empty caches."""
    started, steps, output = time.perf_counter(), [], []
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | _ALLOCATOR, **streams) as process:
        peak, done = [0], threading.Event()
        threading.Thread(target=_watch_memory, args=(psutil.Process(process.pid), peak, done), daemon=True).start()
        for line in process.stdout:
            output.append(line)
            if match := _STEP_LINE.search(line):
                steps.append((time.perf_counter() - started, int(match[1]), float(match[2])))
    done.set()
    if process.returncode or not steps:
        raise RuntimeError("".join(output[-30:]))
    return TimedRun(*zip(*steps, strict=True), "".join(output), peak[0] / 2**20)


def maxtext_run(corpus: Corpus, settings: list[str]) -> TimedRun:
    folder = corpus.empty_folder("maxtext")
    own = [f"base_output_directory={folder}", f"jax_cache_dir={folder}/xla", "grain_worker_count=0"]
    return timed_run([MAXTEXT_PYTHON, "-m", "benchmarks.maxtext_runner", "train", *settings, *own, "scan_layers=false"])


def headrace_run(corpus: Corpus, settings: list[str]) -> tuple[TimedRun, str]:
    """With the run's folder."""
    folder = corpus.empty_folder("runs")
    own = [f"base_output_directory={folder}", "run_name=b", "sample_prompt="]
    return timed_run([f"{os.path.dirname(sys.executable)}/headrace", "train", *settings, *own]), f"{folder}/b"


def shared_settings(corpus: Corpus) -> list[str]:
    data = [f"grain_train_files={corpus.shards(8, 0.25)}", f"tokenizer_path={corpus.tokenizer('bpe', 4096)}"]
    return [*SHAPE, *data, f"steps={_STEPS}", "num_epoch=3", "learning_rate=3e-3"]


def run(corpus: Corpus) -> Iterator[Figure]:
    shared = shared_settings(corpus)
    peer, (ours, folder) = maxtext_run(corpus, shared), headrace_run(corpus, [*shared, *OF_0_2_0])
    yield Figure(
        "Tokens a second over MaxText's",
        ours.tokens_per_second / peer.tokens_per_second,
        at_least=1.3,
        detail=f"{ours.tokens_per_second:.0f} against {peer.tokens_per_second:.0f}",
    )
    curves = (", ".join(f"{side.loss_before(at):.2f}" for at in (30, 60, _STEPS)) for side in (ours, peer))
    yield Figure(
        "Last loss over MaxText's (steps 30, 60 and 100 beside it)",
        ours.loss_before(_STEPS) / peer.loss_before(_STEPS),
        at_most=1.01,
        detail=" against ".join(curves),
    )
    lines = read_lines(f"{folder}/metrics.jsonl")
    yield Figure(
        "Percent of time waiting for data",
        100 * sum(line["data_wait_seconds"] for line in lines) / sum(line["seconds"] for line in lines),
        at_most=2,
    )
