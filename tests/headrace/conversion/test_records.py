import csv
import gzip
import io
import itertools
import json
import os
import random
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace import DataError, SettingsError, storage
from headrace.conversion.records import read_records
from headrace.datasets.writing import writing_dataset
from tests.support import corpus
from tests.support.commands import Started
from tests.support.in_process import headrace_in_process
from tests.support.meters import heard

LINES = '{"text": "café"}\n{"text": "two\\nlines\u2028", "id": 2}\n'
TEXTS = ["café", "two\nlines\u2028"]


def read(tmp_path, name, content, unit="line", encoding="utf-8-sig", columns=("text",)):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    records = read_records([storage.stat(str(tmp_path / name))], columns, None, unit, encoding)
    return [record["text"].decode() for record in records]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff" + LINES.replace("}\n", "}\r\n\r\n")),
        ("a.ndjson", LINES.rstrip()),
        ("c4-train.00000-of-00001.json.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.jsonl", gzip.compress(LINES.encode(), mtime=0)),
    ],
)
def test_json_lines_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


def test_a_line_that_is_cut_inside_a_character_is_damage_and_not_another_encoding(tmp_path):
    line = '{"text": "日本語"}\n'.encode()
    (tmp_path / "a.jsonl").write_bytes(line * 200 + line[:-4] + b"\n" + line * 200 + line[:-4])
    arguments = ("convert", tmp_path / "a.jsonl", "--to", tmp_path / "out", "--name", "a")
    headrace_in_process(*arguments).refused(3, "line 201: the line is not JSON")
    assert headrace_in_process(*arguments, on_bad_data="skip").ok()["records"] == 400


@pytest.mark.parametrize("other", ["train.csv", "train.jsonl.gz"])
def test_a_folder_with_the_same_data_in_two_forms_is_refused(tmp_path, other):
    (tmp_path / "in").mkdir()
    for name in ("train.jsonl", other):
        (tmp_path / "in" / name).write_text(LINES)
    headrace_in_process("convert", tmp_path / "in", "--to", tmp_path / "out", "--name", "a").refused(2, "same data")


def test_parquet(tmp_path):
    assert read(tmp_path, "a", corpus.write_shard(tmp_path / "source", TEXTS, "parquet").read_bytes()) == TEXTS


