import collections
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace import PipelineBuilder
from tests.support import corpus
from tests.support.batches import as_bytes, joined, pieces


def of_ids(pattern):
    return headrace.discover(
        headrace.DataOptions(grain_train_files=pattern, train_data_columns=["ids"], tokenize_train_data=False)
    )


def write_ids(path, documents, file_format="tfrecord"):
    return corpus.write_shard(path, [{"ids": ids} for ids in documents], file_format)


def fill(steps):
    return sum(step.tally.tokens for step in steps) / sum(step.batch["inputs"].size for step in steps)


@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_one_very_long_document_leaves_rows_full(tmp_path, cache_dir, monkeypatch, caplog, file_format):
    monkeypatch.setattr("headrace.pipeline.windows._WINDOWS_PER_LANE", 1)  # so that 6 MB have lanes
    rng = np.random.default_rng(0)
    usual = [rng.integers(1 << 15, 1 << 20, 500).tolist() for _ in range(3600)]
    even = of_ids(write_ids(tmp_path / f"even.{file_format}", usual, file_format))
    skewed = of_ids(
        write_ids(
            tmp_path / f"a.{file_format}",
            [*usual[:1800], [*itertools.chain(*usual[:1200])], *usual[1800:]],
            file_format,
        )
    )

    def builder(manifest, version=2, lanes=None):
        return (
            PipelineBuilder(manifest, cache_dir=cache_dir)
            .with_shuffling(order_version=version)
            .with_batching(16, 1024, lanes=lanes)
        )

    checked = headrace.validate(skewed, cache_dir=cache_dir).require_ok()
    assert builder(even).count_lanes() >= 4 and fill([*builder(skewed, 1).build_steps()]) < 0.7
    for manifest in (skewed, checked):
        assert fill(steps := [*builder(manifest).build_steps()]) > 0.95
    assert builder(checked).estimate_steps_per_epoch() == pytest.approx(len(steps), rel=0.05)
    assert not caplog.text
    next(iter(builder(checked, lanes=8).build()))
    assert "At most data_lanes=1" in caplog.text


def test_a_tiny_source_fills_its_rows_and_says_how_often_it_repeats(tmp_path, caplog):
    tiny = write_ids(tmp_path / "tiny", [[1] * 120, [1] * 140])
    large = write_ids(tmp_path / "large", [[2] * (100 + at % 300) for at in range(4000)])
    builder = PipelineBuilder(of_ids(f"{large},0.9;{tiny},0.1")).with_shuffling(order_version=2).with_repeat()
    steps = [*itertools.islice(builder.with_batching(8, 2048, lanes=2).build_steps(), 50)]
    rows = np.concatenate([step.batch["inputs"] for step in steps])
    assert (rows[rows[:, 0] == 1] == 1).mean() > 0.95 and (rows == 1).sum() / (rows > 0).sum() == pytest.approx(
        0.1, abs=0.01
    )
    repeats = large.stat().st_size / tiny.stat().st_size / 9
    assert f"Source 2 of the mixture has only {tiny.stat().st_size} bytes" in caplog.text
    assert f"repeats about {repeats:.0f} times" in caplog.text


@pytest.mark.parametrize("lanes", [1, 2, 4])
@pytest.mark.parametrize("stop", [3, None], ids=["inside a window", "at the end"])
def test_a_tiny_source_gives_each_document_once_an_epoch_even_when_resumed_with_more_epochs(tmp_path, lanes, stop):
    for at in range(3):
        write_ids(tmp_path / f"tiny{at}", [[at + 1] * 9, [at + 4] * 20])

    def builder(epochs, **hosts):
        shuffled = PipelineBuilder(of_ids(tmp_path / "tiny*"), **hosts).with_shuffling(order_version=2)
        return shuffled.with_repeat(epochs).with_batching(4, 32, lanes=lanes).with_prefetch()

    first = [*itertools.islice(builder(10).build_steps(), stop)]
    more = iter(builder(300).build())
    more.set_state(first[-1].state)
    seen = collections.Counter(inputs[0] for inputs, _ in pieces([*(step.batch for step in first), *more]))
    assert seen == dict.fromkeys(range(1, 7), 300)
    halves = zip(*(builder(70, host_index=host, host_count=2).build() for host in range(2)), strict=True)
    assert as_bytes(map(joined, halves)) == as_bytes(builder(70).build())


def test_parquet_that_is_sorted_by_topic_shows_every_topic_in_each_tenth(tmp_path, cache_dir):
    rng = np.random.default_rng(0)
    ids = np.concatenate([rng.integers(topic << 20, topic + 1 << 20, 900_000, np.int32) for topic in range(8)])
    table = pa.table({"ids": pa.FixedSizeListArray.from_arrays(ids, 1000)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=900, use_dictionary=False)
    assert 3 << 20 < pq.read_metadata(tmp_path / "a.parquet").row_group(0).total_byte_size < 4 << 20
    manifest = headrace.validate(of_ids(tmp_path / "a.parquet"), cache_dir=cache_dir).require_ok()

    def topics_by_tenth(version):
        batches = PipelineBuilder(manifest).with_shuffling(order_version=version).with_batching(16, 1000).build()
        topics = np.concatenate([batch["inputs"][batch["inputs_segmentation"][:, 0] > 0, 0] >> 20 for batch in batches])
        return [len({*tenth.tolist()}) for tenth in np.array_split(topics, 10)]

    assert topics_by_tenth(2) == [8] * 10 and max(topics_by_tenth(1)) < 8
