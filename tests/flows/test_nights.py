"""Nights that really train."""

import json
import os
import pathlib
import random
import shutil
from unittest import mock

import numpy as np
import pytest

from tests.support import corpus
from tests.support.checkpoints import optimizer_state, weights
from tests.support.commands import Started, headrace, metrics
from tests.support.in_process import headrace_in_process
from tests.support.nights import Model, texts


@pytest.fixture
def real(micro, tmp_path, tokenizer_path):
    model = Model(tmp_path, tokenizer_path, micro)
    model.settings["eval_sets"] = f"other={model.write('other.jsonl', texts('other'))}"
    return model


@pytest.mark.parametrize("pretokenize", [False, True])
@pytest.mark.drill
def test_a_night_goes_on_with_the_champion_s_optimizer_and_its_batches_can_be_shown(real, pretokenize):
    real.settings["pretokenize"] = pretokenize
    first = real.night("a", "b")
    real.deliver("c", [*texts("c"), *(f"> {text}\n" for text in texts("other")[:3])])
    night = real.night()
    assert (night["outcome"], night["stages"]["train"]["withheld_documents"]) == ("promoted", 3)
    assert night["stages"]["train"]["documents"] == night["new_documents"] + night["replayed_documents"]
    assert optimizer_state(night["run_dir"], night["steps"])["adam"]["count"] == first["steps"] + night["steps"]
    for name, score in night["stages"]["promote"]["gate_scores"].items():
        assert score == pytest.approx(night["evaluations"][name]["bits_per_byte"], rel=1e-5)
    os.remove(f"{real.root}/data/c.jsonl")
    shown = headrace_in_process("batches", f"{night['run_dir']}/settings.yaml").ok()
    assert shown["batch_digests"] == metrics(night["run_dir"], "batch_digest")


@pytest.mark.parametrize("pretokenize", [False, True])
@pytest.mark.drill
def test_what_a_real_job_s_batches_lack_is_what_waits(real, pretokenize):
    def in_batches(night):
        rows = headrace_in_process("batches", f"{night['run_dir']}/settings.yaml", "--text").ok()["texts"]
        return {piece["text"] for row in rows for piece in row["pieces"]}

    real.settings |= {"pretokenize": pretokenize, "replay_fraction": 0}
    real.deliver("a", delivered := [f"{at} {text[2:40].strip()}" for at, text in enumerate(texts("a", 600))])
    short = real.night(steps=15)
    seen = in_batches(short)
    assert seen < {*delivered} and (short["new_documents"], short["waiting_documents"]) == (len(seen), 600 - len(seen))
    assert in_batches(real.night()) == {*delivered} - seen


@pytest.mark.drill
def test_scrambled_text_is_rejected_and_told_from_the_good_shard_beside_it(real):
    real.settings |= {"learning_rate": 0.02, "replay_fraction": 0.1}
    real.deliver("a", texts("a", 100))
    real.night()
    odd = real.deliver("odd", [text[::-1] for text in texts("odd", 100)])
    rejected = real.night("b")
    assert (rejected["outcome"], rejected["quarantined"]) == ("rejected", [odd])
    assert real.night("c", learning_rate=0.005)["new_documents"] == 40


@pytest.mark.parametrize("helps", [True, False])
@pytest.mark.drill
def test_a_model_that_just_fails_is_averaged_with_the_champion_if_that_helps(real, helps):
    real.deliver("a", texts("a", 100))
    first = real.night(learning_rate=0.02)
    real.deliver("b", [text[::-1] if helps else text for text in texts("b", 100)])
    shutil.copytree(f"{real.root}/runs", before := f"{real.root}/before")
    with mock.patch("flows.retraining.bars_for_averaging", return_value=()):
        plain = real.night()
    ends = [weights(each["run_dir"], each["steps"]) for each in (first, plain)]
    shutil.rmtree(f"{real.root}/runs"), os.rename(before, f"{real.root}/runs")

    bars = [score / 1.0001 for score in plain["stages"]["promote"]["gate_scores"].values()]
    with mock.patch("flows.retraining.bars_for_averaging", return_value=bars):
        night = real.night()
    assert night["stages"]["train"]["averaged"] == helps
    for name, found in weights(night["run_dir"], night["steps"]).items():
        np.testing.assert_allclose(found, (ends[0][name] + ends[1][name]) / 2 if helps else ends[1][name], atol=1e-6)
    saved = headrace_in_process("evaluate", night["run_dir"]).ok()["sets"]
    for name, score in night["stages"]["promote"]["gate_scores"].items():
        assert [saved[name]["bits_per_byte"], night["evaluations"][name]["bits_per_byte"]] == pytest.approx([score] * 2)


@pytest.mark.drill
def test_an_earlier_checkpoint_that_is_promoted_by_hand_has_seen_only_what_it_reached(real):
    real.deliver("a", [f"{at} {text[2:40].strip()}" for at, text in enumerate(texts("a", 600))])
    first = real.night(checkpoint_period=10, max_num_checkpoints_to_keep=99)
    real.command("promote", f"{first['run_dir']}/checkpoints/10").ok()
    reached = headrace_in_process("batches", f"{first['run_dir']}/settings.yaml", "--text", steps=10).ok()["texts"]
    assert real.night()["waiting_documents"] == 600 - len({piece["text"] for row in reached for piece in row["pieces"]})


def test_token_ids_in_a_mixture_are_continued_once_somebody_promotes_them(real, tmp_path):
    def deliver(name):
        rng = random.Random(name)
        corpus.write_shard(tmp_path / name, [{"text": rng.choices(range(3, 99), k=40)} for _ in range(30)], "parquet")

    real.settings |= {"grain_train_files": f"{tmp_path}/x,1;{tmp_path}/y,1;{tmp_path}/z,1", "grain_eval_files": ""}
    real.settings |= {"eval_sets": "", "tokenize_train_data": False, "replay_fraction": 0}
    for name in ("x/1.parquet", "y/1.parquet", "z/1.parquet"):
        deliver(name)
    real.command("promote", real.night()["run_dir"]).ok()
    deliver("x/2.parquet"), deliver("z/2.parquet")
    train = real.night()["stages"]["train"]
    assert train["documents"] == 60 and [each["source"][-1] for each in train["sources"]] == ["x", "z"]


@pytest.mark.drill
def test_a_night_on_two_hosts_that_is_killed_goes_on_as_it_began(real):
    real.night("a", "b")
    real.deliver("c", texts("c", 400))
    settings = real.settings | {"hosts": 2, "checkpoint_period": 10}
    with Started("retrain", "tiny", **settings) as killed:
        runs = pathlib.Path(real.root, "runs")
        data = killed.wait_for(lambda: next(runs.glob("*/data"), None))
        killed.wait_for(lambda: (data.parent / "checkpoints/10").exists())
        for process in killed.family():
            process.kill()
    plan = (data.parent / "retraining.json").read_text()
    night = headrace("retrain", "tiny", **settings | {"replay_fraction": 0.01}).ok()
    assert (night["run_dir"], night["promotion"], night["attempts"]) == (str(data.parent), "promoted", 2)
    assert night["replayed_documents"] == json.loads(plan)["selection"]["replayed_documents"] == 40
    assert night["stages"]["train"]["documents"] == 440
    assert night["stages"]["promote"]["gate_scores"]["eval"] == pytest.approx(night["gate_bits_per_byte"], rel=1e-5)
