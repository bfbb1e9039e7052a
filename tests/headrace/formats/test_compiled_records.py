import itertools
import random
import subprocess
import sys

import pytest

import headrace
from headrace.formats.compiled_records import not_utf8, take_records
from headrace.formats.frames import frame
from headrace.formats.interface import Columns
from headrace.validation import validate as validation
from tests.support import corpus

CRC_AGREES = """if True:
    import random, google_crc32c, numpy
    from headrace.formats.intrinsics import crc32c
    content = random.Random(0).randbytes(300)
    buffer = numpy.frombuffer(content, numpy.uint8)
    print(all(crc32c(buffer, a, b) == google_crc32c.value(content[a:b]) for a in range(9) for b in range(a, 300)))
"""


@pytest.mark.parametrize("processor", ["", "generic"])
def test_the_checksum_is_googles_with_and_without_the_instruction(processor, monkeypatch):
    if processor:
        monkeypatch.setenv("NUMBA_CPU_NAME", processor)
    assert subprocess.run([sys.executable, "-c", CRC_AGREES], capture_output=True, text=True).stdout == "True\n"


def test_all_of_tensorflows_usual_records_take_the_compiled_path(tmp_path):
    rng = random.Random(0)
    records = [
        {"url": "u", "text": text, "ids": [rng.getrandbits(rng.randrange(1, 63)) for _ in range(9)]}
        for text in corpus.documents(200)
    ]
    content = (path := corpus.write_shard(tmp_path / "a", records)).read_bytes()
    texts, end = take_records(content, 0, len(content), Columns(("text", "url"), token_ids=False))
    assert [[*column] for column in texts.columns] == [
        [each[name].encode() for each in records] for name in ("text", "url")
    ]
    assert [*texts.positions, end] == corpus.record_offsets(path)
    ids, _ = take_records(content, 0, len(content), Columns(("ids",), token_ids=True))
    assert [each.tolist() for each in ids.columns[0]] == [each["ids"] for each in records]


def test_utf8_is_judged_as_python_judges_it_at_every_edge():
    edges = [0x41, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0, 0xC1, 0xC2, 0xDF, 0xE0, 0xED, 0xEF, 0xF0, 0xF4, 0xF5]
    tails = [bytes(each) for size in (1, 2, 3) for each in itertools.product(edges, repeat=size)]
    texts = [
        b"a" * (at % 19) + tail + end for at, tail in enumerate(tails) for end in (b"", b"\x80 and then some more text")
    ]
    content = b"".join(frame(headrace.formats.examples.serialize({"t": text})) for text in texts)
    found, _ = take_records(content, 0, len(content), Columns(("t",), token_ids=False))
    assert not_utf8(found.columns[0]) == [
        at for at, text in enumerate(texts) if text.decode(errors="ignore").encode() != text
    ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("token_ids", [False, True])
def test_validation_reports_the_same_by_either_path(tmp_path, monkeypatch, seed, token_ids):
    rng = random.Random(seed)
    odd = [b"\xff", b"", "long " * 300_000, {"other": "a"}, {"text": [-1]}, {"text": []}, b"a" * 9000 + frame(b"x")]
    usual = [{"text": [*text.encode()]} if token_ids else text for text in corpus.documents(500, seed)] * 10
    records = [rng.choice(odd) if rng.random() < 0.001 * seed else each for each in usual]
    path = corpus.write_shard(tmp_path / "a", records)
    for _ in range(seed):
        corpus.flip(path, rng.randrange(path.stat().st_size))
    options = headrace.DataOptions(
        grain_train_files=path, tokenize_train_data=not token_ids, holdout_fraction=0.1 * (seed == 0)
    )
    reports = []
    for least in (0, 1 << 40):
        monkeypatch.setattr(validation, "_PACKED_FROM_BYTES", least)
        report = headrace.validate(headrace.discover(options), cache_dir=f"{tmp_path}/{least}")
        digests = [split.content_fingerprint for _, split in report.manifest.splits()]
        reports.append((sorted(map(str, report.problems)), report.statistics, digests))
    assert reports[0] == reports[1] and report.ok == (seed == 0)


def test_small_data_does_not_load_the_compiler(dataset, tmp_path):
    script = """if True:
        import sys, headrace
        headrace.validate(headrace.discover(headrace.DataOptions(dataset_path=sys.argv[1])), cache_dir=sys.argv[2])
        print("numba" in sys.modules)
    """
    assert (
        subprocess.run([sys.executable, "-c", script, dataset, tmp_path], capture_output=True, text=True).stdout
        == "False\n"
    )
