"""A scratch database for grouping over all shards. It spills to disk, so its memory is bounded."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from headrace.datasets.claims import scratch_folder

# DuckDB needs some memory for each part that it spills, and the parts get more with the rows.
_LEAST_BYTES, _BYTES_A_ROW, _MOST_BYTES = 96 << 20, 8, 4 << 30
_ROWS_AT_ONCE = 1 << 13
USUAL_ROWS_A_SECOND = 5e6  # of a query, for its time left


class Database:
    def __init__(self, folder: str, rows: int) -> None:
        import duckdb

        memory = min(_LEAST_BYTES + _BYTES_A_ROW * rows, _MOST_BYTES)
        settings: Any = {"memory_limit": f"{memory}B", "threads": 1, "temp_directory": f"{folder}/spilled"}
        settings |= {"autoinstall_known_extensions": False, "preserve_insertion_order": False}
        self.folder, self.connection = folder, duckdb.connect(config=settings)
        self.connection.execute("SET enable_progress_bar = false")

    def load(self, table: str, parts: Iterable[Mapping[str, Any]]) -> bool:
        """Makes a table of these arrays, by their names. False if there are none."""
        import pyarrow as pa

        batches = (pa.record_batch(dict(part)) for part in parts)
        if (first := next(batches, None)) is None:
            return False
        # A part at a time, so that an error in reading one reaches the caller as it is.
        for number, batch in enumerate(itertools.chain([first], batches)):
            self.connection.register("part", batch)
            self.connection.execute(
                f"INSERT INTO {table} FROM part" if number else f"CREATE TABLE {table} AS FROM part"
            )
        self.connection.unregister("part")
        return True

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
