"""TFRecord shards, plain or compressed. A block is a byte range, and owns the records that start in it."""

import sys
from collections.abc import Iterable, Iterator, Sequence

import tenacity

from headrace import storage
from headrace.cache import Cache
from headrace.formats import examples, format_by_signature
from headrace.formats.compression import Inflater, is_compressed
from headrace.formats.frames import (
    CHUNK_BYTES,
    FRAME_BYTES,
    Frames,
    FrameScanner,
    find_header,
    header_length,
    holds_false_header,
)
from headrace.formats.interface import (
    END_BYTES,
    Columns,
    Damage,
    Documents,
    Layout,
    RecordFormat,
    Span,
    UnreadableShardError,
)
from headrace.formats.seekable_copy import seekable_copy
from headrace.storage import File, ReadRange

_HEAD_BYTES = 4096


def _require_tfrecord(file: File, head: bytes) -> None:
    """Tells another kind of file from a TFRecord whose first header is damaged."""
    other = format_by_signature(head)
    if not other and (b"\0\0\0" in head[:12] or len(head) < 4 or find_header(head, 0, len(head)) is not None):
        return
    fix = "If it holds text or JSON Lines, `headrace convert` makes a dataset of it."
    if other:
        fix = f"It is {other}: set grain_file_type={other}."
    raise UnreadableShardError(file.path, Damage("not_tfrecord", 0, file.size, f"not a TFRecord file. {fix}"))


def _open_plain(file: File) -> tuple[ReadRange, Inflater | None]:
    read = storage.range_reader(file)
    head = read(0, _HEAD_BYTES)
    if header_length(head) is not None:
        return read, None
    head = read(0, _HEAD_BYTES)  # storage may have sent bad bytes once
    if not is_compressed(head):
        _require_tfrecord(file, head)
        return read, None
    inflater = Inflater(file)
    _require_tfrecord(file, inflater.read(0, _HEAD_BYTES))
    return inflater.read, inflater


def stream_frames(file: File) -> Iterator[Frames]:
    """All records of a plain or compressed file, in order, without a copy."""
    read, inflater = _open_plain(file)
    yield from FrameScanner(read, 0, sys.maxsize)
    if inflater and inflater.damage:
        yield Frames([], [], [inflater.damage])


@tenacity.retry(  # storage may have sent bad bytes once
    retry=tenacity.retry_if_result(bool),
    stop=tenacity.stop_after_attempt(2),
    retry_error_callback=lambda state: state.outcome and state.outcome.result(),
)
def _inflate_to(file: File, scratch: str) -> Damage | None:
    inflater = Inflater(file)
    with open(scratch, "wb") as out:
        while content := inflater.read(out.tell(), CHUNK_BYTES):
            out.write(content)
    return inflater.damage


def _joined(chunks: Iterable[Frames]) -> Frames:
    whole = Frames([], [], [])
    for chunk in chunks:
        whole.payloads.extend(chunk.payloads)
        whole.offsets.extend(chunk.offsets)
        whole.damage.extend(chunk.damage)
    return whole


class TFRecordReader:
    def __init__(self, layout: Layout) -> None:
        self._read = storage.range_reader(layout.file)
        # Fewer, larger requests pay in a bucket; on disk a chunk that fits the processor's cache is faster.
        self._chunk = 8 * CHUNK_BYTES if storage.in_bucket(layout.file.path) else CHUNK_BYTES // 4

    def _scan(self, span: Span, start: int, stop: int) -> Iterator[Frames]:
        aligned = start == span.start
        for frames in FrameScanner(self._read, start, stop, aligned=aligned, floor=span.start, chunk=self._chunk):
            # Damage right after a slice is not the slice's.
            yield frames._replace(damage=[each for each in frames.damage if (each.offset or 0) < span.stop])

    def read_blocks(self, span: Span, blocks: range, block_bytes: int, columns: Columns) -> Documents:
        origin = span.start - span.start % block_bytes
        start = max(origin + blocks.start * block_bytes, span.start)
        stop = min(origin + blocks.stop * block_bytes, span.stop)
        return examples.extract(*_joined(self._scan(span, start, stop)), columns)

    def read_all(self, span: Span, columns: Columns) -> Iterator[Documents]:
        for payloads, offsets, damage in self._scan(span, *span):
            damage += [
                Damage("nested_frame", offset, 0, "the record holds a TFRecord frame, so blocks would misread it", 0)
                for payload, offset in zip(payloads, offsets, strict=True)
                if 0 in payload and holds_false_header(payload, offset)
            ]
            yield examples.extract(payloads, offsets, damage, columns)

    def read_ends(self, span: Span, columns: Columns) -> Documents:
        if span.is_covered_by_ends:
            return examples.extract(*_joined(self._scan(span, *span)), columns)
        head = _joined(self._scan(span, span.start, span.start + END_BYTES))
        floor = max(
            span.start + END_BYTES,
            *(offset + len(payload) + FRAME_BYTES for payload, offset in zip(head.payloads, head.offsets, strict=True)),
            *((each.offset or 0) + each.size for each in head.damage),
        )
        reach, tail = END_BYTES, Frames([], [], [])
        while not (tail.payloads or tail.damage):  # the last record may be long
            start = max(span.stop - reach, floor)
            tail = _joined(self._scan(span, start, span.stop))
            if start == floor:
                break
            reach *= 3
        return examples.extract(*_joined([head, tail]), columns)

    def column_types(self, span: Span) -> dict[str, str]:
        payloads = next((frames.payloads for frames in self._scan(span, *span) if frames.payloads), [b""])
        return examples.column_types(payloads[0])


class Format(RecordFormat):
    open = TFRecordReader

    def lay_out(self, file: File, cache: Cache) -> Layout:
        file, lost = seekable_copy(file, cache, "tfrecord", _inflate_to) if _open_plain(file)[1] else (file, None)
        return Layout(file=file, extent=file.size, data_bytes=file.size, lost=lost)

    def count_records(self, file: File) -> int:
        return self.positions(file, [])[1]

    def positions(self, file: File, records: Sequence[int]) -> tuple[list[int], int]:
        found: dict[int, int] = {}
        count = end = 0
        for payloads, offsets, damage in stream_frames(file):
            # A damaged record keeps its number, so that the records after it keep theirs.
            extents = [(offset, len(payload) + FRAME_BYTES) for offset, payload in zip(offsets, payloads, strict=True)]
            extents += [(each.offset or 0, each.size) for each in damage if each.records]
            found |= {number: extents[number - count][0] for number in records if 0 <= number - count < len(extents)}
            count += len(extents)
            end = sum(extents[-1]) if extents else end
        return [found.get(number, end) for number in records], count

    def count_blocks(self, layout: Layout, span: Span, block_bytes: int) -> int:
        return -(-span.stop // block_bytes) - span.start // block_bytes if span.stop > span.start else 0
