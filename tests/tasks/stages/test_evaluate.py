import json
import math
import os
import pathlib
import shutil
from unittest import mock

import pytest
import sentencepiece
from prefect.settings import PREFECT_API_URL, temporary_settings

from configs.loader import load_config
from flows import definitions
from flows.serving.form import SERVED, Served
from headrace.parallel import map_in_threads
from headrace.run_folder import read_lines
from tasks.reports.summary import RunSummary
from tasks.reports.training import measured_on
from tasks.stages.evaluate import add_result
from tests.support import corpus
from tests.support.commands import contents, headrace
from tests.support.in_process import headrace_in_process, jobs_in_process
from tpu_jobs.huggingface.sources import open_run

TEXTS = {
    "long": corpus.documents(12, 6, mean_words=150),
    "odd": ["", "twice", "twice", "naïve 日本語", *corpus.noise(3)],
}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    corpus.write_shard(folder / "long", TEXTS["long"])
    corpus.write_shard(folder / "odd", TEXTS["odd"], "parquet")
    return f"long={folder}/long, odd={folder}/odd"


@pytest.fixture(scope="module")
def run(micro, sets):
    every = {"eval_interval": 10, "checkpoint_period": 10}
    return headrace_in_process("train", "tiny", **micro, **every, steps=20, eval_sets=sets).ok()


@pytest.fixture(scope="module")
def scored(run, sets):
    return headrace_in_process("evaluate", run["run_dir"], eval_sets=sets).ok()


def test_every_document_is_counted_once_and_has_its_score_as_in_training(run, scored, tokenizer_path):
    assert [*scored["sets"]] == ["long", "odd"] and [*run["evaluations"]] == ["eval", "long", "odd"]
    assert run["weights"] == 51_360 and "Loss on odd" in pathlib.Path(run["run_dir"], "report.html").read_text()
    for name, texts in TEXTS.items():
        figures, lines = scored["sets"][name], read_lines(scored["document_scores"][name])
        tokens = [len(ids) + 1 for ids in sentencepiece.SentencePieceProcessor(tokenizer_path).encode(texts)]
        assert [(line["tokens"], line["bytes"]) for line in lines] == [
            (n, len(t.encode())) for n, t in zip(tokens, texts)
        ]
        assert (figures["documents"], figures["tokens"]) == (len(texts), sum(tokens))
        bits = sum(line["bits"] for line in lines)
        assert figures["loss"] == pytest.approx(bits * math.log(2) / sum(tokens), rel=1e-5)
        assert figures["bits_per_byte"] == pytest.approx(bits / len("".join(texts).encode()), rel=1e-5)
        assert figures == pytest.approx(run["evaluations"][name], rel=1e-5)


def assert_same_scores(one, other):
    for name in TEXTS:
        mine, theirs = ([line["bits"] for line in read_lines(each["document_scores"][name])] for each in (one, other))
        assert mine == pytest.approx(theirs, rel=1e-4) and one["sets"][name] == pytest.approx(
            other["sets"][name], rel=1e-5
        )


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    return headrace_in_process("export", run["run_dir"], "--to", tmp_path_factory.mktemp("export")).ok()["path"]


def test_its_export_scores_the_same_unpacked_and_only_other_weights_are_scored_again(exported, scored, sets, tmp_path):
    settings = {"eval_sets": sets, "max_target_length": 64, "cache_dir": tmp_path / "cache"}
    first = headrace_in_process("evaluate", exported, **settings, packing=False, global_batch_size=3).ok()
    assert_same_scores(first, scored)
    copy = shutil.copytree(exported, tmp_path / "copy")
    assert not first["cached"] and headrace_in_process("evaluate", copy, **settings).ok()["cached"]
    corpus.flip(copy / "model.safetensors", -2)
    assert not headrace_in_process("evaluate", copy, **settings).ok()["cached"]


@pytest.mark.drill
def test_two_hosts_give_each_document_the_same_score(exported, scored, sets, tmp_path):
    settings = {"eval_sets": sets, "max_target_length": 64, "cache_dir": tmp_path, "hosts": 2, "global_batch_size": 5}
    assert_same_scores(headrace("evaluate", exported, **settings).ok(), scored)


def test_against_gives_the_difference_with_an_interval_and_the_record_only_grows(run, scored, sets):
    before, earlier = contents(run["run_dir"]), f"{run['run_dir']}/checkpoints/10"
    answer = headrace_in_process("evaluate", run["run_dir"], "--against", earlier, eval_sets=sets).ok()["sets"]["long"]
    then = next(line for line in read_lines(f"{run['run_dir']}/evaluations.jsonl") if line["set"] == "long")
    assert answer["difference"] == pytest.approx(answer["bits_per_byte"] - then["bits_per_byte"], abs=1e-5)
    assert answer["interval"][0] < answer["difference"] < answer["interval"][1] < 0
    assert contents(run["run_dir"]) == before

    renamed = sets.replace("long=", "new=").replace("odd=", "long=")
    assert headrace_in_process("evaluate", run["run_dir"], eval_sets=renamed).ok()["cached"]
    summary = json.loads(pathlib.Path(run["run_dir"], "summary.json").read_text())
    assert summary["evaluations"] == run["evaluations"] | {
        "new": scored["sets"]["long"],
        "long-2": scored["sets"]["odd"],
    }
    assert summary | {"evaluations": {}} == run | {"evaluations": {}}
    assert measured_on(RunSummary(**summary))["long-2"] == scored["data"]["odd"]