@pytest.mark.parametrize(
    ("unit", "expected"), [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\n \nc"])]
)
def test_text_is_cut_into_documents_as_asked(tmp_path, unit, expected):
    assert read(tmp_path, "a.txt", "\ufeffa\r\n b\r\n\r\n \r\nc", unit) == expected


def test_another_encoding_is_named_not_guessed(tmp_path):
    for encoding in ("cp1252", "utf-16"):
        with pytest.raises(DataError, match="line [12].*--encoding"):
            read(tmp_path, "a.txt", "plain\ncafé\n".encode(encoding))
        assert read(tmp_path, "a.txt", "plain\ncafé\n".encode(encoding), encoding=encoding) == ["plain", "café"]


@pytest.mark.parametrize(
    ("name", "content", "error", "message"),
    [
        ("a.jsonl", LINES + '{"text": "cut', DataError, "line 3: the file is cut off"),
        ("a.jsonl", '{"text": "cut\n' + LINES, DataError, "line 1: the line is not JSON.*on_bad_data=skip"),
        ("a.json", '[{"text": "a"}]', DataError, "one object on each line"),
        ("a.jsonl", '{"body": "a"}', SettingsError, "It has: body"),
        ("a.jsonl", '{"text": 1}', DataError, "line 1: 'text' holds a number"),
        ("a.jsonl", '{"text": "a"}\n{"text": [1]}', DataError, "text in some records"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-5], DataError, "cut off"),
        ("a.txt", LINES, SettingsError, "--format"),
        ("a.csv", "id,body\n1,a", SettingsError, "Line 1 has: 'id', 'body'"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", DataError, "line 3: the row has more cells"),
        ("a.csv", 'id,text\n1,a\n2,"cut\nshort', DataError, "line 3: a quotation mark is not closed"),
        ("a.csv", "Ann,ann@example.com\n", SettingsError, "Line 1 has: cells that do not look like names"),
        ("a.csv", "text,id\na,1\ncut sh", DataError, "line 3: the row has 1 of the header's 2 cells"),
        ("a.csv", "text,text\na,b\n", DataError, "several columns"),
        ("a.csv", "text\ncafé\n".encode("utf-16"), DataError, "--encoding"),
        ("a.txt", corpus.LFS_POINTER, DataError, "not downloaded"),
    ],
)
def test_bad_input_names_its_place(tmp_path, name, content, error, message):
    with pytest.raises(error, match=message):
        read(tmp_path, name, content)


def test_a_failed_conversion_leaves_nothing_and_a_finished_one_is_not_overwritten(tmp_path):
    with pytest.raises(DataError, match="no documents"), writing_dataset(str(tmp_path), "x") as writer:
        writer.add_split("train", [{"text": b"a"}])
        writer.add_split("validation", [])
    assert not list(tmp_path.iterdir())
    with writing_dataset(str(tmp_path), "x") as writer:
        writer.add_split("train", [{"text": b"a"}])
    with pytest.raises(SettingsError, match="already holds"), writing_dataset(str(tmp_path), "x"):
        pass


@pytest.mark.parametrize("suffix", corpus.COMPRESSIONS)
def test_each_compression_is_read_and_a_cut_one_is_refused(tmp_path, suffix):
    content = corpus.COMPRESSIONS[suffix](LINES.encode())
    assert read(tmp_path, f"a.jsonl{suffix}", content * 2) == TEXTS * 2
    with pytest.raises(DataError, match="cut off"):
        read(tmp_path, f"a.jsonl{suffix}", content[:-3])


CELLS = ["plain", "with, a comma; and more\ttabs", 'two\nlines and "quotes"', " café "]


def table(separator=",", above="", header=("id", "text"), end="\n", between=()):
    rows = [header, *(row for at, cell in enumerate(CELLS) for row in ([at, cell][-len(header) :], *between))]
    csv.writer(out := io.StringIO(), delimiter=separator, lineterminator=end, quoting=csv.QUOTE_MINIMAL).writerows(rows)
    return above + out.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table()),
        ("a.CSV", "\ufeff" + table(";", end="\r\n")),
        ("a.csv", table(";", above="sep=;\n")),
        ("a.tsv", table("\t", header=(" ID ", "Text"))),
        ("a.csv", table("|", between=[[], ["", ""]])),
        ("a.csv", table(above="Pages, as of May,\n,\n")),
        ("a.csv", table(above="Text\n\n")),
        ("a.csv", table(between=[["id", "text"]])),
        ("a.csv", table(";", header=("text",))),
        ("a.csv.gz", gzip.compress(table().rstrip("\n").encode(), mtime=0)),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == CELLS


def convert(tmp_path, *arguments):
    return headrace_in_process("convert", *arguments, "--to", tmp_path / "out", "--name", "x")


def converted(tmp_path, column="text"):
    return [each[column] for each in headrace.read_examples(tmp_path / "out/x/1.0.0/*train*")]


def test_a_null_is_empty_and_half_a_pair_and_a_cut_line_are_damage(tmp_path):
    lines = ['{"text": null}', '{"text": "a\\ud83d"}', '{"text": "cut', json.dumps({"text": "b" * 5000})]
    (source := tmp_path / "a.jsonl").write_text("\n".join(lines))
    convert(tmp_path, source).refused(3, "a.jsonl, line 2", "half a surrogate pair")
    convert(tmp_path, source, "on_bad_data=skip", "max_bad_fraction=0.0001").refused(3, "2 damaged records")
    result = convert(tmp_path, source, "on_bad_data=skip")
    assert result.ok()["records"] == 2
    assert converted(tmp_path) == [[b""], [b"b" * 5000]]
    assert all(each in result.stderr for each in ("line 2", "line 3", "1 empty document"))


@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
def test_nested_ids_are_converted_without_their_padding(tmp_path, file_format):
    rows = [{"m": {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}}]
    convert(
        tmp_path, corpus.write_shard(tmp_path / f"a.{file_format}", rows, file_format), "--column", "m.input_ids"
    ).ok()
    assert converted(tmp_path, "m.input_ids") == [[5, 6]]


def test_a_hub_folder_gives_its_data_and_not_its_readme(tmp_path):
    for split in ("train", "test"):
        corpus.write_shard(tmp_path / f"hub/data/{split}-00000-of-00001.parquet", [f"of {split}"], "parquet")
    (tmp_path / "hub/README.md").write_text("# A dataset\n" * 1000)
    result = convert(tmp_path, tmp_path / "hub")
    assert result.ok() and converted(tmp_path) == [[b"of train"]] and "test-00000-of-00001" in result.stderr


