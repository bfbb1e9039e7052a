"""Where the steps of curation work: their processes, their files of rows, and a database that spills to disk.

A file of rows holds a few numbers for each document, and is read a bounded part at a time.
"""

import collections
import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

import numpy as np
import numpy.typing as npt

from headrace import storage
from headrace.cache import Cache, verifying_reader
from headrace.datasets.claims import scratch_folder
from headrace.datasets.shard_mapper import Job, ShardMapper
from headrace.meter import Result
from headrace.parallel import FanOut
from headrace.storage import File

Ints = npt.NDArray[np.int64]
Rows = npt.NDArray[np.void]
Record = TypeVar("Record", int, Ints)

_PART_BYTES = 2 << 20

# `record` is a document's number in its source shard, and `length` the bytes of its text. `offset` and `size` say
# where its frame lies in the shard of those that have passed the filters.
_PLACE = [("record", "<i8"), ("offset", "<i8"), ("size", "<i4"), ("length", "<i4")]
PLACE_NAMES = [name for name, _ in _PLACE]
DOCUMENT = np.dtype([*_PLACE, ("hash", "<i8"), ("second_hash", "<i8")])
REMOVAL = np.dtype([*_PLACE, ("reason", "<i4"), ("kept", "<i8")])  # `kept` is the id of what it is a copy of

_RECORD_BITS = 40
# DuckDB needs some memory for each part that it spills, and the parts get more with the rows.
_LEAST_BYTES, _BYTES_A_ROW, _MOST_BYTES = 96 << 20, 8, 4 << 30
_ROWS_AT_ONCE = 1 << 13
USUAL_ROWS_A_SECOND = 5e6  # of a query, for its time left


def document_id(shard: int, record: Record) -> Record:
    """Ids order documents as the manifest does."""
    return shard << _RECORD_BITS | record


def shard_and_record(document: int) -> tuple[int, int]:
    return divmod(document, 1 << _RECORD_BITS)


def read_rows(file: File, dtype: np.dtype[np.void]) -> Iterator[Rows]:
    read = verifying_reader(file)
    step = _PART_BYTES // dtype.itemsize * dtype.itemsize
    return (np.frombuffer(read(offset, step), dtype) for offset in range(0, file.size, step))


@contextlib.contextmanager
def new_file(path: str) -> Iterator[IO[bytes]]:
    with storage.writing(path) as scratch, open(scratch, "wb") as out:
        yield out


def written(path: str) -> File:
    file = storage.stat(path)
    assert file is not None
    return file


def are_intact(*files: File | None) -> bool:
    return all(file == storage.stat(file.path) for file in files if file)


class Database:
    """For grouping over all shards. It spills to disk, so its memory is bounded."""

    def __init__(self, folder: str, rows: int) -> None:
        import duckdb

        memory = min(_LEAST_BYTES + _BYTES_A_ROW * rows, _MOST_BYTES)
        settings: Any = {"memory_limit": f"{memory}B", "threads": 1, "temp_directory": f"{folder}/spilled"}
        settings |= {"autoinstall_known_extensions": False, "preserve_insertion_order": False}
        self.folder = folder
        self.connection = duckdb.connect(config=settings)
        self.connection.execute("SET enable_progress_bar = false")

    def load(self, table: str, parts: Iterable[Mapping[str, npt.NDArray[np.integer]]]) -> bool:
        """Makes a table of these arrays, by their names. False if there are none."""
        import pyarrow as pa

        is_made = False
        for part in parts:  # one at a time, so that an error in reading one reaches the caller as it is
            self.connection.register("part", pa.record_batch(dict(part)))
            self.run(f"INSERT INTO {table} FROM part" if is_made else f"CREATE TABLE {table} AS FROM part")
            self.connection.unregister("part")
            is_made = True
        return is_made

    def run(self, statement: str) -> None:
        self.connection.execute(statement)

    def rows(self, query: str) -> Iterator[tuple[Any, ...]]:
        """Returns once the first rows are there, and so a sort is done."""
        result = self.connection.execute(query)
        later = iter(lambda: result.fetchmany(_ROWS_AT_ONCE), [])
        return itertools.chain(result.fetchmany(_ROWS_AT_ONCE), itertools.chain.from_iterable(later))


@contextlib.contextmanager
def scratch_database(rows: int) -> Iterator[Database]:
    with scratch_folder(tempfile.gettempdir(), os.urandom(8).hex(), wait=False) as folder:
        database = Database(folder, rows)
        with contextlib.closing(database.connection):
            yield database


@dataclasses.dataclass
class Workers:
    cache: Cache
    fan_out: FanOut
    count: int | None = None
    computed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # cache misses, by step

    def map(self, step: str, mapper: ShardMapper[Job, Result], jobs: Sequence[Job]) -> list[Result]:
        results, computed = mapper.map(jobs, self.fan_out, self.count, step)
        self.computed[step] += computed
        return results
