"""A folder of many small documents: time and memory at ten times the files, and a night after a few have changed."""

import pathlib
import random
import sys
import time
from collections.abc import Iterator

from benchmarks.data import Corpus
from benchmarks.deliveries import command
from benchmarks.measuring import Figure, Measures, measure
from headrace import storage

_FEW, _MANY, _CHANGED = 10_000, 100_000, 100


def _path(folder: pathlib.Path, number: int) -> pathlib.Path:
    return folder / f"docs/{number % 40}/{number % 997}/{number}.{'html' if number % 2 else 'md'}"


def _write(corpus: Corpus, folder: pathlib.Path, numbers: range, rng: random.Random) -> None:
    for number in numbers:
        words = rng.choice(corpus.texts)[:1500].split()
        text = " ".join(rng.sample(words, len(words)))  # or all would be copies of the gate's documents
        page = f"<html><body><nav><a href=/>Home</a></nav><h1>Page {number}</h1><p>{text}</p></body></html>"
        path = _path(folder, number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page if number % 2 else f"# Page {number}\n\n{text}")


def night(folder: str) -> Measures:
    """With training stood in for, and a count of the documents that this process opens."""
    from tests.support.stand_in import training_stood_in

    opened: set[str] = set()
    sys.addaudithook(lambda event, arguments: event == "open" and opened.add(str(arguments[0])))
    settings = [f"dataset_path={folder}/docs", f"grain_eval_files={folder}/held-out", "steps=none"]
    settings += [f"base_output_directory={folder}/runs", "validation_workers=1", "vocab_size=1000"]
    started = time.perf_counter()
    with training_stood_in():
        summary = command("retrain", "tiny", *settings)
    read = sum(path.startswith(f"{folder}/docs/") for path in opened)
    return summary | {"wall": time.perf_counter() - started, "read": read}


def run(corpus: Corpus) -> Iterator[Figure]:
    rng, first, again = random.Random(0), {}, {}
    for count in (_FEW, _MANY):
        folder = pathlib.Path(corpus.empty_folder("documents"))
        _write(corpus, folder, range(count), rng)
        for at in range(200):
            storage.write(f"{folder}/held-out/{at}.md", corpus.texts[at][-1000:].encode())
        first[count] = measure(night, str(folder))
        _write(corpus, folder, range(0, count, count // _CHANGED), rng)
        again[count] = measure(night, str(folder))
        assert first[count]["read"] == count and again[count]["promotion"] == "promoted"
    for name, key, unit in (("Time", "wall", "s"), ("Peak memory", "peak_mb", "MB")):
        for label, nights in (("a first night", first), (f"a night with {_CHANGED} changed", again)):
            few, many = nights[_FEW][key], nights[_MANY][key]
            detail = f"{many:.1f} against {few:.1f} {unit}"
            yield Figure(f"{name} of {label}, 100,000 files over 10,000", many / few, at_most=10, detail=detail)
    detail = f"{again[_MANY]['new_documents']} are new"
    yield Figure(
        f"Files read of 100,000, with {_CHANGED} changed", again[_MANY]["read"], at_most=_CHANGED, detail=detail
    )
