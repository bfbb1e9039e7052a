"""Counts exact duplicates and train/evaluation overlap from the shards' document hashes."""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from headrace import storage

# Past this many hashes they are spread over scratch files by value, and counted a file at a time.
HASHES_IN_MEMORY = 4_000_000
_READ_AHEAD = 8


class Duplicates(NamedTuple):
    train: int
    eval: int
    overlap: int


def _partitions(paths: Sequence[str], count: int) -> Iterator[Any]:
    bounds = np.array([(part << 64) // count for part in range(1, count)], "<u8")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(_READ_AHEAD) as pool:
        for part in range(count):
            open(f"{scratch}/{part}", "wb").close()
        for start in range(0, len(paths), _READ_AHEAD):
            hashes = np.sort(np.frombuffer(b"".join(pool.map(storage.read, paths[start : start + _READ_AHEAD])), "<u8"))
            for part, values in enumerate(np.split(hashes, np.searchsorted(hashes, bounds))):
                with open(f"{scratch}/{part}", "ab") as out:
                    out.write(values.tobytes())
        for part in range(count):
            yield np.sort(np.fromfile(f"{scratch}/{part}", "<u8"))


def _repeats(ordered: Any) -> int:
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def count_duplicates(train_paths: Sequence[str], eval_paths: Sequence[str], documents: int) -> Duplicates:
    """A duplicate is each copy after the first. Overlap is the evaluation documents that train holds too."""
    count = documents // HASHES_IN_MEMORY + 1
    in_train = in_eval = overlap = 0
    for train, evaluation in zip(_partitions(train_paths, count), _partitions(eval_paths, count), strict=True):
        in_train += _repeats(train)
        in_eval += _repeats(evaluation)
        if len(train):
            nearest = np.minimum(np.searchsorted(train, evaluation), len(train) - 1)
            overlap += int(np.count_nonzero(train[nearest] == evaluation))
    return Duplicates(in_train, in_eval, overlap)
