import pathlib

import pytest

import headrace
from headrace import CheckOptions, CurationOptions, DataError
from tests.support import corpus, pages
from tests.support.commands import contents

TEXTS = [pages.prose(at) if at % 7 else "Too short." for at in range(60)]
OPTIONS = CurationOptions(quality_filters="gopher_quality", deduplicate="near")


@pytest.mark.parametrize("file_format", [*corpus.FORMATS, "jsonl"])
def test_a_record_has_its_number_in_the_file_in_every_format_and_in_a_slice(tmp_path, cache_dir, file_format):
    corpus.write_shard(tmp_path / f"d/train.{corpus.SUFFIXES.get(file_format, 'jsonl')}", TEXTS, file_format)
    before = contents(tmp_path / "d")
    manifest = headrace.discover(headrace.DataOptions(dataset_path=tmp_path / "d", train_split="train[10:50]"))
    report = headrace.curate(manifest, OPTIONS, cache_dir=cache_dir)
    assert [*pages.reasons(report)] == [14, 21, 28, 35, 42, 49] and contents(tmp_path / "d") == before
    assert pages.kept(report) == [text for text in TEXTS[10:50] if len(text) > 20]


def test_a_large_shard_is_read_by_the_compiled_loops_to_the_same_end(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.curation.filtering._PACKED_FROM_BYTES", 0)
    texts = [pages.prose(at % 500, 60) for at in range(600)]
    report = pages.curated(tmp_path, {"a": texts}, file_format="tfrecord", deduplicate="exact")
    assert pages.kept(report) == texts[:500] and [*pages.reasons(report)] == [*range(500, 600)]


def test_damage_is_refused_or_counted_and_keeps_its_number(tmp_path, cache_dir):
    path = corpus.write_shard(tmp_path / "a.tfrecord", [*TEXTS, *(pages.prose(-at) for at in range(1, 100))])
    corpus.flip(path, corpus.record_offsets(path)[50] + 100)
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=path))

    def curated(**checks):
        checked = headrace.validate(manifest, CheckOptions(validation="quick", **checks), cache_dir=cache_dir)
        return headrace.curate(checked.require_ok(), OPTIONS, cache_dir=cache_dir)

    with pytest.raises(DataError, match="a.tfrecord, offset"):
        curated()
    report = curated(on_bad_data="skip")
    assert [*pages.reasons(report)] == [*range(0, 60, 7)] and (report.skipped_records, report.documents_in) == (1, 158)
    with pytest.raises(DataError, match="over max_bad_fraction"):
        curated(on_bad_data="skip", max_bad_fraction=0.001)


def test_whatever_is_lost_or_cut_short_in_the_cache_is_made_again(tmp_path):
    def curated():
        sets = {} if (tmp_path / "eval.jsonl").exists() else {"a": TEXTS, "b": [*TEXTS[::-1], pages.prose("new")]}
        report = pages.curated(
            tmp_path, sets, sets={"eval": TEXTS[1:3]}, **OPTIONS.model_dump() | {"decontaminate": True}
        )
        return pages.kept(report), [*report.removals()], report.manifest.content_fingerprint

    expected, kinds = curated(), sorted(each.name for each in (tmp_path / ".cache/curation").iterdir())
    assert len(kinds) == 6
    for kind in kinds:
        for file in (tmp_path / ".cache/curation" / kind).glob("*/*"):
            if file.name != "result.json":
                file.write_bytes(file.read_bytes()[:-1])
        assert curated() == expected


def test_what_is_kept_is_a_dataset_that_tfds_reads(tmp_path):
    import tensorflow_datasets as tfds

    report = pages.curated(
        tmp_path, {"a": TEXTS, "b": TEXTS}, sets={"eval": ["x"], "quiz": ["y"]}, **OPTIONS.model_dump()
    )
    builder = tfds.builder_from_directory(report.write_dataset(tmp_path / "out", "clean/en:2.0.0"))
    read = {name: [each["text"].numpy().decode() for each in split] for name, split in builder.as_dataset().items()}
    assert read == {"train": pages.kept(report), "validation": ["x"], "quiz": ["y"]} and len(read["train"]) == 51


def test_data_cache_and_outputs_may_all_be_in_a_bucket(tmp_path, emulator):
    shards = {"a": TEXTS, "b": [text.upper() + " the end of it" for text in TEXTS]}
    options = OPTIONS.model_dump() | {"decontaminate": True}
    on_disk = pages.curated(tmp_path, shards, sets={"eval": TEXTS[1:3]}, **options)
    emulator.upload(tmp_path / "in", f"{emulator.root}/in")
    data = headrace.DataOptions(grain_train_files=f"{emulator.root}/in/*", grain_eval_files=tmp_path / "eval.jsonl")
    report = headrace.curate(headrace.discover(data), CurationOptions(**options), cache_dir=f"{emulator.root}/cache")
    assert report.removed == on_disk.removed and report.removed["near_duplicate"] == 49
    report.write_removals(f"{emulator.root}/removed.jsonl")
    assert headrace.storage.read(f"{emulator.root}/removed.jsonl").count(b"\n") == sum(report.removed.values())
    written = headrace.discover(
        headrace.DataOptions(dataset_path=report.write_dataset(f"{emulator.root}/out", "clean"))
    )
    assert corpus.texts_of(written.train, None) == pages.kept(on_disk)


def test_the_page_s_example_runs(tmp_path, monkeypatch):
    page = (pathlib.Path(__file__).parents[3] / "docs/curation.md").read_text()
    corpus.write_shard(tmp_path / "data/a.jsonl", [*TEXTS, f"{TEXTS[1]} Visit our casino."], "jsonl")
    monkeypatch.chdir(tmp_path)
    exec(page.partition("```python\n")[2].partition("```")[0], names := {})
    assert names["report"].removed["gambling"] == 1
