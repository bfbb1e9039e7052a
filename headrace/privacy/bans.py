"""The documents that a model has to forget, as a file of sorted hashes. It holds no text.

A document is banned by the hash under which the registry knows it, and by one that ignores spacing and letter case.
"""

import functools

import numpy as np
import numpy.typing as npt
import xxhash

from headrace import storage
from headrace.errors import DataError
from headrace.formats.conversations import spoken
from headrace.formats.hashing import are_among, document_hashes
from headrace.formats.interface import Documents, Mask

Hashes = npt.NDArray[np.uint64]


def ban_name(ordered: Hashes) -> str:
    return f"forgotten-{xxhash.xxh3_64_hexdigest(ordered.astype('<u8').tobytes())}.u64"


def write_ban(folder: str, ordered: Hashes) -> None:
    storage.write(f"{folder}/{ban_name(ordered)}", ordered.astype("<u8").tobytes())


@functools.lru_cache(2)
def read_ban(path: str) -> Hashes:
    content = storage.read_from(path, 0)
    hashes = np.frombuffer(content, "<u8", len(content) // 8)
    if not path.endswith(f"/{ban_name(hashes)}"):
        raise DataError(f"{path} is damaged or gone, so forgotten documents cannot be kept out. Restore it.")
    return hashes


def loose_hashes(documents: Documents, token_ids: bool) -> Hashes:
    """The same for a copy with other spacing or capitals, and for a conversation under another system message."""
    if token_ids:
        return document_hashes(documents, token_ids)
    records = (b"".join(map(spoken, record)) for record in zip(*documents.columns, strict=True))
    bare = ("".join(record.decode(errors="replace").casefold().split()).encode() for record in records)
    return np.fromiter((xxhash.xxh3_64_intdigest(each, seed=1) for each in bare), "<u8", len(documents))


def are_banned(documents: Documents, token_ids: bool, ban: Hashes) -> Mask:
    exact, loose = document_hashes(documents, token_ids), loose_hashes(documents, token_ids)
    return are_among(exact, ban) | are_among(loose, ban)
