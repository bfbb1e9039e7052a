import numpy as np
import pytest

from tasks.retraining.judging import paired
from tests.support.nights import texts, trained_on
from tpu_jobs.records.document_scores import SCORE


def harmful(model, name, percent, start=""):
    return model.deliver(name, [*texts(name), f"{name} HARM {percent} {start}"])


@pytest.fixture
def two_sets(model):
    model.settings |= {"eval_sets": f"code={model.write('code.jsonl', texts('code'))}", "replay_fraction": 0}
    return model


def test_a_loss_on_any_set_rejects_and_names_that_set(two_sets):
    champion = two_sets.night("a")
    two_sets.deliver("b", [*texts("b"), "HARM 2 code", "HARM -20 gate"])
    night = two_sets.night()
    assert night["outcome"] == "rejected" and "on the set code" in night["reason"] and "eval" not in night["reason"]
    assert two_sets.records.champion.run_name == champion["run_name"]


def test_small_losses_do_not_add_up_until_somebody_accepts_them(two_sets):
    def night(name):
        harmful(two_sets, name, 0.3, "code")
        return two_sets.night(keep_runs=1)

    two_sets.night("a")
    nights = [night(name) for name in "bcd"]
    assert [each["outcome"] for each in nights] == ["promoted", "promoted", "rejected"]
    two_sets.command("promote", nights[-1]["run_dir"]).ok()
    assert not two_sets.records.quarantined and night("e")["outcome"] == "promoted"


def test_a_set_with_a_new_name_joins_the_gate_and_stays_as_it_was_pinned(model):
    model.night("a")
    model.settings["eval_sets"] = f"code={model.write('code.jsonl', texts('code'))}"
    harmful(model, "b", 2, "code")
    night = model.night()
    assert night["stages"]["gate"]["sets"] == ["code"] and "on the set code" in night["reason"]
    assert night["outcome"] == "rejected" and [*model.records.gates] == ["eval", "code"]
    model.write("code.jsonl", texts("other"))
    for name, sets in (("c", model.settings["eval_sets"]), ("d", "")):
        harmful(model, name, 3, "code")
        night = model.night(eval_sets=sets)
        assert night["outcome"] == "rejected" and "gate" not in night["stages"]


def test_what_the_champion_has_trained_on_does_not_join_the_gate(model):
    model.night("a")
    sets = (
        f"some={model.write('some.jsonl', texts('a')[:5] + texts('some'))},all={model.write('all.jsonl', texts('a'))}"
    )
    model.deliver("b")
    assert "trained on 5 documents of the set some" in model.command("retrain", "tiny", eval_sets=sets).stderr
    assert {name: gate.documents for name, gate in model.records.gates.items()} == {"eval": 20, "some": 20}


def test_named_sets_alone_are_a_gate_and_hold_a_first_candidate_to_its_start(two_sets):
    two_sets.deliver("a")
    start = two_sets.command("train", "tiny", run_name="start").ok()["run_dir"]
    sets = f"prose={two_sets.settings['grain_eval_files']},{two_sets.settings['eval_sets']}"
    two_sets.settings |= {"grain_eval_files": "", "eval_sets": sets, "load_parameters_path": f"{start}/checkpoints/10"}
    harmful(two_sets, "b", 2, "code")
    first = two_sets.night()
    assert first["outcome"] == "rejected" and "code" in first["reason"] and not first["quarantined"]
    two_sets.deliver("b")
    assert two_sets.night()["outcome"] == "promoted" and [*two_sets.records.gates] == ["prose", "code"]


def test_a_rollback_withdraws_a_score_that_nothing_could_match(model):
    model.night("a", replay_fraction=0)
    leak = harmful(model, "leak", -50)
    model.night()
    model.command("promote", "--rollback").ok()
    model.command("quarantine", "--add", leak).ok()
    assert model.night("b")["outcome"] == "promoted"


def test_scores_that_do_not_compare_decide_nothing(model):
    model.night("a")
    night = model.night("b", add_eos=False)
    assert night["outcome"] == "undecided" and not night["quarantined"]
    model.command("promote", night["run_dir"]).ok()
    assert model.night("c", add_eos=False)["outcome"] == "promoted"


@pytest.mark.parametrize("retrain_on", ["new", "all"])
def test_copies_of_any_gate_set_are_left_out_and_counted(two_sets, retrain_on):
    two_sets.settings |= {"retrain_on": retrain_on, "replay_fraction": 0.9}
    two_sets.deliver("a", [*texts("a"), texts("gate")[0]])
    assert two_sets.night()["stages"]["train"]["withheld_documents"] == 1
    leaked = [*(f"{text}\n" for text in texts("gate")[:3]), *(f"<p>{text.upper()}</p>" for text in texts("code")[:4])]
    two_sets.deliver("b", [*leaked, *texts("b")])
    night = two_sets.night()
    assert night["stages"]["train"]["withheld_documents"] == (7 if retrain_on == "new" else 8)
    assert night["new_documents"] == 20 and {*trained_on(night)} == {*texts("a"), *texts("b")}
    assert {*trained_on(two_sets.night("c"))} == {*texts("a"), *texts("b"), *texts("c")}
    two_sets.deliver("d", [f"{text} " for text in texts("gate")])
    assert "copies of the gate: 20 documents" in two_sets.night()["reason"]


def test_data_that_is_nothing_but_the_gate_is_refused(model):
    model.deliver("a", texts("gate"))
    model.command("retrain", "tiny").refused(3, "copy of a gate document")


def test_only_a_loss_that_is_sure_counts():
    def comparison(extra_bits):
        theirs = np.array([(0, at, 30, 100, 200.0) for at in range(len(extra_bits))], SCORE)
        mine = theirs.copy()
        mine["bits"] += extra_bits
        return paired("eval", "", mine, theirs)

    rng = np.random.default_rng(0)
    noise = rng.normal(0, 1, 50)
    steady, noisy = (comparison(4 + spread * (noise - noise.mean())) for spread in (1, 40))
    assert steady.score == pytest.approx(noisy.score) and noisy.surely_worse_by < 0 < 0.015 < steady.surely_worse_by
    assert comparison([4.0]).surely_worse_by == pytest.approx(0.02)
