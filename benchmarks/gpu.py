"""Training on one GPU: its speed beside transformers' Llama, and whether it is right. It needs no Prefect."""

import itertools
import json
import os
import pathlib
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.data import Corpus
from benchmarks.measuring import ROOT, Figure, Measures
from configs.loader import load_config
from headrace.run_folder import read_lines

_PEER_PYTHON = os.environ.get("HEADRACE_TORCH_PYTHON", sys.executable)
_PRESETS = {"150m": "150m-v5e-8", "1.1b": "1b-h100-1", "tiny": "tiny"}
# Each is a model and a row length. `tiny:256` also runs on a CPU, to rehearse.
_CASES = os.environ.get("HEADRACE_GPU_CASES", "150m:2048,150m:8192,1.1b:2048,1.1b:8192").split(",")
_IS_REHEARSAL = _CASES[0].startswith("tiny")
_TOKENS_A_STEP = 1 << (11 if _IS_REHEARSAL else 18)
_STEPS, _WARM_STEPS = 10, 3
_CHECKED_STEPS, _SAVE_PERIOD = 200, 50
_HEADRACE = [sys.executable, "-c", "from flows.cli import main; main()"]
_ON_THE_GPU = {"JAX_PLATFORMS": "" if _IS_REHEARSAL else "cuda", "CUDA_VISIBLE_DEVICES": "0"}
_ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}


def _json_of(command: list[str], environment: dict[str, str] = _ON_THE_GPU) -> Measures:
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def _settings(corpus: Corpus, case: str, name: str, files: str) -> list[str]:
    model, length = case.split(":")
    vocabulary = 4096 if _IS_REHEARSAL else 32768
    data = [f"grain_train_files={files}", f"tokenizer_path={corpus.tokenizer('bpe', 4096)}", f"vocab_size={vocabulary}"]
    place = [f"base_output_directory={corpus.empty_folder(name)}", "run_name=b", f"cache_dir={corpus.folder}/cache"]
    how = ["accelerator_type=", "remat_policy=", "dtype=bfloat16", "sample_prompt=", f"max_target_length={length}"]
    return [_PRESETS[model], *data, *place, *how]


def _train(settings: list[str]) -> tuple[Measures, list[Measures]]:
    summary = _json_of([*_HEADRACE, "train", *settings, "--json"])
    return summary, read_lines(f"{summary['run_dir']}/metrics.jsonl")


def _long_documents(corpus: Corpus) -> str:
    """Nearly every row then holds one document, so both sides compute the same attention."""
    texts, path = itertools.cycle(corpus.texts), corpus.folder / "long.jsonl"
    lines = (json.dumps({"text": " ".join(itertools.islice(texts, 499))}) + "\n" for _ in range(16))
    corpus.folder.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines))
    return str(path)


def _speed(corpus: Corpus, case: str, files: str) -> Measures:
    rows = _TOKENS_A_STEP // int(case.split(":")[1])
    own = [f"global_batch_size={rows}", f"steps={_STEPS}", "enable_checkpointing=false", "learning_rate=1e-4"]
    own.append("opt_type=adamw")  # as the peer
    settings = [*_settings(corpus, case, "speed", files), *own]
    summary, lines = _train(settings)
    warm = lines[_WARM_STEPS:]
    return {
        "tokens_per_second": sum(line["total_weights"] for line in warm) / sum(line["seconds"] for line in warm),
        "mfu": statistics.median(line["mfu"] or 0 for line in warm),
        "attention": summary["stages"]["train"]["attention"],
        "plan": summary["stages"].get("compile", {}).get("plan"),
        "settings": load_config(settings).flat(),
    }


def run(corpus: Corpus) -> Iterator[Figure]:
    for case in _CASES:
        ours = _speed(corpus, case, _long_documents(corpus))
        peer = _json_of([_PEER_PYTHON, "-m", "benchmarks.torch_runner", json.dumps(ours["settings"])])
        speeds = f"{ours['tokens_per_second']:,.0f} against {peer['tokens_per_second']:,.0f}"
        yield Figure(
            f"{case}: tokens a second over transformers'",
            ours["tokens_per_second"] / peer["tokens_per_second"],
            at_least=1.0,
            detail=f"{speeds} in parts of {peer['rows']} rows",
        )
        least = 45 if case.startswith("1.1b") else None
        yield Figure(f"{case}: percent MFU", 100 * ours["mfu"], least, detail=f"{ours['attention']}, {ours['plan']}")
        packed = _speed(corpus, case, corpus.shards(8, 2))
        yield Figure(
            f"{case}: packed documents over long ones", packed["tokens_per_second"] / ours["tokens_per_second"]
        )


