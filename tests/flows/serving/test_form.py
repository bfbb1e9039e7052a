"""What the fields of the run form mean, and what becomes of a name that is typed there."""

import json
import pathlib
import shutil

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from configs.loader import load_config
from configs.run_config import RunConfig
from flows import definitions
from flows.serving.form import SERVED, Form, Served, folded
from headrace import discover
from headrace.errors import DataError, SettingsError
from tasks.reports.summary import RunSummary
from tasks.starting.naming import claim_name
from tests.support import corpus
from tests.support.commands import contents, wait_for


def served(*settings):
    return load_config(settings).model_dump(mode="json")


def test_opening_every_setting_changes_none():
    tabs = folded(config := served("demo", "run_name=mine"), {})["anyOf"]
    assert tabs[1]["default"] != tabs[0]["const"] and Form(tabs[1]["default"]).settings() == Form(config).settings()


def test_empty_fields_change_nothing():
    assert Form.of({"config": served("demo"), "steps": None, "data": " "}).settings() == load_config(["demo"])


def test_the_fields_lie_over_the_preset_and_under_the_overrides():
    form = Form(served("tiny", "num_epoch=2"), ["demo", "learning_rate=0.5"], steps=7, learning_rate=0.1)
    training = form.settings().training
    assert (training.steps, training.num_epoch, training.learning_rate) == (7, None, 0.5)


def test_a_preset_replaces_the_served_one_and_keeps_what_no_preset_gave():
    own = ["base_output_directory=/out", "steps=2000", "max_target_length=512"]
    config = Form(served("demo", *own), preset="1b-v5p-8").settings()
    assert config == load_config(["1b-v5p-8", "dataset_path=builtin:python", *own])


@pytest.mark.parametrize(
    ("typed", "key"), [("", "dataset_path"), ("/*.jsonl", "grain_train_files"), ("/a=b.jsonl", "grain_train_files")]
)
def test_data_is_a_folder_a_pattern_or_a_file_and_replaces_the_served_data(tmp_path, typed, key):
    (tmp_path / "a=b.jsonl").touch()
    for before in (served("dataset_path=old", "dataset_name=c4"), served("grain_train_files=old/*")):
        assert (
            Form(before, data=f' "{tmp_path}{typed}"\n').settings().data
            == load_config([f"{key}={tmp_path}{typed}"]).data
        )