def test_a_run_that_starts_from_a_model_says_what_it_gained_and_forgot(run, sets, train, tmp_path):
    data = corpus.write_shard(tmp_path / "noise", corpus.noise(200, 2))
    answer = train(load_parameters_path=run["run_dir"], grain_train_files=data, eval_sets=sets, learning_rate=3e-3)
    found = answer.ok()["evaluations"]
    assert found["odd"]["loss_change"] < 0 < found["long"]["loss_change"]
    assert found["long"]["start_bits_per_byte"] == pytest.approx(run["evaluations"]["long"]["bits_per_byte"])
    assert [line["step"] for line in read_lines(f"{tmp_path}/run/evaluations.jsonl")] == [-1, -1, 11, 11]


def test_what_cannot_be_scored_is_refused(run, exported, tmp_path):
    def refused(code, words, model=run["run_dir"], **settings):
        headrace_in_process("evaluate", model, cache_dir=tmp_path, **settings).refused(code, words)

    refused(2, "neither a Headrace run", tmp_path)
    refused(2, "nothing to score on", exported)
    refused(2, "name=pattern", eval_sets="data/*")
    refused(2, "the name a is already in use", eval_sets="a=x,a=y")
    refused(2, "No file matches", eval_sets=f"a={tmp_path}/typo*")
    corpus.flip(damaged := corpus.write_shard(tmp_path / "damaged", TEXTS["long"]), 900)
    refused(3, "does not match its checksum", eval_sets=f"a={damaged}")


def test_results_that_are_added_at_once_all_reach_the_summary(run, tmp_path):
    saved = open_run(str(shutil.copytree(run["run_dir"], tmp_path / "run")))
    names = [f"set{at}" for at in range(40)]
    map_in_threads(lambda name: add_result(saved, "evaluations", name, name, {"loss": 1.0}), names, 8)
    assert json.loads((tmp_path / "run/summary.json").read_text())["evaluations"].keys() >= {*names}


def test_the_form_scores_on_the_run_s_own_sets_and_length_whatever_is_served(run, exported, server, sets, tmp_path):
    other = corpus.write_shard(tmp_path / "other", corpus.noise(5))
    arguments = ["tiny", f"grain_eval_files={other}", "max_target_length=32", f"base_output_directory={tmp_path}"]
    served = Served(arguments=arguments, config=load_config(arguments))

    def scores(model=run["run_dir"], overrides=(), **changed):
        form = served.config.replace(**changed).model_dump(mode="json")
        with (
            temporary_settings({PREFECT_API_URL: server.url}),
            jobs_in_process(),
            mock.patch.dict(os.environ, {SERVED: served.model_dump_json()}),
        ):
            return definitions.evaluate(model=model, overrides=[*overrides], config=form)

    own = scores()
    assert own.evaluations == {name: pytest.approx(figures, rel=1e-5) for name, figures in run["evaluations"].items()}
    for text in (server.last_flow_run()["state"]["message"], pathlib.Path(own.run_dir, "report.html").read_text()):
        assert f"measured on {run['eval_data']}" in text
    assert [*scores(eval_sets=(sets.partition(",")[0],)).evaluations] == ["long"]
    assert str(other) in scores(exported, ["max_target_length=64"]).stages["evaluate"]["data"]["eval"]  # it has no sets


def test_the_flow_scores_a_run_on_its_own_sets_and_shows_an_artifact(run, server, tmp_path):
    config = load_config([f"base_output_directory={tmp_path}", "model_name=judged"])
    with temporary_settings({PREFECT_API_URL: server.url}), jobs_in_process():
        summary = definitions.evaluate(model=run["run_dir"], config=config)
    assert summary.run_name.startswith("evaluate-") and [*summary.stages] == ["discover", "validate", "evaluate"]
    assert summary.evaluations["eval"] == pytest.approx(run["evaluations"]["eval"], rel=1e-5)
    assert "Bits per byte" in server.artifacts(server.run_named(summary.run_name))["judged-evaluate"]


@pytest.mark.drill
def test_a_dpo_run_is_scored_on_its_own_pairs_against_its_reference(run, sets, train, tmp_path):
    pairs = [{"prompt": text[:40], "chosen": " the object", "rejected": " no way"} for text in corpus.documents(20)]
    others = [each | {"prompt": f"Again: {each['prompt']}"} for each in pairs]
    path, held_out = corpus.write_shard(tmp_path / "pairs", pairs), corpus.write_shard(tmp_path / "others", others)
    data = {"grain_train_files": path, "grain_eval_files": held_out, "train_data_columns": "prompt,chosen,rejected"}
    tuned = train(**data, use_dpo=True, load_parameters_path=run["run_dir"], steps=4).ok()
    own = headrace_in_process("evaluate", tuned["run_dir"]).ok()
    assert own["sets"]["eval"]["loss"] == pytest.approx(tuned["eval_loss"], rel=1e-4) and tuned["eval_loss"] < math.log(
        2
    )
    assert sum(line["bits"] for line in read_lines(own["document_scores"]["eval"])) == pytest.approx(
        20 * tuned["eval_loss"] / math.log(2), rel=1e-4
    )
    assert headrace_in_process("evaluate", tuned["run_dir"], eval_sets=sets).ok()["sets"]["long"]["bits_per_byte"]
