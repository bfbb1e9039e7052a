"""Computes the windows of a manifest's split, ahead of need and on several threads."""

import contextlib
import functools
import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grain

from headrace.datasets.blocks import block_sources, sample_digest
from headrace.datasets.manifest import Split
from headrace.formats.interface import Documents
from headrace.growth import fingerprint
from headrace.permutation import shuffled_order
from headrace.pipeline.batches import OpenLane
from headrace.pipeline.lanes import WindowStream
from headrace.pipeline.rows import RowMaker, Window
from headrace.pipeline.tally import Tally
from headrace.pipeline.windows import WindowPlan, default_lanes

_READING_THREADS = 4  # beside the workers, so that waiting for storage never idles one
_MOST_WINDOWS_AHEAD = 8
_MOST_EMPTY_EPOCHS = 64


class _PrefetchingStream:
    def __init__(self, windows: Any, pool: ThreadPoolExecutor | None, ahead: int, max_empty_windows: int) -> None:
        self._windows, self._pool, self._most_ahead = windows, pool, ahead
        self._futures: dict[int, Future[Window]] = {}
        self._ahead = 0
        self.max_empty_windows = max_empty_windows

    def request(self, number: int) -> None:
        if self._pool and number < len(self._windows) and number not in self._futures:
            self._futures[number] = self._pool.submit(self._windows.__getitem__, number)

    def get(self, number: int) -> Window | None:
        if number >= len(self._windows):
            return None
        if not self._pool:
            return self._windows[number]  # type: ignore[no-any-return]
        self.request(number)
        window = self._futures.pop(number).result()
        # Looking ahead starts gently, so that a short run, or a compiling step, does not pay for it.
        self._ahead = min(2 * self._ahead or 1, self._most_ahead)
        for later in range(number + 1, number + 1 + self._ahead):
            self.request(later)
        return window


class ManifestWindows:
    def __init__(self, split: Split, rows: RowMaker, max_bad_fraction: float | None) -> None:
        spec = rows.spec
        self.rows, self._spec, self._split, self._max_bad_fraction = rows, spec, split, max_bad_fraction
        self._sources = block_sources(split, skip_damage=max_bad_fraction is not None)
        self._data_bytes = sum(source.data_bytes for source in self._sources)
        # With no tokenizer and no bucket to wait for, more threads would only contend.
        self._holds_gil = split.columns.token_ids and not any(each.in_bucket for each in self._sources)
        by_size = default_lanes(self._data_bytes, spec.batch_size, spec.length)
        self.lanes = spec.lanes or (1 if spec.seed is None else by_size)  # one lane keeps file order
        self.weights = [source.weight for source in split.sources]
        self._plans = [
            WindowPlan(len(each), each.block_bytes, each.data_bytes, self.lanes, spec.length, self._key(number))
            for number, each in enumerate(self._sources)
        ]
        blocks = [(len(source), source.data_bytes) for source in self._sources]
        self.identity = fingerprint(blocks, self.weights, self.lanes, rows.identity)

    @functools.cached_property
    def data_marks(self) -> dict[str, str]:
        shards = self._split.shards
        known = {"content": [each.digest for each in shards], "ends": [each.ends_digest for each in shards]}
        marks = {kind: fingerprint(digests) for kind, digests in known.items() if all(digests)}
        return marks or {"sample": sample_digest(self._split)}

    def _key(self, source: int) -> tuple[int, int] | None:
        return None if self._spec.seed is None else (self._spec.seed, source)

    def _windows(self, source: int, lane: int, computing: threading.Semaphore) -> "grain.MapDataset[Window]":
        """Each element is a pure function of the manifest, the spec, the lane and its number."""
        plan, key = self._plans[source], self._key(source)

        def compute(number: int, parts: list[Documents]) -> Window:
            with computing:
                window = self.rows.window(parts)
            if number < plan.windows_per_epoch:
                window.outside_rows = functools.reduce(Tally.plus, map(Tally.left_out_of, parts), window.outside_rows)
            return window.reordered(shuffled_order(len(window.rows), *key, lane, number)) if key else window

        numbers = grain.MapDataset.range(plan.count(self._spec.epochs))
        return numbers.map(functools.partial(plan.blocks, lane)).map(self._sources[source].read).map_with_index(compute)

    def rows_per_epoch(self) -> float:
        """An estimate, from the first window of each source."""
        rows = 0.0
        for source, plan in zip(self._sources, self._plans, strict=True):
            blocks = plan.blocks(0, 0)
            rows += len(self.rows.window(source.read(blocks)).rows) * len(source) / max(len(blocks), 1)
        return rows

    def start(self, busy_lanes: int, cleanup: contextlib.ExitStack) -> OpenLane:
        workers, pool = self._spec.workers, None
        if workers:
            pool = ThreadPoolExecutor(1 if self._holds_gil else workers + _READING_THREADS, "headrace-window")
            cleanup.callback(pool.shutdown, wait=False, cancel_futures=True)
        computing = threading.Semaphore(max(workers, 1))
        ahead = min(math.ceil((workers + 1) / max(busy_lanes, 1)), _MOST_WINDOWS_AHEAD)

        def stream(source: int, lane: int) -> WindowStream:
            most_empty = _MOST_EMPTY_EPOCHS * self.lanes * self._plans[source].windows_per_epoch
            return _PrefetchingStream(self._windows(source, lane, computing), pool, ahead, most_empty)

        return lambda lane: [stream(source, lane) for source in range(len(self._plans))]

    def require_tolerable(self, tally: Tally) -> None:
        tally.require_tolerable(self._max_bad_fraction, self._data_bytes)
