"""A lane: cursors into the windows of each source, which together yield one row after another."""

import logging
from typing import Protocol

from headrace.errors import DataError
from headrace.pipeline.rows import LeftOut, Row, Window
from headrace.pipeline.spec import PipelineSpec

log = logging.getLogger(__name__)

Cursor = list[int]  # window, row, and the tokens given so far, by which a mixture keeps its weights


class WindowStream(Protocol):
    max_empty_windows: int
    """So many windows in a row without a row mean that the data has none."""

    def resolve(self, number: int, begun: bool) -> int | None:
        """The window that a cursor's number stands for, or None if it is known to be past the last."""
        return number

    def after(self, number: int) -> int:
        return number + 1

    def request(self, number: int) -> None:
        """Says that the window will be needed soon."""

    def get(self, number: int) -> Window | None:
        """None past the last window."""


class SourceReader:
    def __init__(self, stream: WindowStream, cursor: Cursor) -> None:
        self.stream = stream
        self.number, self.row, self.tokens = cursor
        self.window: Window | None = None

    def request(self) -> None:
        if not self.window and (number := self.stream.resolve(self.number, self.row > 0)) is not None:
            self.stream.request(number)

    def _open(self) -> Window | None:
        if (number := self.stream.resolve(self.number, self.row > 0)) is None:
            return None
        self.number = number
        return self.stream.get(number)

    def advance(self, left_out: list[LeftOut]) -> bool:
        """Moves to a window with rows left, noting what the finished ones held beside rows. False at the end."""
        for _ in range(self.stream.max_empty_windows):
            if not (window := self.window or self._open()):
                return False
            if self.row < len(window.rows):
                self.window = window
                return True
            if not window.rows:
                left_out.append(window.left_out)
            self.number, self.row, self.window = self.stream.after(self.number), 0, None
            del window  # it may hold a long document, and so may the next
        raise DataError("No document of two tokens or more is left of the data, so there is nothing to train on.")


class Lane:
    """`step` is the number of batches that the cursors have passed."""

    def __init__(
        self, number: int, readers: list[SourceReader], weights: list[float], spec: PipelineSpec, step: int
    ) -> None:
        self.step, self._readers = step, readers
        self._weights, self._warns = weights, number == 0 and spec.weights_matter
        # Each lane starts at its own point of the mixture's cycle, or whole batches would come from one source.
        self._head_starts = [
            spec.length * ((number + 1) * (source + 1) ** 2 * 0.6180339887498949 % 1) for source in range(len(readers))
        ]
        self._outside_rows: list[LeftOut] = []

    @property
    def cursors(self) -> list[Cursor]:
        return [[reader.number, reader.row, reader.tokens] for reader in self._readers]

    def request(self) -> None:
        for reader in self._readers:
            reader.request()

    def _live_sources(self) -> list[int]:
        return [source for source, reader in enumerate(self._readers) if reader.advance(self._outside_rows)]

    @property
    def exhausted(self) -> bool:
        return not self._live_sources()

    def _share_given(self, source: int) -> float:
        return (self._readers[source].tokens + self._head_starts[source]) / self._weights[source]

    def take(self, count: int) -> tuple[list[Row], list[LeftOut]]:
        """The lane's rows of the next batch, fewer if it is exhausted, and the counts that belong to no row."""
        rows: list[Row] = []
        # Advancing after the last row too means that a saved cursor never stands on a finished window.
        while (live := self._live_sources()) and len(rows) < count:
            if self._warns and len(live) < len(self._readers):
                self._warns = False
                log.warning(
                    f"At step {self.step}, a source of the mixture has given all its epochs, and the others go on "
                    "without it. To keep the weights to the end, set steps and leave num_epoch unset."
                )
            source = min(live, key=self._share_given)
            reader = self._readers[source]
            assert reader.window is not None
            if reader.row == 0:
                self._outside_rows.append(reader.window.left_out)
            rows.append(Row(reader.window, reader.row, source))
            reader.tokens += max(rows[-1].tokens, 1)
            reader.row += 1
        self.step += 1
        outside_rows, self._outside_rows = self._outside_rows, []
        return rows, outside_rows
