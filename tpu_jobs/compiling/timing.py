"""Counts the plans that are compiled. The compiler is silent about each, so the time left goes by earlier ones."""

import contextlib
import time
from collections.abc import Iterator

import pydantic

from headrace.cache import Cache
from headrace.meter import Meter
from headrace.schema import Stored
from tpu_jobs.model.architecture import Architecture

_SECONDS_BEFORE_ANY = 60.0  # a guess


class _Timing(Stored):
    seconds: pydantic.PositiveFloat


class PlanMeter:
    """Goes by the last plan of this model and slice, or else by the last of any."""

    def __init__(self, accelerator_type: str, shape: Architecture, plans: int) -> None:
        # In this machine's own cache, as `cache_dir` may be a bucket that slower and faster ones share.
        self._entries = [Cache().entry("compile-times", 1, *key) for key in ((accelerator_type, shape), ())]
        last = None
        with contextlib.suppress(OSError):
            last = next(filter(None, (each.load(_Timing) for each in self._entries)), None)
        self._meter = Meter("", plans, "plans", 1 / (last.seconds if last else _SECONDS_BEFORE_ANY))
        self._done = 0

    def expect(self, more: int) -> None:
        self._meter.reach(self._done, self._done + more)

    @contextlib.contextmanager
    def one(self, others_left: int = 0) -> Iterator[None]:
        self.expect(1 + others_left)
        started = time.perf_counter()
        try:
            yield
        finally:
            self._done += 1
            self.expect(others_left)
        with contextlib.suppress(OSError):  # a home that cannot be written must not stop a run
            timing = _Timing(seconds=time.perf_counter() - started)
            for each in self._entries:
                each.save(timing)
