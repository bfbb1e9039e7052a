"""How often the gate errs, on gates drawn from real models' scores on real documents.

`python -m benchmarks.gate tests/tasks/retraining/gate_scores.npz` keeps such scores for the default tests.
"""

import json
import pathlib
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from benchmarks.data import Corpus
from benchmarks.feed import Feed, write_shard
from benchmarks.measuring import Figure, run_headrace
from benchmarks.real_corpora import DICTIONARY
from benchmarks.recipe import TINY_OF_0_2_0
from tests.support.gate_draws import HARMED, SOUND, no_worse, share_promoted, worse_by

_SIZES, _TRIALS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 100, 200, 500, 2000), 1000

Bits = NDArray[np.float64]


def real_scores(corpus: Corpus, seed: int) -> dict[str, Bits]:
    """The bits of each held-out document, under a champion and under each kind of candidate."""
    folder, feed = pathlib.Path(corpus.empty_folder("gate")), Feed(corpus, seed)
    first_texts = feed.delivery(1_500_000, 0)
    first = write_shard(folder / "first.jsonl", first_texts)
    pool = write_shard(folder / "pool.jsonl", feed.delivery(2_000_000, 0.3))
    gate = write_shard(folder / "gate.jsonl", feed.held_out["dictionary"][:20])
    shared = [*TINY_OF_0_2_0, "steps=-1", f"base_output_directory={folder}/runs", f"grain_eval_files={gate}"]

    def night(name: str, texts: list[str], *settings: str) -> str:
        """The second night of a model of its own."""
        write_shard(folder / name / "1.jsonl", first_texts)
        own = [*shared, f"model_name={name}", f"grain_train_files={folder / name}"]
        run_headrace("promote", champion, f"model_name={name}")
        write_shard(folder / name / "2.jsonl", texts)
        return str(run_headrace("retrain", *own, *settings)["run_dir"])

    def trained(name: str, *settings: str) -> str:
        return str(
            run_headrace("train", *shared, f"grain_train_files={first}", f"run_name={name}", *settings)["run_dir"]
        )

    champion = trained("champion")
    runs = {
        "champion": champion,
        SOUND[0]: night("ordinary", feed.delivery(250_000, 0.3)),
        SOUND[1]: night("small", feed.delivery(30_000, 0.3)),
        SOUND[2]: trained("again", "init_weights_seed=1", "data_shuffle_seed=1"),
        HARMED[0]: night("fast", feed.delivery(250_000, 0.3), "learning_rate=3e-2"),
        HARMED[1]: night("scrambled", feed.scrambled(250_000)),
        HARMED[2]: night("narrow", feed.of_topic("dictionary", 500_000), "replay_fraction=0"),
    }

    def bits(run: str) -> Bits:
        path = run_headrace("evaluate", run, f"eval_sets=pool={pool}")["document_scores"]["pool"]
        return np.array([json.loads(line)["bits"] for line in pathlib.Path(path).read_text().splitlines()])

    return {name: bits(run) for name, run in runs.items()}


def _shares(champion: Bits, candidates: dict[str, Bits], sizes: list[int]) -> Iterator[tuple[float, str]]:
    for name, candidate in candidates.items():
        for size in sizes:
            trials = _TRIALS if size <= 200 else _TRIALS // 10
            yield share_promoted(champion, candidate, size, trials), f"{name}, {size} documents"


def run(corpus: Corpus) -> Iterator[Figure]:
    if not DICTIONARY.exists():
        print("  Left out: it needs the package dict-gcide.")
        return
    scores = real_scores(corpus, seed=1)
    most, where = max(_shares(scores["champion"], worse_by(0.02, scores), [*_SIZES]))
    yield Figure("Promoted though 2% worse, the worst case", most, at_most=1 / 40, detail=where)
    least, where = min(_shares(scores["champion"], no_worse(scores), [size for size in _SIZES if size >= 200]))
    yield Figure("Promoted when no worse, from 200 documents, the worst case", least, at_least=0.9, detail=where)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = real_scores(Corpus(pathlib.Path(scratch), None), seed=0)
    np.savez_compressed(sys.argv[1], **{name: bits.astype(np.float32) for name, bits in found.items()})
