"""Muon beside the best of several AdamW rates, on two real corpora and at three widths, within one epoch."""

import statistics
from collections.abc import Iterator

from benchmarks.data import Corpus
from benchmarks.deliveries import command
from benchmarks.measuring import Figure, Measures, measure
from benchmarks.real_corpora import DICTIONARY, dictionary_pages, source_pages, write_splits
from headrace.run_folder import read_lines

_FEWER, _HELD_OUT = 1.4, 200
# The corpus, the model's width, AdamW's steps and its rates.
_CASES = (
    ("dictionary", 128, 560, "4e-3,8e-3,1.6e-2"),
    ("source code", 128, 560, "4e-3,8e-3,1.6e-2"),
    ("dictionary", 64, 280, "8e-3,1.6e-2,3.2e-2"),
    ("dictionary", 256, 280, "2e-3,4e-3,8e-3"),
)


def _step_seconds(summary: Measures) -> float:
    return statistics.median(line["seconds"] for line in read_lines(f"{summary['run_dir']}/metrics.jsonl"))


def _compare(name: str, settings: list[str], steps: int, rates: str) -> Figure:
    """Muon is not tuned: it takes AdamW's best rate. Each run has a whole schedule of its own."""
    tuned = measure(command, "tune", *settings, f"steps={steps}", "--vary", f"learning_rate={rates}", "--at-once", "3")
    best, own = tuned["best"], ["opt_type=muon", f"steps={round(steps / _FEWER)}"]
    muon = measure(command, "train", *settings, *own, f"learning_rate={best['settings']['learning_rate']}")
    assert muon["stopped_by"] == "steps" and best["steps"] == steps, "the corpus is less than an epoch"
    others = ", ".join(f"{each['eval_loss']:.3f} at {each['settings']['learning_rate']:g}" for each in tuned["trials"])
    detail = f"{muon['eval_loss']:.3f} after {muon['steps']} steps; AdamW after {steps}: {others}"
    return Figure(
        f"Held-out loss over AdamW's, {name}", muon["eval_loss"] / best["eval_loss"], at_most=1, detail=detail
    )


def run(corpus: Corpus) -> Iterator[Figure]:
    if not DICTIONARY.exists():
        print("  Left out: it needs the package dict-gcide.")
        return
    shared = ["tiny", f"base_output_directory={corpus.empty_folder('muon-runs')}", "num_epoch=1", "sample_prompt="]
    for name, pages in (("dictionary", dictionary_pages(6000)), ("source code", source_pages())):
        write_splits(corpus.empty_folder(name), pages[_HELD_OUT:], pages[:_HELD_OUT])
    short = [*shared, f"dataset_path={corpus.folder}/dictionary", "steps=60", "eval_split=none"]
    adamw, muon = (_step_seconds(measure(command, "train", *short, f"opt_type={each}")) for each in ("adamw", "muon"))
    yield Figure(
        "Time of a Muon step over AdamW's", muon / adamw, detail=f"{1e3 * muon:.0f} against {1e3 * adamw:.0f} ms"
    )
    for name, width, steps, rates in _CASES:
        shape = [f"base_emb_dim={width}", f"base_num_query_heads={width // 32}", f"base_mlp_dim={4 * width}"]
        settings = [*shared, *shape, f"dataset_path={corpus.folder / name}"]
        yield _compare(f"{name}, width {width}", settings, steps, rates)
