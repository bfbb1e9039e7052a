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
_RATES = "3e-3", "6e-3", "1.2e-2"
_TRIED_STEPS = range(110, 301, 10)
_TIMED_RUNS = 3


def _settings(corpus: Corpus) -> list[str]:
    """A held-out page fills a row, so that both sides score the same text whatever their packing."""
    (folder := pathlib.Path(corpus.empty_folder("race"))).mkdir(parents=True)
    pages, held_out = dictionary_pages(4000), _HELD_OUT_BATCHES * _ROWS
    for name, texts in (("train", pages[held_out:]), ("eval", pages[:held_out])):
        (folder / f"{name}.tfrecord").write_bytes(b"".join(frame(serialize({"text": each.encode()})) for each in texts))
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=f"{folder}/train.tfrecord"))
    tokenizer = headrace.train_tokenizer(manifest, headrace.TokenizerOptions(vocab_size=4096), cache_dir=str(folder))
    files = [f"grain_{name}_files={folder}/{name}.tfrecord" for name in ("train", "eval")]
    return [*SHAPE, *files, f"tokenizer_path={tokenizer.path}"]


def _maxtext(corpus: Corpus, settings: list[str], rate: str) -> tuple[float, str, TimedRun]:
    own = [f"steps={_STEPS}", "num_epoch=1", f"learning_rate={rate}"]
    own += [f"eval_start_step={_STEPS - 1}", f"eval_interval={_STEPS}"]
    scoring = [f"eval_steps={_HELD_OUT_BATCHES}", f"eval_per_device_batch_size={_ROWS}", "grain_worker_count_eval=0"]
    run = maxtext_run(corpus, [*settings, *own, *scoring])
    (loss,) = re.findall(r"Completed eval after train step \d+, loss=([\d.]+)", run.output)
    return float(loss), rate, run


def _ours(corpus: Corpus, settings: list[str], steps: int) -> tuple[float, TimedRun]:
    run, folder = headrace_run(corpus, [*settings, f"steps={steps}"])
    return read_lines(f"{folder}/evaluations.jsonl")[-1]["loss"], run


def run(corpus: Corpus) -> Iterator[Figure]:
    if not DICTIONARY.exists():
        print("  Left out: it needs the package dict-gcide.")
        return
    settings = _settings(corpus)
    tried = sorted(_maxtext(corpus, settings, rate) for rate in _RATES)
    print(f"  MaxText after {_STEPS} steps: {', '.join(f'{loss:.3f} at {rate}' for loss, rate, _ in tried)}")
    target = tried[0][0]
    seconds = min(each.times[-2] for _, _, each in tried)  # its last step's line waits for the evaluation
    for steps in _TRIED_STEPS:  # each with a whole schedule
        loss, first = _ours(corpus, settings, steps)
        if loss <= target:
            break
    runs = [first, *(_ours(corpus, settings, steps)[1] for _ in range(_TIMED_RUNS - 1))]
    ours = min(runs, key=lambda each: each.times[-1])
    yield Figure(
        "Time to MaxText's loss over MaxText's",
        ours.times[-1] / seconds if loss <= target else float("inf"),
        at_most=0.33,
        detail=f"{ours.times[-1]:.1f} against {seconds:.1f} s; {loss:.3f} after {steps} steps",
    )
    start = min(each.times[0] for _, _, each in tried)
    detail = f"{ours.times[0]:.1f} against {start:.1f} s"
    yield Figure("Launch to first step over MaxText's", ours.times[0] / start, at_most=0.5, detail=detail)
