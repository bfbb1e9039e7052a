"""Assembles this host's rows of each global batch from its lanes, as a Grain dataset with a saved state."""

import contextlib
import dataclasses
import logging
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import grain
import numpy as np

from headrace.datasets.manifest import RULES
from headrace.errors import HeadraceError, SettingsError
from headrace.formats.interface import Integers
from headrace.pipeline.lanes import Cursor, Lane, SourceReader, WindowStream
from headrace.pipeline.rows import Batch, LeftOut, Row, RowMaker
from headrace.pipeline.tally import Tally

log = logging.getLogger(__name__)

STATE_VERSION = 1
State = dict[str, Any]
OpenLane = Callable[[int], list[WindowStream]]  # gives a lane's windows, of each source


class WindowSource(Protocol):
    rows: RowMaker
    lanes: int
    weights: list[float]
    identity: str  # equal wherever a cursor means the same

    @property
    def data_marks(self) -> dict[str, str]:
        """Hashes of the data by whatever is known of it, the surest first."""

    def start(self, busy_lanes: int, cleanup: contextlib.ExitStack) -> OpenLane: ...
    def require_tolerable(self, tally: Tally) -> None: ...


@dataclasses.dataclass(frozen=True)
class Step:
    """A batch, with its counts and the state from which the next one follows."""

    batch: Batch
    tallies: Integers  # [row, field of Tally]
    state: State  # after this batch
    _rows: Sequence[Row | None] = dataclasses.field(default=(), repr=False, compare=False)
    filtered_documents: int = 0  # that `with_filter` took out of this host's lanes

    @property
    def tally(self) -> Tally:
        return Tally.of_rows(self.tallies)


def rows_of(step: Step) -> Sequence[Row | None]:
    """Where each row of the batch came from. Not a method, since windows are no part of the public API."""
    return step._rows


