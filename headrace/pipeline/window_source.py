"""Computes the windows of a manifest's split, ahead of need and on several threads."""

import contextlib
import dataclasses
import functools
import logging
import math
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import grain

from headrace.datasets.blocks import MAX_BLOCK_BYTES, BlockSource, block_sources, sample_digest
from headrace.datasets.manifest import Split
from headrace.formats.interface import Documents, Integers
from headrace.permutation import shuffled_order
from headrace.pipeline.batches import OpenLane
from headrace.pipeline.lanes import Cursor, WindowStream
from headrace.pipeline.rows import RowMaker, Window
from headrace.pipeline.tally import Tally
from headrace.pipeline.text_rows import TextRows
from headrace.pipeline.windows import (
    RepeatingPlan,
    WindowPlan,
    default_lanes,
    epochs_to_fill_a_window,
    most_even_lanes,
    repetition_warnings,
)
from headrace.schema import fingerprint

log = logging.getLogger(__name__)

_READING_THREADS = 4  # beside the workers, so that waiting for storage never idles one
_MOST_WINDOWS_AHEAD = 8
_MOST_BYTES_AHEAD = 64 << 20
_MOST_EMPTY_EPOCHS = 64
_BYTES_PER_TOKEN = 4  # a guess, for a window that lies inside one document


class _PrefetchingStream(WindowStream):
    def __init__(
        self,
        windows: "grain.MapDataset[Window]",
        plan: WindowPlan,
        epochs: int | None,
        pool: ThreadPoolExecutor | None,
        ahead: int,
    ) -> None:
        self._windows, self._plan, self._epochs, self._pool, self._most_ahead = windows, plan, epochs, pool, ahead
        self._futures: dict[int, Future[Window]] = {}
        self._ahead, self.max_empty_windows = 0, _MOST_EMPTY_EPOCHS * plan.lanes * plan.windows_per_epoch

    def resolve(self, number: int, begun: bool) -> int | None:
        return (self._plan.to_go_on if begun else self._plan.to_begin)(number, self._epochs)

    def after(self, number: int) -> int:
        return self._plan.after(number)

    def request(self, number: int) -> None:
        if self._pool and number not in self._futures:
            self._futures[number] = self._pool.submit(self._windows.__getitem__, number)

    def get(self, number: int) -> Window | None:
        if not self._pool:
            return self._windows[number]  # type: ignore[no-any-return]
        self.request(number)
        window = self._futures.pop(number).result()
        # Looking ahead starts gently, so that a short run, or a compiling step, does not pay for it.
        self._ahead = min(2 * self._ahead or 1, self._most_ahead)
        for _ in range(self._ahead):
            later = self.resolve(self.after(number), begun=False)
            if later is None:
                break
            self.request(later)
            number = later
        return window


