"""Document hashes: searching sorted arrays of them, and the registry's files of them, at eight bytes a document."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from headrace import storage
from headrace.curation.scratch import new_file, written
from headrace.formats.hashing import are_among
from headrace.meter import note_share
from headrace.parallel import IO_THREADS, map_in_threads
from headrace.registry import HashRange

HASH = np.dtype("<u8")
Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

# A night's file under its own name holds the new documents that it trained on. Its others have these endings.
WITHHELD = ".withheld"  # the new documents that would have given an evaluation set away
GATE_RUNS = ".runs"  # no documents, but the runs of the gate's words that its data held in pieces
QUEUE = ".queue"  # all that it could have trained on, the newest first
BY_SHARD = ".shards"  # the same, for putting a shard's documents into quarantine

_PART_DOCUMENTS = 1 << 17


def joined(parts: Iterable[Hashes]) -> Hashes:
    return np.concatenate([np.empty(0, HASH), *parts])


def found_in(ordered: Hashes, parts: Iterable[Hashes]) -> Mask:
    """For each of these distinct, sorted hashes, whether any part holds it."""
    found = np.zeros(len(ordered), bool)
    for part in parts if len(ordered) else ():
        found[np.searchsorted(ordered, part[are_among(part, ordered)])] = True
    return found


def first_places(ordered: Hashes, parts: Iterable[Hashes]) -> NDArray[np.int64]:
    """For each of these distinct, sorted hashes, where it first stands in the parts, or -1."""
    places = np.full(len(ordered), -1)
    start = 0
    for part in parts if len(ordered) else ():
        hits = np.flatnonzero(are_among(part, ordered))
        which, first = np.unique(np.searchsorted(ordered, part[hits]), return_index=True)
        is_first = places[which] < 0
        places[which[is_first]] = start + hits[first[is_first]]
        start += len(part)
    return places


class HashFiles:
    """The files in a folder when it was listed, and those written since. They are read a bounded part at a time."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files = {file.name.removesuffix(".u64"): file for file in storage.list_folder(folder).files}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def names(self) -> list[str]:
        return [*self._files]

    def paths_except(self, names: set[str]) -> list[str]:
        return [file.path for name, file in self._files.items() if name not in names]

    def whole(self, names: Iterable[str]) -> list[HashRange]:
        return [HashRange(name, 0, self._files[name].size // HASH.itemsize) for name in names if name in self]

    def queue_of(self, run_name: str) -> list[HashRange]:
        """A night of 0.2.0 has no queue, and counted all that it met as seen."""
        return self.whole([run_name + QUEUE]) or self.whole([run_name])

    def _read(self, part: HashRange) -> Hashes:
        read = storage.range_reader(self._files[part.name])
        return np.frombuffer(read(part.start * HASH.itemsize, part.documents * HASH.itemsize), HASH)

    def read(self, ranges: Iterable[HashRange]) -> Iterator[Hashes]:
        parts = [
            HashRange(name, start + done, min(_PART_DOCUMENTS, documents - done))
            for name, start, documents in ranges
            if name in self
            for done in range(0, documents, _PART_DOCUMENTS)
        ]
        threads = storage.threads_for(self._folder)
        for at in range(0, len(parts), IO_THREADS):
            note_share(at / len(parts))
            yield joined(map_in_threads(self._read, parts[at : at + IO_THREADS], threads))

    def write(self, name: str, parts: Iterable[Hashes]) -> None:
        path = f"{self._folder}/{name}.u64"
        with new_file(path) as out:
            out.writelines(np.ascontiguousarray(part, HASH).tobytes() for part in parts)
        self._files[name] = written(path)
