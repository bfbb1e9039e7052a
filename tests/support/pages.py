"""Generated pages for curation: prose that passes every filter, and prose that is spoiled in known ways.
They depend on nothing but their seeds, so that datatrove's verdicts on them can be kept."""

import itertools
import random

import headrace
from tests.support import corpus

_COMMON = ["the", "of", "and", "to", "with", "that", "have", "be", "in", "for"]
_RARE = [
    "".join(each) for each in itertools.product("bdfklmprstv", ("a", "ei", "o", "u"), "lmnrs", ("a", "en", "is", "ot"))
]


def words(rng, count):
    return [rng.choice(_COMMON if rng.random() < 0.25 else _RARE) for _ in range(count)]


def prose(seed, sentences=20):
    """Sentences of 12 words, two to a line."""
    rng = random.Random(f"prose {seed}")
    made = [f"{' '.join(words(rng, 12)).capitalize()}." for _ in range(sentences)]
    return "\n".join(" ".join(made[at : at + 2]) for at in range(0, sentences, 2))


def with_changed_words(text, count, rng):
    parts = text.split(" ")
    for at in rng.sample(range(len(parts)), count):
        parts[at] = "".join(rng.choices("acegikoquwxyz", k=7))
    return " ".join(parts)


_INSERTS = [
    *("Lorem Ipsum dolor sit.", "Please enable JavaScript {now} here.", "Read our Privacy Policy and agree."),
    *("a { b } c", "{", "Home", "• An item of a list", "- another one", "And then it ended...", "Or so…", "# # # #"),
    *("As shown[12] and noted[citation needed], it is[edit] so.", "", " "),
    *("12 345 678 90 1,5 2.5 %", "  Indented a bit. "),
    *("Don't say it's Mr. Smith's, e.g. at 5 p.m.!", "See https://example.org/a-b/c?d=1, or well-known (U.S.) pages."),
    *("“Naïve café”—très chic 😀.", "日本語の文章です。", "x" * 1001 + " is too long.", "So so so so so so so so."),
]  # fmt: skip


def spoiled(count):
    """Near each rule's threshold, on either side."""
    for seed in range(count):
        rng = random.Random(seed)
        lines = prose(seed, rng.choice([2, 4, 6, 10, 20, 40])).split("\n")
        for _ in range(rng.randrange(3)):
            insert, share = rng.choice([*_INSERTS, *lines[:4]]), rng.choice([0.1, 0.3, 1, 12])
            for _ in range(1 + int(share * len(lines)) % 60):
                unique = f"{' '.join(words(rng, rng.randrange(3)))} " * (seed % 2)
                line = insert + unique if insert.startswith(("•", "-")) else unique + insert
                lines.insert(rng.randrange(len(lines) + 1), line)
        yield rng.choice(["\n", "\n", "\n\n", " "]).join(lines)


def curated(folder, shards, *, sets=None, file_format="jsonl", arguments=None, **options):
    """Writes the shards that are not there yet, and curates all in the folder."""
    for name, records in shards.items():
        corpus.write_shard(folder / f"in/{name}.{corpus.SUFFIXES.get(file_format, file_format)}", records, file_format)
    named = [
        f"{name}={corpus.write_shard(folder / f'{name}.jsonl', texts, 'jsonl')}" for name, texts in (sets or {}).items()
    ]
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=folder / "in/*", eval_sets=named))
    checked = headrace.validate(manifest, cache_dir=folder / ".cache").require_ok()
    options = headrace.CurationOptions(**{"max_removed_fraction": 1} | options)
    return headrace.curate(checked, options, cache_dir=folder / ".cache", **arguments or {})


def kept(report):
    return corpus.texts_of(report.manifest.train, None)


def reasons(report):
    """By record, for one shard."""
    return {each.record: each.reason for each in report.removals()}