def test_new_data_clears_what_described_the_old_but_columns_that_it_has(tmp_path):
    old = "dataset_path=old", "grain_file_type=tfrecord", "train_split=train[:5%]", "eval_split=test", "redact=email"
    before = served(*old, "train_data_columns=body", "grain_eval_files=held")
    for name, row in {"plain": {"text": "raw"}, "both": {"text": "raw", "body": "clean"}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jsonl").write_text(json.dumps(row))
    plain, both = (Form(before, data=str(tmp_path / name)).settings().data for name in ("plain", "both"))
    kept = f"dataset_path={tmp_path}/plain", "redact=email", "grain_eval_files=held"
    assert plain == load_config([*kept, "eval_data_columns=body", "tokenize_eval_data=true"]).data
    assert (
        both.train_data_columns == ("body",) and discover(both.model_copy(update={"grain_eval_files": ""})).train.shards
    )
    typed = Form(before, ["grain_file_type=jsonl", "train_data_columns=mine"], data=str(tmp_path / "plain")).settings()
    assert (typed.data.grain_file_type, typed.data.train_data_columns) == ("jsonl", ("mine",))
    typed = Form(before, ["eval_data_columns=mine"], data=str(tmp_path / "plain")).settings()
    assert (typed.data.train_data_columns, typed.data.eval_data_columns) == (("text",), ("mine",))


def test_the_fields_behind_the_tab_are_settings_and_redaction_only_grows(tmp_path):
    more = {
        "lora_rank": 8,
        "eval_tasks": "a, b",
        "redact": ["ip", "secret"],
        "publish_to": "/out",
        "publish_format": "",
    }
    form = Form.of({"config": served("redact=email", "publish_format=gguf"), "more": more, "starting_model": "a/b"})
    typed = "lora_rank=8", "eval_tasks=a,b", "redact=email,ip,secret", "publish_to=/out", "publish_format=gguf"
    assert form.settings() == load_config([*typed, "load_parameters_path=a/b"])
    assert Form.of({"config": {}, "eval_tasks": "a", "eval_task_path": " "}).given_settings() == {"eval_tasks"}
    (tmp_path / "own.yaml").write_text("redact: email")
    assert Form({}, [f"{tmp_path}/own.yaml"], more={"redact": ["ip"]}).settings().data.redact == ("email", "ip")
    with pytest.raises(SettingsError, match="Did you mean lora_rank"):
        Form({}, more={"lora_rnak": 8}).settings()


@pytest.mark.parametrize("on_a_pool", [False, True])
def test_each_run_reads_the_file_anew_under_what_was_typed(tmp_path, monkeypatch, on_a_pool):
    file, always = tmp_path / "model.yaml", f"model_name: news\nalert_block: a/b\nbase_output_directory: {tmp_path}\n"
    file.write_text(f"{always}keep_where: a=1\nsteps: 5\nlearning_rate: 0.1\n")
    if on_a_pool:
        shown = RunConfig()
        monkeypatch.setattr("flows.serving.form.is_on_a_pool", lambda: True)
        monkeypatch.setenv("HEADRACE_CONFIG", str(file))
    else:
        shown = load_config([str(file)])
        monkeypatch.setenv(SERVED, Served(arguments=[str(file)], config=shown).model_dump_json())
    untouched = Form(shown.model_dump(mode="json"))
    file.write_text(f"{always}keep_where: a=2\nnum_epoch: 2\nadam_b1: 0.5\n")
    assert untouched.settings() == load_config([str(file)])
    typed = Form(shown.replace(adam_b1=0.7, steps=9).model_dump(mode="json"), ["adam_b2=0.8"]).settings()
    assert typed == load_config([str(file), "adam_b1=0.7", "steps=9", "adam_b2=0.8"])

    file.write_text(f"{always}stepz: 5\n")
    with pytest.raises(SettingsError, match="stepz.*model.yaml"):
        untouched.settings()
    telling = untouched.settings_for_a_failure()
    assert (telling.output.model_name, telling.retraining.alert_block) == ("news", "a/b")
    file.unlink()
    with pytest.raises(SettingsError, match="model.yaml' is neither a file"):
        untouched.settings()


def test_a_check_under_the_name_of_a_failed_one_leaves_its_report(server, dataset, tmp_path):
    shard = next(shutil.copytree(dataset, tmp_path / "data").rglob("*-train.tfrecord-00001-*"))
    config = load_config([f"dataset_path={tmp_path}/data", f"base_output_directory={tmp_path}", "run_name=mine"])
    with temporary_settings({PREFECT_API_URL: server.url}):
        corpus.flip(shard, 40)
        with pytest.raises(DataError):
            definitions.check_data(config=config)
        failed = contents(tmp_path / "check-mine")
        corpus.flip(shard, 40)
        assert definitions.check_data(config=config).run_name == "check-mine-2"
    assert contents(tmp_path / "check-mine") == failed and b">failed<" in failed[tmp_path / "check-mine/report.html"]
    timeline = failed[tmp_path / "check-mine/report.html"].decode()
    assert '<tr class="failed"><td>validate <strong>failed' in timeline and "<tr><td>discover</td>" in timeline


def test_a_typed_name_that_failed_before_it_trained_is_not_taken_again(train, tmp_path):
    config = load_config([f"base_output_directory={tmp_path}"])
    assert claim_name(config, "run", "first") == claim_name(config, "run", "a second click") == "run"
    train(dataset_path=tmp_path / "absent").refused(2)
    assert (claim_name(config, "run", "first"), claim_name(config, "run", "later")) == ("run", "run-2")


def test_a_value_that_only_our_validators_refuse_fails_with_its_event(server):
    config = served("tiny", "model_name=refused")
    config["model"]["base_num_kv_heads"] = 3
    with temporary_settings({PREFECT_API_URL: server.url}), pytest.raises(SettingsError, match="does not divide"):
        definitions.train(config=config)
    assert server.last_flow_run()["state"]["message"].startswith("base_num_kv_heads=3 does not divide")
    wait_for(lambda: any(each["model_name"] == "refused" for each in server.events("headrace.run.failed")), 60, 0.5)


@pytest.mark.drill
def test_run_name_names_a_check_and_is_refused_or_warned_of_by_a_night(server, dataset, model):
    config = load_config([f"dataset_path={dataset}", f"base_output_directory={model.root}/runs", "run_name=mine"])
    with temporary_settings({PREFECT_API_URL: server.url}):
        assert definitions.check_data(config=config).run_name == "check-mine"
        with pytest.raises(SettingsError, match="takes no run_name"):
            definitions.retrain(config=model.config, overrides=["run_name=mine"])
    model.deliver("a")
    model.command("retrain", "tiny", run_name="mine").refused(2, "takes no run_name")
    (file := pathlib.Path(model.root, "model.yaml")).write_text("preset: tiny\nrun_name: mine\n")
    night = model.command("retrain", file)
    assert night.ok()["promotion"] == "promoted" and "run_name=mine is not used" in night.stderr


def test_a_typed_name_resumes_its_unfinished_twin_and_else_gets_a_number(train, micro, tmp_path):
    config = load_config([f"{train(steps=2).ok()['run_dir']}/settings.yaml"])
    assert claim_name(config, "run", "after the finished one") == "run-2"
    RunSummary.load(config.run_folder.summary).replace(status="cancelled").save(config.run_folder.summary)
    assert claim_name(config.replace(learning_rate=1.0), "run", "with other settings") == "run-3"
    assert claim_name(config.replace(checkpoint_period=7), "run", "the twin") == "run"
    assert claim_name(config, "run", "its twin") == "run"
    train(steps=2).ok()
    assert {claim_name(config, "run", each) for each in ("the twin", "its twin")} == {"run"}  # as when retried


def test_a_typed_name_never_leaves_the_output_folder_or_takes_one_that_is_not_a_run_s(tmp_path):
    config = load_config([f"base_output_directory={tmp_path}"])
    (tmp_path / "notes").touch()
    (tmp_path / "data/shards").mkdir(parents=True)
    typed = ("../up", ".cache", "Try #2?", "notes", "data", "é" * 300, " / ")
    names = [claim_name(config, each, each) for each in typed]
    assert names == ["up", "cache", "Try -2", "notes-2", "data-2", "é" * 80, "run"]
