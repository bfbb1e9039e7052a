"""What 0.3.0 was the first to store must open, and go on, in every later release."""

import json

import pytest

from headrace import storage
from headrace.registry import Registry
from headrace.run_folder import RunFolder, read_lines
from tests.releases.third_story import NIGHTS, ON_A_RUN, RUNS, SERVED, acme_s_pages, deliver, pages
from tests.support.in_process import headrace_in_process

FIRST_ARCHIVE = 3
pytestmark = [pytest.mark.drill, pytest.mark.usefixtures("release_in_bucket")]


def published():
    return json.loads(storage.read(f"{SERVED}/current.json"))["run_name"]


def test_its_assistant_goes_on_with_its_ban_its_waiting_pages_its_answers_and_its_task():
    champion = Registry(RUNS, "assistant").read().champion.run_name
    idle = headrace_in_process("retrain", "tiny", **NIGHTS | {"steps": 2}).ok()
    assert idle["status"] == "skipped" and idle["waiting_documents"] and published() == champion

    deliver("copy", acme_s_pages())
    deliver("ford", pages("ford", 10))
    night = headrace_in_process("retrain", "tiny", **NIGHTS).ok()
    assert (night["promotion"], night["waiting_documents"], published()) == ("promoted", 0, night["run_name"])
    assert night["stages"]["validate"]["forgotten"] >= 30
    assert idle["waiting_documents"] < night["new_documents"] <= idle["waiting_documents"] + 30
    assert night["stages"]["promote"]["gate_scores"].keys() == {"eval", "eval-conversations", "chat"}
    assert "triage (exact_match)" in night["stages"]["promote"]["task_scores"]
    assert len({storage.read(f"{RUNS}/{each}/rehearsal.json") for each in (champion, night["run_name"])}) == 1


def test_its_ledgers_tell_what_was_taught_and_a_rollback_publishes_where_it_did(tmp_path):
    found = headrace_in_process("audit", f"{RUNS}/assistant@champion").ok()
    assert len(found["nights"]) == 2 and found["forgotten"][0]["withdrawn"] and not found["gaps"]
    customers = {each["path"].split("/")[-2] for each in found["files"]}
    assert customers == {"chats", "customer=mill", "customer=farm"}
    headrace_in_process("promote", "--rollback", base_output_directory=RUNS, model_name="assistant").ok()
    assert published() == found["nights"][0]["run_name"]
    headrace_in_process("export", f"{RUNS}/assistant@champion", "--to", tmp_path / "merged").ok()
    assert "Qwen3ForCausalLM" in (tmp_path / "merged/config.json").read_text()


def test_its_adapters_resume_on_the_run_that_is_their_base():
    assert RunFolder(ON_A_RUN["load_parameters_path"]).base_steps() == {2}
    headrace_in_process("train", f"{RUNS}/stopped/settings.yaml", steps=4).ok()
    now, then = (read_lines(f"{RUNS}/{name}/metrics.jsonl") for name in ("stopped", "whole"))
    assert [line["batch_digest"] for line in now] == [line["batch_digest"] for line in then]
    assert [line["loss"] for line in now] == pytest.approx([line["loss"] for line in then], rel=1e-4)
