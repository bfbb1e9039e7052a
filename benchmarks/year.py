"""A year of nights with training stood in for: what is left is Headrace's own time and storage."""

import os
import pathlib
import statistics
import time
from collections.abc import Iterator

from benchmarks.data import Corpus
from benchmarks.measuring import Figure

_NIGHTS, _DOCUMENTS, _KEEP_RUNS = 365, 500, 7
_WEIGHTS_BYTES = 19 << 20  # a checkpoint of the preset `tiny`
_EARLY, _LATE = slice(16, 30), slice(-14, None)  # the last two weeks of the first month, and of the year


def _megabytes(folder: pathlib.Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def _year(corpus: Corpus, days_kept: int) -> Iterator[Figure]:
    """`days_kept` is for how long the feed keeps a delivery."""
    from tests.support.commands import headrace
    from tests.support.nights import Model, error_pages, texts
    from tests.support.stand_in import STEPS

    model = Model(corpus.empty_folder("year"), corpus.tokenizer("bpe"))
    model.settings["keep_runs"] = _KEEP_RUNS
    runs, seconds, sizes = pathlib.Path(model.root, "runs"), [], []
    for night in range(_NIGHTS):
        model.deliver(f"{night:03d}", texts(f"night{night}", _DOCUMENTS))
        if night % 50 == 49:
            model.deliver(f"{night:03d}-junk", [f"{page} {night}" for page in error_pages()])
        if night >= days_kept:
            os.remove(f"{model.root}/data/{night - days_kept:03d}.jsonl")
        started = time.perf_counter()
        summary = model.night()
        seconds.append(time.perf_counter() - started)
        assert (summary["outcome"], summary["new_documents"]) == ("promoted", _DOCUMENTS), summary
        with open(f"{summary['run_dir']}/checkpoints/{STEPS}/weights/stand-in", "wb") as weights:
            weights.truncate(_WEIGHTS_BYTES)
        sizes.append(_megabytes(runs) if night in (_EARLY.stop, _NIGHTS - 1) else 0)
    # Each night is a process of its own in real use, so it also pays for starting one.
    started = time.perf_counter()
    headrace(
        "retrain",
        "tiny",
        **model.settings | {"grain_train_files": f"{model.root}/none", "model_name": "none", "keep_runs": ""},
    )
    start = time.perf_counter() - started
    early, late = (statistics.median(seconds[part]) for part in (_EARLY, _LATE))
    feed = "every delivery kept" if days_kept >= _NIGHTS else f"deliveries kept {days_kept} days"
    detail = f"{late:.2f} s against {early:.2f} s, and {start:.2f} s to start a process"
    yield Figure(f"Overhead, night 365 over 30, {feed}", (start + late) / (start + early), at_most=1.5, detail=detail)
    growth = (sizes[-1] - sizes[_EARLY.stop]) / (_NIGHTS - 1 - _EARLY.stop) * 1000
    detail = f"{sizes[-1]:.1f} MB against {sizes[_EARLY.stop]:.1f} MB, {growth:.0f} kB a night"
    yield Figure(f"Storage, night 365 over 30, {feed}", sizes[-1] / sizes[_EARLY.stop], at_most=1.1, detail=detail)


def run(corpus: Corpus) -> Iterator[Figure]:
    for days_kept in (_NIGHTS, 30):
        yield from _year(corpus, days_kept)
