"""Documents by the hash of their content, which is the same in every format."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from headrace.formats.interface import Documents, Mask, Packed


def _contents(column: list[Any] | Packed, token_ids: bool) -> Iterable[Any]:
    if isinstance(column, Packed):
        return column.views()
    return (np.ascontiguousarray(ids, "<i8") for ids in column) if token_ids else column


def document_hashes(documents: Documents, token_ids: bool) -> npt.NDArray[np.uint64]:
    """64 bits for each record's wanted columns."""
    combined = np.zeros(len(documents), "<u8")
    for column in documents.columns:
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, _contents(column, token_ids)), "<u8", len(documents))
        combined = combined * np.uint64(0x9E3779B97F4A7C15) + hashes
    return combined


def without(documents: Documents, withheld: frozenset[int], token_ids: bool = False) -> Documents:
    """Leaves out, and counts, the documents that have these hashes."""
    if not withheld:
        return documents
    kept = documents.only([each not in withheld for each in document_hashes(documents, token_ids).tolist()])
    kept.withheld = len(documents) - len(kept)
    return kept


def are_held_out(hashes: npt.NDArray[np.uint64], fraction: float) -> Mask:
    """Stored runs depend on this. A larger fraction holds out all that a smaller one does."""
    return hashes < np.uint64(fraction * 2**64)


def are_among(hashes: npt.NDArray[np.uint64], ordered: npt.NDArray[np.uint64]) -> Mask:
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    nearest = np.minimum(np.searchsorted(ordered, hashes), len(ordered) - 1)
    return np.equal(ordered[nearest], hashes)
