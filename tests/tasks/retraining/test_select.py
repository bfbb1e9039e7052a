"""What each night trains on."""

import json
import os
import pathlib
import random
from unittest import mock

import pytest
import yaml

from headrace import storage
from headrace.formats.jsonl import JsonLinesReader
from tests.support import corpus
from tests.support.nights import Model, feeds_of, texts, trained_on


def test_equal_deliveries_cost_the_same_each_night_and_replay_a_seeded_share_of_the_old(model):
    nights = [model.night(name) for name in "abcdef"]
    assert [(each["outcome"], each["new_documents"]) for each in nights] == [("promoted", 20)] * 6
    assert [each["replayed_documents"] for each in nights] == [0, *[pytest.approx(10, abs=1)] * 5]
    for name, night in zip("bcdef", nights[1:]):
        assert {*texts(name)} < {*trained_on(night)} and len({*trained_on(night)}) == 20 + night["replayed_documents"]
    assert len({old for name, night in zip("bcdef", nights[1:]) for old in feeds_of(night) - {name}}) > 1
    half = model.night("g", replay_fraction=0.5)
    assert (half["replayed_documents"], model.night("h", replay_fraction=0)["replayed_documents"]) == (20, 0)


def test_the_same_history_replays_the_same_documents_and_another_seed_others(tmp_path, tokenizer_path):
    def replayed(folder, seed):
        model = Model(tmp_path / folder, tokenizer_path)
        model.night(*"abcdefgh", data_shuffle_seed=seed)
        return trained_on(model.night("z", data_shuffle_seed=seed))

    assert replayed("one", 0) == replayed("two", 0) != replayed("three", 1)


def test_a_night_continues_on_a_schedule_of_its_own_and_all_of_the_data_on_the_given_one(model):
    def schedule(night):
        training = yaml.safe_load(pathlib.Path(night["run_dir"], "settings.yaml").read_text())["training"]
        return training["lr_schedule_type"], training["learning_rate_schedule_steps"], training["steps"]

    given = {"learning_rate_schedule_steps": 5000, "steps": 30}
    assert schedule(model.night("a", **given)) == ("linear", 5000, 30)
    assert schedule(model.night("b", **given)) == ("wsd", None, 30)
    assert model.night(**given)["outcome"] == "skipped"
    assert schedule(model.night(**given, force_retraining=True)) == ("linear", 5000, 30)


def test_with_nothing_new_only_a_changed_setting_or_force_trains_and_then_on_everything(model):
    model.night("a"), model.night("b")
    for changes in ({"force_retraining": True}, {"learning_rate": 0.01}):
        night = model.night(**changes)
        assert (night["new_documents"], night["replayed_documents"], len(trained_on(night))) == (0, 40, 40)
    model.deliver("again", texts("a")[::-1])
    assert model.night(learning_rate=0.01, replay_fraction=0.1)["outcome"] == "skipped"
    assert model.night("c", learning_rate=0.02)["replayed_documents"] < 12
    everything = model.night(learning_rate=0.02, retrain_on="all")
    assert (
        len(trained_on(everything)) == 80 and model.night(learning_rate=0.02, retrain_on="all")["outcome"] == "skipped"
    )


def test_late_replaced_removed_and_repeated_shards_and_missed_nights(model):
    model.night("b"), model.night("c")
    assert model.night("a")["new_documents"] == 20  # late, and first by name
    model.deliver("b", [*texts("b")[:5], *texts("mended")])
    replaced = model.night(replay_fraction=0.9)
    assert replaced["new_documents"] == 20 and {*trained_on(replaced)} & {*texts("b")} == {*texts("b")[:5]}
    os.remove(f"{model.root}/data/c.jsonl")
    assert model.night()["outcome"] == "skipped"
    model.deliver("twice", texts("d"))
    missed = model.night("d", "e", "f", replay_fraction=0.9)
    assert missed["new_documents"] == 60 and "c" not in feeds_of(missed)
    assert len(trained_on(missed)) == len({*trained_on(missed)})
    model.deliver("c-again", texts("c"))  # what is gone is still known
    assert model.night()["outcome"] == "skipped"


@pytest.mark.parametrize("file_format", corpus.FORMATS)
def test_a_new_tfds_version_is_new_only_in_what_it_adds(model, tmp_path, file_format, monkeypatch):
    monkeypatch.setattr("tasks.retraining.seen._DOCUMENTS_AT_ONCE", 30)
    model.settings |= {"grain_train_files": "", "dataset_path": tmp_path / "tfds"}
    old, added = texts("old", 100), texts("added")
    corpus.write_dataset(tmp_path / "tfds/corpus/1.0.0", {"train": old})
    model.night()
    mixed = random.Random(0).sample(old + added, 120)
    corpus.write_dataset(tmp_path / "tfds/corpus/1.1.0", {"train": mixed}, shards=7, file_format=file_format)
    night = model.night()
    assert night["new_documents"] == 20 and {*added} < {*trained_on(night)}
    assert len(trained_on(night)) == len({*trained_on(night)}) == 20 + night["replayed_documents"] < 32
    corpus.write_dataset(tmp_path / "tfds/corpus/1.2.0", {"train": mixed[::-1]})
    assert model.night()["outcome"] == "skipped"


