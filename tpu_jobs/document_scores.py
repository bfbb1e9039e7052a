"""Each document's score. A document may lie in many rows, on several hosts, so each host writes its part."""

import io
import tokenize
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from headrace import storage
from headrace.datasets.manifest import Split
from headrace.pipeline.rows import Row

# The shard's place in its set and the position in it name a document for any model.
SCORE = np.dtype([("shard", "<i8"), ("offset", "<i8"), ("tokens", "<i8"), ("bytes", "<i8"), ("bits", "<f8")])
DAMAGE = (ValueError, EOFError, SyntaxError, tokenize.TokenError)  # what `load` raises for a damaged file

ScoreArray = npt.NDArray[np.void]  # of `SCORE`


def document_numbers(scores: ScoreArray) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.intp]]:
    """The distinct documents in file order, and which of them each score is of."""
    places, numbers = np.unique(np.stack([scores["shard"], scores["offset"]], axis=1), axis=0, return_inverse=True)
    return places, numbers.ravel()


def merged(parts: Iterable[ScoreArray]) -> ScoreArray:
    """One score for each document."""
    pieces = np.concatenate([np.zeros(0, SCORE), *parts])
    places, numbers = document_numbers(pieces)
    whole = np.zeros(len(places), SCORE)
    whole["shard"], whole["offset"] = places.T
    for name in ("tokens", "bytes", "bits"):
        whole[name] = np.bincount(numbers, pieces[name], len(places))
    return whole


def save(scores: ScoreArray, path: str) -> None:
    content = io.BytesIO()
    np.save(content, scores)
    storage.write(path, content.getvalue())


def load(path: str) -> ScoreArray:
    return np.asarray(np.load(io.BytesIO(storage.read(path))))


class DocumentScores:
    def __init__(self, split: Split) -> None:
        self._shards = {shard.file.path: number for number, shard in enumerate(split.shards)}
        self.parts: list[ScoreArray] = []

    def add(self, rows: Sequence[Row | None], losses: npt.NDArray[np.float32]) -> None:
        """`losses` are [row, position], starting with these rows."""
        found = []
        for row, of_row in zip(rows, losses, strict=False):
            start = 0
            for path, position, ids, text_bytes, targets in row.window.pieces(row.number) if row else ():
                nats = of_row[start : start + len(ids)].sum(dtype=np.float64)
                start += len(ids)
                found.append((self._shards[path], position, targets, text_bytes, nats / np.log(2)))
        self.parts.append(np.array(found, SCORE))
