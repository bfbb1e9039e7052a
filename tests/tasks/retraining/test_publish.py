"""`publish_to` and `NAME@champion`, with real models."""

import json
import os
import random

import numpy as np
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from flows import definitions
from headrace import storage
from tests.support import chat, families, llama_cpp
from tests.support.commands import killed_at_write, wait_for
from tests.support.in_process import headrace_in_process
from tests.support.logits import packed_logits
from tests.support.nights import Model
from tests.support.webhook import Webhook


@pytest.fixture
def model(micro, tmp_path, tokenizer_path):
    model = Model(tmp_path, tokenizer_path, micro)
    model.settings |= {"publish_to": tmp_path / "served", "promotion_tolerance": 0.05}
    return model


def current(folder):
    return json.loads(storage.read(f"{folder}/current.json"))


def roll_back(model):
    """As somebody in a hurry types it, without the night's settings."""
    return headrace_in_process("promote", "--rollback", base_output_directory=f"{model.root}/runs")


def test_current_follows_nights_and_a_rollback_and_old_ones_are_pruned(model, tmp_path):
    served, nights = tmp_path / "served", [model.night(name, keep_runs=1) for name in "abc"]
    assert [each["outcome"] for each in nights] == ["promoted"] * 3
    assert current(served)["run_name"] == nights[-1]["run_name"] and current(served)["path"] == nights[-1]["published"]
    assert {*os.listdir(served)} == {
        "current",
        "current.json",
        *(os.path.basename(each["published"]) for each in nights[1:]),
    }
    skipped = model.night()
    assert skipped["published"] == nights[-1]["published"] and "publish" not in skipped["stages"]
    assert model.night(publish_to="")["published"] is None  # a run by hand does not make the registry forget it
    assert roll_back(model).ok()["published"] == nights[1]["published"] == str((served / "current").resolve())
    assert (packed_logits(served / "current") == packed_logits(nights[1]["run_dir"])).all()
    model.command("retrain", "tiny", model_name="other").refused(2, "serves the model default")
    model.command("retrain", "tiny", publish_format="adapter").refused(2, "needs lora_rank")


@pytest.mark.drill
def test_a_failure_is_one_alert_and_the_next_run_makes_up_for_it(model, server, tmp_path):
    with Webhook() as webhook, temporary_settings({PREFECT_API_URL: server.url}):
        model.settings |= {"alert_block": webhook.save_block(server.url, "team"), "model_name": "served"}
        first = model.night("a")
        failed = model.night("b", publish_format="gguf")  # which its tokenizer rules out
        model.night(publish_format="gguf")
        (message,) = webhook.news()
        assert (failed["promotion"], failed["published"]) == ("promoted", None) and "bpe" in message["body"]
        assert "not published" in message["subject"] and current(tmp_path / "served")["path"] == first["published"]
        made_up = definitions.retrain(config=model.config)
        assert made_up.status == "skipped" and current(tmp_path / "served")["run_name"] == failed["run_name"]
        (event,) = wait_for(lambda: server.events("headrace.model.published"), 60, 0.5)
        assert event["path"] == made_up.published

        definitions.export(to=str(tmp_path / "out"), dtype="float16", config=model.config)
        assert json.loads((tmp_path / "out/config.json").read_text())["torch_dtype"] == "float16"


@pytest.mark.drill
def test_in_a_bucket_current_json_names_it(model, emulator):
    model.settings["publish_to"] = emulator.root
    first, second = model.night("a"), model.night("b")
    assert current(emulator.root)["path"] == second["published"]
    roll_back(model).ok()
    assert (packed_logits(current(emulator.root)["path"]) == packed_logits(first["run_dir"])).all()


@pytest.mark.drill
def test_a_kill_at_any_write_leaves_a_whole_model_current_and_the_next_run_the_champion(model, tmp_path):
    served, nights = tmp_path / "served", [model.night("a"), model.night("b")]
    logits = {each["published"]: packed_logits(each["run_dir"]) for each in nights}

    def promote_the_other(kill_at):
        other = next(each for each in nights if each["published"] != current(served)["path"])
        storage.remove(other["published"])
        return other["published"], killed_at_write(kill_at, "promote", other["run_dir"], within="/served")

    writes = promote_the_other(0)[1].stderr.split().count("write")
    for kill_at in (*random.Random(0).sample(range(1, writes - 3), 3), writes - 3, writes - 1):
        wanted, done = promote_the_other(kill_at)
        assert done.code == -9
        for path in (str((served / "current").resolve()), current(served)["path"]):
            assert (packed_logits(path) == logits[path]).all()
        assert model.night()["published"] == wanted == current(served)["path"] == str((served / "current").resolve())
        assert (packed_logits(wanted) == logits[wanted]).all() and not [*served.glob(".export-*")]


@pytest.mark.drill
@llama_cpp.needs_llama_cpp
def test_llama_server_serves_the_champion_and_after_a_rollback_the_one_before(model, tmp_path):
    families.write_without_torch("qwen3", chat.write_tokenizer(tmp_path / "start"))
    model.settings |= {"load_parameters_path": tmp_path / "start", "tokenizer_path": "", "publish_format": "gguf"}
    model.settings |= {"learning_rate": 3e-2, "num_epoch": 8, "promotion_tolerance": 10}

    def served():
        with llama_cpp.serving(tmp_path / "served/current/model.gguf") as server:
            return np.array(server.greedy(server.ids("The class"), 3)[1])

    def as_the_champion_says():
        words = "generate", tmp_path / "runs/default@champion", "--prompt", "The class", "--temperature", 0
        ours = headrace_in_process(*words, "--max-tokens", 3).ok()
        with llama_cpp.serving(tmp_path / "served/current/model.gguf") as server:
            return server.greedy(ours["prompt_ids"], len(ours["new_ids"]))[0] == ours["new_ids"]

    model.night("a")
    first = served()
    assert (
        model.night("b")["outcome"] == "promoted" and as_the_champion_says() and np.abs(served() - first).max() > 0.01
    )
    roll_back(model).ok()
    assert (served() == first).all() and as_the_champion_says()


@pytest.mark.drill
def test_a_champion_s_name_works_for_a_run_and_a_line_that_began_keeps_what_it_meant(model, train, tmp_path):
    del model.settings["publish_to"]
    name = tmp_path / "runs/default@champion"
    headrace_in_process("generate", name).refused(2, "has no champion yet")
    first = model.night("a")
    assert headrace_in_process("evaluate", name).ok()["model"] == f"{first['run_dir']}/checkpoints/{first['steps']}"
    headrace_in_process("export", name, "--to", tmp_path / "out").ok()
    train(run_name="anew", tokenizer_path=name, steps=1).ok()
    start = {"load_parameters_path": name, "tokenizer_path": "", "learning_rate_schedule_steps": 4}
    train(**start, steps=2).ok()
    child = {"model_name": "child", "load_parameters_path": name, "tokenizer_path": ""}
    assert model.night(**child)["stages"]["start"]["parent"].startswith(first["run_dir"])

    second = model.night("b")
    assert second["outcome"] == "promoted" and train(**start, steps=4).ok()["steps"] == 4
    later = model.night(**child)
    assert later["stages"]["select"]["trained_on"] == "new" and "/child-" in later["stages"]["start"]["parent"]
    assert model.night(**child, from_scratch=True)["stages"]["start"]["parent"].startswith(second["run_dir"])
