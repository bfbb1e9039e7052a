import gzip
import importlib
import os
import pathlib
import shutil

import pyarrow.parquet as pq
import pytest

import headrace
from headrace import DataError, SettingsError
from headrace.formats.frames import frame
from headrace.validation import validate
from tests.support import corpus

TEXTS = corpus.documents(400)


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def check(data, cache_dir):
    def check(vocab_size=None, **settings):
        checks = {key: settings.pop(key) for key in list(settings) if key in headrace.CheckOptions.model_fields}
        manifest = headrace.discover(headrace.DataOptions(dataset_path=data, **settings), allow_missing=True)
        return headrace.validate(manifest, headrace.CheckOptions(**checks), vocab_size=vocab_size, cache_dir=cache_dir)

    return check


def errors(report):
    return [(each.kind, each.file and pathlib.Path(each.file), each.offset) for each in report.errors]


def warning(report, kind):
    (found,) = (each for each in report.problems if each.kind == kind)
    assert found.severity == "warning"
    return found


@pytest.mark.parametrize("file_format", corpus.FORMATS)
def test_statistics_are_exact(data, check, file_format):
    train = [*TEXTS, "", TEXTS[3], TEXTS[3]]
    corpus.write_dataset(data, {"train": train, "validation": ["new", TEXTS[7], TEXTS[8], "other"]}, 4, file_format)
    report = check()
    found, lengths = report.statistics["train"], sorted(len(text.encode()) for text in train)
    assert (report.ok, report.records, found.total_length, found.shortest, found.longest) == (
        True,
        403,
        sum(lengths),
        0,
        lengths[-1],
    )
    assert found.median == pytest.approx(lengths[201], rel=0.07)
    assert [warning(report, kind).count for kind in ("empty_documents", "duplicates", "eval_overlap")] == [1, 2, 2]


def test_duplicates_are_the_same_when_counted_in_parts(data, check, monkeypatch):
    monkeypatch.setattr(validate, "HASHES_IN_MEMORY", 37)
    corpus.write_dataset(data, {"train": TEXTS + TEXTS[:150], "validation": TEXTS[300:] + corpus.documents(9, 5)}, 11)
    report = check()
    assert (report.statistics["train"].duplicates, report.overlap) == (150, 100)


@pytest.mark.parametrize(
    ("inside", "kind"), [(1, "corrupt_header"), (9, "corrupt_header"), (20, "corrupt_record"), (-2, "corrupt_record")]
)
def test_a_flipped_byte_is_found_with_file_and_offset(data, check, inside, kind):
    shard = corpus.write_dataset(data, {"train": TEXTS})["train"][2]
    offsets = corpus.record_offsets(shard)
    for record in (0, 50):
        corpus.flip(shard, at := offsets[record + (inside < 0)] + inside)
        assert errors(check()) == [(kind, shard, offsets[record])]
        corpus.flip(shard, at)
    assert check().ok


def test_all_problems_come_at_once(data, check):
    shards = corpus.write_dataset(data, {"train": TEXTS}, 8)["train"]
    last = corpus.record_offsets(shards[1])[-2]
    shards[0].unlink()
    os.truncate(shards[1], shards[1].stat().st_size - 5)
    os.truncate(shards[2], corpus.record_offsets(shards[2])[10])
    os.truncate(shards[3], 0)
    shards[4].write_bytes(gzip.compress("\n".join(TEXTS).encode()))
    expected = [("missing_shard", shards[0], None), ("truncated", shards[1], last), ("count_mismatch", shards[2], None)]
    expected += [("count_mismatch", shards[3], None), ("not_tfrecord", shards[4], 0)]
    assert errors(check()) == errors(check(validation="quick")) == expected
    with pytest.raises(DataError, match=r"(?s)5 errors.*shardLengths.*headrace convert"):
        check().require_ok()


def test_quick_reads_only_the_ends_and_read_time_catches_the_rest(data, check, cache_dir):
    shard = corpus.write_dataset(data, {"train": [*corpus.documents(2000), "long " * 12_000]}, 1)["train"][0]
    corpus.flip(shard, (offset := corpus.record_offsets(shard)[400]) + 20)
    report = check(validation="quick")
    assert report.ok and report.statistics["train"].documents < 200
    with pytest.raises(DataError, match=f"{shard.name}, offset {offset}"):
        corpus.texts_of(report.manifest.train, cache_dir)
    os.truncate(shard, shard.stat().st_size - 5)
    assert [kind for kind, *_ in errors(check(validation="quick"))] == ["truncated"]


