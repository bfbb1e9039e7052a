"""Whether curation pays: a model on a dictionary that is mixed with junk and copies, with and without it."""

import gzip
import json
import pathlib
import random
import re
from collections.abc import Iterator

from benchmarks.data import Corpus
from benchmarks.deliveries import command
from benchmarks.measuring import Figure, measure

DICTIONARY = pathlib.Path("/usr/share/dictd/gcide.dict.dz")  # Debian's dict-gcide
_PAGES, _HELD_OUT, _PAGE_CHARS, _STEPS, _SEEDS = 4000, 300, 1500, 600, 3
# Not gopher_quality: a dictionary has so much punctuation that it would go too.
_RECIPE = ("quality_filters=gopher_repetition,c4,fineweb", "deduplicate=near")
_MARKUP = re.compile(r"\[[^\]]*\]|\\[^\\]*\\|--[A-Z][\w. ]*|[{}]")


def dictionary_pages(count: int) -> list[str]:
    """The definitions, without pronunciations, etymologies and sources."""
    pages = [""]
    for paragraph in gzip.decompress(DICTIONARY.read_bytes()).decode(errors="replace").split("\n\n")[1000:]:
        if len(pages[-1]) > _PAGE_CHARS:
            pages.append("")
        pages[-1] += re.sub(r" (?=[,.;])", "", " ".join(_MARKUP.sub("", paragraph).split())) + "\n"
    return random.Random(0).sample([page.strip() for page in pages], count)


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
    (folder := pathlib.Path(corpus.empty_folder("gcide"))).mkdir(parents=True)
    pages, rng = dictionary_pages(_PAGES + _HELD_OUT), random.Random(0)
    mixed = [*pages[_HELD_OUT:], *_junk(pages[_HELD_OUT:], rng)]
    for name, texts in (("train", rng.sample(mixed, len(mixed))), ("validation", pages[:_HELD_OUT])):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))
    shared = ["tiny", f"dataset_path={folder}", f"base_output_directory={corpus.empty_folder('gcide-runs')}"]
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
