import itertools
import json
import pathlib
import random

import pytest
import zstandard

import headrace
from headrace import CheckOptions, DataError, SettingsError
from headrace.formats import json_records
from tests.support import corpus
from tests.support.batches import as_bytes, joined

TEXTS = [*corpus.documents(300), "naïve \u2028 日本語 \U0001f600\r\nend"]
CLEAN = "".join(json.dumps({"id": at, "text": text}, ensure_ascii=False) + "\n" for at, text in enumerate(TEXTS))


def discover(pattern, **options):
    return headrace.discover(headrace.DataOptions(grain_train_files=pattern, **options))


def check(path, content, cache_dir, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return headrace.validate(discover(path), CheckOptions(**options), cache_dir=cache_dir)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", " \n\n"),
        CLEAN.rstrip(),
        CLEAN.replace('\n{"id": 7,', '\n\ufeff{"id": 7,'),
    ],
    ids=["mark", "crlf", "cr", "blank lines", "no last end", "joined files"],
)
def test_each_way_of_saving_gives_the_clean_documents(tmp_path, cache_dir, content):
    report = check(tmp_path / "a.jsonl", content, cache_dir)
    assert not report.problems and corpus.texts_of(report.manifest.train, cache_dir) == TEXTS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "UTF-16"),
        (json.dumps([{"text": "a"}] * 9)[:-20], "not a whole JSON array"),
        (json.dumps({"text": "a"}, indent=2), "indented"),
        (corpus.LFS_POINTER, "not downloaded"),
    ],
    ids=["utf-16", "array", "indented", "pointer"],
)
def test_another_kind_of_file_is_named_and_never_skipped(tmp_path, cache_dir, content, cause):
    corpus.write_shard(tmp_path / "b.json", TEXTS, "jsonl")
    (tmp_path / "a.json").write_bytes(content.encode() if isinstance(content, str) else content)
    report = headrace.validate(
        discover(tmp_path / "*.json"), CheckOptions(on_bad_data="skip", max_bad_fraction=1), cache_dir=cache_dir
    )
    with pytest.raises(DataError, match=f"a.json.*{cause}"):
        report.require_ok()


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("suffix", ["", ".zst"])
def test_each_fault_has_its_file_and_line_and_costs_only_that_line(tmp_path, cache_dir, suffix, end):
    written = ["My export", *CLEAN.split("\n")[:-1]]
    faults = {50: '{"text": "cut', 100: '{"body": "a"}', 150: '{"text": 3}', 200: '{"text": null}'}
    faults |= {250: '{"text": "half \\ud83d"}', len(written): '{"id": 1, "te'}
    content = end.join(faults.get(number, line) for number, line in enumerate(written, 1)).encode()
    path = tmp_path / f"a.jsonl{suffix}"
    report = check(path, corpus.COMPRESSIONS.get(suffix, bytes)(content), cache_dir)
    found = [(each.kind, each.line) for each in report.problems if each.file == str(path)]
    assert found == [
        ("not_json", 1),
        ("not_json", 50),
        ("missing_column", 100),
        ("wrong_type", 150),
        ("not_json", 250),
        ("truncated", 302),
    ]
    assert report.statistics["train"].empty == 1 and f"{path}, line 50: " in str(report.problems[1])
    skipping = headrace.validate(discover(path), CheckOptions(on_bad_data="skip"), cache_dir=cache_dir).require_ok()
    assert skipping.train.records == len(TEXTS) - 5


def test_a_zeroed_block_from_inside_one_text_to_inside_another_is_damage(tmp_path, cache_dir):
    content = b'{"text": "the first' + bytes(4096) + b'the ninth"}\n{"text": "a\\ttab and \\u0000"}\n'
    report = check(tmp_path / "a.jsonl", content, cache_dir)
    assert [(each.kind, each.line) for each in report.problems] == [("not_json", 1)]


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "caf\xe9 au lait"}', "not UTF-8"),
        (b'{"text": "a\ttab"}', "raw tab"),
        (b'{"text": "half \\ud83d"}', "half a surrogate pair"),
        (b'{"text": "half \\ude00"}', "half a surrogate pair"),
        (b'{"text": "cut"', "ends too early"),
        (b'{"text": "a", "b": ' + b"[" * 300 + b"]" * 300 + b"}", "nested deeper"),
    ],
    ids=["cp1252", "tab", "first half", "second half", "cut", "deep"],
)
def test_a_line_that_is_not_json_says_why(tmp_path, cache_dir, line, cause, end):
    (problem,) = check(tmp_path / "a.jsonl", end.join([b'{"text": "a"}', line, b""]), cache_dir).problems
    assert (problem.kind, problem.line) == ("not_json", 2) and cause in problem.message


def test_a_fault_that_quick_validation_leaves_is_named_by_its_line_when_it_is_read(tmp_path, cache_dir):
    written = CLEAN.split("\n")
    written[150] = written[150][:-9]
    manifest = check(tmp_path / "a.jsonl", "\n".join(written), cache_dir, validation="quick").require_ok()
    with pytest.raises(DataError, match="a.jsonl, line 151: the line is not JSON"):
        corpus.texts_of(manifest.train, cache_dir)


