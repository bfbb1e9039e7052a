"""Whole runs that train adapters."""

import json
import math
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests.support import chat, corpus, families
from tests.support.checkpoints import optimizer_state, weights
from tests.support.commands import Started, checkpoint_steps, metrics
from tests.support.in_process import headrace_in_process
from tests.support.logits import packed_logits
from tests.support.nights import Model


@pytest.fixture
def base(tmp_path):
    families.write_without_torch("qwen3", tmp_path / "base")
    return chat.write_tokenizer(tmp_path / "base", chat.stock("headers"))


@pytest.fixture
def adapt(train, base):
    own = {"load_parameters_path": base, "tokenizer_path": "", "lora_rank": 2, "learning_rate": 1e-2}
    return lambda *words, **changes: train(*words, **own | changes)


def test_it_starts_as_its_base_saves_only_adapters_and_needs_that_base_wherever_it_lies(adapt, base, tmp_path):
    schedule = {"learning_rate_schedule_steps": 12}
    expected = metrics(adapt(run_name="whole", **schedule).ok()["run_dir"], "loss")
    run = adapt(steps=6, **schedule).ok()["run_dir"]
    assert all("_lora_" in name for name in (*weights(run, 6), *optimizer_state(run, 6)["mu"]))
    assert expected[0] == pytest.approx(
        metrics(adapt(run_name="full", lora_rank="", steps=1).ok()["run_dir"], "loss")[0]
    )
    assert expected[-1] < expected[0] - 0.1
    adapt(lora_rank=4, **schedule).refused(2, "lora_rank was 2 and is now 4")
    adapt(lora_rank="", **schedule).refused(2, "lora_rank was 2")

    shutil.copytree(base, tmp_path / "copy")
    tensors = safetensors.numpy.load_file(base / "model.safetensors")
    tensors["model.norm.weight"][0] += 1
    safetensors.numpy.save_file(tensors, base / "model.safetensors")
    for refused in (
        adapt(**schedule),
        adapt(run_name="next", load_parameters_path=run),
        headrace_in_process("generate", run),
        headrace_in_process("export", run, "--to", tmp_path / "out"),
    ):
        refused.refused(2, "no longer the base")
    adapt(load_parameters_path=tmp_path / "copy", **schedule).ok()
    assert metrics(run, "loss") == expected
    shutil.rmtree(tmp_path / "copy")
    headrace_in_process("generate", run).refused(2, "needs its base", "base.json")


def test_it_needs_a_model_to_adapt_and_an_alpha_needs_a_rank(train):
    assert not train(lora_rank=4).refused(2, "load_parameters_path")["stages"]
    train(lora_alpha=4).refused(2, "lora_alpha needs lora_rank")


