"""A run's record says what really happened, whatever is asked of its name later."""

import json
import os
import re
import shutil
from unittest import mock

import pytest

from headrace import storage
from tests.support import corpus
from tests.support.commands import contents, metrics
from tests.support.in_process import headrace_in_process


def test_a_finished_run_is_left_as_it_is(train, tmp_path):
    data = {"grain_train_files": corpus.write_shard(tmp_path / "few", corpus.documents(20)), "steps": -1}
    first = train(**data, num_epoch=2).ok()
    before = contents(tmp_path / "run")
    train(**data, num_epoch=2, learning_rate=0.5).refused(2, "is finished", "learning_rate was 0.064 and is now 0.5")
    train(**data, num_epoch=1).refused(2, "num_epoch was 2 and is now 1")
    again = train(**data, num_epoch=2, checkpoint_period=7, eval_interval=3, grain_worker_count=1).ok()
    assert (again["stages"]["train"]["jobs"], again["train_loss"]) == (0, first["train_loss"])
    assert contents(tmp_path / "run") == before

    more = train(**data | {"steps": first["steps"] + 3}).ok()
    train(**data, num_epoch=2).refused(2, "more epochs than num_epoch=2")
    assert more["steps"] == first["steps"] + 3


@pytest.mark.drill
def test_the_record_says_from_which_step_each_value_held(train, tmp_path):
    train(steps=4).ok()
    train(steps=8, learning_rate=1e30).refused(1)  # nothing of it is kept
    train(steps=8, learning_rate=0.002).ok()
    train(steps=12, learning_rate=0.001).ok()
    changes = json.loads((tmp_path / "run/run.json").read_text())["changes"]
    rates = [
        (each["from_step"], each["before"], each["after"]) for each in changes if each["setting"] == "learning_rate"
    ]
    assert rates == [(4, 0.064, 0.002), (8, 0.002, 0.001)]
    cells = re.findall("<td.*?>(.*?)</td>", (tmp_path / "run/report.html").read_text())
    assert "|8|learning_rate|0.002|0.001|" in "|".join(["", *cells])


def test_a_mistyped_restart_of_a_cancelled_run_writes_nothing(train, tmp_path):
    train().ok()
    summary = tmp_path / "run/summary.json"
    summary.write_text(summary.read_text().replace('"completed"', '"cancelled"'))
    before = contents(tmp_path / "run")
    train(steps=20, base_mlp_dim=96).refused(2, "base_mlp_dim was 64")
    train(steps=20, dataset_name="typo").refused(2, "no dataset 'typo'")
    assert contents(tmp_path / "run") == before


def test_the_loser_of_a_race_for_a_name_writes_nothing(train, tmp_path):
    update, won = storage.update, {}

    def after_another_command(path, change):
        if path.endswith(".owner") and not won:
            won["started"] = True
            train().ok()
            won.update(contents(tmp_path / "run"))
        return update(path, change)

    with mock.patch.object(storage, "update", after_another_command):
        train(learning_rate=0.5).refused(2, "learning_rate was 0.064")
    assert won.pop("started") and contents(tmp_path / "run") == won


def test_other_evaluation_data_gives_a_finished_run_a_second_result(train, tmp_path):
    first = train(eval_split="auto").ok()
    before = contents(tmp_path / "run")
    second = train(grain_eval_files=corpus.write_shard(tmp_path / "other", corpus.documents(7, 8))).ok()
    stored = json.loads(before.pop(tmp_path / "run/summary.json") and (tmp_path / "run/summary.json").read_text())
    assert stored["eval_loss"] == second["eval_loss"] == first["eval_loss"]
    assert stored["evaluations"] == second["evaluations"] and second["evaluations"]["eval-2"]["documents"] == 7
    assert second["evaluations"]["eval"] == first["evaluations"]["eval"]
    assert before.items() <= contents(tmp_path / "run").items()


def test_a_mixture_reports_each_source_and_batches_shows_the_run_s_own_epochs(train, tmp_path):
    sources = {"text": corpus.documents(90), "noise": corpus.noise(12)}
    files = ";".join(f"{corpus.write_shard(tmp_path / name, texts)},0.5" for name, texts in sources.items())
    held_out = ";".join(f"{corpus.write_shard(tmp_path / name, [name] * 3)},0.5" for name in ("one", "other"))
    answer = train(grain_train_files=files, grain_eval_files=held_out, steps=-1, num_epoch=1, skip_step_on_spikes=False)
    lines, counts = metrics(answer.ok()["run_dir"]), answer.json["stages"]["train"]
    assert answer.stderr.count("has given all its epochs") == 1  # of training, and not of evaluation
    assert [each["source"] for each in counts["sources"]] == [str(tmp_path / name) for name in sources]
    assert (
        sum(each["tokens"] for each in counts["sources"]) == counts["tokens"]
        and counts["sources"][1]["tokens"] == 12 * 62
    )
    first = lines[0]
    total = sum(loss * tokens for loss, tokens in zip(first["source_losses"], first["source_tokens"]))
    assert (
        total == pytest.approx(first["loss"] * first["total_weights"], rel=1e-5)
        and lines[-1]["source_losses"][1] is None
    )
    shown = headrace_in_process("batches", tmp_path / "run/settings.yaml", "--start", 15, steps=16).ok()
    assert shown["batch_digests"] == [lines[15]["batch_digest"]]


@pytest.mark.drill
def test_retraining_sees_a_replaced_tokenizer_or_shard_and_its_batches_can_be_shown(train, tmp_path, tokenizer_path):
    texts = corpus.documents(60)
    shard, held_out = corpus.write_shard(tmp_path / "a", texts), corpus.write_shard(tmp_path / "b", texts[:5])
    own = shutil.copy(tokenizer_path, tmp_path / "own.model")
    data = {"grain_train_files": shard, "grain_eval_files": held_out, "tokenizer_path": own, "validation": "quick"}

    def retrain():
        return train("retrain", **data, from_scratch=True, steps=8, max_stalled_nights="none").ok()

    first = retrain()
    shown = headrace_in_process("batches", f"{first['run_dir']}/settings.yaml").ok()
    assert shown["batch_digests"] == metrics(first["run_dir"], "batch_digest") and retrain()["status"] == "skipped"
    shutil.copy(train("tokenizer", tokenizer_path="", vocab_size=512, tokenizer_algorithm="bpe").ok()["path"], own)
    assert [retrain()["status"] for _ in range(2)] == ["completed", "skipped"]
    times = shard.stat()
    corpus.write_shard(shard, [text.swapcase() for text in texts])
    os.utime(shard, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert shard.stat().st_size == times.st_size and [retrain()["status"] for _ in range(2)] == ["completed", "skipped"]