@pytest.mark.parametrize("suffix", corpus.COMPRESSIONS)
def test_a_compressed_file_cut_or_flipped_anywhere_is_damage(tmp_path, cache_dir, suffix):
    compress = (
        zstandard.ZstdCompressor(write_checksum=True).compress if suffix == ".zst" else corpus.COMPRESSIONS[suffix]
    )
    first, rng = compress(CLEAN.encode()), random.Random(0)
    whole = first + compress(b'{"text": "of a second stream"}\n')
    assert check(tmp_path / f"whole.jsonl{suffix}", whole, cache_dir).records == len(TEXTS) + 1
    for size in (len(whole) - 1, len(first) + 2, len(first) - 1, *rng.sample(range(20, len(first)), 3)):
        report = check(tmp_path / f"{size}.jsonl{suffix}", whole[:size], cache_dir, validation="quick")
        assert {each.kind for each in report.errors} & {"truncated", "corrupt_compression"}
    for at in (len(first), len(first) // 2):
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        assert "corrupt_compression" in {
            each.kind for each in check(tmp_path / f"f{at}.jsonl{suffix}", flipped, cache_dir).errors
        }


def test_a_line_over_the_limit_costs_only_itself(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_RECORD_BYTES", 3 << 20)
    texts = ["a", "b" * (2 << 20), "c" * (4 << 20), "d"]
    report = headrace.validate(discover(corpus.write_shard(tmp_path / "a.jsonl", texts, "jsonl")), cache_dir=cache_dir)
    assert [(each.kind, each.line) for each in report.errors] == [("record_too_large", 3)]
    assert corpus.texts_of(report.manifest.train, cache_dir, skip_damage=True) == [*texts[:2], "d"]


def test_an_array_is_read_and_sliced_and_one_over_the_limit_is_refused(tmp_path, cache_dir, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.json").write_text(json.dumps([{"text": each} for each in TEXTS], indent=1))
    sliced = headrace.discover(headrace.DataOptions(dataset_path=tmp_path / "data", train_split="train[1:3]"))
    assert corpus.texts_of(headrace.validate(sliced, cache_dir=cache_dir).manifest.train, cache_dir) == TEXTS[1:3]
    monkeypatch.setattr("headrace.formats.jsonl.MAX_JSON_ARRAY_BYTES", 20)
    with pytest.raises(DataError, match="a JSON array over the limit.*jq -c"):
        headrace.validate(discover(tmp_path / "data/train.json"), cache_dir=str(tmp_path / "other")).require_ok()


def test_a_wrong_column_lists_the_nested_ones_and_a_dotted_name_reaches_them(tmp_path, cache_dir):
    path = corpus.write_shard(
        tmp_path / "a.jsonl", [{"m": {"body": "a"}, "n": 1}, {"m": None}, {"m.body": "c"}], "jsonl"
    )
    with pytest.raises(SettingsError, match=r"m.body \(text\), n \(a number\)"):
        headrace.validate(discover(path), cache_dir=cache_dir)
    assert corpus.texts_of(discover(path, train_data_columns=["m.body"]).train, cache_dir) == ["a", "", "c"]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_slice_counts_lines(tmp_path, cache_dir, suffix):
    for at in range(2):
        corpus.write_shard(tmp_path / f"data/train-{at}.jsonl{suffix}", TEXTS[at * 100 : at * 100 + 100], "jsonl")
    options = headrace.DataOptions(dataset_path=tmp_path / "data", train_split="train[30:150]")
    manifest = headrace.validate(headrace.discover(options), cache_dir=cache_dir).require_ok()
    assert corpus.texts_of(manifest.train, cache_dir) == TEXTS[30:150]


def test_from_a_bucket_it_is_shuffled_split_over_hosts_and_resumed(tmp_path, emulator, tokenizer_path):
    for at, suffix in enumerate(["", ".zst", ".gz"]):
        path = corpus.write_shard(tmp_path / f"{at}.jsonl{suffix}", corpus.documents(300, at), "jsonl")
        emulator.put(f"{emulator.root}/data/{path.name}", pathlib.Path(path).read_bytes())
    options = headrace.DataOptions(dataset_path=f"{emulator.root}/data")
    manifest = headrace.validate(headrace.discover(options), cache_dir=f"{emulator.root}/cache").require_ok()

    def builder(**hosts):
        tokens = headrace.PipelineBuilder(manifest, **hosts).with_tokenization(headrace.load_tokenizer(tokenizer_path))
        return tokens.with_shuffling(3, order_version=2).with_shift().with_batching(8, 512, lanes=2)

    steps = list(builder().build_steps())
    assert sum(step.tally.documents for step in steps) == 900
    halves = zip(*(builder(host_index=host, host_count=2).build() for host in range(2)), strict=True)
    assert as_bytes(map(joined, halves)) == as_bytes(step.batch for step in steps)
    resumed = iter(builder().build())
    resumed.set_state(steps[9].state)
    assert as_bytes(itertools.islice(resumed, 5)) == as_bytes(step.batch for step in steps[10:15])