class StepIterator(grain.DatasetIterator[Step]):  # type: ignore[misc]
    def __init__(self, source: WindowSource, endless: bool) -> None:
        super().__init__()
        self._cleanup = contextlib.ExitStack()  # first, since `close` follows a failed start too
        spec = source.rows.spec
        self._source, self._spec, self._endless = source, spec, endless
        self._data_marks = source.data_marks
        self._rows_per_lane = spec.batch_size // source.lanes
        self._own = sorted({row // self._rows_per_lane for row in spec.host_rows})
        # To end before the first short batch, a host has to follow every lane.
        self._watch_all = spec.drop_remainder and spec.epochs is not None
        self._followed = list(range(source.lanes)) if self._watch_all else self._own
        self._start_at(0, {})

    def _start_at(self, step: int, cursors: dict[str, list[Cursor]]) -> None:
        self._cleanup.close()
        self._open_lane: OpenLane | None = None
        self._step, self._restored, self._restored_step = step, cursors, step
        self._lanes: dict[int, Lane] = {}
        self._skipped, self._ended = Tally(), False

    def _lane(self, number: int) -> Lane:
        if number not in self._lanes:
            self._open_lane = self._open_lane or self._source.start(len(self._followed), self._cleanup)
            weights, saved = self._source.weights, self._restored.get(str(number))
            cursors, step = (saved, self._restored_step) if saved else ([[0, 0, 0]] * len(weights), 0)
            readers = [SourceReader(*each) for each in zip(self._open_lane(number), cursors, strict=True)]
            self._lanes[number] = Lane(number, readers, weights, self._spec, step)
        return self._lanes[number]

    def _caught_up(self, number: int) -> Lane:
        """A lane that the restored state does not hold is replayed from its start."""
        lane = self._lane(number)
        while lane.step < self._step and not lane.exhausted:
            lane.take(self._rows_per_lane)
        return lane

    def _report_remainder(self, taken: dict[int, tuple[list[Row], list[LeftOut]]]) -> None:
        tokens = sum(row.tokens for rows, _ in taken.values() for row in rows)
        for lane in self._lanes.values():
            while not lane.exhausted:
                tokens += sum(row.tokens for row in lane.take(self._rows_per_lane)[0])
        if tokens:
            log.warning(f"drop_remainder leaves out the last {tokens:,} tokens.")

    def __next__(self) -> Step:
        try:
            return self._next()
        except BaseException as error:
            # A Rust panic is no Exception. It would end Grain's prefetching thread, and its reader would wait for ever.
            if isinstance(error, Exception) or threading.current_thread() is threading.main_thread():
                raise
            raise HeadraceError(f"A worker of the pipeline failed: {type(error).__name__}: {error}") from error

    def _next(self) -> Step:
        if self._ended:
            raise StopIteration
        for number in self._followed:
            self._lane(number).request()
        if self._spec.epochs is not None and not self._endless:
            # The other hosts' lanes are only looked at once this host's own are exhausted.
            in_turn = [*self._followed, *(lane for lane in range(self._source.lanes) if lane not in self._followed)]
            if all(self._caught_up(number).exhausted for number in in_turn):
                self._ended = True
                raise StopIteration
        before = self.get_state() if self._watch_all else {}
        taken = {number: self._caught_up(number).take(self._rows_per_lane) for number in self._followed}
        if self._watch_all and any(len(rows) < self._rows_per_lane for rows, _ in taken.values()):
            self._report_remainder(taken)
            self._start_at(self._step, before["lanes"])
            self._ended = True
            raise StopIteration
        self._step += 1
        return self._assemble(taken)

    def _assemble(self, taken: dict[int, tuple[list[Row], list[LeftOut]]]) -> Step:
        rows: list[Row | None] = []
        tallies = np.zeros((len(self._spec.host_rows), len(Tally._fields)), np.int64)
        filtered = 0
        for at, global_row in enumerate(self._spec.host_rows):
            lane, place = divmod(global_row, self._rows_per_lane)
            lane_rows, outside_rows = taken[lane]
            row = lane_rows[place] if place < len(lane_rows) else None
            rows.append(row)
            if row:
                tallies[at] = row.window.tallies[row.number]
            if outside_rows and place == 0:  # counted by one host, though several may compute the lane
                left_out = Tally.of_rows(np.array([each.tally for each in outside_rows]))
                tallies[at] += left_out
                filtered += sum(each.filtered_documents for each in outside_rows)
                self._skipped = self._skipped.plus(left_out)
                self._source.require_tolerable(self._skipped)
        return Step(self._source.rows.batch(rows), tallies, self.get_state(), rows, filtered)

    def get_state(self) -> State:
        lanes = dict(self._restored) if self._step == self._restored_step else {}
        lanes |= {str(number): lane.cursors for number, lane in self._lanes.items() if lane.step == self._step}
        whose = {"identity": self._source.identity, "data": self._data_marks, "rules": RULES}
        return {"format_version": STATE_VERSION, **whose, "step": self._step, "lanes": lanes}

    def _is_own(self, state: State) -> bool:
        if self._spec.run_checks_states and state.get("rules", 1) < RULES:
            return True  # a correction may have changed the columns, the blocks or the documents
        mine, theirs = self._data_marks, state.get("data", {})
        same_data = next((mine[kind] == theirs[kind] for kind in mine if kind in theirs), True)
        return same_data and state["identity"] == self._source.identity

    def set_state(self, state: State) -> None:
        if state["format_version"] > STATE_VERSION:
            raise SettingsError(f"The pipeline state has format version {state['format_version']}. Upgrade Headrace.")
        if not self._is_own(state):
            raise SettingsError(
                "This state was saved by another pipeline: the data, tokenizer, seed, order_version, lanes or batch "
                "shape differ."
            )
        self._start_at(state["step"], state["lanes"])

    def close(self) -> None:
        self._cleanup.close()
        super().close()


class _PrefetchingIterator(grain.experimental.ThreadPrefetchDatasetIterator):  # type: ignore[misc]
    def close(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then Grain's own modules are gone, and closing would print a traceback
            super().close()


class StepDataset(grain.IterDataset[Step]):  # type: ignore[misc]
    def __init__(self, source: WindowSource, endless: bool) -> None:
        super().__init__()
        self._source, self._endless = source, endless
        self._prefetch = source.rows.spec.prefetch

    def __iter__(self) -> "grain.DatasetIterator[Step]":
        steps = StepIterator(self._source, self._endless)
        return _PrefetchingIterator(steps, self._prefetch) if self._prefetch else steps
