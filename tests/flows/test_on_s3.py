"""Whole runs and nights with everything on S3, beside the same on disk."""

import contextlib
import json
import threading

import pytest

from headrace import storage
from headrace.registry import Registry
from headrace.run_folder import RunFolder, damage_in, read_lines
from tests.support import corpus, guides
from tests.support.commands import BIN, Started, headrace
from tests.support.in_process import headrace_in_process

pytestmark = pytest.mark.drill


@pytest.fixture
def on_s3(s3, micro):
    s3.upload(micro["dataset_path"], f"{s3.root}/data")
    s3.put(f"{s3.root}/tokenizer.model", storage.read(micro["tokenizer_path"]))
    folders = {"dataset_path": "data", "cache_dir": "cache", "base_output_directory": "runs"}
    return micro | {key: f"{s3.root}/{name}" for key, name in (folders | {"tokenizer_path": "tokenizer.model"}).items()}


def losses(run_dir):
    return [line["loss"] for line in read_lines(RunFolder(run_dir).metrics)]


def test_two_hosts_save_their_parts_and_one_goes_on_as_it_would_on_disk(on_s3, micro, s3, tmp_path):
    own = {"run_name": "run", "eval_split": "none", "data_lanes": 2, "learning_rate_schedule_steps": 9}
    scratch, runs = tmp_path / "scratch", []
    scratch.mkdir()
    for settings in (on_s3, micro | {"base_output_directory": tmp_path}):
        for hosts, steps in ((2, 3), (2, 6), (1, 9)):
            done = headrace("train", "tiny", **settings | own, hosts=hosts, steps=steps, env={"TMPDIR": str(scratch)})
            assert done.ok()["steps"] == steps and "Error" not in done.stderr
        runs.append(done.json["run_dir"])
        headrace_in_process("export", runs[-1], "--to", f"{runs[-1]}/exported").ok()
    assert losses(runs[0]) == losses(runs[1]) and not [*scratch.iterdir()]
    assert len({storage.read(f"{each}/exported/model.safetensors") for each in runs}) == 1
    assert storage.list_folder(f"{s3.root}/cache/xla").files

    for file in storage.files_under(runs[0]):  # as `aws s3 sync` would
        storage.download(file, file.path.replace(runs[0], str(tmp_path / "copy")))
    models = (*runs, tmp_path / "copy", *(f"{each}/exported" for each in runs))
    said = [headrace_in_process("generate", each, "--prompt", "The", "--temperature", 0).ok() for each in models]
    assert said[0] == said[1] == said[2] and said[3] == said[4]
    hits = s3.fail_once(lambda content: content[::-1], lambda _, path, byte_range: byte_range and path.endswith("/0.0"))
    assert headrace_in_process("generate", runs[0], "--prompt", "The", "--temperature", 0).ok() == said[0] and hits
    chunk = next(file for file in storage.files_under(f"{runs[0]}/checkpoints/9/weights") if file.name == "0.0")
    s3.put(chunk.path, storage.read(chunk.path)[::-1])
    assert "does not match its checksum" in damage_in(f"{runs[0]}/checkpoints/9")


def test_a_save_that_is_killed_is_no_checkpoint(on_s3, s3):
    settings = on_s3 | {"run_name": "run", "eval_split": "none", "steps": 12, "checkpoint_period": 4}
    with Started("train", "tiny", **settings) as command:
        killed = []

        def kill_before_the_commit(method, path, _):
            if method == "PUT" and path.endswith("/8/checksums.txt") and not killed:
                killed.extend(each.kill() for each in command.trainers())

        s3.fault = kill_before_the_commit
        done = command.finish()
    assert done.ok()["attempts"] == 2 and "Resuming after step 3" in done.stderr


def test_data_in_one_cloud_and_runs_in_another(on_s3, micro, emulator, s3, tmp_path):
    emulator.upload(micro["dataset_path"], f"{emulator.root}/data")
    places = [{"dataset_path": f"{emulator.root}/data"}, {"base_output_directory": emulator.root, "cache_dir": ""}]
    own = {"run_name": "run", "steps": 4}
    runs = [headrace("train", "tiny", **on_s3 | each | own).ok()["run_dir"] for each in places]
    assert [each[:2] for each in runs] == ["s3", "gs"] and losses(runs[0]) == losses(runs[1])