def test_a_missing_shard_is_refused_however_the_others_are_given(tmp_path):
    paths = [corpus.write_shard(tmp_path / f"in/a-0000{at}-of-00003.jsonl", ["a"], "jsonl") for at in (0, 2)]
    for given in ([tmp_path / "in"], [tmp_path / "in/*.jsonl"], paths):
        convert(tmp_path, *given).refused(3, "a-00001-of-00003.jsonl")
    assert convert(tmp_path, tmp_path / "in/a-0000[02]*").ok()["records"] == 2


def test_a_file_of_code_is_one_document_unless_lines_are_asked_for(tmp_path):
    code = "import os\nprint(os)\n"
    assert read(tmp_path, "a.py", code, unit=None) == [code]
    assert read(tmp_path, "a.py", code, unit="line") == read(tmp_path, "a.txt", code, unit=None) == code.splitlines()


WRITER = """if True:
    import sys, time
    from headrace.datasets.writing import writing_dataset
    with writing_dataset(sys.argv[1], "x", shard_bytes=1) as writer:
        writer.add_split("train", [{"text": b"of the first"}] * 3)
        pauses = iter([0, 0, 600])  # before each shard
        writer.finish(lambda: (pause := next(pauses)) and (open(sys.argv[2], "w"), time.sleep(pause)))
"""


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_a_second_writer_is_refused_and_what_a_killed_one_left_is_cleared(tmp_path, emulator, monkeypatch, where):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    root = str(tmp_path / "out") if where == "disk" else emulator.root
    arguments = "-c", WRITER, root, tmp_path / "paused"
    with Started(*arguments, program=sys.executable, as_json=False, env={"TMPDIR": str(scratch)}) as first:
        first.wait_for((tmp_path / "paused").exists)
        with pytest.raises(SettingsError, match="Another command is writing"), writing_dataset(root, "x"):
            pass
        first.kill_all()
        first.finish()
    assert any("of-00003" in file.name for file in storage.files_under(root))
    with writing_dataset(root, "x") as writer:
        writer.add_split("train", [{"text": b"of the second"}])
    names = ["dataset_info.json", "features.json", "x-train.tfrecord-00000-of-00001"]
    assert [file.name for file in storage.files_under(root)] == names and not os.listdir(scratch)


def test_another_machines_claim_on_a_bucket_holds_until_it_is_abandoned(emulator):
    storage.write(claim := f"{emulator.root}/x/1.0.0/.writing", json.dumps(["other", time.time()]).encode())
    with pytest.raises(SettingsError, match="Another command"), writing_dataset(emulator.root, "x"):
        pass
    storage.write(claim, json.dumps(["other", time.time() - 1000]).encode())
    with pytest.raises(SettingsError, match="Another command"), writing_dataset(emulator.root, "x") as writer:
        writer.add_split("train", [{"text": b"a"}])
        storage.write(claim, json.dumps(["other", time.time()]).encode())  # it took us for dead
    assert not storage.stat(f"{emulator.root}/x/1.0.0/dataset_info.json")


def test_progress_moves_within_each_kind_of_file_and_ends_at_their_stored_size(tmp_path):
    texts = [random.Random(at).randbytes(5000).hex() for at in range(1000)]  # several reads, also when compressed
    (tmp_path / "a.txt").write_text("\n".join(texts))
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress((tmp_path / "a.txt").read_bytes(), 1))
    pq.write_table(pa.table({"text": texts}), tmp_path / "c.parquet", row_group_size=250)
    files = [storage.stat(str(path)) for path in sorted(tmp_path.glob("[abc].*"))]
    with heard() as steps:
        assert sum(1 for _ in read_records(files, ["text"], None, None, "utf-8")) == 3000
    seen = [(each.done, each.total) for each in steps["reading"]]
    edges = [0, *itertools.accumulate(file.size for file in files)]
    assert seen == sorted(seen) and (seen[0], seen[-1]) == ((0, edges[-1]), (edges[-1], edges[-1]))
    assert all(any(start < done < end for done, _ in seen) for start, end in itertools.pairwise(edges))
