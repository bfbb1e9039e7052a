"""What `--dry-run` says of a run, held against the run itself."""

import gzip
import json
import pathlib

import pytest

from tests.support import chat, corpus
from tests.support.commands import metrics
from tests.support.in_process import headrace_in_process
from tests.support.slices import ON_GS

TEXTS = corpus.documents(1500, seed=3)
ON_A_SLICE = {"launcher": "queued_resource", "accelerator_type": "v5p-8"}


@pytest.fixture
def dry(train):
    return lambda **changes: train("run", "--dry-run", **changes).ok()


def with_speed(run_dir, step_seconds, evaluating=0, **record):
    """As if each step had taken so long, and nothing else any time."""
    folder = pathlib.Path(run_dir)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    lines = [line | {"seconds": step_seconds} for line in lines]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    for name, changes in (("summary.json", {"paid_seconds": {"evaluating": evaluating}}), ("run.json", record)):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


@pytest.mark.parametrize(
    "settings",
    [{"num_epoch": 2}, {"packing": False}, {"use_truncation": True}, {"holdout_fraction": 0.3, "eval_split": ""}],
    ids=str,
)
def test_it_foretells_a_run_s_steps_and_tokens_and_leaves_no_run(dry, train, tmp_path, settings):
    data = corpus.write_shard(tmp_path / "data/a.jsonl", TEXTS, "jsonl")
    settings = {"grain_train_files": data, "dataset_path": "", "steps": "none"} | settings
    found = dry(**settings)
    assert not (tmp_path / "run").exists() and found["passes"] == settings.get("num_epoch", 1)
    real = train("batches", **settings, run_name="").ok()
    assert (found["steps"], found["tokens"]) == pytest.approx((real["steps"], real["tokens"]), rel=0.05)


