"""TFRecord shards, plain or compressed. A block is a byte range, and owns the records that start in it."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from headrace import storage
from headrace.cache import Cache, verifying_reader
from headrace.formats import examples, format_by_signature
from headrace.formats.compression import Inflater, inflate_to, is_compressed_tfrecord, seekable_copy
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
    Fields,
    Layout,
    RecordFormat,
    ShardReader,
    Span,
    UnreadableShardError,
)
from headrace.meter import followed
from headrace.storage import File, ReadRange

_HEAD_BYTES = 4096


def _require_tfrecord(file: File, head: bytes) -> None:
    """Tells another kind of file from a TFRecord whose first header is damaged."""
    other = format_by_signature(head)
    if not other and (b"\0\0\0" in head[:12] or len(head) < 4 or find_header(head, 0, len(head)) is not None):
        return
    fix = "If it is JSON Lines, set grain_file_type=jsonl. Of text or CSV, `headrace convert` makes a dataset."
    if other:
        fix = f"It is {other}: set grain_file_type={other}."
    raise UnreadableShardError(file.path, Damage("not_tfrecord", 0, file.size, f"not a TFRecord file. {fix}"))


def _open_plain(file: File) -> tuple[ReadRange, Inflater | None]:
    read = followed(verifying_reader(file), file.size)
    head = read(0, _HEAD_BYTES)
    if header_length(head) is not None:
        return read, None
    head = read(0, _HEAD_BYTES)  # storage may have sent bad bytes once
    if not is_compressed_tfrecord(head):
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


def _joined(chunks: Iterable[Frames]) -> Frames:
    whole = Frames([], [], [])
    for chunk in chunks:
        whole.payloads.extend(chunk.payloads)
        whole.offsets.extend(chunk.offsets)
        whole.damage.extend(chunk.damage)
    return whole


def _end_of(frames: Frames) -> int:
    ends = [(each.offset or 0) + each.size for each in frames.damage]
    return max([frames.offsets[-1] + len(frames.payloads[-1]) + FRAME_BYTES if frames.offsets else 0, *ends])


def _checked_for_blocks(frames: Frames, columns: Columns) -> Documents:
    nested = [
        Damage("nested_frame", offset, 0, "the record holds a TFRecord frame, so blocks would misread it", 0)
        for payload, offset in zip(frames.payloads, frames.offsets, strict=True)
        if 0 in payload and holds_false_header(payload, offset)
    ]
    return examples.extract(frames.payloads, frames.offsets, frames.damage + nested, columns)


class TFRecordReader(ShardReader):
    def __init__(self, layout: Layout) -> None:
        self._read = verifying_reader(layout.file)
        # Fewer, larger requests pay in a bucket; on disk a chunk that fits the processor's cache is faster.
        self._chunk = 8 * CHUNK_BYTES if storage.has_latency(layout.file.path) else CHUNK_BYTES // 4

    def _scan(self, span: Span, start: int, stop: int) -> Iterator[Frames]:
        aligned = start == span.start
        for frames in FrameScanner(self._read, start, stop, aligned=aligned, floor=span.start, chunk=self._chunk):
            # Damage right after a slice is not the slice's.
            yield frames._replace(damage=[each for each in frames.damage if (each.offset or 0) < span.stop])

    def read_blocks(self, span: Span, blocks: range, block_bytes: int, columns: Columns) -> Documents:
        return examples.extract(*_joined(self._scan(span, *span.bytes_of(blocks, block_bytes))), columns)

    def read_all(self, span: Span, columns: Columns) -> Iterator[Documents]:
        return (_checked_for_blocks(frames, columns) for frames in self._scan(span, *span))

    def read_packed(self, span: Span, columns: Columns) -> Iterator[Documents]:
        from headrace.formats.compiled_records import take_records

        at, chunk = span.start, max(self._chunk, CHUNK_BYTES)
        while at < span.stop:
            documents, after = take_records(self._read(at, chunk), at, span.stop, columns)
            if documents:
                yield documents
            else:  # a record that is damaged, long or unusual; more like it tend to follow
                after = min(at + self._chunk, span.stop)
                for frames in self._scan(Span(at, span.stop), at, after):
                    after = max(after, _end_of(frames))
                    yield _checked_for_blocks(frames, columns)
            at = after

    def read_ends(self, span: Span, columns: Columns) -> Documents:
        if span.is_covered_by_ends:
            return examples.extract(*_joined(self._scan(span, *span)), columns)
        head = _joined(self._scan(span, span.start, span.start + END_BYTES))
        floor = max(span.start + END_BYTES, _end_of(head))
        reach, tail = END_BYTES, Frames([], [], [])
        while not (tail.payloads or tail.damage):  # the last record may be long
            start = max(span.stop - reach, floor)
            tail = _joined(self._scan(span, start, span.stop))
            if start == floor:
                break
            reach *= 3
        return examples.extract(*_joined([head, tail]), columns)

    def column_types(self, span: Span) -> dict[str, str]:
        chunks = FrameScanner(self._read, *span, chunk=END_BYTES)
        payloads = next((frames.payloads for frames in chunks if frames.payloads), [b""])
        return examples.column_types(payloads[0])


class Format(RecordFormat):
    open = TFRecordReader

    def lay_out(self, file: File, cache: Cache, columns: Columns | None = None) -> Layout:
        file, lost = seekable_copy(file, cache, "tfrecord", inflate_to) if _open_plain(file)[1] else (file, None)
        return Layout(file=file, extent=file.size, data_bytes=file.size, lost=lost)

    def read_fields(self, file: File, layout: Layout, span: Span, names: Sequence[str]) -> Iterator[Fields]:
        for frames in FrameScanner(verifying_reader(layout.file), *span):
            yield from examples.fields_of(frames.payloads, frames.offsets, names)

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
        return span.count_byte_blocks(block_bytes)
