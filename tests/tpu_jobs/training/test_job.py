"""Whole jobs, through `headrace train`."""

import json
import math
import pathlib
import re
import shutil

import numpy as np
import pytest
import sentencepiece
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import corpus
from tests.support.commands import headrace, metrics
from tests.support.in_process import headrace_in_process
from tpu_jobs.progress import Plan

STEP_LINE = (
    r"completed step: 4, seconds: [\d.]+, TFLOP/s/device: [\d.e-]+, Tokens/s/device: \d+, "
    r"total_weights: \d+, loss: [\d.]+"
)


def checkpoints(summary):
    return sorted(int(path.name) for path in pathlib.Path(summary["run_dir"], "checkpoints").iterdir())


@pytest.fixture(scope="module")
def settings(micro):
    return micro | {"steps": 30, "checkpoint_period": 8, "max_num_checkpoints_to_keep": 2, "eval_interval": 10}


@pytest.fixture(scope="module")
def first(settings):
    return headrace("train", "tiny", **settings, run_name="first")


def test_a_run_logs_each_step_learns_and_prunes(first):
    summary = first.ok()
    lines = metrics(summary["run_dir"])
    assert re.search(STEP_LINE, first.stderr) and [line["step"] for line in lines] == list(range(30))
    assert {"seconds", "tokens_per_second", "batch_digest", "grad_norm", "mfu", "data_wait_seconds"} < set(lines[0])
    assert summary == json.loads(pathlib.Path(summary["run_dir"], "summary.json").read_text())
    assert (summary["status"], summary["steps"], summary["stopped_by"]) == ("completed", 30, "steps")
    assert summary["train_loss"] == lines[-1]["loss"] and summary["eval_loss"] < lines[0]["loss"] - 0.3
    assert summary["stages"]["train"]["tokens"] == sum(line["total_weights"] for line in lines)
    assert checkpoints(summary) == [24, 30]


def test_tensorboard_reads_the_same_metrics(first):
    events = EventAccumulator(f"{first.json['run_dir']}/tensorboard").Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(
        metrics(first.json["run_dir"], "loss")
    )
    assert [event.step for event in events.Scalars("eval/bits_per_byte")] == [9, 19, 29]


def test_bits_per_byte_counts_each_token_and_byte_once(first, tokenizer_path):
    texts = corpus.documents(40, 1)
    tokens = sum(len(ids) + 1 for ids in sentencepiece.SentencePieceProcessor(tokenizer_path).encode(texts))
    bits = first.json["eval_loss"] * tokens / math.log(2)
    assert first.json["eval_bits_per_byte"] == pytest.approx(bits / len("".join(texts).encode()), rel=1e-9)


@pytest.mark.drill
def test_two_hosts_agree_with_one(first, settings):
    two = headrace(
        "train", "tiny", **settings, run_name="two", hosts=2, gradient_accumulation_steps=2, grain_worker_count=0
    ).ok()
    assert metrics(two["run_dir"], "batch_digest") == metrics(first.json["run_dir"], "batch_digest")
    np.testing.assert_allclose(metrics(two["run_dir"], "loss"), metrics(first.json["run_dir"], "loss"), rtol=1e-4)
    assert two["eval_bits_per_byte"] == pytest.approx(first.json["eval_bits_per_byte"], rel=1e-4)


def test_batches_shows_what_the_model_saw(first, settings, tmp_path):
    lines = metrics(first.json["run_dir"])[26:]
    shown = headrace_in_process(
        "batches", "tiny", "--start", 26, "--out", tmp_path / "b.npz", **settings, run_name="first"
    ).ok()
    assert shown["batch_digests"] == [line["batch_digest"] for line in lines]
    assert (
        headrace_in_process("batches", "tiny", "--start", 26, **settings).ok() == shown
    )  # without the checkpoint's help
    arrays = np.load(tmp_path / "b.npz")
    assert len(arrays) == 6 and arrays["inputs"].shape == (4, 8, 64)
    assert (arrays["targets_segmentation"] > 0).sum((1, 2)).tolist() == [line["total_weights"] for line in lines]
    assert (shown["steps"], shown["dropped_tokens"], shown["fill"]) == (4, 0, shown["tokens"] / (4 * 8 * 64))