def test_of_much_compressed_data_only_a_sample_is_unpacked(dry, train, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    for number in range(6):
        lines = "".join(f"{json.dumps({'text': each})}\n" for each in corpus.documents(800, seed=number))
        (tmp_path / f"data/{number}.jsonl.gz").write_bytes(packed := gzip.compress(lines.encode()))
    monkeypatch.setattr("tasks.forecast._SAMPLED_BYTES", 2.2 * len(packed))
    settings = {"dataset_path": tmp_path / "data", "steps": "none", "cache_dir": tmp_path / "cache", "run_name": ""}
    found = dry(**settings)
    copies = [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and b'{"text"' in path.read_bytes()]
    assert len(copies) == 2
    assert found["steps"] == pytest.approx(train("batches", **settings).ok()["steps"], rel=0.05)


def test_conversations_get_the_batch_that_a_small_set_would(dry, train, tmp_path):
    rows = [{"messages": chat.turns(text[:40], text[40:60] or "Yes.")} for text in TEXTS[:300]]
    settings = {"grain_train_files": chat.write_lines(tmp_path / "a.jsonl", rows), "use_sft": True, "steps": "none"}
    settings |= {"tokenizer_path": chat.write_tokenizer(tmp_path / "tokenizer", chat.stock("rewriting"))}
    settings |= {"global_batch_size": "none", "max_target_length": 256, "run_name": ""}
    found, real = dry(**settings), train("batches", **settings).ok()
    assert (found["steps"], found["tokens"]) == pytest.approx((real["steps"], real["tokens"]), rel=0.05)


def test_the_hours_are_assumed_until_a_run_on_such_devices_has_finished(dry, train):
    assumed = dry(steps=3600, run_name="")
    assert not assumed["speed_from"] and assumed["hours"] > 0 and assumed["bytes_per_device"] > 16 * assumed["weights"]
    earlier = train(steps=4).ok()
    assert assumed["weights"] == earlier["weights"]
    assert f"learning_rate={earlier['stages']['train']['learning_rate']} " in dry(steps=4, run_name="")["chosen"]
    with_speed(earlier["run_dir"], 2)
    found = dry(steps=3600, run_name="")
    assert (found["speed_from"], found["hours"]) == ("run", pytest.approx(2))
    assert dry(steps=3600, run_name="", global_batch_size=16)["hours"] == pytest.approx(4)
    assert dry(steps=3604)["hours"] == pytest.approx(2) and len(metrics(earlier["run_dir"], "loss")) == 4  # a resume
    assert not dry(steps=3600, run_name="", dtype="bfloat16")["speed_from"]
    with_speed(earlier["run_dir"], 2, evaluating=100)
    assert dry(steps=3600, run_name="", eval_interval=100)["hours"] == pytest.approx(3)
    with_speed(earlier["run_dir"], 2, device_kind="NVIDIA H100 80GB HBM3")
    assert not dry(steps=3600, run_name="")["speed_from"]
    assert not dry(steps=3600, run_name="", launcher="slurm", accelerator_type="l4-1")["speed_from"]
    on_cards = dry(steps=3600, run_name="", launcher="slurm", accelerator_type="h100-4", max_chip_hours=1)
    assert (on_cards["speed_from"], on_cards["hours"], on_cards["chip_hours"]) == ("run", *map(pytest.approx, (0.5, 2)))
    assert "max_chip_hours=1" in on_cards["notes"][-1]


def test_curation_s_share_comes_from_the_run_before(dry, train, tmp_path):
    data = corpus.write_shard(tmp_path / "data/a.jsonl", [*TEXTS[:400], *TEXTS[:200]], "jsonl")
    settings = {"grain_train_files": data, "dataset_path": "", "steps": "none", "deduplicate": "exact"}
    before = dry(**settings)
    steps = train(**settings).ok()["steps"]
    assert before["steps"] > 1.3 * steps and any("Curation has not run" in note for note in before["notes"])
    assert dry(**settings, run_name="")["steps"] == pytest.approx(steps, rel=0.05)


def test_it_says_when_the_data_does_not_suit_the_model(dry, train, tmp_path):
    assert "far too little" in " ".join(dry(base_emb_dim=256)["notes"])
    assert "times. Past about 4" in " ".join(dry(steps=100_000)["notes"])
    ids = chat.write_lines(tmp_path / "ids.jsonl", [{"input_ids": [at % 7 + 1] * 500} for at in range(200)])
    small = {"base_emb_dim": 4, "base_num_query_heads": 1, "base_num_kv_heads": 1, "head_dim": 2, "base_mlp_dim": 4}
    small |= {"grain_train_files": ids, "tokenizer_path": "", "vocab_size": 8, "dataset_path": ""}
    small |= {"train_data_columns": "input_ids", "tokenize_train_data": False}
    assert "far too much" in " ".join(dry(**small)["notes"])
    assert not dry(**small | {"base_emb_dim": 64})["notes"]
    tuned = dry(load_parameters_path=train(base_emb_dim=256, steps=1).ok()["run_dir"], run_name="", lora_rank=2)
    assert not tuned["notes"] and tuned["trained_weights"] < tuned["weights"] / 10


def test_a_trained_model_is_told_of_without_its_data(dry, train, tmp_path):
    earlier = train(steps=1).ok()
    found = dry(load_parameters_path=earlier["run_dir"], dataset_path=tmp_path / "none", run_name="")
    assert (found["weights"], found["steps"], found["passes"]) == (earlier["weights"], 12, None)
    train("run", "--dry-run", lora_rank=2).refused(2, "needs a trained model")


def test_data_in_a_bucket_is_counted_for_a_slice(dry, micro, emulator):
    emulator.upload(micro["dataset_path"], f"{emulator.root}/data")
    places = {
        "dataset_path": f"{emulator.root}/data",
        "base_output_directory": f"{emulator.root}/runs",
        "cache_dir": "",
    }
    found = dry(**places, **ON_A_SLICE, project="p", zones="us-east5-a", num_epoch=3, steps="none")
    assert found["requests"] and found["steps"] == dry(num_epoch=3, steps="none")["steps"]
    assert (found["devices"], found["chip_hours"]) == ("v5p-8", pytest.approx(4 * found["hours"]))


def test_data_that_cannot_be_read_is_named_and_the_rest_is_still_told(emulator, tmp_path):
    shown = headrace_in_process("run", *ON_GS, "--dry-run", **ON_A_SLICE, as_json=False).stdout
    assert all(words in shown for words in ("The data is not counted.", "gs://b", "at an assumed speed", "204,800"))
    found = headrace_in_process("run", "tiny", "--dry-run", dataset_path=tmp_path / "none", num_epoch=1).ok()
    assert found["weights"] and found["steps"] is found["hours"] is None and str(tmp_path) in found["notes"][0]
