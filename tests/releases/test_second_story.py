"""What 0.2.0 was the first to store must open, and go on, in every later release."""

from unittest import mock

import pytest

from configs.loader import load_config
from headrace import DataOptions, discover, storage
from headrace.cache import Cache
from headrace.run_folder import RunFolder, read_lines
from tasks.starting.naming import claim_name
from tasks.starting.starting_point import architecture
from tests.releases.second_story import (
    ALERTED,
    CACHE,
    CHAT,
    HOME,
    MUON,
    NIGHTS,
    PLANNED,
    RUNS,
    TUNING,
    curate_table,
    deliver,
    on_the_story_s_machine,
)
from tests.releases.story import documents
from tests.support import corpus
from tests.support.in_process import headrace_in_process
from tests.support.meters import heard
from tpu_jobs.compiling.choosing import compile_for_slice
from tpu_jobs.progress import Rollbacks
from tpu_jobs.run_record import Correction, RunRecord
from tpu_jobs.step_plan import Verdict

FIRST_ARCHIVE = 2
pytestmark = [pytest.mark.drill, pytest.mark.usefixtures("release_in_bucket")]


def test_its_registry_knows_what_was_seen_and_what_is_in_quarantine(archive):
    idle = headrace_in_process("retrain", "tiny", **NIGHTS).ok()
    assert idle["status"] == "skipped"
    deliver(
        "feed/4.jsonl", [*documents(40, 3), *(f"{number} {text[::-1]}" for number, text in enumerate(documents(3, 5)))]
    )
    night = headrace_in_process("retrain", "tiny", **NIGHTS).ok()
    counts = night["new_documents"], night["waiting_documents"]
    assert sum(counts) == (idle["waiting_documents"] or 0) + 3 and night["promotion"]
    assert archive > 2 or counts == (2, 1)  # 0.2.0 let nothing wait, and four steps reach no further
    # Its JSON Lines are validated once more, since it let lines pass that are now damage.
    assert night["stages"]["validate"]["shards_read"] == (4 if archive == 2 else 1)
    assert f"{HOME}/feed/3.jsonl" in night["quarantined"]
    assert b"skipped" in storage.read(f"{RUNS}/.registry/nightly/history.html")


def test_its_tuning_is_finished_and_a_trial_resumes_with_muon_s_state_and_its_tracker(tmp_path, monkeypatch):
    assert all(each["cached"] for each in headrace_in_process(*TUNING, **MUON, run_name="muon").ok()["trials"])
    assert headrace_in_process("evaluate", f"{RUNS}/muon-steps-6", eval_sets=NIGHTS["eval_sets"]).ok()["cached"]
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    headrace_in_process("train", f"{RUNS}/muon-steps-3/settings.yaml", steps=6).ok()
    now, then = (read_lines(f"{RUNS}/muon-steps-{steps}/metrics.jsonl") for steps in (3, 6))
    assert [line["batch_digest"] for line in now] == [line["batch_digest"] for line in then]
    assert [line["loss"] for line in now] == pytest.approx([line["loss"] for line in then], rel=1e-4)
    assert b'"rows": 8' in storage.read(f"{RUNS}/muon-steps-3/tracking/wandb.json")  # six steps and two evaluations


def test_its_chat_run_resumes_and_exports_without_its_source_and_its_failed_run_opens(tmp_path, archive):
    assert claim_name(load_config([f"{RUNS}/chat/settings.yaml"]), "chat", "its flow run") == "chat"
    assert headrace_in_process("train", f"{RUNS}/chat/settings.yaml", steps=3).ok()["steps"] == 3
    # Its records are checked again for the columns that 0.2.0 did not read, and have none.
    correction = RunRecord.load(f"{RUNS}/chat/run.json").correction
    assert correction == (Correction(from_step=2, earlier_rules=2, documents_differ=False) if archive == 2 else None)
    storage.remove(CHAT["load_parameters_path"])
    headrace_in_process("export", f"{RUNS}/chat", "--to", tmp_path / "out").ok()
    assert "Qwen3ForCausalLM" in (tmp_path / "out/config.json").read_text()
    listed = headrace_in_process("runs", base_output_directory=RUNS).ok()["runs"]
    assert [run["run_name"] for run in listed if run["status"] not in ("completed", "skipped")] == ["ruined"]
    assert Rollbacks.of_run(RunFolder(f"{RUNS}/ruined")).made


def test_its_run_keeps_its_chosen_plan_and_its_compiler_s_verdict_and_timing_open():
    resumed = headrace_in_process("train", "tiny", **PLANNED, steps=4)
    assert resumed.ok()["steps"] == 4 and "auto has chosen remat_policy=none" in resumed.stderr
    first = min(name for name in Cache(CACHE).entry_names() if name.startswith("fit/"))
    assert Verdict.load(f"{CACHE}/{first}/result.json").fits
    config = load_config([f"{RUNS}/planned/settings.yaml"])
    with on_the_story_s_machine(), heard() as steps:
        compile_for_slice(config, architecture(config))
    assert 1 / steps[""][0].usual_rate < 60


def test_its_unsent_alert_goes_out_and_the_one_that_was_told_does_not():
    with mock.patch("flows.serving.alerts._notify") as notify:
        headrace_in_process("retrain", "tiny", **ALERTED).ok()
    assert ["No disk." in call.args[1].body for call in notify.call_args_list] == [True]


def test_its_copy_of_parquet_and_its_verdicts_of_an_own_rule_are_used():
    before = Cache(CACHE).entry_names()
    report = curate_table(lambda text: pytest.fail("the rule is asked again"))
    assert (report.removed, report.shards_read, Cache(CACHE).entry_names()) == ({"seventh": 1}, 0, before)
    table = discover(DataOptions(grain_train_files=f"{HOME}/table.parquet")).train
    assert corpus.texts_of(table, CACHE)[-3:] == ["mill", "race", "7"]


def test_its_nights_are_audited_by_their_hashes_after_pruning(archive):
    asked = "audit", f"{RUNS}/nightly@champion", "--find", f"{HOME}/feed/[12].*"
    before = headrace_in_process(*asked).ok()
    assert [each["path"].rpartition("/")[2][0] for each in before["files"]] == ["1", "2"]
    assert before["found"] > (40 if archive == 2 else 10)  # 0.2.0 counted what its steps never reached
    storage.remove(f"{RUNS}/{before['nights'][0]['run_name']}")
    after = headrace_in_process(*asked).ok()
    assert after["found_documents"] == before["found_documents"]
    assert "not their files" in after["gaps"][0] if archive == 2 else not after["gaps"]
