"""The untuned run beside 0.2.0's AdamW at its best rate, on a corpus and a seed that the recipe was not chosen on."""

import os
from collections.abc import Iterator

from benchmarks.data import Corpus
from benchmarks.measuring import Figure, Measures, run_headrace
from benchmarks.real_corpora import FOLDOC, foldoc_pages, write_splits

_FEWER, _HELD_OUT, _STEPS, _SEED = 1.4, 200, 280, 7
_WIDTHS = os.environ.get("HEADRACE_WIDTHS", "128,256,384")
_RATE_TIMES_WIDTH = 1.0  # of the middle one of AdamW's three
OF_0_2_0 = ["opt_type=adamw", "lr_schedule_type=cosine", "adam_b1=0.9", "adam_weight_decay=0.1", "init_scale=1"]
TINY_OF_0_2_0 = ["tiny", *OF_0_2_0, "learning_rate=3e-3"]


def _at_width(shared: list[str], width: int) -> Iterator[Figure]:
    shape = [f"base_emb_dim={width}", f"base_num_query_heads={width // 32}", f"base_mlp_dim={4 * width}"]

    def train(steps: int, *settings: str) -> Measures:
        summary = run_headrace("train", *shared, *shape, f"steps={steps}", *settings)
        assert summary["stages"]["train"]["documents"] < summary["stages"]["validate"]["records"], "data was repeated"
        return summary

    def listed(losses: dict[float, float]) -> str:
        return ", ".join(f"{loss:.3f} at {rate:.2g}" for rate, loss in sorted(losses.items()))

    rates = (factor * _RATE_TIMES_WIDTH / width for factor in (0.5, 1, 2))
    adamw = {rate: train(_STEPS, *OF_0_2_0, f"learning_rate={rate}")["eval_loss"] for rate in rates}
    untuned = train(steps := round(_STEPS / _FEWER))
    loss, rate = untuned["eval_loss"], untuned["stages"]["train"]["learning_rate"]
    detail = f"{loss:.3f} at {rate:g} after {steps} steps; AdamW after {_STEPS}: {listed(adamw)}"
    yield Figure(
        f"Held-out loss over AdamW's best, width {width}", loss / min(adamw.values()), at_most=1, detail=detail
    )
    others = {each: train(steps, f"learning_rate={each}")["eval_loss"] for each in (rate / 2, rate * 2)}
    gain = 100 * (1 - min(others.values()) / loss)
    yield Figure(f"Percent gained by half or twice the rate, width {width}", gain, at_most=1, detail=listed(others))


def _on_repeated_data(shared: list[str]) -> Figure:
    ours, usual_decay, adamw = (
        run_headrace("train", *shared, "num_epoch=8", *settings)
        for settings in ([], ["adam_weight_decay=0.1"], [*OF_0_2_0, "learning_rate=3e-3"])
    )
    detail = f"{ours['eval_loss']:.3f} against {adamw['eval_loss']:.3f} after {ours['steps']} steps"
    detail += f"; with a weight decay of 0.1, {usual_decay['eval_loss']:.3f}"
    return Figure("Held-out loss over AdamW's, after 8 passes", ours["eval_loss"] / adamw["eval_loss"], None, 1, detail)


def run(corpus: Corpus) -> Iterator[Figure]:
    if not FOLDOC.exists():
        print("  Left out: it needs the package dict-foldoc.")
        return
    pages = foldoc_pages()
    write_splits(data := corpus.empty_folder("foldoc"), pages[_HELD_OUT:], pages[:_HELD_OUT])
    write_splits(little := corpus.empty_folder("foldoc-part"), pages[_HELD_OUT:][:150], pages[:_HELD_OUT])
    shared = ["tiny", f"base_output_directory={corpus.empty_folder('recipe-runs')}", "sample_prompt="]
    shared += [f"init_weights_seed={_SEED}", f"data_shuffle_seed={_SEED}"]
    yield _on_repeated_data([*shared, f"dataset_path={little}", "vocab_size=2048"])
    for width in _WIDTHS.split(","):
        yield from _at_width([*shared, f"dataset_path={data}"], int(width))
