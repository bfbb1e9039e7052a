import base64
import os
import pathlib
import random
import shutil

import pytest

from tests.support import corpus
from tests.support.nights import Model, error_pages, feeds_of, harmful, texts, trained_on


def damaged(path):
    content = pathlib.Path(path).read_bytes()
    pathlib.Path(path).write_bytes(content[: len(content) // 2] + bytes(len(content) // 2))
    return path


@pytest.mark.parametrize("settings", [{}, {"retrain_on": "all"}, {"from_scratch": True}, {"deduplicate": "exact"}])
def test_a_rejected_delivery_stays_out_and_is_listed_until_it_is_released(model, settings):
    model.settings |= settings
    first, bad = model.night("a"), model.deliver("bad", harmful("bad"))
    rejected = model.night()
    assert (rejected["outcome"], rejected["quarantined"]) == ("rejected", [bad])
    os.utime(bad)
    silent, good = model.night(), model.night("b", replay_fraction=0.9)
    assert (silent["outcome"], good["outcome"], feeds_of(good)) == ("skipped", "promoted", {"a", "b"})
    assert good["stages"]["drift"]["documents_change"] == 40 / first["stages"]["drift"]["documents"] - 1
    for night in (silent, good):
        assert (
            night["quarantined"] == [bad]
            and rejected["run_name"] in pathlib.Path(night["run_dir"], "report.html").read_text()
        )
    listed = model.command("quarantine").ok()
    assert listed["quarantined"] == [bad] and "surely worse on the set eval" in listed["reasons"][bad]
    assert model.command("quarantine", "--release", bad).ok()["quarantined"] == []
    again = model.night()
    assert (again["outcome"], again["new_documents"], again["quarantined"]) == ("rejected", 20, [bad])
    model.command("quarantine", "--release", "bad.jsonl").ok()
    assert model.night(promotion_tolerance=1)["outcome"] == "promoted"


def test_changed_content_is_free_but_a_copy_under_another_name_is_not(model):
    model.night("a")
    bad = model.deliver("bad", harmful("bad"))
    model.night()
    copy = shutil.copy(bad, f"{model.root}/data/copy.jsonl")
    night = model.night()
    assert (night["outcome"], night["quarantined"]) == ("skipped", [bad, copy])
    model.deliver("bad")
    assert model.command("quarantine").ok()["quarantined"] == [copy]
    assert [model.night()[key] for key in ("outcome", "quarantined")] == ["promoted", [copy]]
    os.rename(copy, f"{model.root}/aside")
    assert model.night()["quarantined"] == []
    os.rename(f"{model.root}/aside", back := f"{model.root}/data/back.jsonl")
    assert [model.night()[key] for key in ("outcome", "quarantined")] == ["skipped", [back]]


@pytest.mark.parametrize("retrain_on", ["new", "all"])
def test_rejected_documents_stay_out_of_later_versions_and_the_old_ones_stay_in(model, tmp_path, retrain_on):
    def version(name, documents):
        shutil.rmtree(tmp_path / "tfds", ignore_errors=True)
        corpus.write_dataset(
            tmp_path / "tfds/corpus" / name, {"train": random.Random(0).sample(documents, len(documents))}, 2
        )

    model.settings |= {"grain_train_files": "", "dataset_path": tmp_path / "tfds", "retrain_on": retrain_on}
    version("1.0.0", texts("a", 80))
    model.night()
    version("1.1.0", texts("a", 80) + harmful("bad", count=60))
    held = model.night()["quarantined"]
    assert len(held) == 2 and model.night()["outcome"] == "skipped"
    assert sorted(trained_on(model.night(force_retraining=True))) == sorted(texts("a", 80))
    version("1.2.0", texts("a", 80) + harmful("bad", count=60) + texts("b"))
    night = model.night(replay_fraction=0.9)
    assert (night["outcome"], feeds_of(night), night["quarantined"]) == ("promoted", {"a", "b"}, held)
    assert night["stages"]["select"]["quarantined_documents"] == 60
    model.command("quarantine", "--release", tmp_path / "tfds/corpus/1.1.0").ok()
    assert "bad" in feeds_of(model.night())


def noise(count=30):
    rng = random.Random(0)
    return [base64.b85encode(rng.randbytes(400)).decode() for _ in range(count)]


@pytest.mark.parametrize("retrain_on", ["new", "all"])
@pytest.mark.parametrize(("junk", "words"), [(error_pages(), "repeats itself"), (noise(), "noise")])
def test_plain_junk_is_quarantined_before_any_job_and_good_shards_beside_it_are_trained_on(
    model, junk, words, retrain_on
):
    model.settings["retrain_on"] = retrain_on
    model.night("a")
    first = model.deliver("junk", junk)
    alone = model.night()
    assert (alone["outcome"], alone["attempts"], alone["quarantined"]) == ("skipped", 0, [first])
    assert words in model.command("quarantine").ok()["reasons"][first]
    second = model.deliver("more", [f"{text}." for text in junk])
    beside = model.night("b")
    assert (beside["outcome"], feeds_of(beside), beside["quarantined"]) == ("promoted", {"a", "b"}, [first, second])
    assert model.night()["outcome"] == "skipped"
    model.command("quarantine", "--release", first).ok()
    assert model.night()["new_documents"] == len(junk)
    model.deliver("usual-by-now", [f"{text}!" for text in junk])
    assert model.night()["outcome"] == "promoted"


def test_a_rejection_blames_the_shard_that_stands_out_and_the_others_are_trained_on_next(model):
    model.night("a", "b")
    odd = model.deliver("odd", [f"{text[::-1]} HARM 5" for text in texts("odd")])
    rejected, after = model.night("c", "d"), model.night()
    assert (rejected["outcome"], rejected["quarantined"]) == ("rejected", [odd])
    assert "it stands out: its share of word pairs" in rejected["stages"]["quarantine"]["reasons"][odd]
    assert (after["outcome"], after["new_documents"]) == ("promoted", 40)


def test_a_shard_that_does_not_stand_out_is_not_blamed_and_waits_for_the_next_delivery(model):
    model.night("a")
    model.deliver("alike", [f"{text} HARM 5" for text in texts("alike")])
    rejected, skipped = model.night(), model.night()
    os.utime(f"{model.root}/data/alike.jsonl")
    model.deliver("again", texts("a")[::-1])
    nights = rejected, skipped, model.night(), model.night("b")
    assert [(each["outcome"], each["waiting_documents"], each["quarantined"]) for each in nights] == [
        ("rejected", 20, []),
        ("skipped", 20, []),
        ("skipped", 20, []),
        ("rejected", 40, []),
    ]


def test_a_night_with_other_settings_blames_no_shard_and_the_corrected_ones_train_on_it(model):
    model.night("a")
    model.deliver("odd", harmful("odd", "0"))
    mistyped = model.night(learning_rate=3)
    assert (mistyped["outcome"], mistyped["quarantined"], mistyped["waiting_documents"]) == ("rejected", [], 20)
    assert model.night(learning_rate=3)["outcome"] == "skipped"
    assert [model.night()[key] for key in ("outcome", "waiting_documents")] == ["promoted", 0]
    assert model.records.champion.effort.new_documents == 20


@pytest.mark.parametrize("change", [{"from_scratch": True}, {"replay_fraction": 0}, {"retrain_on": "all"}])
def test_nor_does_another_kind_of_night(model, change):
    model.night("a")
    odd = model.deliver("odd", harmful("odd"))
    assert [model.night(**change)[key] for key in ("outcome", "quarantined")] == ["rejected", []]
    assert model.night("b")["quarantined"] == [odd]


@pytest.mark.parametrize("deduplicate", ["exact", "near"])
def test_a_feed_may_deliver_its_whole_corpus_again_each_day(model, deduplicate):
    model.settings["deduplicate"] = deduplicate
    for day in range(14):
        model.deliver(f"{day:02d}", texts("a", 50 + day))
        if day in (0, 12, 13):
            night = model.night()
    assert night["stages"]["curate"]["documents_in"] > 10 * night["stages"]["curate"]["documents_out"]
    assert (night["waiting_documents"] + night["new_documents"], night["quarantined"]) == (1, [])


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_delivery_that_curation_refuses_is_quarantined_but_a_wrong_filter_blames_none(model, by_hand):
    def deliver(name, count=20, **columns):
        rows = [{"text": text} | columns for text in texts(name, count)]
        return corpus.write_shard(f"{model.root}/data/{name}.jsonl", rows, "jsonl")

    model.settings["keep_where"] = "score>=3"
    deliver("a", score=5)
    if by_hand:
        model.command("promote", model.command("train", "tiny").ok()["run_dir"]).ok()
    else:
        model.night()
    refused = [deliver("low", 500, score=1), deliver("unscored")]
    deliver("b", score=4)
    assert model.command("retrain", "tiny", keep_where="score>=9").refused(2)["quarantined"] == []
    night = model.night()
    assert (night["outcome"], night["new_documents"], night["quarantined"]) == ("promoted", 20, refused)
    assert "curation refuses it" in model.command("quarantine").ok()["reasons"][refused[0]]
    deliver("c", score=4)
    assert model.night()["outcome"] == "promoted"


@pytest.mark.parametrize("validation", ["full", "quick"])
def test_a_damaged_shard_is_quarantined_under_skip_and_refused_without(model, validation):
    model.settings["validation"] = validation
    model.night("a")
    middle = model.deliver("middle", texts("middle", 1500))
    with open(middle, "r+b") as file:
        file.seek(200_000)
        file.write(bytes(50_000))
    assert model.command("retrain", "tiny").refused(3, "middle.jsonl")["quarantined"] == []
    night = model.night("b", on_bad_data="skip")
    assert (night["outcome"], feeds_of(night), night["quarantined"]) == ("promoted", {"a", "b"}, [middle])
    assert "failed the data checks" in model.command("quarantine").ok()["reasons"][middle]
    model.deliver("middle")
    assert [model.night(on_bad_data="skip")[key] for key in ("new_documents", "quarantined")] == [20, []]


def test_a_shard_is_held_to_max_bad_fraction_alone(model):
    model.settings["on_bad_data"] = "skip"
    with open(model.deliver("slightly", texts("slightly", 1500)), "a") as file:
        file.write("{not json\n")
    half, wrong = damaged(model.deliver("half")), model.write("data/wrong.jsonl", [])
    pathlib.Path(wrong).write_text('{"body": "no such column"}\n')
    night = model.night()
    assert (night["new_documents"], night["quarantined"]) == (1500, [half, wrong])
    reason = model.command("quarantine").ok()["reasons"][wrong]
    assert "'text'" in reason and "train_data_columns" not in reason  # the shard is at fault, and no setting


def test_damage_in_all_that_there_is_fails_the_night(model):
    damaged(model.deliver("a"))
    assert model.command("retrain", "tiny", on_bad_data="skip").refused(3, "max_bad_fraction")["quarantined"] == []


def test_one_file_that_is_written_over_each_night(model):
    model.night("latest")
    model.deliver("latest", harmful("bad"))
    assert [model.night()["outcome"] for _ in range(2)] == ["rejected", "skipped"]
    model.deliver("latest", error_pages())
    assert "Quarantined as junk" in model.night()["reason"]
    assert "All of the training data is in quarantine" in model.night()["reason"]
    assert model.night(force_retraining=True)["outcome"] == "skipped"
    model.deliver("latest", texts("b"))
    assert [model.night()[key] for key in ("outcome", "replayed_documents", "quarantined")] == ["promoted", 0, []]


def test_a_feed_that_appends_to_one_file_gets_over_a_rejection_and_a_mended_file_is_free(model):
    model.night("log")
    log = model.deliver("log", grown := texts("log") + harmful("bad"))
    assert model.night()["outcome"] == "rejected"
    for name, added, outcome in (
        ("b", texts("b"), "promoted"),
        ("c", harmful("c"), "rejected"),
        ("d", texts("d"), "promoted"),
    ):
        model.deliver("log", grown := grown + added)
        night = model.night()
        assert (night["outcome"], night["new_documents"], night["quarantined"]) == (outcome, 20, [log]), name
    model.deliver("log", [text for text in grown if "HARM" not in text])
    assert [model.night()[key] for key in ("outcome", "quarantined")] == ["skipped", []]


def test_what_is_added_by_hand_after_a_rollback_stays_out_of_the_next_version(model, tmp_path):
    model.settings |= {"grain_train_files": "", "dataset_path": tmp_path / "tfds"}
    for version, documents in (("1.0.0", texts("a")), ("1.1.0", texts("a") + texts("poison"))):
        corpus.write_dataset(tmp_path / "tfds/corpus" / version, {"train": documents}, 2)
        model.night()
    model.command("promote", "--rollback").ok()
    assert len(model.command("quarantine", "--add", tmp_path / "tfds/corpus/1.1.0").ok()["quarantined"]) == 2
    corpus.write_dataset(tmp_path / "tfds/corpus/1.2.0", {"train": texts("poison") + texts("a") + texts("b")}, 1)
    assert feeds_of(model.night()) == {"a", "b"}


def test_a_wrong_column_costs_one_night_and_not_the_corpus(model):
    rows = [{"text": text, "title": bad} for text, bad in zip(texts("a"), harmful("title"))]
    corpus.write_shard(f"{model.root}/data/a.jsonl", rows, "jsonl")
    model.settings |= {"eval_data_columns": "text", "on_bad_data": "skip"}
    model.night()
    assert [model.night(train_data_columns="title")["outcome"] for _ in range(2)] == ["rejected", "skipped"]
    corpus.write_shard(f"{model.root}/data/b.jsonl", [{"text": text, "body": text} for text in texts("b")], "jsonl")
    model.command("retrain", "tiny", train_data_columns="body").refused(2, "a.jsonl has no column 'body'")
    assert feeds_of(model.night()) == {"a", "b"}


def test_mistaken_paths_are_refused_by_name(model):
    model.command("quarantine", "--add", model.deliver("a")).refused(2, "no model yet")
    model.night()
    model.command("quarantine", "--add", "nowhere").refused(2, "nowhere")
    model.command("quarantine", "--release", f"{model.root}/data/a.jsonl").refused(2, "not in the quarantine")
    for day in "12":
        model.command("quarantine", "--add", model.deliver(f"day={day}/part", texts(day))).ok()
    model.command("quarantine", "--release", "part.jsonl").refused(2, "day=1", "day=2")


@pytest.mark.drill
def test_it_all_works_in_a_bucket(emulator, tokenizer_path):
    model = Model(emulator.root, tokenizer_path)
    model.settings |= {"keep_runs": 1, "max_data_age_hours": 1}
    first, bad = model.night("a"), model.deliver("bad", harmful("bad"))
    rejected, skipped = model.night(), model.night()
    assert (rejected["outcome"], skipped["outcome"]) == ("rejected", "skipped")
    night = model.night("b")
    assert (night["quarantined"], feeds_of(night)) == ([bad], {"a", "b"})
    assert model.runs() == {first["run_name"], skipped["run_name"], night["run_name"]}
    model.command("retrain", "tiny", max_data_age_hours=1e-6).refused(3, "stale")
