"""Copies a shard's held-out documents while it is validated, so that evaluating need not read all the data."""

import contextlib
from typing import IO

from headrace import storage
from headrace.datasets.manifest import Shard
from headrace.datasets.shard_mapper import ShardJob
from headrace.formats.examples import serialize
from headrace.formats.frames import frame
from headrace.formats.hashing import are_held_out, document_hashes
from headrace.formats.interface import Documents


class HoldoutWriter:
    """The copy appears when `stack` closes."""

    def __init__(self, job: ShardJob, stack: contextlib.ExitStack) -> None:
        self._reading, self._stack, self._path = job.reading, stack, job.entry.unused_path("held-out", "tfrecord")
        self._out: IO[bytes] | None = None
        self._records = 0

    def take_from(self, documents: Documents) -> Documents:
        """Returns what is left for training."""
        columns, fraction = self._reading.columns, self._reading.holdout_fraction
        if not fraction:
            return documents
        held_out = are_held_out(document_hashes(documents, columns.token_ids), fraction)
        for record in zip(*documents.only(held_out).columns, strict=True):
            if not self._out:
                scratch = self._stack.enter_context(storage.writing(self._path))
                self._out = self._stack.enter_context(open(scratch, "wb"))  # noqa: SIM115
            values = [ids.tolist() for ids in record] if columns.token_ids else record
            self._out.write(frame(serialize(dict(zip(columns.names, values, strict=True)))))
            self._records += 1
        return documents.only(~held_out)

    def shard(self) -> Shard | None:
        file = storage.stat(self._path) if self._records else None
        return file and Shard(file=file, records=self._records)
