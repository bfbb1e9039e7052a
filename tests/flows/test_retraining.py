"""One model's life, under a real Prefect server. The flow and its jobs run in this process."""

import os
import pathlib
from unittest import mock

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from configs.loader import load_config
from flows import definitions
from headrace import DataError
from headrace.formats.tfrecord import TFRecordReader
from headrace.registry import Registry
from tasks.runners.prefect_runner import PrefectRunner
from tests.support import corpus
from tests.support.commands import wait_for
from tests.support.in_process import headrace_in_process, jobs_in_process


@pytest.mark.drill
def test_promote_skip_promote_reject_refuse_and_roll_back(server, micro, tmp_path, monkeypatch):
    own = {"dataset_path": tmp_path / "data", "base_output_directory": tmp_path / "runs", "model_name": "story"}
    settings = micro | own | {"steps": 30, "max_num_checkpoints_to_keep": 1, "gate_documents": 20}
    config = load_config(["tiny", *(f"{key}={value}" for key, value in settings.items())])
    # Every other word, since the training documents are passages of the same text.
    held_out = [" ".join(text.split()[::2]) for text in corpus.documents(20, 1, 120)]
    registry = Registry.of(config.output)

    def deliver(version, train, validation):
        return corpus.write_dataset(tmp_path / "data/corpus" / version, {"train": train, "validation": validation})

    def retrain(*overrides):
        with temporary_settings({PREFECT_API_URL: server.url}), jobs_in_process():
            return definitions.retrain(config=config, overrides=list(overrides))

    shards = deliver("1.0.0", corpus.documents(200), held_out)
    first = retrain()
    assert (first.promotion, first.gate_bits_per_byte) == ("promoted", pytest.approx(first.eval_bits_per_byte))
    kept = pathlib.Path(first.run_dir, "summary.json").read_text()

    with monkeypatch.context() as patch:
        patch.delattr(TFRecordReader, "_scan")  # no record can be read
        second = retrain("grain_worker_count=1")
    assert (second.status, [*second.stages], server.last_flow_run()["state_name"]) == (
        "skipped",
        ["discover"],
        "Skipped",
    )
    assert second.run_dir != first.run_dir and pathlib.Path(first.run_dir, "summary.json").read_text() == kept
    os.utime(shards["train"][0])
    with mock.patch.object(PrefectRunner, "name_run", autospec=True, side_effect=PrefectRunner.name_run) as naming:
        touched = retrain()
    assert [call.args[1] for call in naming.call_args_list] == [touched.run_name]
    assert (touched.status, touched.stages["validate"]["shards_read"]) == ("skipped", 1)

    # The new version has other held-out data, and seven of the gate's documents have slipped into training.
    deliver("1.1.0", [*corpus.documents(100, 2, mean_words=120), *held_out[:7]], corpus.documents(20, 3))
    third = retrain("num_epoch=1", "eval_steps=1")
    champion = registry.read().champion
    assert third.promotion == "promoted" and third.gate_bits_per_byte < first.gate_bits_per_byte
    assert third.stages["train"]["withheld_documents"] == 7 and third.stages["train"]["documents"] == 100
    assert third.stages["drift"]["documents_change"] == pytest.approx(107 / 200 - 1)
    assert third.stages["drift"]["median_length_change"] > 0.25 and "bytes_per_token_change" in third.stages["drift"]
    assert champion.lineage.parent == f"{first.run_dir}/checkpoints/30" and champion.gate.documents == 20

    worse = retrain("learning_rate=0.3", "steps=5")
    assert (worse.status, worse.promotion) == ("completed", "rejected") and registry.read().champion == champion
    flow_run = server.last_flow_run()
    assert (flow_run["state_type"], flow_run["state_name"]) == ("COMPLETED", "Rejected")
    assert "not used" in flow_run["state"]["message"]
    assert wait_for(lambda: server.tasks(flow_run, 1).get("promote"), 60, 0.5) == ("Rejected", 1)
    assert {"story-promote", "story-drift", "story-train"} < set(server.artifacts(server.last_flow_run()))
    assert all(word in pathlib.Path(worse.run_dir, "report.html").read_text() for word in ("rejected", "Lineage"))
    assert f"load_parameters_path: {third.run_dir}/" in pathlib.Path(worse.run_dir, "report.html").read_text()

    corpus.flip(deliver("1.2.0", corpus.documents(200, 4), held_out)["train"][2], 500)
    before = registry.read()
    with pytest.raises(DataError, match="1.2.0/corpus-train.tfrecord-00002") as refused:
        retrain()
    assert registry.read() == before and pathlib.Path(refused.value.summary.run_dir, "report.html").exists()

    def announced(event):
        return {each["run_name"] for each in server.events(f"headrace.{event}") if each["model_name"] == "story"}

    assert announced("model.promoted") == {first.run_name, third.run_name}
    assert announced("model.rejected") == {worse.run_name}

    where = {"base_output_directory": tmp_path / "runs"}
    listed = {
        each["run_name"]: (each["status"], each["standing"])
        for each in headrace_in_process("runs", **where).ok()["runs"]
    }
    assert [*listed.values()] == [
        ("completed", "promoted"),
        *[("skipped", None)] * 2,
        ("completed", "champion"),
        ("completed", "rejected"),
        ("failed", None),
    ]
    compared = headrace_in_process(
        "runs", f"base_output_directory={tmp_path}/runs", "--compare", first.run_name, worse.run_name
    )
    assert compared.ok()["settings"]["learning_rate"] == [0.064, 0.3]
    assert headrace_in_process("promote", worse.run_dir).ok()["champion"] == worse.run_name
    assert headrace_in_process("promote", "--rollback", **where, model_name="story").ok()["champion"] == third.run_name
    assert wait_for(lambda: refused.value.summary.run_name in announced("run.failed"), 60, 0.5)