def test_a_finished_run_is_not_trained_again(first, settings):
    again = headrace_in_process("train", "tiny", **settings, run_name="first").ok()
    assert again["stages"]["train"]["cached"] and again["eval_loss"] == first.json["eval_loss"]


def test_a_resume_that_cannot_continue_the_run_is_refused_with_the_difference(first, settings, tmp_path):
    summary = pathlib.Path(first.json["run_dir"], "summary.json")
    before = summary.read_text()

    def resume(**changes):
        return headrace_in_process("train", "tiny", **settings | changes, run_name="first")

    resume(base_mlp_dim=96, data_shuffle_seed=1).refused(
        2, "base_mlp_dim was 64 and is now 96", "data_shuffle_seed was 0"
    )
    resume(steps=20).refused(2, "already trained 30 steps")
    resume(global_batch_size=16).refused(2, "global_batch_size was 8 and is now 16")
    resume(tokenizer_path="", vocab_size=512, tokenizer_algorithm="bpe").refused(2, "tokenizer is another")
    shutil.copytree(settings["dataset_path"], tmp_path / "copy")
    shard = corpus.write_shard(next(tmp_path.glob("copy/*/*/*train*00002-of*")), corpus.documents(150, 9))
    resume(dataset_path=tmp_path / "copy").refused(3, shard.name)
    assert summary.read_text() == before


def test_a_moved_run_continues_on_copied_data_with_more_steps(first, settings, tmp_path):
    shutil.copytree(first.json["run_dir"], tmp_path / "runs/moved")
    shutil.copytree(settings["dataset_path"], tmp_path / "copy", copy_function=shutil.copy)  # new stamps
    moved = settings | {"base_output_directory": tmp_path / "runs", "dataset_path": tmp_path / "copy", "steps": 33}
    summary = headrace_in_process("train", "tiny", **moved, run_name="moved", per_device_batch_size=2).ok()
    assert metrics(summary["run_dir"])[:30] == metrics(first.json["run_dir"])
    assert (
        metrics(summary["run_dir"], "batch_digest")
        == headrace_in_process("batches", "tiny", **moved).ok()["batch_digests"]
    )


@pytest.mark.drill
def test_data_that_ends_early_on_more_hosts_than_records(micro, tmp_path, tokenizer_path):
    (text,) = corpus.documents(1, 3, 400)
    path = corpus.write_shard(tmp_path / "one", [text])
    answer = headrace(
        "train",
        "tiny",
        **micro,
        grain_train_files=path,
        grain_eval_files=corpus.write_shard(tmp_path / "other", [other := text[::-1]]),
        hosts=2,
        data_lanes=4,
        num_epoch=1,
        steps=50,
    )
    summary, tokens = answer.ok(), len(sentencepiece.SentencePieceProcessor(tokenizer_path).encode(text)) + 1
    assert summary["stopped_by"] == "end_of_data" and "warning: The data ended" in answer.stderr
    assert checkpoints(summary) == [summary["steps"]] and sum(metrics(summary["run_dir"], "total_weights")) == tokens
    scored = json.loads(pathlib.Path(summary["run_dir"], "evaluations.jsonl").read_text())["total_weights"]
    assert scored == len(sentencepiece.SentencePieceProcessor(tokenizer_path).encode(other)) + 1


