"""Whether curation pays: a model on a dictionary that is mixed with junk and copies, with and without it."""

import random
from collections.abc import Iterator

from benchmarks.data import Corpus
from benchmarks.deliveries import command
from benchmarks.measuring import Figure, measure
from benchmarks.real_corpora import DICTIONARY, dictionary_pages, write_splits
from benchmarks.recipe import TINY_OF_0_2_0

_PAGES, _HELD_OUT, _STEPS, _SEEDS = 4000, 300, 600, 3
# Not gopher_quality: a dictionary has so much punctuation that it would go too.
_RECIPE = ("quality_filters=gopher_repetition,c4,fineweb", "deduplicate=near")


def _junk(pages: list[str], rng: random.Random) -> Iterator[str]:
    """As much again: tables of numbers, menus, stuffed keywords, and twenty pages that are posted over and over."""
    words = " ".join(pages[:200]).split()
    for _ in range(_PAGES // 4):
        yield "\n".join(" | ".join(str(rng.randrange(10**5)) for _ in range(8)) for _ in range(25))
        yield "\n".join(" ".join(rng.choices(words, k=2)).title() for _ in range(120))
        yield f"Buy {' '.join(rng.choices(words, k=3))} online now. " * 40
        yield f"Posted by {rng.choice(words)}: {rng.choice(pages[:20])}"


def run(corpus: Corpus) -> Iterator[Figure]:
    if not DICTIONARY.exists():
        print("  Left out: it needs the package dict-gcide.")
        return
    pages, rng = dictionary_pages(_PAGES + _HELD_OUT), random.Random(0)
    mixed = [*pages[_HELD_OUT:], *_junk(pages[_HELD_OUT:], rng)]
    write_splits(folder := corpus.empty_folder("gcide"), rng.sample(mixed, len(mixed)), pages[:_HELD_OUT])
    shared = [*TINY_OF_0_2_0, f"dataset_path={folder}", f"base_output_directory={corpus.empty_folder('gcide-runs')}"]
    # One tokenizer for both, so that their losses and tokens can be compared. It is the raw run's own.
    shared += [f"tokenizer_path={measure(command, 'tokenizer', *shared)['path']}", f"steps={_STEPS}"]
    for seed in range(_SEEDS):
        seeds = (f"data_shuffle_seed={seed}", f"init_weights_seed={seed}")
        raw, curated = (measure(command, "train", *shared, *seeds, *settings) for settings in ((), _RECIPE))
        tokens = " and ".join(f"{each['stages']['train']['tokens']:,}" for each in (curated, raw))
        detail = f"{curated['eval_loss']:.3f} against {raw['eval_loss']:.3f}, on {tokens} tokens; "
        detail += f"{curated['stages']['curate']['documents_out']:,} of {len(mixed):,} kept"
        yield Figure(
            f"Held-out loss, curated over raw, seed {seed}",
            curated["eval_loss"] / raw["eval_loss"],
            at_most=1,
            detail=detail,
        )