@pytest.mark.parametrize(("file_format", "compression"), [("tfrecord", "GZIP"), ("arrayrecord", ""), ("parquet", "")])
@pytest.mark.parametrize("harm", ["flip", "cut"])
def test_damage_is_refused_in_every_format(data, check, file_format, compression, harm):
    shard = corpus.write_dataset(data, {"train": TEXTS}, 2, file_format, compression=compression)["train"][1]
    corpus.flip(shard, 9000) if harm == "flip" else os.truncate(shard, shard.stat().st_size - 5)
    assert {file for _, file, _ in errors(check())} == {shard}


@pytest.mark.parametrize(("file_format", "most_lost"), [("tfrecord", 1), ("arrayrecord", 1), ("parquet", 16)])
def test_skip_leaves_out_only_the_damaged_records_and_not_too_many(data, check, cache_dir, file_format, most_lost):
    shard = corpus.write_dataset(data, {"train": TEXTS}, 2, file_format)["train"][1]
    corpus.flip(shard, 9000)
    damaged = shard.read_bytes()
    report = check(on_bad_data="skip", max_bad_fraction=0.1)
    read = corpus.texts_of(report.require_ok().train, cache_dir, skip_damage=True)
    assert [text for text in TEXTS if text in read] == read
    assert warning(report, "skipped_records").count == 400 - report.records == 400 - len(read) == most_lost
    assert errors(check(on_bad_data="skip", max_bad_fraction=1e-5)) == [("too_much_damage", None, None)]
    assert not check().ok and shard.read_bytes() == damaged


def test_skip_charges_records_that_are_simply_gone(data, check):
    os.truncate(corpus.write_dataset(data, {"train": TEXTS})["train"][0], 0)
    assert not check(on_bad_data="skip").ok
    assert warning(check(on_bad_data="skip", max_bad_fraction=0.3), "skipped_records").count == 100


def test_skip_charges_a_shard_that_cannot_be_opened_in_full(data, check):
    os.truncate(corpus.write_dataset(data, {"train": TEXTS}, 4, "parquet")["train"][0], 0)
    assert not check(on_bad_data="skip").ok
    assert warning(check(on_bad_data="skip", max_bad_fraction=0.3), "skipped_records").count == 100


def test_quick_counts_a_shard_that_is_too_small_for_its_records(data, check):
    shard = corpus.write_dataset(data, {"train": corpus.documents(2000)}, 2)["train"][1]
    os.truncate(shard, corpus.record_offsets(shard)[600])
    assert errors(check(validation="quick")) == [("count_mismatch", shard, None)]


def test_parquet_without_checksums_is_said_to_be_unprotected(data, check):
    corpus.write_dataset(data, {"train": TEXTS}, 1, "parquet")
    assert not check().problems
    pq.write_table(pq.read_table(path := next(data.glob("*parquet*"))), path)
    assert warning(check(), "no_checksums").count == 1


def test_a_payload_that_would_fool_the_block_search_is_refused(data, check):
    inner = b"".join(frame(corpus.example(text)) for text in TEXTS[:60])
    shard = corpus.write_dataset(data, {"train": [*TEXTS[:5], {"text": "outer", "blob": inner}]}, 1)["train"][0]
    assert errors(check(on_bad_data="skip")) == [("nested_frame", shard, corpus.record_offsets(shard)[5])]


def test_odd_records_among_good_ones_are_the_data_s_fault(data, check):
    data.mkdir()
    payloads = [corpus.example("fine"), b"\xff\xff", corpus.example({"body": "x"}), corpus.example({"text": [1]})]
    corpus.write_payloads(data / "x-train.tfrecord", payloads)
    assert [kind for kind, *_ in errors(check())] == ["not_an_example", "missing_column", "wrong_type"]


def test_bytes_that_are_not_utf8_warn_unless_they_are_the_rule(data, check):
    shard = corpus.write_dataset(data, {"train": ["a", b"caf\xe9", "b"]}, 1)["train"][0]
    assert warning(check(), "not_utf8").offset == corpus.record_offsets(shard)[1]
    corpus.write_dataset(data, {"train": [b"\x89PNG\xff", b"\xff\xd8"]}, 1)
    assert [kind for kind, *_ in errors(check())] == ["not_utf8"]


