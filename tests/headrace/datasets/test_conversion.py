import gzip

import pytest

from headrace import DataError, SettingsError, storage
from headrace.datasets.conversion import read_records
from headrace.datasets.writing import writing_dataset
from tests.support import corpus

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
        ("a.jsonl", LINES + '{"text": "cut', DataError, "line 3 is not JSON"),
        ("a.json", '[{"text": "a"}]', DataError, "one object on each line"),
        ("a.jsonl", '{"body": "a"}', SettingsError, "It has: body"),
        ("a.jsonl", '{"text": null}', DataError, "line 1: 'text' is null"),
        ("a.jsonl", '{"text": "\\ud83d"}', DataError, "surrogate"),
        ("a.jsonl", '{"text": "a"}\n{"text": [1]}', DataError, "text in some records"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-5], DataError, "cut off"),
        ("a.txt", LINES, SettingsError, "--format"),
        ("a.csv", "text\na", SettingsError, "is a table"),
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
