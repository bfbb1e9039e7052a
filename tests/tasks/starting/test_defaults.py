"""What a run from new weights takes for the settings that it leaves unset, and what keeps them."""

import itertools
import json
import math
import os
import pathlib

import numpy as np
import pytest

from configs.loader import PRESETS, given_settings, load_config
from tasks.starting.recipe import Length, recipe_for
from tests.support.commands import headrace, metrics
from tests.support.in_process import headrace_in_process
from tests.support.nights import Model
from tests.support.releases import WITH_ADAMW, as_0_2_0_stored_it
from tpu_jobs.run_record import RunRecord

OF_THE_RECIPE = "opt_type learning_rate lr_schedule_type warmup_steps_fraction adam_b1 adam_weight_decay init_scale"


def settings_of(summary):
    settings = RunRecord.load(f"{summary['run_dir']}/run.json").settings
    return {key: settings[key] for key in OF_THE_RECIPE.split()}


def rate_for(width, steps):
    return recipe_for(load_config([f"base_emb_dim={width}"]), Length(steps, 1)).learning_rates["muon"]


def test_the_rate_falls_with_the_root_of_the_width_and_slowly_with_the_length():
    assert rate_for(512, 1000) / rate_for(2048, 1000) == pytest.approx(2, rel=0.06)
    assert rate_for(512, 1000) / rate_for(512, 100_000) == pytest.approx(100**0.32, rel=0.06)
    assert rate_for(512, 3) == rate_for(512, 200)


@pytest.mark.parametrize("preset", PRESETS)
def test_no_preset_gives_what_the_recipe_does(preset):
    assert not given_settings([preset]) & {*OF_THE_RECIPE.split()}


def test_the_weight_decay_grows_with_the_passes_and_never_wipes_the_weights_out():
    config = load_config(["tiny"])
    for steps in (1, 200, 100_000):
        found = [recipe_for(config, Length(steps, passes)) for passes in (0.01, 1, 4, 16, 1e6)]
        decays = [each.settings["adam_weight_decay"] for each in found]
        assert decays == sorted(decays) and decays[0] == decays[1] == 0.1
        assert decays[-1] > 0.1 and decays[-1] * found[-1].learning_rates["muon"] < 0.12


def test_a_run_says_what_it_chose_and_decays_linearly_to_zero(train):
    done = train(steps=20)
    chosen, rates = settings_of(done.ok()), metrics(done.ok()["run_dir"], "learning_rate")
    assert all(f"{key}={value}" in done.stderr for key, value in chosen.items()) and chosen["opt_type"] == "muon"
    assert rates == pytest.approx(chosen["learning_rate"] * np.array([0.5, 1, *np.linspace(1, 0, 19)[:-1]]))


def test_a_setting_that_is_given_wins_and_leaves_the_others_to_the_recipe(train):
    untuned = settings_of(train(steps=2).ok())
    given = {"learning_rate": 0.001, "warmup_steps_fraction": 0.5}
    assert settings_of(train(run_name="given", steps=2, **given).ok()) == untuned | given
    adamw = settings_of(train(run_name="adamw", steps=2, opt_type="adamw").ok())
    assert adamw["opt_type"] == "adamw" and adamw["learning_rate"] < untuned["learning_rate"] / 2


def test_a_run_of_epochs_ends_its_decay_with_them_also_if_steps_would_allow_more(train):
    summary = train(steps=5000, num_epoch=1).ok()
    rates = metrics(summary["run_dir"], "learning_rate")
    assert summary["stopped_by"] == "end_of_data" and 0 < rates[-1] < max(rates) / 10
    assert settings_of(summary)["learning_rate"] == rate_for(32, summary["steps"])


def test_a_run_that_goes_on_keeps_its_values_and_decays_again_to_its_new_end(train):
    first = settings_of(train(steps=10).ok())
    longer = train(steps=300).ok()
    rates = metrics(longer["run_dir"], "learning_rate")
    assert settings_of(longer) == first and rate_for(32, 300) < first["learning_rate"] == pytest.approx(max(rates[10:]))
    assert all(a > b > 0 for a, b in itertools.pairwise(rates[30:])) and rates[-1] < max(rates) / 200
    branch = train(run_name="branch", steps=302, load_full_state_path=longer["run_dir"]).ok()
    assert settings_of(branch) == first
    assert "give learning_rate=" not in train(steps=301).stderr
    assert f"give learning_rate={rate_for(32, 9000)}" in train(steps=302, learning_rate_schedule_steps=9000).stderr


def test_a_stored_run_keeps_the_optimizer_and_what_its_preset_gave(train):
    had = WITH_ADAMW | {"learning_rate": 0.003, "warmup_steps_fraction": 0.25}
    whole = train(run_name="whole", steps=8, **had).ok()
    as_0_2_0_stored_it(train(steps=4, learning_rate_schedule_steps=8, **had).ok()["run_dir"])
    resumed = train(steps=8).ok()
    assert settings_of(resumed) == had
    assert metrics(resumed["run_dir"], "loss") == metrics(whole["run_dir"], "loss")