def test_tf_data_trains_too_and_truncation_is_reported(micro):
    shared = micro | {"packing": False, "enable_data_shuffling": False, "use_truncation": True, "steps": 5}
    answer = headrace_in_process("train", "tiny", **shared, dataset_type="tfds", enable_checkpointing=False)
    grain = headrace_in_process("batches", "tiny", **shared).ok()
    assert metrics(answer.ok()["run_dir"], "batch_digest") == grain["batch_digests"]
    assert "set dataset_type=grain" in answer.stderr and f"cut off {grain['dropped_tokens']:,} tokens" in answer.stderr
    headrace_in_process("generate", answer.json["run_dir"], "--prompt", "a").refused(2, "enable_checkpointing=false")


def test_an_epoch_of_a_pretokenized_mixture_trains_on_every_token(micro, tmp_path, tokenizer_path):
    parts = {"parquet": corpus.documents(30, 4), "arrayrecord": corpus.documents(20, 5)}
    files = ";".join(f"{corpus.write_shard(tmp_path / kind, texts, kind)},0.5" for kind, texts in parts.items())
    summary = headrace_in_process("train", "tiny", **micro, grain_train_files=files, pretokenize=True, num_epoch=1).ok()
    tokens = sum(
        len(ids) + 1
        for texts in parts.values()
        for ids in sentencepiece.SentencePieceProcessor(tokenizer_path).encode(texts)
    )
    assert summary["stages"]["train"]["tokens"] == summary["stages"]["pretokenize"]["tokens"] + 50 == tokens
    rates = metrics(summary["run_dir"], "learning_rate")
    assert summary["eval_loss"] is None and rates[-1] < max(rates) / 7.5  # the estimated schedule ends too


def test_token_ids_train_without_a_tokenizer(micro, tmp_path):
    path = corpus.write_shard(tmp_path / "ids", [{"ids": list(range(at, at + 50))} for at in range(60)])
    ids = micro | {
        "grain_train_files": path,
        "train_data_columns": "ids",
        "tokenize_train_data": False,
        "tokenizer_path": "",
        "steps": 2,
    }
    assert list(headrace_in_process("train", "tiny", **ids, vocab_size=512).ok()["stages"]) == [
        "discover",
        "validate",
        "train",
    ]
    headrace_in_process("train", "tiny", **ids, vocab_size=100).refused(3, "holds the id 108")


@pytest.mark.drill
def test_continued_pretraining_and_dpo_start_from_an_earlier_run(first, micro, tmp_path):
    start = {key: micro[key] for key in ("dataset_path", "cache_dir", "base_output_directory", "max_target_length")}
    start["load_parameters_path"] = first.json["run_dir"]
    assert (
        headrace_in_process("train", "tiny", **start, steps=1, learning_rate=0).ok()["eval_loss"]
        == first.json["eval_loss"]
    )
    pairs = [{"prompt": text[:40], "chosen": " the object", "rejected": " no way"} for text in corpus.documents(64)]
    data = {
        "grain_train_files": corpus.write_shard(tmp_path / "pairs", pairs),
        "train_data_columns": "prompt,chosen,rejected",
    }
    seen = metrics(
        headrace_in_process("train", "tiny", **start, **data, use_dpo=True, steps=10, learning_rate=3e-3).ok()[
            "run_dir"
        ],
        "loss",
    )
    assert seen[0] == pytest.approx(math.log(2), abs=1e-4) and seen[-1] < 0.6


def test_a_refused_resume_is_not_reported_and_a_later_data_order_is_refused(first, settings, tmp_path):
    run = shutil.copytree(first.json["run_dir"], tmp_path / "r")
    (run / "summary.json").unlink()
    moved = settings | {"base_output_directory": tmp_path, "run_name": "r"}
    headrace_in_process("train", "tiny", **moved, data_shuffle_seed=222).refused(2, "data_shuffle_seed was 0")
    assert "data_shuffle_seed: 222" not in (run / "report.html").read_text()
    Plan.load(f"{run}/plan.json").replace(order_version=1000).save(f"{run}/plan.json")
    headrace_in_process("batches", "tiny", **moved).refused(2, "order of version 1000", "Upgrade Headrace")
