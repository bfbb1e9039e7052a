"""FineWeb's four filters and near duplicates, beside datatrove and at ten times the size."""

import itertools
import json
import os
import pathlib
import random
import resource
import shutil
from collections.abc import Iterator

import headrace
from benchmarks.data import Corpus
from benchmarks.deliveries import command
from benchmarks.measuring import ROOT, Figure, Measures, last_json_line, measure
from headrace.curation.options import QUALITY_FILTERS
from headrace.formats.examples import serialize
from headrace.formats.frames import frame

DATATROVE_PYTHON = os.environ.get("DATATROVE_PYTHON", str(ROOT / ".peers/datatrove/bin/python"))
RECIPE = (f"quality_filters={','.join(QUALITY_FILTERS)}", "deduplicate=near")
_SHARD_BYTES, _SAMPLE_BYTES, _ROUNDS, _COPIES = 25_000_000, 2_000_000, 3, 100_000


def datatrove(what: str, path: pathlib.Path) -> Measures:
    return last_json_line([DATATROVE_PYTHON, "-P", str(ROOT / "benchmarks/datatrove_runner.py"), what, str(path)], 1)


def _pages(corpus: Corpus, seed: int) -> Iterator[str]:
    """Real lines in new orders. Of the pages, 5% are copies of a recent one, and 5% such copies with a word added."""
    rng, recent = random.Random(seed), []
    lines = [line for text in corpus.texts for line in text.replace(". ", ".\n", len(text) // 2000).splitlines()]
    lines = [line for line in lines if len(line) < 1000]
    while True:
        if recent and (chance := rng.random()) < 0.1:
            yield rng.choice(recent) if chance < 0.05 else f"Repost {rng.choice(recent)}"
        else:
            recent = [*recent[-100:], "\n".join(rng.sample(lines, rng.randint(4, 20)))]
            yield recent[-1]


def _shard(corpus: Corpus, name: str, pages: Iterator[str], size: int) -> pathlib.Path:
    if not (path := corpus.folder / "pages" / f"{name}.tfrecord").exists():
        with headrace.storage.writing(str(path)) as scratch, open(scratch, "wb") as out:
            while size > 0 and (text := next(pages, None)):
                out.write(frame(serialize({"text": text.encode()})))
                size -= len(text.encode())
    return path


def _dataset(corpus: Corpus, shards: int, copies: int = 0) -> str:
    (folder := pathlib.Path(corpus.empty_folder(f"pages-{shards}-{copies}"))).mkdir(parents=True)
    paths = [_shard(corpus, f"a{at:03d}", _pages(corpus, at), _SHARD_BYTES) for at in range(shards)]
    if copies:
        page = next(text for text in corpus.texts if 900 < len(text) < 1500 and text.count(". ") > 6)
        paths.append(_shard(corpus, "copies", itertools.repeat(page, copies), 1 << 40))
    for path in paths:
        (folder / path.name).symlink_to(path)
    return str(folder)


def curate(*settings: str) -> Measures:
    """The whole command, with Python's start, validation and the writing of what is kept."""
    result = command("curate", *settings)
    used = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return result | {"cpu": sum(each.ru_utime + each.ru_stime for each in used)}


def _anew(corpus: Corpus, folder: str, *more: str) -> Measures:
    settings = (f"grain_train_files={folder}", f"cache_dir={corpus.empty_folder('cache')}", *RECIPE)
    return measure(curate, *settings, *more, cores=1)


def _as_json_lines(corpus: Corpus, name: str, texts: list[str]) -> pathlib.Path:
    (path := corpus.folder / f"{name}.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))
    return path


def _agreement(corpus: Corpus) -> Iterator[Figure]:
    theirs = datatrove("verdicts", path := _as_json_lines(corpus, "real", corpus.texts))
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=path))
    for name in (*QUALITY_FILTERS, "in turn"):
        options = headrace.CurationOptions(
            quality_filters=QUALITY_FILTERS if name == "in turn" else name, max_removed_fraction=1
        )
        removed = {
            each.record
            for each in headrace.curate(manifest, options, cache_dir=corpus.empty_folder("cache")).removals()
        }
        same = sum((at in removed) == bool(reason) for at, reason in enumerate(theirs[name]))
        detail = f"datatrove removes {sum(map(bool, theirs[name]))} of {len(corpus.texts):,}"
        yield Figure(
            f"Verdicts equal to datatrove's, percent, {name}", 100 * same / len(corpus.texts), 97, detail=detail
        )


def _speed(measures: Measures) -> float:
    return measures.get("bytes_in", measures.get("bytes")) / measures["cpu"] / 1e6


def beside_datatrove(corpus: Corpus, *more: str) -> tuple[Figure, Measures, Measures]:
    """With the middle run of each side. `more` are settings that only ours has."""
    small, sample = _dataset(corpus, 8), []
    for text in _pages(corpus, 0):
        sample.append(text)
        if sum(map(len, sample)) >= _SAMPLE_BYTES:
            break
    _anew(corpus, str(path := _as_json_lines(corpus, "sample", sample)))  # which has the loops compiled
    rounds = [(_anew(corpus, small, *more), datatrove("timed", path)) for _ in range(_ROUNDS)]
    ours, theirs = (sorted(side, key=_speed)[_ROUNDS // 2] for side in zip(*rounds, strict=True))
    detail = (
        f"{_speed(ours):.1f} against {_speed(theirs):.3f} MB; keeps {ours['documents_out'] / ours['documents_in']:.0%}"
    )
    detail += f" against {theirs['kept'] / len(sample):.0%}"
    figure = Figure("Bytes a CPU-second over datatrove's, 200 MB", _speed(ours) / _speed(theirs), 100, detail=detail)
    return figure, ours, theirs


def run(corpus: Corpus) -> Iterator[Figure]:
    corpus.folder.mkdir(parents=True, exist_ok=True)
    yield from _agreement(corpus)
    figure, ours, theirs = beside_datatrove(corpus)
    yield figure

    for label, folder in (("", _dataset(corpus, 80)), (", one document 100,000 times", _dataset(corpus, 80, _COPIES))):
        large = _anew(corpus, folder)
        detail = f"{_speed(large):.1f} MB a CPU-second, {_speed(large) / _speed(theirs):.0f} times datatrove's"
        yield Figure(
            f"CPU time a byte, 2 GB over 200 MB{label}", _speed(ours) / _speed(large), at_most=1.1, detail=detail
        )
        detail = f"{large['peak_mb']:.0f} against {ours['peak_mb']:.0f} MB"
        yield Figure(f"Peak memory, the same{label}", large["peak_mb"] / ours["peak_mb"], at_most=1.25, detail=detail)
    assert large["removed"]["exact_duplicate"] >= _COPIES - 1

    shutil.copy(_shard(corpus, "later", _pages(corpus, 1000), _SHARD_BYTES), f"{folder}/later.tfrecord")
    more = measure(curate, f"grain_train_files={folder}", f"cache_dir={corpus.folder / 'cache'}", *RECIPE, cores=1)
    assert more["shards_read"] == 1
    yield Figure(
        "CPU time for an 82nd shard, over that for the 81", more["cpu"] / large["cpu"], detail=f"{more['cpu']:.1f} s"
    )
