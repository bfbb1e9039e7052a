"""Documents by the hash of their content, which is the same in every format."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import xxhash

from headrace.formats.interface import Documents


def document_hashes(documents: Documents, token_ids: bool) -> Any:
    """64 bits for each record's wanted columns."""
    combined = np.zeros(len(documents), "<u8")
    for column in documents.columns:
        values = (ids.astype("<i8").tobytes() for ids in column) if token_ids else column
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, values), "<u8", len(documents))
        combined = combined * np.uint64(0x9E3779B97F4A7C15) + hashes
    return combined


def without(documents: Documents, withheld: frozenset[int]) -> Documents:
    """Leaves out, and counts, the texts that have these hashes."""
    if not withheld:
        return documents
    kept = [each not in withheld for each in document_hashes(documents, False).tolist()]
    *columns, positions = (list(itertools.compress(each, kept)) for each in (*documents.columns, documents.positions))
    return dataclasses.replace(documents, columns=columns, positions=positions, withheld=kept.count(False))