def test_a_delivery_too_small_for_a_batch_waits_for_the_next(model):
    model.night("a")
    model.deliver("few", texts("few", 1))
    waiting = model.night()
    assert waiting["outcome"] == "skipped" and "waits for the next delivery: 1 document" in waiting["reason"]
    assert model.night("b")["new_documents"] == 21


@pytest.mark.parametrize("retrain_on", ["new", "all"])
def test_a_rollback_is_not_undone_overnight_and_its_documents_come_back_with_the_next_delivery(model, retrain_on):
    model.settings["retrain_on"] = retrain_on
    first = model.night("a")
    model.night("b")
    assert model.command("promote", "--rollback").ok()["champion"] == first["run_name"]
    assert [model.night()[key] for key in ("outcome", "waiting_documents")] == ["skipped", 20]
    os.utime(f"{model.root}/data/b.jsonl")
    model.deliver("again", texts("a"))
    assert "waits for the next delivery: 20 documents" in model.night()["reason"]
    night = model.night("c")
    assert night["new_documents"] == 40 and night["stages"]["start"]["parent"].startswith(first["run_dir"])


def test_books_are_replayed_too(model):
    model.deliver("a", [" ".join(texts("book", 100))])
    model.night()
    book, *new = sorted(trained_on(model.night("c")))
    assert book.startswith("book") and len(book) == pytest.approx(sum(map(len, new)) * 0.33 / 0.67, abs=2)


def test_old_shards_are_not_read_again_but_for_the_replay(model):
    model.night("a", "b")
    with mock.patch.object(JsonLinesReader, "read_all", autospec=True, side_effect=JsonLinesReader.read_all) as reading:
        night = model.night("c")
    assert night["stages"]["select"]["shards_read"] == 1 and reading.call_count == 3  # to check, survey and copy it


def test_a_model_of_the_first_release_goes_on_with_what_is_new(model):
    model.night("a")
    registry = model.registry
    stored = json.loads((path := pathlib.Path(registry.folder, "registry.json")).read_text())
    gate = stored["gate_sets"]["eval"]
    stored = {key: stored[key] for key in ("format_version", "candidates", "promotions")} | {"gate": gate}
    for key in ("gate_scores", "settings_key", "effort", "trained_at"):
        del stored["candidates"][0][key]
    path.write_text(json.dumps(stored))
    for file in (*pathlib.Path(registry.hashes).iterdir(), *pathlib.Path(registry.scores).iterdir()):
        file.unlink()
    model.deliver("again", texts("a")[::-1])
    assert model.night()["outcome"] == "skipped"
    path.write_text(json.dumps(stored | {"retrain_on": "all"}))  # as 0.2.0 left it
    night = model.night("b")
    assert (night["new_documents"], night["stages"]["gate"]["sets"]) == (20, ["eval"])
    assert len(trained_on(night)) < 35 and len(trained_on(model.night("c", retrain_on="all"))) == 80


def test_a_night_that_was_recorded_without_change_times_is_not_trained_again(model):
    with mock.patch.object(storage, "change_time", lambda file: None):  # as in the first release
        model.night("a", validation="quick")
    assert model.night(validation="quick")["outcome"] == "skipped"


def test_a_run_that_is_promoted_by_hand_is_continued_on_what_it_has_not_seen(model):
    model.deliver("a")
    model.command("promote", model.command("train", "tiny", run_name="base").ok()["run_dir"]).ok()
    assert [(each["outcome"], each["new_documents"]) for each in (model.night("b"), model.night("c"))] == [
        ("promoted", 20)
    ] * 2
    model.deliver("again", texts("a")[::-1])
    assert model.night()["outcome"] == "skipped"


def test_from_scratch_starts_a_line_that_knows_only_its_own_data(model):
    model.night("a"), model.night("b")
    os.remove(f"{model.root}/data/a.jsonl")
    assert feeds_of(model.night("c", from_scratch=True)) == {"b", "c"}
    model.deliver("again", texts("b")[::-1])
    assert model.night("a")["new_documents"] == 20


def test_a_mixture_keeps_its_weights_among_the_new_and_among_the_replayed(model):
    for part in "xyz":
        model.write(f"{part}/1.jsonl", texts(part, 60))
    model.settings["grain_train_files"] = f"{model.root}/x,1;{model.root}/y,1;{model.root}/z,2"
    model.night()
    model.write("y/2.jsonl", texts("new", 40))
    night = model.night(replay_fraction=0.5)
    assert [sum(text.startswith(f"{part} ") for text in trained_on(night)) for part in "xyz"] == [10, 10, 20]
    sources = json.loads(pathlib.Path(night["run_dir"], "manifest.json").read_text())["train"]["sources"]
    assert [each["weight"] for each in sources] == [0.125, 0.625, 0.25]
    model.write("x/2.jsonl", texts("one", 1)), model.write("y/3.jsonl", texts("many", 99))
    manifest = json.loads(pathlib.Path(model.night(replay_fraction=0)["run_dir"], "manifest.json").read_text())
    assert manifest["train"]["sources"][0]["weight"] < 0.1
    model.write("z/2.jsonl", texts("last"))
    assert feeds_of(model.night(replay_fraction=0)) == {"last"}


