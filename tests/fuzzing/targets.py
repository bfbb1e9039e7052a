"""What must hold for any bytes. `python -m tests.fuzzing` searches for exceptions; test_targets.py replays some."""

import contextlib
import gzip
import json
import pathlib
import tempfile

import headrace
from headrace.cache import Cache
from headrace.datasets.split_syntax import parse_split
from headrace.formats import examples, format_for
from headrace.formats.compiled_records import not_utf8, take_records
from headrace.formats.frames import frame
from headrace.formats.interface import MIN_BLOCK_BYTES, Columns, Span
from headrace.storage import stat


def _shard(data):
    """A fuzzer cannot guess checksums, so the input is a recipe: parts to frame, to leave raw, or to damage."""
    content = bytearray()
    for part in filter(None, data[1:].split(b"\xff\xfe")):
        kind, rest = part[0] % 6, part[1:]
        text = rest * (part[0] // 6 * 20 + 1)
        if kind < 2:
            content += (rest, frame(rest))[kind]
        elif kind < 4:
            content += frame(examples.serialize({"text": text[: 3 * MIN_BLOCK_BYTES]}))
        elif kind == 4 and content:
            content[int.from_bytes(rest[:3]) % len(content)] ^= 1 << part[0] % 8
        else:
            content += bytes(part[0] * 40)
    return gzip.compress(content, 1)[: len(data) * 40] if data[:1] == b"z" else bytes(content)


def _as_lists(parts):
    parts = [*parts]
    records = [(int(at), text) for part in parts for at, text in zip(part.positions, part.columns[0])]
    return records, sorted((each for part in parts for each in part.damage), key=lambda each: (each.offset, each.kind))


def tfrecord_reader(data):
    """Only Headrace's errors are raised, and blocks read what a sequential walk reads or report damage."""
    with tempfile.TemporaryDirectory() as folder:
        (path := pathlib.Path(folder, "shard")).write_bytes(_shard(data))
        with contextlib.suppress(headrace.DataError):
            list(headrace.read_sequence_examples(path))
        records, columns = format_for("tfrecord"), Columns(("text",), token_ids=False)
        try:
            layout = records.lay_out(stat(str(path)), Cache(f"{folder}/cache"))
        except headrace.DataError:
            return
        reader, span = records.open(layout), Span(0, layout.extent)
        reader.read_ends(span, columns)
        walked = list(reader.read_all(span, columns))
        assert _as_lists(reader.read_packed(span, columns)) == _as_lists(walked)
        count = records.count_blocks(layout, span, MIN_BLOCK_BYTES)
        blocks = [reader.read_blocks(span, range(at, at + 1), MIN_BLOCK_BYTES, columns) for at in range(count)]
    faults = {damage.kind for part in walked for damage in part.damage}
    if "nested_frame" not in faults:
        assert bool(faults) == any(part.damage for part in blocks)
    if not faults:
        assert [text for part in blocks for text in part.columns[0]] == [t for part in walked for t in part.columns[0]]


def example_parser(data):
    """Parsing many records in one call gives what parsing each alone gives."""
    payloads = data.split(b"\xff\xfe")
    for columns in (Columns(("t",), False), Columns(("t",), True)):
        together = examples.extract(payloads, list(range(len(payloads))), [], columns)
        alone = [examples._extract_one(payload, columns, []) for payload in payloads]
        assert [*map(list, together.columns[0])] == [list(each[0]) for each in alone if isinstance(each, list)]


def compiled_parser(data):
    """What the compiled loops take is what protobuf reads, and they judge UTF-8 as Python does."""
    payloads = data.split(b"\xff\xfe")
    for columns in (Columns(("t",), False), Columns(("t",), True)):
        for start in range(len(payloads)):
            taken, _ = take_records(b"".join(map(frame, payloads[start:])), 0, 1 << 30, columns)
            reference = [
                examples._extract_one(payload, columns, []) for payload in payloads[start : start + len(taken)]
            ]
            assert [[list(value)] for value in taken.columns[0]] == [[*map(list, each)] for each in reference]
    texts, _ = take_records(
        b"".join(frame(examples.serialize({"t": each})) for each in payloads), 0, 1 << 30, Columns(("t",), False)
    )
    assert not_utf8(texts.columns[0]) == [
        at for at, text in enumerate(payloads[: len(texts)]) if text.decode(errors="ignore").encode() != text
    ]


def jsonl_reader(data):
    """Blocks of any size read what a walk reads, and a line that `json` takes gives the same text."""
    with tempfile.TemporaryDirectory() as folder:
        (path := pathlib.Path(folder, "shard")).write_bytes(data[1:].replace(b"\xfe", b"long " * 3000))
        records, columns = format_for("jsonl"), Columns(("t",), token_ids=False)
        try:
            layout = records.lay_out(stat(str(path)), Cache(f"{folder}/cache"))
        except headrace.DataError:
            return
        reader, span, size = records.open(layout), Span(0, layout.extent), layout.extent // (sum(data[:1]) + 1) + 1
        reader.read_ends(span, columns)
        walked = _as_lists(reader.read_all(span, columns))
        blocks = range(records.count_blocks(layout, span, size))
        assert _as_lists(reader.read_blocks(span, range(at, at + 1), size, columns) for at in blocks) == walked
        content = pathlib.Path(layout.file.path).read_bytes()
    for offset, text in walked[0]:
        with contextlib.suppress(ValueError):
            assert (json.loads(content[offset:].splitlines()[0].decode())["t"] or "").encode() == text


def split_parser(data):
    """A split is refused as a wrong setting, or selects records and shards that exist."""
    with contextlib.suppress(headrace.SettingsError):
        for term in parse_split(data.decode(errors="replace"), ["train", "test"]):
            chosen, most = (term.shard_range(7), 7) if term.whole_shards else (term.record_range(1000), 1000)
            assert not chosen or 0 <= chosen[0] <= chosen[-1] < most


TARGETS = {
    target.__name__: target for target in (tfrecord_reader, example_parser, compiled_parser, jsonl_reader, split_parser)
}
SEEDS = {
    "tfrecord_reader": [b"p\x02text\xff\xfe\xf2long text \xff\xfe\x04\x00\x20\x00", b"z\x02text\xff\xfe\x05"],
    "example_parser": [
        b"\xff\xfe".join(examples.serialize({"t": value, "u": b"x"}) for value in values)
        for values in ([b"a", b"bc"], [[1], [300, 2]])
    ],
    "compiled_parser": [
        b"\xff\xfe".join(examples.serialize({"s": [7], "t": value, "u": b"x"}) for value in values)
        for values in (["é€😀 and some plain text after it".encode(), b"b" * 200], [[1, 1 << 62], [300, 2], [-1]])
    ],
    "jsonl_reader": [
        b'\x20{"t": "\xfe\xfe\xfe\r\n\n{"t": "a"}',
        b'\x20{"t": "a\\u00e9\\n", "u": [1]}\r\n\n{"t": "\xfe\xfe\xfe"}\r{"t": null}\n{"t": "\\ud83d"}',
    ],
    "split_parser": [b"train[:10%]+all", b"train[-1shard]", b"test[1_000:-5]", b"train[.5%:2.%]"],
}
