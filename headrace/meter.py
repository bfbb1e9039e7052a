"""Lets long work say how far it is. Nobody hears it but a caller that is `listening`.

Work that knows its whole step moves a `Meter`. Code that knows only how far it is through one file calls `note_share`,
which moves the piece of a meter that it runs in, if there is one. Inside a piece, other meters are not heard.
"""

import contextlib
import contextvars
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_BETWEEN_COUNTS = 0.1


class Reached(NamedTuple):
    step: str  # a part of the stage, if it has several
    done: int
    total: int
    unit: str = "bytes"
    usual_rate: float | None = None  # a second, for work that is silent for long


Listener = Callable[[Reached], None]
ShareListener = Callable[[float], None]  # from 0 to 1


class Piece(NamedTuple):
    """A part of a step, which hears how much of it is done."""

    on_share: ShareListener


def _ignore(_: object) -> None: ...


_LISTENER: contextvars.ContextVar[Listener | Piece] = contextvars.ContextVar("listener", default=_ignore)


@contextlib.contextmanager
def listening(listener: Listener | Piece = _ignore) -> Iterator[None]:
    """On this thread, in place of whoever listened before."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def share_listener() -> ShareListener:
    """`note_share` for another thread to call."""
    listener = _LISTENER.get()
    return listener.on_share if isinstance(listener, Piece) else _ignore


def note_share(share: float) -> None:
    share_listener()(share)


def part_of_piece(start: float, stop: float) -> contextlib.AbstractContextManager[None]:
    """For one of several passes over a piece: its shares fall between these two."""
    note = share_listener()
    return listening(Piece(lambda share: note(start + share * (stop - start))))


def followed(read: Callable[[int, int], bytes], file_bytes: int) -> Callable[[int, int], bytes]:
    """For a file that is read from its start to its end."""

    def read_and_note(offset: int, size: int) -> bytes:
        note_share(offset / max(file_bytes, 1))
        return read(offset, size)

    return read_and_note


class Meter:
    """One step of a stage. Any thread may move it."""

    def __init__(self, step: str, total: int, unit: str = "bytes", usual_rate: float | None = None) -> None:
        listener = _LISTENER.get()
        self._listener = _ignore if isinstance(listener, Piece) else listener
        self._lock = threading.RLock()
        self._reached = Reached(step, 0, total, unit, usual_rate)
        self.reach(0)

    def reach(self, done: int, total: int | None = None) -> None:
        """It never goes back. `total` corrects an estimate."""
        with self._lock:
            total = self._reached.total if total is None else total
            self._reached = self._reached._replace(done=min(max(done, self._reached.done), total), total=total)
            if total:
                self._listener(self._reached)

    def add(self, amount: int) -> None:
        with self._lock:
            self.reach(self._reached.done + amount)

    def finish(self) -> None:
        self.reach(self._reached.total)

    def _piece_of(self, size: int) -> Piece:
        added = 0

        def on_share(share: float) -> None:
            nonlocal added
            more = int(min(share, 1) * size) - added
            if more > 0:
                added += more
                self.add(more)

        return Piece(on_share)

    @contextlib.contextmanager
    def piece(self, size: int) -> Iterator[None]:
        """Adds `size` by the end of the block, and before that as `note_share` is called in it."""
        piece = self._piece_of(size)
        with listening(piece):
            yield
        piece.on_share(1)

    def through(self, items: Iterator[Item], size: int) -> Iterator[Item]:
        """The making of these items as a piece, without what the caller does between them."""
        piece = self._piece_of(size)
        while True:
            with listening(piece):
                made = [*itertools.islice(items, 1)]
            if not made:
                return piece.on_share(1)
            yield made.pop()

    def each(self, items: Iterable[Item]) -> Iterator[Item]:
        """Counts them as they pass, and tells of it only now and then, as there may be millions."""
        told_at = time.monotonic()
        for count, item in enumerate(items):
            if time.monotonic() - told_at > _SECONDS_BETWEEN_COUNTS:
                self.reach(count)
                told_at = time.monotonic()
            yield item
        self.finish()

    def counting(
        self, function: Callable[[Item], Result], size_of: Callable[[Item], int] = lambda _: 1
    ) -> Callable[[Item], Result]:
        """The function, with each call as a piece."""

        def call(item: Item) -> Result:
            with self.piece(size_of(item)):
                return function(item)

        return call


def metered(
    step: str, total: int, unit: str = "bytes", usual_rate: float | None = None
) -> contextlib.AbstractContextManager[None]:
    """A step that is one piece."""
    return Meter(step, total, unit, usual_rate).piece(total)