@pytest.mark.parametrize("settings", [{"deduplicate": "near"}, {"validation": "quick"}])
def test_it_is_the_same_after_curation_and_after_quick_validation(model, settings):
    model.night("a", **settings)
    model.deliver("b", [*texts("a")[:5], *texts("b")])
    assert model.night(**settings)["new_documents"] == 20
    os.utime(f"{model.root}/data/a.jsonl")
    assert model.night(**settings)["outcome"] == "skipped"


def test_held_out_documents_are_never_trained_on_nor_replayed(model):
    model.settings |= {"grain_eval_files": "", "holdout_fraction": 0.3, "replay_fraction": 0.9}
    first, second = model.night("a", "b"), model.night("c")
    assert 20 < first["new_documents"] < 36 and 8 < second["new_documents"] < 20
    assert {text for text in trained_on(second) if not text.startswith("c")} == {*trained_on(first)}


def test_a_small_delivery_gets_a_rate_that_follows_its_size(model):
    def rate(count):
        model.deliver(f"of-{count}", texts(f"of{count}", count))
        return yaml.safe_load(pathlib.Path(model.night()["run_dir"], "settings.yaml").read_text())["training"][
            "learning_rate"
        ]

    first, small, double, large = map(rate, (100, 10, 20, 400))
    assert (first, large) == (0.032, 0.0053) and double == pytest.approx(2 * small, rel=0.25) and double < 2 / 3 * large


@pytest.mark.parametrize("settings", [{}, {"packing": False}, {"replay_fraction": 0}, {"data_lanes": 4}])
def test_what_the_steps_do_not_reach_waits_and_comes_after_what_is_newer(model, settings):
    model.settings |= settings | {"steps": 20}
    delivered, trained = {*texts("a", 300)}, set()

    def night():
        summary = model.night()
        new = {*trained_on(summary)} - trained
        trained.update(new)
        assert (summary["new_documents"], summary["waiting_documents"]) == (len(new), len(delivered - trained))
        assert summary["steps"] <= 20 and summary["outcome"] == "promoted"
        return new

    model.deliver("a", texts("a", 300))
    night()
    os.utime(f"{model.root}/data/a.jsonl")
    model.deliver("again", texts("a", 300)[:50])
    assert [model.night()[key] for key in ("outcome", "waiting_documents")] == ["skipped", len(delivered - trained)]
    for name, count, feeds in (("b", 200, {"b"}), ("c", 5, {"c", "b"})):
        delivered |= {*texts(name, count)}
        model.deliver(name, texts(name, count))
        assert {text.partition(" ")[0] for text in night()} == feeds
    assert {*texts("c", 5)} < trained
    model.settings["steps"] = -1
    assert model.night()["new_documents"] == len(delivered - trained)
    assert [model.night()[key] for key in ("outcome", "waiting_documents")] == ["skipped", 0]


def test_a_document_that_is_longer_than_a_night_keeps_no_other_waiting(model):
    model.night("a")
    model.deliver("b", [*texts("b", 5), " ".join(texts("book", 200))])
    night = model.night(steps=10)
    assert (night["new_documents"], night["waiting_documents"]) == (5, 1)


def test_a_mixture_shares_the_steps_by_weight(model):
    model.settings |= {"grain_train_files": f"{model.root}/x,1;{model.root}/y,3", "replay_fraction": 0}
    for number, count in ((1, 20), (2, 300)):
        for part in "xy":
            model.write(f"{part}/{number}.jsonl", texts(f"{part}{number}", count))
        night = model.night(steps=-1 if number == 1 else 30)
    x, y = (sum(text.startswith(part) for text in trained_on(night)) for part in "xy")
    assert y == pytest.approx(3 * x, rel=0.25) and night["waiting_documents"] == 600 - x - y


@pytest.mark.parametrize("how", ["by hand", {"retrain_on": "all"}, {"from_scratch": True}])
def test_a_run_over_all_of_the_data_has_seen_only_what_its_steps_reached(model, how):
    model.deliver("a", texts("a", 200))
    if how == "by hand":
        short = model.command("train", "tiny", steps=25).ok()
        model.command("promote", short["run_dir"]).ok()
        seen = {*trained_on(short)}
    else:
        seen = {*trained_on(model.night(steps=25))}
        short = model.night("b", steps=25, data_shuffle_seed=1, **how)
        seen = {*trained_on(short)} | (set() if "from_scratch" in how else seen)
        assert short["waiting_documents"] == 220 - len(seen)
    rest = {*trained_on(model.night("b", "c", replay_fraction=0))}
    assert seen and rest == {*texts("a", 200), *texts("b"), *texts("c")} - seen
