"""Puts a host's rows on its devices, with metadata through which the hosts tell each other about them.

The metadata rides through the step, so the global token counts, the batch's digest, the end of the data,
a save by the clock and a preemption notice reach every host at the same step, with no message of their own.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
import numpy.typing as npt
import xxhash
from jax.sharding import Mesh

from headrace.pipeline.batches import Step, rows_of
from headrace.pipeline.rows import Batch, RowMaker
from headrace.pipeline.tally import Tally
from tpu_jobs.model.mesh import AXES, sharding
from tpu_jobs.objectives.losses import Arrays

_ROW_NUMBER, _STOP, _SAVE, _SLOW, _SOURCE, _HASH, _TALLY = 0, 1, 2, 3, 4, slice(5, 7), slice(7, None)
_METADATA_WIDTH = 7 + len(Tally._fields)

Words = npt.NDArray[np.uint32]
Inputs = tuple[Arrays, jax.Array]  # of a step: its batch and its metadata


class BatchMetadata(NamedTuple):
    tally: Tally
    digest: str
    stop: bool
    save: bool  # by some host's clock
    slow: bool  # some host's last step took long
    order: npt.NDArray[np.intp]  # where each row of the global batch stands in the step's arrays
    sources: Words  # of each row
    tallies: Words  # [row, field of Tally]


def _row_hashes(batch: Batch, row_maker: type[RowMaker]) -> npt.NDArray[np.uint64]:
    rows = np.concatenate([batch[name] for name in row_maker.step_arrays], axis=1, dtype="<i4")
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), "<u8", len(rows))


def batch_digest(batch: Batch, row_maker: type[RowMaker]) -> str:
    """Of a whole global batch; equal to what the hosts' metadata gives together."""
    return xxhash.xxh3_64_hexdigest(_row_hashes(batch, row_maker).tobytes())


def read_metadata(metadata: jax.Array) -> BatchMetadata:
    rows = np.asarray(metadata).reshape(-1, _METADATA_WIDTH)
    order = np.argsort(rows[:, _ROW_NUMBER])[np.count_nonzero(rows[:, _ROW_NUMBER] == 0) :]  # without the padding
    real = rows[order]
    stop, save, slow = (bool(rows[:, flag].any()) for flag in (_STOP, _SAVE, _SLOW))
    digest, tallies = xxhash.xxh3_64_hexdigest(real[:, _HASH].tobytes()), real[:, _TALLY]
    return BatchMetadata(Tally.of_rows(tallies), digest, stop, save, slow, order, real[:, _SOURCE], tallies)


class BatchPlacer:
    """Rows are padded with empty ones until every device has equally many, so any batch runs on any slice."""

    def __init__(self, mesh: Mesh, batch_size: int, parts: int, length: int, rows: type[RowMaker], hosts: int) -> None:
        self.row_maker, self._names = rows, rows.step_arrays
        self._parts, self._length, self._batch_size, self._hosts = parts, length, batch_size, hosts
        per_device = math.ceil(math.ceil(batch_size / hosts) / (parts * mesh.size // hosts))
        self._rows = per_device * mesh.size
        self._sharding = sharding(mesh, (parts, self._rows), None, AXES)
        self.padded_batch_size = parts * self._rows

    @property
    def first_row(self) -> int:
        """Of this host, in the global batch."""
        return self._batch_size * jax.process_index() // self._hosts

    def abstract(self) -> tuple[dict[str, jax.ShapeDtypeStruct], jax.ShapeDtypeStruct]:
        def array(width: int, dtype: npt.DTypeLike) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self._parts, self._rows, width), dtype, sharding=self._sharding)

        return dict.fromkeys(self._names, array(self._length, np.int32)), array(_METADATA_WIDTH, np.uint32)

    def _padded(self, rows: npt.NDArray[np.integer]) -> npt.NDArray[np.integer]:
        missing = self.padded_batch_size // self._hosts - len(rows)
        return np.pad(rows, ((0, missing), (0, 0))) if missing else rows

    def _place(self, rows: npt.NDArray[np.integer]) -> jax.Array:
        local = rows.reshape(self._parts, -1, rows.shape[1])
        sizes = self._parts, self._rows, rows.shape[1]
        placed: jax.Array = jax.make_array_from_process_local_data(self._sharding, local, sizes)
        return placed

    def put(self, step: Step, stop: bool = False, save: bool = False, slow: bool = False) -> Inputs:
        count, first = len(step.tallies), self.first_row
        metadata = np.zeros((count, _METADATA_WIDTH), "<u4")
        metadata[:, _ROW_NUMBER] = range(first + 1, first + count + 1)
        metadata[:, _HASH] = _row_hashes(step.batch, self.row_maker).view("<u4").reshape(count, 2)
        metadata[:, _TALLY] = np.minimum(step.tallies, 0xFFFFFFFF)
        metadata[:, _SOURCE] = [row.source if row else 0 for row in rows_of(step)] or 0
        metadata = self._padded(metadata)
        metadata[:, [_STOP, _SAVE, _SLOW]] = stop, save, slow
        return {name: self._place(self._padded(step.batch[name])) for name in self._names}, self._place(metadata)
