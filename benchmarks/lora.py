"""LoRA on SmolLM2-135M, in TRL with PEFT and here."""

import json
import pathlib
from collections.abc import Iterator

from benchmarks.chat_tuning import TORCH_PYTHON
from benchmarks.data import Corpus
from benchmarks.deliveries import command
from benchmarks.measuring import Figure, measure
from benchmarks.training import headrace_run, timed_run

_SETTINGS = {"load_parameters_path": "HuggingFaceTB/SmolLM2-135M", "max_target_length": 512, "global_batch_size": 2}
_SETTINGS |= {"lora_rank": 16, "steps": 14, "learning_rate": 2e-4}
_CASES = ("bfloat16", "full"), ("bfloat16", "none"), ("float32", "full")  # both recompute each layer by default


def _words(settings: dict) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def _checkpoint_bytes(run: str) -> int:
    return sum(each.stat().st_size for each in pathlib.Path(run, "checkpoints").rglob("*") if each.is_file())


def run(corpus: Corpus) -> Iterator[Figure]:
    (folder := pathlib.Path(corpus.empty_folder("lora"))).mkdir(parents=True)
    # Each fills a row, so that neither side pads or packs.
    texts = (" ".join(corpus.texts[at : at + 20])[:4000] for at in range(0, 800, 20))
    (folder / "a.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))
    shared = _SETTINGS | {"grain_train_files": f"{folder}/a.jsonl", "use_truncation": True}
    for dtype, policy in _CASES:
        settings = shared | {"dtype": dtype, "remat_policy": policy}
        peer = timed_run([TORCH_PYTHON, "-m", "benchmarks.trl_runner", json.dumps(settings)])
        ours, run_dir = headrace_run(corpus, _words(settings))
        case, speeds = f"{dtype}, remat_policy={policy}", (ours.tokens_per_second, peer.tokens_per_second)
        detail = "{:.0f} against {:.0f}".format(*speeds)
        yield Figure(f"Tokens a second over TRL's, {case}", speeds[0] / speeds[1], at_least=1.3, detail=detail)
        detail = f"{ours.peak_mb:.0f} against {peer.peak_mb:.0f} MB"
        yield Figure(f"Peak memory over TRL's, {case}", ours.peak_mb / peer.peak_mb, at_most=1, detail=detail)

    adapted = _checkpoint_bytes(run_dir)
    _, run_dir = headrace_run(corpus, _words(shared | {"lora_rank": "", "steps": 2}))
    whole = _checkpoint_bytes(run_dir)
    yield Figure("A checkpoint over a full one", adapted / whole, at_most=0.1, detail=f"{adapted:,} against {whole:,}")
    exported = measure(command, "export", run_dir, "--to", f"{folder}/out", "--dtype", "float32")
    yield Figure("Peak memory of exporting the full one, in MB", exported["peak_mb"])
