"""Progress inside a shard, without which a dataset in one file would show no time left."""

import os
import random
import types

import pytest

import headrace
from headrace.datasets.shard_mapper import ShardMapper, Shares
from headrace.meter import listening, note_share
from headrace.parallel import FanOut
from tests.support import corpus
from tests.support.commands import wait_for
from tests.support.meters import heard, moves_to_its_end

TEXTS = [random.Random(at).randbytes(5000).hex() for at in range(1200)]  # several reads, also when compressed


@pytest.mark.parametrize(
    ("name", "file_format", "options"),
    [
        ("train.tfrecord", "tfrecord", {}),
        ("train.tfrecord.gz", "tfrecord", {"compression": "GZIP"}),
        ("train.jsonl.zst", "jsonl", {}),
        ("train.parquet", "parquet", {"row_group_size": 300}),
        ("train.array_record", "arrayrecord", {}),
    ],
)
def test_validating_one_file_shows_how_far_it_is(tmp_path, cache_dir, name, file_format, options):
    path = corpus.write_shard(tmp_path / name, TEXTS, file_format, **options)
    with heard() as steps:
        headrace.validate(headrace.discover(headrace.DataOptions(grain_train_files=path)), cache_dir=cache_dir)
    assert moves_to_its_end(steps[""]) and moves_to_its_end(steps["comparing hashes"])


def test_each_long_step_from_a_slice_of_one_file_to_a_written_dataset_shows_how_far_it_is(tmp_path, cache_dir):
    corpus.write_shard(tmp_path / "data/train.jsonl.zst", [*TEXTS[:600], *TEXTS], "jsonl")
    with heard() as steps:
        manifest = headrace.discover(headrace.DataOptions(dataset_path=tmp_path / "data", train_split="train[:99%]"))
        report = headrace.curate(manifest, headrace.CurationOptions(deduplicate="exact"), cache_dir=cache_dir)
        report.write_dataset(tmp_path / "out", "corpus")
        report.write_removals(tmp_path / "removed.jsonl")
    for step in ("counting records", "locating the slice", "writing", "writing the dataset"):
        assert moves_to_its_end(steps[step]), step
    assert steps["duplicates"][-1].done == steps["listing removals"][-1].done == 600
    assert all(reports[-1].done == reports[-1].total for reports in steps.values())


def _halfway_until_seen(job):
    note_share(0.5)
    wait_for(job.seen.exists, 120)
    return os.getpid()


def test_shares_reach_the_meter_from_other_processes(tmp_path):
    def job(name, size):
        shard = types.SimpleNamespace(data_bytes=size, file=types.SimpleNamespace(path=name))
        return types.SimpleNamespace(shard=shard, entry=types.SimpleNamespace(folder=name), seen=tmp_path / "seen")

    def listener(reached):
        if reached[:3] == ("work", 2000, 4000):
            (tmp_path / "seen").touch()

    mapper = ShardMapper(lambda job: None, _halfway_until_seen, bytes_a_second=1)
    with listening(listener):
        processes, _ = mapper.map([job("a", 1000), job("b", 3000)], FanOut(), 2, "work")
    assert len({*processes}) == 2


def test_a_worker_on_another_machine_works_without_the_shared_file(tmp_path):
    assert Shares(str(tmp_path / "shares")).work_on(lambda item: note_share(0.5) or item, (3, "done")) == "done"
    assert not (tmp_path / "shares").exists()