@pytest.mark.drill
def test_a_branch_and_a_later_run_go_on_with_the_adapter_and_dpo_holds_to_it(adapt, train, tmp_path):
    whole = adapt(run_name="whole", checkpoint_period=6, eval_split="validation").ok()
    branching = {"load_full_state_path": f"{whole['run_dir']}/checkpoints/6", "tokenizer_path": ""}
    branch = train(run_name="branch", learning_rate=1e-2, **branching).ok()["run_dir"]
    assert metrics(branch, "loss") == metrics(whole["run_dir"], "loss")[6:]
    scores = headrace_in_process("evaluate", whole["run_dir"]).ok()["sets"]["eval"]
    assert scores["loss"] == pytest.approx(whole["eval_loss"], rel=1e-5)

    pairs = [{"prompt": text[:40], "chosen": " the object", "rejected": " no way"} for text in corpus.documents(64)]
    data = {"grain_train_files": corpus.write_shard(tmp_path / "pairs", pairs), "eval_split": ""}
    data |= {"train_data_columns": "prompt,chosen,rejected", "use_dpo": True, "opt_type": "muon"}
    run = adapt(load_parameters_path=whole["run_dir"], **data).ok()["run_dir"]
    losses = metrics(run, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[-1] < 0.6
    of_reference = [each.name for each in (tmp_path / "run/checkpoints/12/reference").iterdir() if each.is_dir()]
    assert of_reference and all("_lora_" in name for name in of_reference)
    shutil.rmtree(whole["run_dir"])  # only the base is needed
    assert np.isfinite(packed_logits(run)).all()


@pytest.mark.drill
def test_chat_tuning_takes_a_tenfold_rate_and_refuses_a_base_that_could_never_stop(adapt, base, tmp_path):
    rows = ({"messages": chat.turns(text[:30], "Yes.")} for text in corpus.documents(12))
    data = {"grain_train_files": chat.write_lines(tmp_path / "a.jsonl", rows), "use_sft": True, "eval_split": ""}
    data |= {"learning_rate": "", "steps": 2, "dtype": "bfloat16"}
    stage = adapt(**data).ok()["stages"]["train"]
    assert stage["learning_rate"] == 2e-4 and stage["rehearsed_answers"]
    tensors = safetensors.numpy.load_file(base / "model.safetensors")
    tensors["lm_head.weight"][chat.SPECIAL.index("<eot>")] = 0
    safetensors.numpy.save_file(tensors, base / "model.safetensors")
    adapt(run_name="endless", **data).refused(2, "has not learnt <eot>", "lora_rank unset")


@pytest.mark.drill
def test_tune_ranks_ranks(adapt):
    trials = adapt("tune", "--vary", "lora_rank=1,8", eval_split="validation", lora_rank="").ok()["trials"]
    ranks = [len(weights(each["run_dir"], 12)["up_lora_b"][0]) for each in trials]
    assert sorted(ranks) == [1, 8]


@pytest.mark.drill
def test_a_run_that_is_a_base_keeps_that_checkpoint_while_it_trains_on_and_may_move_with_it(train, tmp_path):
    runs = {"base_output_directory": tmp_path / "runs"}
    own = runs | {"run_name": "base", "checkpoint_period": 2, "max_num_checkpoints_to_keep": 1}
    base = train(steps=2, **own).ok()["run_dir"]
    run = train(load_parameters_path=base, lora_rank=2, **runs).ok()["run_dir"]
    expected = packed_logits(run)
    train(steps=6, **own).ok()
    assert checkpoint_steps(base) == [2, 6]
    moved = (tmp_path / "runs").rename(tmp_path / "moved")
    train(steps=8, **own | {"base_output_directory": moved}).ok()
    assert (packed_logits(moved / "run") == expected).all()
    shutil.rmtree(moved / "run")
    train(steps=10, **own | {"base_output_directory": moved}).ok()
    assert checkpoint_steps(moved / "base") == [10]


@pytest.mark.drill
def test_nights_go_on_with_the_champion_s_adapter_and_pruning_keeps_their_base(micro, tmp_path, tokenizer_path):
    model = Model(tmp_path, tokenizer_path, micro)
    model.settings |= {"keep_runs": 1, "promotion_tolerance": 0.05}
    first = model.night("a", "b")
    model.settings["lora_rank"] = 4
    nights = [model.night(name) for name in "cdef"]
    last = nights[-1]
    assert [each["outcome"] for each in nights] == ["promoted"] * 4
    assert optimizer_state(last["run_dir"], last["steps"])["count"] == sum(each["steps"] for each in nights)
    assert model.runs() == {each["run_name"] for each in (first, *nights[-2:])}
    with open(f"{last['run_dir']}/base.json") as named:
        assert json.load(named)["location"] == f"{first['run_dir']}/checkpoints/{first['steps']}"
    headrace_in_process("export", last["run_dir"], "--to", tmp_path / "out").ok()
    np.testing.assert_allclose(packed_logits(tmp_path / "out"), packed_logits(last["run_dir"]), atol=1e-4)

    model.deliver("g")
    model.command("retrain", "tiny", lora_rank=8).refused(2, "lora_rank=4")
    merged = model.night(lora_rank="")
    assert merged["outcome"] == "promoted" and "gate" in weights(merged["run_dir"], merged["steps"])


@pytest.mark.drill
def test_two_hosts_are_killed_and_end_with_the_losses_of_one(adapt, micro, base, tmp_path):
    options = {"steps": 200, "checkpoint_period": 20, "learning_rate": 1e-3, "eval_split": "none"}
    expected = metrics(adapt(**options, global_batch_size=8).ok()["run_dir"], "loss")
    own = {"load_parameters_path": base, "tokenizer_path": "", "lora_rank": 2, "run_name": "two", "hosts": 2}
    settings, run = micro | options | own | {"base_output_directory": tmp_path}, tmp_path / "two"
    with Started("train", "tiny", **settings, global_batch_size=8) as command:
        command.wait_for(lambda: checkpoint_steps(run))
        command.trainers()[1].kill()
        assert command.finish().ok()["stages"]["train"]["jobs"] == 2
    assert metrics(run, "loss") == pytest.approx(expected, rel=1e-3)
    headrace_in_process("export", run, "--to", tmp_path / "out").ok()
    np.testing.assert_allclose(packed_logits(tmp_path / "out"), packed_logits(run), atol=1e-3)
