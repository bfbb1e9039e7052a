"""What one step of curation has removed from one shard."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import xxhash

from headrace import storage
from headrace.cache import CacheEntry, verified
from headrace.curation.scratch import PLACE_NAMES, REMOVAL, Rows
from headrace.schema import Stored

EXAMPLES_A_REASON = 3
_EXCERPT_CHARS = 200


def excerpt(document: bytes | npt.NDArray[np.integer]) -> str:
    if not isinstance(document, bytes):
        return " ".join(map(str, document[:40].tolist()))
    text = document[: 8 * _EXCERPT_CHARS].decode(errors="replace")
    return f"{text[:_EXCERPT_CHARS]} …" if len(text) > _EXCERPT_CHARS else text


def removal_rows(documents: Rows, reasons: npt.NDArray[np.integer]) -> Rows:
    rows = np.empty(len(documents), REMOVAL)
    rows[PLACE_NAMES] = documents[PLACE_NAMES]
    rows["reason"] = reasons
    rows["kept"] = -1
    return rows


class Count(NamedTuple):
    number: int  # of the reason, in the rows
    documents: int
    length: int
    examples: tuple[tuple[int, str], ...]  # each one's record and start


class Removals(Stored):
    path: str = ""  # of its rows, in the order of their records
    digest: str = ""
    counts: dict[str, Count] = {}

    @classmethod
    def write(
        cls, entry: CacheEntry, parts: Iterable[Rows], reasons: Sequence[str], excerpt_of: Callable[[np.void], str]
    ) -> Self:
        rows = np.concatenate([np.empty(0, REMOVAL), *parts])
        if not len(rows):
            return cls()
        counts = {}
        for number in np.unique(rows["reason"]).tolist():
            own = np.flatnonzero(rows["reason"] == number)
            examples = tuple((int(row["record"]), excerpt_of(row)) for row in rows[own[:EXAMPLES_A_REASON]])
            counts[reasons[number]] = Count(number, len(own), int(rows["length"][own].sum(dtype=np.int64)), examples)
        content = rows.tobytes()
        digest = xxhash.xxh3_128_hexdigest(content)
        path = entry.path(f"removed-{digest}.rows")
        storage.write(path, content)
        return cls(path=path, digest=digest, counts=counts)

    @classmethod
    def cached(cls, entry: CacheEntry) -> Self | None:
        found = entry.load(cls)
        return found if found and found.is_intact() else None

    @property
    def documents(self) -> int:
        return sum(each.documents for each in self.counts.values())

    def is_intact(self) -> bool:
        file = storage.stat(self.path) if self.path else None
        return (file.size if file else 0) == self.documents * REMOVAL.itemsize

    def rows(self) -> Rows:
        return np.frombuffer(storage.read(verified(self.path)) if self.path else b"", REMOVAL)


def rows_of_all(steps: Iterable[Removals]) -> Rows:
    return np.sort(np.concatenate([np.empty(0, REMOVAL), *(each.rows() for each in steps)]), order="record")