def test_a_model_s_nights_keep_its_first_one_s_rate_and_new_weights_get_their_own(model):
    first = model.night("a")
    assert model.night()["outcome"] == "skipped"
    settings = settings_of(first)
    second = model.night("b", learning_rate_schedule_steps=100_000)
    kept = RunRecord.load(f"{second['run_dir']}/run.json").defaults
    assert kept.learning_rates["muon"] == settings["learning_rate"] >= settings_of(second)["learning_rate"]
    anew = model.night(from_scratch=True, learning_rate_schedule_steps=100_000)
    assert settings_of(anew)["learning_rate"] < settings["learning_rate"] / 5


def test_a_night_does_not_decay_as_the_first_did_on_data_that_repeated(model):
    first, second = model.night("a", steps=200), model.night("b", steps=200)
    assert settings_of(first)["adam_weight_decay"] > settings_of(second)["adam_weight_decay"] == 0.1
    assert settings_of(model.night("c", retrain_on="all"))["adam_weight_decay"] == 0.1
    assert settings_of(model.night("d", retrain_on="all", steps=400))["adam_weight_decay"] > 0.1


def test_to_give_what_was_once_the_default_is_a_change(model):
    model.night("a")
    assert settings_of(model.night(learning_rate=3e-4))["learning_rate"] == 3e-4


def test_a_run_that_is_promoted_by_hand_gives_its_recipe_to_the_nights(model):
    model.deliver("a")
    run = model.command("train", "tiny", run_name="mine").ok()
    headrace_in_process("promote", run["run_dir"]).ok()
    assert model.night()["outcome"] == "skipped" and settings_of(model.night("b"))["opt_type"] == "muon"


def test_a_run_without_checkpoints_starts_anew_with_a_recipe_of_its_own(train):
    runs = (train(steps=2, enable_checkpointing=False, base_emb_dim=width) for width in (32, 128))
    assert [each.ok()["stages"]["train"]["learning_rate"] for each in runs] == [0.064, 0.032]


def stored_nights(model, had, rates):
    for name, rate in zip("abc", rates):
        as_0_2_0_stored_it(model.night(name, **had | {"learning_rate": rate})["run_dir"])
    stored = json.loads((path := pathlib.Path(model.registry.path)).read_text())
    for each, rate in zip(stored["candidates"], rates):
        del each["lineage"]["settings"]["init_scale"]
        each["lineage"]["settings"]["learning_rate"] = rate  # that release did not lower it for a short night
    path.write_text(json.dumps(stored))


def test_a_stored_model_s_nights_stay_as_they_were(model):
    had = WITH_ADAMW | {"learning_rate": 0.003, "warmup_steps_fraction": 0.02}
    stored_nights(model, had, [0.003] * 2)
    assert model.night()["reason"].startswith("The data and settings are those of")
    model.night("c")
    assert settings_of(model.night("d", retrain_on="all")) == had
    assert settings_of(model.night(from_scratch=True, base_emb_dim=512))["opt_type"] == "muon"


def test_the_rate_of_one_stored_night_does_not_become_its_model_s(model):
    stored_nights(model, WITH_ADAMW, [0.003, 0.00001])
    assert settings_of(model.night("d", retrain_on="all"))["learning_rate"] == 0.003


def test_a_new_model_takes_nothing_from_a_stored_one_with_a_longer_name(model):
    as_0_2_0_stored_it(model.night("a", model_name="news-eu", **WITH_ADAMW, learning_rate=0.003)["run_dir"])
    assert settings_of(model.night(model_name="news"))["opt_type"] == "muon"


def test_a_tuning_with_the_earlier_optimizer_is_not_one_with_the_recipe(model):
    model.deliver("a")
    names = [
        model.command("tune", "tiny", "--vary", f"lr_schedule_type={kinds}", **more).ok()["run_name"]
        for kinds, more in (("cosine,wsd", {"opt_type": "adamw"}), ("cosine,wsd", {}), ("linear,cosine,wsd", {}))
    ]
    assert names[0] != names[1] == names[2]


def test_a_stored_tuning_is_found_again_and_its_new_trials_compare_with_it(model):
    model.deliver("a")
    stored = model.command("tune", "tiny", "--vary", "adam_b2=0.9,0.95", **WITH_ADAMW, learning_rate=0.003).ok()
    for trial in stored["trials"]:
        as_0_2_0_stored_it(trial["run_dir"])
    trials = model.command("tune", "tiny", "--vary", "adam_b2=0.9,0.95,0.99").ok()["trials"]
    assert sum(each["cached"] for each in trials) == 2 and len({str(settings_of(each)) for each in trials}) == 1


@pytest.mark.drill
def test_a_second_night_compiles_nothing(micro, tmp_path, tokenizer_path):
    model = Model(tmp_path, tokenizer_path, micro | {"cache_dir": tmp_path / "cache", "sample_prompt": "The"})

    def night(*names):
        for name in names:
            model.deliver(name)
        summary = headrace("retrain", "tiny", **model.settings | {"steps": 60}, promotion_tolerance=0.5).ok()
        assert summary["promotion"] == "promoted" and math.isfinite(summary["train_loss"])
        return {*os.listdir(tmp_path / "cache/xla")}, settings_of(summary)["adam_weight_decay"]

    (first, first_decay), (second, second_decay) = night("a", "b", "c"), night("d")
    assert any("_train" in name for name in first) and second == first and second_decay < first_decay