@pytest.mark.parametrize("file_format", corpus.FORMATS)
@pytest.mark.parametrize("validation", ["full", "quick"])
def test_wrong_columns_are_refused_with_those_found(data, check, file_format, validation):
    corpus.write_dataset(data, {"train": [{"body": "a", "ids": [1, 700]}] * 2}, 1, file_format)
    with pytest.raises(SettingsError, match=r"body \(text\), ids \(token ids\). Set train_data_columns"):
        check(validation=validation)
    with pytest.raises(SettingsError, match="Set tokenize_train_data=false"):
        check(validation=validation, train_data_columns=["ids"])
    ids = {"validation": validation, "train_data_columns": ["ids"], "tokenize_train_data": False}
    assert check(vocab_size=701, **ids).ok
    assert "'ids' (token ids) holds the id 700" in check(vocab_size=700, **ids).errors[0].message


def test_a_dataset_of_empty_documents_is_refused(data, check):
    corpus.write_dataset(data, {"train": ["", ""]}, 1)
    assert errors(check()) == [("no_documents", None, None)]


def test_one_new_or_overwritten_shard_costs_one_shard(data, check):
    for at in range(3):
        corpus.write_shard(data / f"x-train.tfrecord-{at}", corpus.documents(20, at))
    assert (check().shards_read, check().shards_read) == (3, 0)
    corpus.write_shard(data / "x-train.tfrecord-3", corpus.documents(20, 0))
    assert (report := check()).shards_read == 1 and report.statistics["train"].duplicates == 20
    corpus.write_shard(data / "x-train.tfrecord-3", corpus.documents(5, 9))
    assert (report := check()).shards_read == 1 and (report.records, report.statistics["train"].duplicates) == (65, 0)


def test_a_cached_result_whose_files_are_gone_or_damaged_is_a_miss(data, check, cache_dir):
    corpus.write_dataset(data, {"train": TEXTS}, 2, compression="GZIP")
    check()
    shutil.rmtree(f"{cache_dir}/copies")
    assert corpus.texts_of((report := check()).manifest.train, cache_dir) == TEXTS and report.shards_read == 2
    for result in pathlib.Path(cache_dir).rglob("result.json"):
        result.write_text("{")
    assert check().shards_read == 2


def test_worker_processes_give_the_same_report(data, check, cache_dir, monkeypatch):
    corpus.flip(corpus.write_dataset(data, {"train": TEXTS})["train"][1], 500)
    alone = check()
    shutil.rmtree(cache_dir)
    monkeypatch.setattr(importlib.import_module("headrace.validation.validate"), "_BYTES_A_SECOND", 1)
    assert check(validation_workers=2) == alone


@pytest.mark.parametrize("file_format", corpus.FORMATS)
def test_a_shard_replaced_after_validation_is_refused_when_read(data, check, cache_dir, file_format):
    shard = corpus.write_dataset(data, {"train": TEXTS}, 2, file_format)["train"][1]
    manifest = check().require_ok()
    corpus.write_shard(shard, TEXTS[:200], file_format)
    with pytest.raises(DataError, match=f"{shard.name} was changed"):
        corpus.texts_of(manifest.train, cache_dir)


@pytest.mark.parametrize("file_format", ["tfrecord", "arrayrecord"])
def test_the_c4_sample(real_data, cache_dir, file_format):
    manifest = headrace.discover(headrace.DataOptions(dataset_path=real_data / "tfds", grain_file_type=file_format))
    found = headrace.validate(manifest, cache_dir=cache_dir).statistics
    assert [(each.documents, each.total_length) for each in found.values()] == [(1000, 2_026_105), (200, 366_736)]


def test_a_shard_that_is_replaced_under_its_old_size_and_time_is_read_again(tmp_path, cache_dir):
    shard = corpus.write_shard(tmp_path / "a", corpus.documents(20))

    def check():
        return headrace.validate(headrace.discover(headrace.DataOptions(grain_train_files=shard)), cache_dir=cache_dir)

    assert check().ok and not check().shards_read
    before = shard.stat()
    corpus.flip(shard, 30)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not check().ok