def _kill_after_a_checkpoint(settings: list[str]) -> None:
    checkpoint = pathlib.Path(load_config(settings).run_folder.checkpoint(2 * _SAVE_PERIOD))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = [*_HEADRACE, "train", *settings]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | _ON_THE_GPU, start_new_session=True, **quiet) as process:
        while not checkpoint.exists():
            if process.poll() is not None:
                raise RuntimeError("The run ended before it could be killed.")
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)


def _furthest_apart(one: list[Measures], other: list[Measures]) -> float:
    """In percent, of the mean losses of ten steps."""
    means = (
        [statistics.fmean(line["loss"] for line in lines[at : at + 10]) for at in range(0, len(lines), 10)]
        for lines in (one, other)
    )
    return 100 * max(abs(mine / theirs - 1) for mine, theirs in zip(*means, strict=True))


def _on_both_devices(corpus: Corpus, run_dir: str) -> Iterator[Figure]:
    held_out = corpus.folder / "held-out.jsonl"
    held_out.write_text("".join(json.dumps({"text": text[:2000]}) + "\n" for text in corpus.texts[:8]))
    losses, exports = [], []
    for number, device in enumerate((_ON_THE_GPU, _ON_THE_CPU)):
        folder = corpus.empty_folder(f"device-{number}")
        _json_of([*_HEADRACE, "export", run_dir, "--to", f"{folder}/model", "--json"], device)
        exports.append(pathlib.Path(folder, "model/model.safetensors").read_bytes())
        # The GPU scores the run as it was trained, and the CPU its export in float32. Each has a cache of its own.
        scored = [f"{folder}/model" if number else run_dir, f"eval_sets=text={held_out}", "max_target_length=1024"]
        own = [f"base_output_directory={folder}", "per_device_batch_size=1"]
        losses.append(_json_of([*_HEADRACE, "evaluate", *scored, *own, "--json"], device)["sets"]["text"]["loss"])
    yield Figure("`evaluate` against the CPU in float32, percent", 100 * abs(losses[0] / losses[1] - 1), at_most=0.2)
    yield Figure("The export equals the CPU's", exports[0] == exports[1], at_least=1)


def check(corpus: Corpus) -> Iterator[Figure]:
    def settings(name: str) -> list[str]:
        own = [f"steps={_CHECKED_STEPS}", "global_batch_size=8", f"checkpoint_period={_SAVE_PERIOD}"]
        return [*_settings(corpus, _CASES[0], name, corpus.shards(8, 2)), *own, "learning_rate=5e-4"]

    summary, fused = _train(settings("fused"))
    _, plain = _train([*settings("plain"), "attention=dot_product"])
    kernel = summary["stages"]["train"]["attention"]
    yield Figure("The job has a fused kernel", kernel != "plain", at_least=1, detail=kernel)
    yield Figure("Losses against plain attention's, percent", _furthest_apart(fused, plain), at_most=1)
    before, after = fused[2 * _SAVE_PERIOD - 1 : 2 * _SAVE_PERIOD + 1]
    yield Figure("Seconds for which a save holds training up", after["time"] - before["time"] - after["seconds"])

    killed = settings("killed")
    _kill_after_a_checkpoint(killed)
    resumed_summary, resumed = _train(killed)
    pairs = list(zip(fused, resumed, strict=True))
    same_batches = all(one["batch_digest"] == other["batch_digest"] for one, other in pairs)
    yield Figure("A killed run resumes with the same batches", same_batches and resumed_summary["attempts"] > 1, 1)
    yield Figure("Its losses against the whole run's, percent", _furthest_apart(resumed, fused), at_most=1)
    yield Figure("Its steps with a bit-identical loss", sum(one["loss"] == other["loss"] for one, other in pairs))
    yield from _on_both_devices(corpus, summary["run_dir"])