class ManifestWindows:
    def __init__(self, split: Split, rows: RowMaker, max_bad_fraction: float | None) -> None:
        spec = rows.spec
        self.rows, self._spec, self._split, self._max_bad_fraction = rows, spec, split, max_bad_fraction
        self._sources = block_sources(split, skip_damage=max_bad_fraction is not None)
        of_text = dataclasses.replace(spec, columns=split.only_text().columns)
        self._rows_of = [TextRows(of_text) if each.text_column else rows for each in split.sources]
        self._data_bytes = sum(source.data_bytes for source in self._sources)
        # With no tokenizer and no bucket to wait for, more threads would only contend.
        self._holds_gil = split.columns.token_ids and not any(each.has_latency for each in self._sources)
        self.lanes = spec.lanes or self._default_lanes()
        self.weights = [source.weight for source in split.sources]
        self._plans = [self._plan(source, self._key(number)) for number, source in enumerate(self._sources)]
        blocks = [(len(source), source.data_bytes) for source in self._sources]
        side = [split.holdout_fraction, split.is_held_out] if split.holdout_fraction else []
        self.identity = fingerprint(blocks, self.weights, self.lanes, rows.identity, *side)

    def _default_lanes(self) -> int:
        spec = self._spec
        if spec.seed is None and spec.weights_matter:  # one lane keeps file order
            return 1
        by_size = default_lanes(self._data_bytes, spec.batch_size, spec.length)
        if by_size == 1 or spec.order_version == 1 or spec.truncate:
            return by_size
        even = most_even_lanes(self._split, block_sources(self._split, skip_damage=True), may_probe=True)
        return default_lanes(self._data_bytes, spec.batch_size, spec.length, even)

    def _plan(self, source: BlockSource, key: tuple[int, int] | None) -> WindowPlan:
        spec, block_bytes = self._spec, source.block_bytes
        if spec.order_version > 1 and len(source):
            most = epochs_to_fill_a_window(source.data_bytes, self.lanes, spec.length)
            if spec.pack and most > 1:
                return RepeatingPlan(len(source), self.lanes, most)
            # Parquet's blocks have their own size.
            block_bytes = max(block_bytes, min(source.data_bytes // len(source), 2 * MAX_BLOCK_BYTES))
        return WindowPlan(len(source), block_bytes, source.data_bytes, self.lanes, spec.length, key)

    @functools.cached_property
    def data_marks(self) -> dict[str, str]:
        shards = self._split.shards
        known = {"content": [each.digest for each in shards], "ends": [each.ends_digest for each in shards]}
        marks = {kind: fingerprint(digests) for kind, digests in known.items() if all(digests)}
        return marks or {"sample": sample_digest(self._split)}

    def _key(self, source: int) -> tuple[int, int] | None:
        return None if self._spec.seed is None else (self._spec.seed, source)

    def _read(self, source: int, blocks: Sequence[int] | Integers) -> list[Documents]:
        if not isinstance(self._plans[source], RepeatingPlan):
            return self._sources[source].read(blocks)
        distinct = sorted({*blocks})
        parts = dict(zip(distinct, self._sources[source].read_each(distinct), strict=True))
        return [parts[block] for block in blocks]

    def _windows(self, source: int, lane: int, computing: threading.Semaphore) -> "grain.MapDataset[Window]":
        """Each element is a pure function of the manifest, the spec, the lane and its number."""
        plan, key = self._plans[source], self._key(source)

        def compute(number: int, parts: list[Documents]) -> Window:
            with computing:
                window = self._rows_of[source].window_of(parts)
            left_out = map(Tally.left_out_of, parts[: plan.in_first_epoch(lane, number, len(parts))])
            window.outside_rows = functools.reduce(Tally.plus, left_out, window.outside_rows)
            return window.reordered(shuffled_order(len(window.rows), *key, lane, number)) if key else window

        blocks = grain.MapDataset.range(sys.maxsize).map(functools.partial(plan.blocks, lane))
        return blocks.map(functools.partial(self._read, source)).map_with_index(compute)

    def _first_epoch(self, source: int, lane: int) -> Iterator[int]:
        """The numbers of its windows."""
        plan, epochs = self._plans[source], self._spec.epochs
        number = plan.to_begin(0, epochs)
        while number is not None and plan.in_first_epoch(lane, number, 1):
            yield number
            number = plan.to_begin(plan.after(number), epochs)

    def has_given_all(self, cursors: Mapping[str, list[Cursor]]) -> bool:
        """Whether lanes that stand there have given every document."""
        return all(
            number < window
            for lane, of_sources in cursors.items()
            for source, (window, _, _) in enumerate(of_sources)
            for number in self._first_epoch(source, int(lane))
        )

    def given(self, cursors: Mapping[str, list[Cursor]]) -> Iterator[Documents]:
        """The documents that they have given whole in their first epoch. Only a begun window is tokenized again."""
        for name, of_sources in cursors.items():
            for source, (window, row, _) in enumerate(of_sources):
                lane, plan = int(name), self._plans[source]
                for number in self._first_epoch(source, lane):
                    if number < window:
                        yield from self._read(source, plan.blocks(lane, number))
                if row and plan.in_first_epoch(lane, window, 1):
                    unfinished = self._windows(source, lane, threading.Semaphore())[window].unfinished_after(row)
                    for part in self._read(source, plan.blocks(lane, window)):
                        yield part.only([(part.path, position) not in unfinished for position in part.positions])

    def rows_per_epoch(self) -> float:
        """An estimate, from the first window of each source."""
        rows = 0.0
        for source, plan, maker in zip(self._sources, self._plans, self._rows_of, strict=True):
            blocks = plan.blocks(0, plan.to_begin(0, 1) or 0)
            parts = source.read(blocks)
            found = len(maker.window_of(parts).rows)
            by_blocks = found * len(source) / max(len(blocks), 1)
            rows += self._rows_by_length(source, parts, found) or by_blocks
        return rows

    def _rows_by_length(self, source: BlockSource, parts: list[Documents], rows: int) -> float | None:
        """By blocks, a long document would count for nothing or for far too much."""
        lengths = [shard.lengths for shard in source.shards if shard.lengths]
        if self._spec.order_version == 1 or self._spec.truncate or len(lengths) < len(source.shards):
            return None
        read = sum(len(document) for part in parts for column in part.columns for document in column)
        if not read:
            return sum(each.total for each in lengths) / _BYTES_PER_TOKEN / self._spec.length
        return rows * sum(each.total for each in lengths) / read

    def _warn(self) -> None:
        spec = self._spec
        if spec.epochs is None:
            for warning in repetition_warnings(self._split):
                log.warning("%s", warning)
            return
        even = most_even_lanes(self._split, self._sources, may_probe=False)
        if not spec.truncate and self.lanes > even:
            log.warning(
                f"Some documents are so long that {self.lanes} lanes end far apart, and the last steps run part empty. "
                f"At most data_lanes={int(even)} avoids that, and so does leaving it unset in version 2 of the order."
            )

    def start(self, busy_lanes: int, cleanup: contextlib.ExitStack) -> OpenLane:
        if self._spec.weights_matter and not self._spec.host_index:
            self._warn()
        workers = self._spec.workers
        pool = None
        if workers:
            pool = ThreadPoolExecutor(1 if self._holds_gil else workers + _READING_THREADS, "headrace-window")
            cleanup.callback(pool.shutdown, wait=False, cancel_futures=True)
        computing = threading.Semaphore(max(workers, 1))
        ahead = min(math.ceil((workers + 1) / max(busy_lanes, 1)), _MOST_WINDOWS_AHEAD)
        # Looking ahead past the end of an epoch would hold a very long document several times.
        longest = max((shard.lengths.longest for shard in self._split.shards if shard.lengths), default=0)
        ahead = min(ahead, _MOST_BYTES_AHEAD // max(longest, 1))

        def stream(source: int, lane: int) -> WindowStream:
            windows = self._windows(source, lane, computing)
            return _PrefetchingStream(windows, self._plans[source], self._spec.epochs, pool, ahead)

        return lambda lane: [stream(source, lane) for source in range(len(self._plans))]

    def require_tolerable(self, tally: Tally) -> None:
        tally.require_tolerable(self._max_bad_fraction, self._data_bytes)
