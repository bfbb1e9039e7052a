"""Which split a file's name and folders say it belongs to."""

import re
from collections.abc import Iterable

from headrace.errors import listed

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_WORDS = {
    VALIDATION: r"validation|valid|val|dev|held[-_ ]?out|hold[-_ ]?out",
    TEST: r"tests?|testing|devtest|evals?|evaluations?",
    TRAIN: r"train|training",
}
_PATTERNS = {
    split: re.compile(rf"(?<![a-z])({words})([-_ ]?(set|data|split))?(?![a-z])") for split, words in _WORDS.items()
}
# As TFDS and the hub name shards: `c4-train.tfrecord-00000-of-01024`, `train_sft-00000-of-00003.parquet`.
_SHARD = re.compile(r"([^-]+-)?(?P<split>[\w-]+?)(\.\w+)?-\d+-of-\d+")
_SPLIT_KEYS = ("split", "subset", "set", "fold", "partition")  # in `key=value`


def usual_split(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return next((split for split, pattern in _PATTERNS.items() if pattern.search(words)), None)


def is_split_name(name: str) -> bool:
    return any(pattern.fullmatch(name.lower()) for pattern in _PATTERNS.values())


def stated_split(path: str) -> str | None:
    """The split as it is spelled in a numbered shard's name."""
    match = _SHARD.match(path.rpartition("/")[2])
    return match["split"] if match else None


def folder_split(name: str) -> str | None:
    key, is_partition, value = name.partition("=")
    if not is_partition:
        return usual_split(name)
    return usual_split(value) if key.lower() in _SPLIT_KEYS else None


def split_of(path: str) -> str | None:
    """Train, validation or test. `path` starts inside the dataset's folder."""
    *folders, name = path.split("/")
    if is_split_name(stem := name.partition(".")[0]) and (own := usual_split(stem)) != TRAIN:
        return own  # even in a folder like `training_data`
    found = [usual_split(stated_split(name) or ""), *map(folder_split, reversed(folders)), usual_split(name)]
    return next(filter(None, found), None)


def names_a_split_outright(path: str) -> bool:
    """True of `valid.jsonl` and `test/0.parquet`, but not of `software-testing.jsonl`."""
    *folders, name = path.split("/")
    parts = [stated_split(name) or name.partition(".")[0], *(folder.rpartition("=")[2] for folder in folders)]
    return any(map(is_split_name, parts))


def _looks_held_out(path: str) -> bool:
    *folders, name = path.split("/")
    # Of `test_corpus-train.tfrecord-00000-of-00001`, the start only names the dataset.
    own = stated if usual_split(stated := stated_split(name) or "") else name
    return any(usual_split(part) in (VALIDATION, TEST) for part in (*folders, own))


def held_out_note(where: str, paths: Iterable[str]) -> list[str]:
    """`paths` are trained on, and start where the user's own naming ends."""
    if not (names := [*filter(_looks_held_out, paths)]):
        return []
    return [f"Training on {where} includes files that are named like held-out data: {listed(names)}."]
