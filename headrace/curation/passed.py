"""The documents of a shard that have passed the filters. The later steps read these, and never the source."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from headrace import storage
from headrace.cache import CacheEntry, verifying_reader
from headrace.curation.removals import Removals, excerpt, rows_of_all
from headrace.curation.scratch import DOCUMENT, Rows, are_intact, read_rows
from headrace.datasets.manifest import Lengths, Shard
from headrace.errors import DataError
from headrace.formats import examples
from headrace.formats.frames import unframe
from headrace.formats.interface import Columns, Layout
from headrace.meter import note_share
from headrace.schema import Added, Stored
from headrace.storage import File

_BATCH_BYTES = 1 << 20
_LONG_BYTES = 128 << 10  # as validation counts them


def with_lengths(so_far: Lengths, lengths: npt.NDArray[np.integer]) -> Lengths:
    squares = sum(length * length for length in lengths[lengths > _LONG_BYTES].tolist())
    longest = int(lengths.max(initial=so_far.longest))
    return Lengths(so_far.total + int(lengths.sum(dtype=np.int64)), longest, so_far.squares + squares)


def as_shard(file: File, records: int, digest: str, lengths: Lengths) -> Shard:
    """As full validation would describe it."""
    layout = Layout(file=file, extent=file.size, data_bytes=file.size)
    return Shard(file=file, records=records, layout=layout, digest=digest, ends_digest=digest, lengths=lengths)


@functools.cache
def row_type(bands: int) -> np.dtype[np.void]:
    return np.dtype([*DOCUMENT.descr, *((f"band_{band}", "<i8") for band in range(bands))])


class Passed(Stored):
    shard: Shard  # TFRecord
    columns: Columns
    rows: File
    bands: int  # how many keys of MinHash each row has
    digest: str  # of the documents and their rows
    removals: Removals
    figures: dict[str, int]  # as `CurationReport` names them
    absent_columns: Annotated[tuple[str, ...], Added(())] = ()  # of those that `keep_where` names
    holds_conversations: Annotated[bool, Added(False)] = False

    def is_intact(self) -> bool:
        return are_intact(self.shard.file, self.rows) and self.removals.is_intact()

    def _parsed(self, frames: list[bytes]) -> list[Any]:
        payloads = [payload for frame in frames if (payload := unframe(frame)) is not None]
        documents = examples.extract(payloads, [0] * len(payloads), [], self.columns)
        if len(documents) != len(frames):
            raise DataError(f"{self.shard.file.path} in the cache is damaged. Remove it, and it is made again.")
        return documents.columns[0]

    def document_at(self, offset: int, size: int) -> Any:
        """Its first column."""
        return self._parsed([verifying_reader(self.shard.file)(offset, size)])[0]

    def excerpt_of(self, row: np.void) -> str:
        return excerpt(self.document_at(int(row["offset"]), int(row["size"])))

    def rows_without(self, removed: Iterable[Removals]) -> Iterator[Rows]:
        gone = rows_of_all(removed)["record"]
        for rows in filter(len, read_rows(self.rows, row_type(self.bands))):
            first, last = np.searchsorted(gone, [rows["record"][0], rows["record"][-1] + 1])
            yield rows[~np.isin(rows["record"], gone[first:last])] if last > first else rows

    def frames_without(self, removed: Iterable[Removals]) -> Iterator[tuple[Rows, list[bytes]]]:
        """Rows and their frames, about a megabyte at a time."""
        read = verifying_reader(self.shard.file)
        batch_bytes = 8 * _BATCH_BYTES if storage.has_latency(self.shard.file.path) else _BATCH_BYTES
        for rows in filter(len, self.rows_without(removed)):
            for batch in np.split(rows, np.flatnonzero(np.diff(rows["offset"] // batch_bytes)) + 1):
                starts = batch["offset"] - batch["offset"][0]
                stops = starts + batch["size"]
                note_share(int(batch["offset"][0]) / self.shard.file.size)
                content = read(int(batch["offset"][0]), int(stops[-1]))
                yield batch, [content[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def texts_without(self, removed: Iterable[Removals]) -> Iterator[tuple[Rows, list[bytes]]]:
        return ((rows, self._parsed(frames)) for rows, frames in self.frames_without(removed))


class Remainder(NamedTuple):
    """What is left of a shard between two steps."""

    passed: Passed
    removed: tuple[Removals, ...] = ()  # since the filters
    unwritten: tuple[Removals, ...] = ()  # since the filters too, but no longer in `passed`

    @property
    def documents(self) -> int:
        return (self.passed.shard.records or 0) - sum(each.documents for each in self.removed)

    @property
    def identity(self) -> list[str]:
        """For cache keys."""
        return [self.passed.digest, *(each.digest for each in self.removed if each.digest)]


def after(remainders: Sequence[Remainder], removed: Sequence[Removals]) -> list[Remainder]:
    return [each._replace(removed=(*each.removed, more)) for each, more in zip(remainders, removed, strict=True)]


class RemainderJob(NamedTuple):
    remainder: Remainder
    entry: CacheEntry
    source_path: str = ""  # for messages

    @property
    def shard(self) -> Shard:
        return self.remainder.passed.shard