@pytest.mark.parametrize(
    ("file_format", "more"),
    [
        ("arrayrecord", {}),
        ("jsonl", {}),
        ("parquet", {"keep_where": "text!=x"}),
        ("tfrecord", {"dataset_type": "tfds"}),
    ],
)
def test_each_format_gives_the_batches_that_it_gives_on_disk(s3, micro, tmp_path, file_format, more):
    for seed in range(3):
        corpus.write_shard(tmp_path / f"data/{seed}.{file_format}", corpus.documents(300, seed), file_format)
    s3.upload(tmp_path / "data", f"{s3.root}/data")
    found = [
        headrace_in_process("batches", "tiny", **micro | more | {"dataset_path": f"{root}/data"}, steps=30).ok()
        for root in (s3.root, tmp_path)
    ]
    assert found[0]["batch_digests"] == found[1]["batch_digests"] and found[0]["steps"] == 30


def test_the_nightly_guide_runs_with_everything_on_s3(s3, tmp_path):
    guides.write_inputs(tmp_path)
    s3.upload(tmp_path / "crawl", f"{s3.root}/crawl")
    key = f"{s3.root.removeprefix('s3://bucket/')}/crawl/3.jsonl.zst"
    copy = f"import boto3; boto3.client('s3').upload_file('delivery/3.jsonl.zst', 'bucket', '{key}')"
    folders = {"dataset_path": "crawl", "base_output_directory": "runs", "publish_to": "served"}
    elsewhere = {
        "dataset_path: crawl": "\n".join(f"{setting}: {s3.root}/{name}" for setting, name in folders.items()),
        "cp delivery/*.jsonl.zst crawl/": f'python -c "{copy}"',
        "runs/news@champion --to ": f"{s3.root}/runs/news@champion --to {s3.root}/",
    }
    nights, exported = guides.follow("retrain-nightly", tmp_path, BIN, changes=elsewhere | guides.LARGER_GATE)
    assert nights.count("The model is promoted") == 2 and "champion" in exported
    current = json.loads(storage.read(f"{s3.root}/served/current.json"))
    weights = (storage.read(f"{each}/model.safetensors") for each in (current["path"], f"{s3.root}/champion-model"))
    assert next(weights) == next(weights) and not (tmp_path / "runs").exists()


def test_two_nights_at_once_leave_one_champion(on_s3, s3):
    registry, both_have_decided = Registry(on_s3["base_output_directory"], "default"), threading.Barrier(2)

    def decide_at_once(method, path, _):
        """Each has read the registry before the other writes its decision."""
        has_trained = any(each[0] == "PUT" and each[1].endswith("outcome.json") for each in s3.requests)
        if method == "PUT" and registry.path.endswith(path) and has_trained and not both_have_decided.broken:
            with contextlib.suppress(threading.BrokenBarrierError):
                both_have_decided.wait(120)
                met.append(both_have_decided.abort())

    s3.fault, met = decide_at_once, []
    settings = on_s3 | {"steps": 30, "learning_rate": 3e-3}
    commands = [Started("retrain", "tiny", **settings, data_shuffle_seed=seed) for seed in (1, 2)]
    done = {summary["run_name"]: summary for summary in (each.finish().ok() for each in commands)}
    records = registry.read()
    first, second = (done[each.run_name] for each in records.candidates)
    assert met and "it is the first" in first["reason"]
    assert f"the champion's {first['stages']['promote']['gate_scores']['eval']:.4f}" in second["reason"]
    assert records.champion.run_name == (second if second["promotion"] == "promoted" else first)["run_name"]


_ONE_SLOW_DISK = """
import contextlib, os, sys, time
def delay(event, arguments):
    if event == "os.mkdir" and "progress.orbax" in str(arguments[0]):
        with contextlib.suppress(FileExistsError):
            os.close(os.open(os.environ["SLOW_HOST"], os.O_CREAT | os.O_EXCL))
            time.sleep(2)
sys.addaudithook(delay)
"""


def test_a_host_with_a_slow_disk_waits_for_its_own_folders(on_s3, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_ONE_SLOW_DISK)
    slow = {"PYTHONPATH": str(tmp_path), "SLOW_HOST": str(tmp_path / "slow")}
    done = headrace("train", "tiny", **on_s3, eval_split="none", data_lanes=2, hosts=2, steps=2, env=slow).ok()
    assert (tmp_path / "slow").exists() and done["attempts"] == 1
    assert not damage_in(RunFolder(done["run_dir"]).checkpoint(2))
