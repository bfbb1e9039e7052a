"""From launch to the held-out loss that MaxText has after 300 steps, with the same allocator setting on both sides."""

import pathlib
import re
from collections.abc import Iterator

import headrace
from benchmarks.data import Corpus
from benchmarks.measuring import Figure
from benchmarks.real_corpora import DICTIONARY, dictionary_pages
from benchmarks.training import SHAPE, TimedRun, headrace_run, maxtext_run
from headrace.formats.examples import serialize
from headrace.formats.frames import frame
from headrace.run_folder import read_lines

_STEPS, _HELD_OUT_BATCHES, _ROWS = 300, 25, 8
_RATES = {"adamw": ("3e-3", "6e-3", "1.2e-2"), "muon": ("8e-3", "1.6e-2", "3.2e-2")}
_TRIED_STEPS = {"muon": range(140, 301, 10), "adamw": range(250, 401, 20)}


def _settings(corpus: Corpus) -> list[str]:
    """A held-out page fills a row, so that both sides score the same text whatever their packing."""
    (folder := pathlib.Path(corpus.empty_folder("race"))).mkdir(parents=True)
    pages, held_out = dictionary_pages(4000), _HELD_OUT_BATCHES * _ROWS
    for name, texts in (("train", pages[held_out:]), ("eval", pages[:held_out])):
        (folder / f"{name}.tfrecord").write_bytes(b"".join(frame(serialize({"text": each.encode()})) for each in texts))
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=f"{folder}/train.tfrecord"))
    tokenizer = headrace.train_tokenizer(manifest, headrace.TokenizerOptions(vocab_size=4096), cache_dir=str(folder))
    files = [f"grain_{name}_files={folder}/{name}.tfrecord" for name in ("train", "eval")]
    return [*SHAPE, *files, f"tokenizer_path={tokenizer.path}", "num_epoch=1"]


def _maxtext(corpus: Corpus, settings: list[str], rate: str) -> tuple[float, str, TimedRun]:
    own = [f"steps={_STEPS}", f"learning_rate={rate}", f"eval_start_step={_STEPS - 1}", f"eval_interval={_STEPS}"]
    scoring = [f"eval_steps={_HELD_OUT_BATCHES}", f"eval_per_device_batch_size={_ROWS}", "grain_worker_count_eval=0"]
    run = maxtext_run(corpus, [*settings, *own, *scoring])
    (loss,) = re.findall(r"Completed eval after train step \d+, loss=([\d.]+)", run.output)
    return float(loss), rate, run


def _ours(corpus: Corpus, settings: list[str], optimizer: str, steps: int, rate: str) -> tuple[float, str, TimedRun]:
    run, folder = headrace_run(corpus, [*settings, f"opt_type={optimizer}", f"steps={steps}", f"learning_rate={rate}"])
    return read_lines(f"{folder}/evaluations.jsonl")[-1]["loss"], rate, run


def run(corpus: Corpus) -> Iterator[Figure]:
    if not DICTIONARY.exists():
        print("  Left out: it needs the package dict-gcide.")
        return
    settings = _settings(corpus)
    tried = sorted(_maxtext(corpus, settings, rate) for rate in _RATES["adamw"])
    print(f"  MaxText after {_STEPS} steps: {', '.join(f'{loss:.3f} at {rate}' for loss, rate, _ in tried)}")
    target, best_rate, _ = tried[0]
    seconds = min(each.times[-2] for _, _, each in tried)  # its last step's line waits for the evaluation
    for optimizer, counts in _TRIED_STEPS.items():
        rates = _RATES["muon"] if optimizer == "muon" else (best_rate,)
        for steps in counts:  # each with a whole schedule; the first picks the rate
            loss, rate, ours = min(_ours(corpus, settings, optimizer, steps, rate) for rate in rates)
            if loss <= target:
                break
            rates = (rate,)
        yield Figure(
            f"Time to MaxText's loss over MaxText's, {optimizer}",
            ours.times[-1] / seconds if loss <= target else float("inf"),
            at_most=0.4 if optimizer == "muon" else None,
            detail=f"{ours.times[-1]:.1f} against {seconds:.1f} s; {loss:.3f} after {steps} steps at {rate}",
        )
