import hashlib
import html
import os
import pathlib
import shutil

import pytest

from tests.support import corpus
from tests.support.in_process import headrace_in_process
from tests.support.nights import harmful, texts, trained_on


def audit(model, *flags, name="default@champion"):
    return headrace_in_process("audit", f"{model.root}/runs/{name}", *flags)


def sha256(path):
    return hashlib.sha256(pathlib.Path(path).read_bytes()).hexdigest()


def test_the_registry_alone_tells_each_night_and_file_of_the_line(model, tmp_path):
    first = model.night("a", "b", keep_runs=1)
    model.deliver("bad", harmful("bad"))
    assert model.night(keep_runs=1)["outcome"] == "rejected"
    later = [model.night(name, keep_runs=1) for name in "cde"]
    hashes = {name: sha256(tmp_path / f"data/{name}.jsonl") for name in "abcde"}
    asked = model.write("asked.jsonl", [*texts("a")[:3], "never seen", *texts("d")[:1], *harmful("bad")[:1]])
    for folder in ("data", "runs/.cache", *(f"runs/{name}" for name in model.runs())):
        shutil.rmtree(tmp_path / folder)
    found = audit(model, "--find", asked).ok()
    assert [each["run_name"] for each in found["nights"]] == [each["run_name"] for each in (first, *later)]
    assert {pathlib.Path(each["path"]).stem: each["sha256"] for each in found["files"]} == hashes
    assert {(each["records"], each["documents"]) for each in found["files"]} == {(20, 20)}
    assert (found["base_model"], found["documents"], found["gaps"]) == (None, 100, [])
    assert (found["searched"], found["found"]) == (6, 4)
    when = [(each["record"], each["run_name"]) for each in found["found_documents"]]
    assert when == [*((at, first["run_name"]) for at in range(3)), (4, later[1]["run_name"])]
    assert audit(model, name=later[0]["run_name"]).ok()["documents"] == 60


def test_a_line_that_was_left_for_a_new_one_is_still_known(model):
    first = model.night("a", keep_runs=1)
    for name in "bcd":
        model.night(name, keep_runs=1, from_scratch=True)
    assert first["run_name"] not in model.runs()
    assert audit(model, "--find", f"{model.root}/data", name=first["run_name"]).ok()["found"] == 20
    assert [each["documents"] for each in audit(model).ok()["nights"]] == [80]


def test_documents_that_the_steps_never_reached_were_not_taught(model):
    model.deliver("a", texts("a", 200))
    night = model.night(steps=3, max_target_length=512)
    found = audit(model, "--find", f"{model.root}/data/a.jsonl").ok()
    assert 0 < found["found"] == found["documents"] == found["files"][0]["documents"] == len(trained_on(night)) < 200
    assert found["maybe_in_part"] == 200 - found["found"] and found["nights"][0]["given_documents"] == 200


def test_files_are_found_as_they_were_before_redaction_and_curation(model, tmp_path):
    (tmp_path / "data").mkdir()
    for at, text in enumerate(texts("page", 30)):
        (tmp_path / f"data/<b>{at}.md").write_text(
            f"Menu\n{text}\n{text}\nWrite to user{at}@example.org for more of it."
        )
    (tmp_path / "data/junk.md").write_text("Home")
    model.night(redact="email", quality_filters="c4")
    found = audit(model, "--find", tmp_path / "data", "--html", tmp_path / "audit.html").ok()
    (night,) = found["nights"]
    assert (found["found"], found["searched"], night["redacted"]) == (30, 31, {"email": 30})
    assert night["curation"]["quality_filters"] == ["c4"] and sum(night["curation"]["removed"].values()) == 1
    assert len(found["files"]) == 30 and all(each["sha256"] == sha256(each["path"]) for each in found["files"])
    page = (tmp_path / "audit.html").read_text()
    assert html.escape("<b>7.md") in page and "<b>" not in page and "example.org" not in page
    plain = headrace_in_process("audit", f"{model.root}/runs/default@champion", as_json=False).stdout
    assert "from new weights, and was taught 30 documents of 30 files in 1 run" in plain


def test_a_plain_run_and_one_that_is_tuned_from_it(train, tmp_path):
    shards = [corpus.write_shard(tmp_path / f"{name}.jsonl", texts(name, 30), "jsonl") for name in "ab"]
    train(dataset_path="", grain_train_files=shards[0], steps=-1).ok()
    tuned = train(
        dataset_path="",
        grain_train_files=shards[1],
        steps=1,
        max_target_length=512,
        run_name="tuned",
        load_parameters_path=tmp_path / "run",
    ).ok()
    digest = sha256(shards[0])
    os.rename(shards[0], tmp_path / "moved.jsonl")
    found = headrace_in_process("audit", tuned["run_dir"], "--find", tmp_path / "moved.jsonl").ok()
    assert found["found"] == 30 and found["files"][0]["sha256"] == digest
    assert 0 < found["nights"][1]["documents"] < 30 and found["documents"] == 30 + found["nights"][1]["documents"]
    shutil.rmtree(tmp_path / "run")
    assert "which is gone" in headrace_in_process("audit", tuned["run_dir"]).ok()["gaps"][0]


@pytest.mark.parametrize(
    ("content", "code", "words"), [(None, 2, "is not there"), ('{"body": "x"}\n', 3, "cannot be told")]
)
def test_a_file_that_cannot_be_searched_is_never_reported_as_untaught(model, tmp_path, content, code, words):
    model.night("a")
    if content:
        (tmp_path / "asked.jsonl").write_text(content)
    audit(model, "--find", tmp_path / "asked.jsonl").refused(code, words)
    audit(model, name="mistyped").refused(2, "mistyped")
