import gzip
import json
import subprocess
import sys

import pytest

from tests.support import corpus
from tests.support.commands import BIN, headrace


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.drill
def test_from_loose_text_to_a_tokenizer(tmp_path):
    texts = [*corpus.documents(120), "naïve\u2028line"]
    (tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress("\n".join(json.dumps({"text": text}) for text in texts).encode())
    )
    (tmp_path / "held.txt").write_text("one\ntwo\n")
    converted = headrace("convert", "*.jsonl.gz", "--to", "data", "--name", "mine", "--validation", "held.txt").ok()
    assert converted["splits"] == {"train": 121, "validation": 2}
    printed = headrace("inspect", "data/mine/1.0.0/*train*", as_json=False, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert [json.loads(line) for line in printed.splitlines()] == [{"text": [text]} for text in texts]
    assert headrace("inspect", "data/mine/1.0.0/*valid*", "-n", 1).ok() == {"examples": [{"text": ["one"]}]}

    found = headrace("discover", dataset_path="data").ok()
    (shard,) = tmp_path.glob("data/*/*/*train*")
    assert found["fingerprint"] and found["eval"]["records"] == 2
    assert (found["train"]["format"], found["train"]["files"]) == (
        "tfrecord",
        [{"path": str(shard), "bytes": shard.stat().st_size}],
    )
    checked = headrace("validate", dataset_path="data").ok()
    assert (checked["ok"], checked["records"], checked["problems"]) == (True, 121, [])
    trained = headrace("tokenizer", dataset_path="data", vocab_size=400, tokenizer_algorithm="bpe").ok()
    assert (trained["vocab_size"], trained["round_trip"]) == (400, 1) and trained["bytes_per_token"] >= 1
    assert [path.name for path in (tmp_path / "runs").iterdir()] == [".cache"]


def test_refused_data_is_exit_3_with_the_problems(tmp_path):
    shards = corpus.write_dataset(tmp_path / "data", {"train": corpus.documents(40)})["train"]
    corpus.flip(shards[1], (offset := corpus.record_offsets(shards[1])[3]) + 20)
    shards[2].unlink()
    report = headrace("validate", dataset_path="data").refused(3, shards[1].name, offset, shards[2].name)
    assert not report["ok"]
    assert [(each["severity"], each["kind"], each["file"], each["offset"]) for each in report["problems"]] == [
        ("error", "missing_shard", str(shards[2]), None),
        ("error", "corrupt_record", str(shards[1]), offset),
    ]
    headrace("discover", dataset_path="data").refused(3, shards[2].name)


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["run", "tiny", "stepz=3"], "Did you mean steps"),
        (["train", "tiny"], "No data is set"),
        (["discover", "dataset_path=absent"], "does not exist"),
        (["generate", "absent", "--prompt", "a"], "run.json"),
        (["batches", "tiny", "--start", "x"], "--start"),
        (["migrate"], "FILE"),
        (["tarin"], "tarin"),
    ],
)
def test_wrong_settings_are_exit_2_with_one_json_object(arguments, word):
    headrace(*arguments).refused(2, word)


def test_config_and_migrate_print_files_that_load(tmp_path):
    (tmp_path / "old.yml").write_text("dataset_type: tfds\nsteps: 7\nhardware: tpu\n")
    (tmp_path / "new.yaml").write_text(headrace("migrate", "old.yml", as_json=False).stdout)
    (tmp_path / "all.yaml").write_text(headrace("config", "new.yaml", as_json=False).stdout)
    assert headrace("config", "all.yaml").ok()["training"]["steps"] == 7


def test_inspect_into_a_closed_pipe_is_quiet(dataset):
    command = f"set -o pipefail; '{BIN}/headrace' inspect '{dataset}/*/*/*train*' | head -n 1"
    result = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert (result.returncode, result.stderr, len(result.stdout.splitlines())) == (0, "", 1)


def test_commands_import_only_what_they_need():
    script = """if True:
        import sys
        def loaded():
            return sorted({"prefect", "jax", "tensorflow", "numpy"} & {*sys.modules})
        import flows.cli; print(loaded())
        import flows.chain, tpu_jobs.host; print(loaded())
        import tpu_jobs.training.job; print(loaded())
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines() == [
        "[]",
        "['numpy']",
        "['jax', 'numpy']",
    ]
