"""Moves a meter by the shares that other processes note of their pieces."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from headrace.datasets.claims import scratch_folder
from headrace.meter import Item, Meter, Result, listening

_SECONDS_BETWEEN_LOOKS = 0.25
_SHARE = np.dtype(np.float32)


class Shares(NamedTuple):
    """A scratch file with a number for each piece."""

    path: str

    def note(self, piece: int, share: float) -> None:
        # A worker on another machine has no such file, and its piece counts once it is finished.
        with contextlib.suppress(OSError), open(self.path, "r+b") as file:
            file.seek(piece * _SHARE.itemsize)
            file.write(np.array(min(share, 1), _SHARE).tobytes())

    def work_on(self, function: Callable[[Item], Result], numbered: tuple[int, Item]) -> Result:
        piece, item = numbered
        with listening(to_shares=lambda share: self.note(piece, share)):
            result = function(item)
        self.note(piece, 1)
        return result


@contextlib.contextmanager
def shared(meter: Meter, sizes: Sequence[int]) -> Iterator[Shares]:
    ended = threading.Event()

    def follow(path: str) -> None:
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            meter.reach(int(np.dot(np.fromfile(path, _SHARE), sizes)))

    with (
        scratch_folder(tempfile.gettempdir(), os.urandom(8).hex(), wait=False) as folder,
        ThreadPoolExecutor(1) as pool,
    ):
        np.zeros(len(sizes), _SHARE).tofile(path := f"{folder}/shares")
        following = pool.submit(follow, path)
        try:
            yield Shares(path)
        finally:
            ended.set()
        following.result()
    meter.finish()
