import pathlib
from unittest import mock

import pytest

from tasks.retraining import gate as gate_module
from tests.support import stand_in
from tests.support.nights import error_pages, texts, trained_on
from tpu_jobs.protocol.spec import JobSpec


def harmful(model, name, percent, start=""):
    return model.deliver(name, [*texts(name), f"{name} HARM {percent} {start}"])


@pytest.fixture
def two_sets(model):
    model.settings |= {"eval_sets": f"code={model.write('code.jsonl', texts('code', 40))}", "replay_fraction": 0}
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
    model.settings |= {"eval_sets": f"code={model.write('code.jsonl', texts('code', 200))}", "max_stalled_nights": 9}
    harmful(model, "b", 2, "code")
    night = model.night()
    assert night["stages"]["gate"]["sets"] == ["code"] and "on the set code" in night["reason"]
    assert night["outcome"] == "rejected" and [*model.records.gate_sets] == ["eval", "code"]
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
    assert {name: gate.documents for name, gate in model.records.gate_sets.items()} == {"eval": 40, "some": 20}


def test_named_sets_alone_are_a_gate_and_hold_a_first_candidate_to_its_start(two_sets):
    two_sets.deliver("a")
    start = two_sets.command("train", "tiny", run_name="start").ok()["run_dir"]
    sets = f"prose={two_sets.settings['grain_eval_files']},{two_sets.settings['eval_sets']}"
    two_sets.settings |= {"grain_eval_files": "", "eval_sets": sets, "load_parameters_path": f"{start}/checkpoints/10"}
    harmful(two_sets, "b", 2, "code")
    first = two_sets.night()
    assert first["outcome"] == "rejected" and "code" in first["reason"] and not first["quarantined"]
    two_sets.deliver("b")
    assert two_sets.night()["outcome"] == "promoted" and [*two_sets.records.gate_sets] == ["prose", "code"]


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


def test_a_gate_document_that_comes_in_pieces_is_left_out_whichever_shards_bring_them(model):
    def lines(size):
        return [" ".join(words[at : at + size]) for words in map(str.split, texts("gate")) for at in range(0, 99, size)]

    model.night("a", replay_fraction=0.9)
    pieces = [line for line in lines(15) if len(line.split()) >= 8]
    model.deliver("odd", pieces[::2]), model.deliver("even", pieces[1::2])
    night = model.night("b", replay_fraction=0.9)
    assert (night["stages"]["train"]["withheld_documents"], night["new_documents"]) == (len(pieces), 20)
    model.deliver("short", [*filter(None, lines(5))])
    for name in "cd":
        assert {*trained_on(model.night(name, replay_fraction=0.9))} <= {text for x in "abcd" for text in texts(x)}


def test_pieces_that_come_over_several_nights_add_up_while_the_gate_grows(model):
    model.settings["keep_runs"] = 1
    model.night("a")
    cut = [
        [" ".join(words[at : at + 10]) for at in range(0, len(words), 10)] for words in map(str.split, texts("gate"))
    ]
    trained = set()
    for night in range(4):
        model.write("held-out.jsonl", texts("gate", 41 + night))
        model.deliver(f"pieces{night}", [line for lines in cut for line in lines[night::4]])
        trained |= {*trained_on(model.night(f"b{night}"))}
    for lines in cut:
        leaked = [line for line in lines if line in trained and len(line.split()) >= 8]
        assert 0 < len(" ".join(leaked).split()) < len(" ".join(lines).split()) / 2


def test_evaluation_documents_beyond_the_gate_are_left_out_too(model):
    model.settings |= {"gate_documents": 15, "promotion_tolerance": 0.01, "replay_fraction": 0.9}
    for name, part in (("a", slice(10)), ("b", slice(10, 20))):
        model.deliver(name, [*texts(name), *texts("gate")[part]])
        night = model.night()
        assert night["stages"]["train"]["withheld_documents"] == 10
        assert not {*trained_on(night)} & {*texts("gate")}


def test_a_set_too_small_to_decide_promotes_only_the_first_and_grows_until_it_can(model):
    model.write("held-out.jsonl", texts("gate", 3))
    first, second = model.night("a"), model.night("b")
    assert (first["outcome"], second["outcome"], second["waiting_documents"]) == ("promoted", "undecided", 20)
    assert "3 documents" in second["reason"] and model.night()["outcome"] == "skipped"
    model.write("held-out.jsonl", [*texts("gate", 30)[2:], texts("a")[0]])
    night = model.night("c")
    assert (night["outcome"], night["new_documents"], night["stages"]["gate"]["sets"]) == ("promoted", 40, ["eval"])
    assert model.records.gate_sets["eval"].documents == 30 and "gate" not in model.night("d")["stages"]


def test_a_large_set_grows_only_after_a_night_that_it_could_not_decide(model):
    model.write("held-out.jsonl", texts("gate", 200))
    model.night("a")
    model.write("held-out.jsonl", texts("gate", 250))
    assert model.night("b")["outcome"] == "promoted"
    assert (
        model.night("c", add_eos=False)["outcome"] == "undecided" and model.records.gate_sets["eval"].documents == 200
    )
    assert model.night("d")["outcome"] == "promoted" and model.records.gate_sets["eval"].documents == 250


def test_small_losses_do_not_add_up_while_a_set_grows(model):
    model.settings |= {"replay_fraction": 0, "keep_runs": 1}
    model.night("a")
    outcomes = []
    for size, name in enumerate("bcd", 41):
        model.write("held-out.jsonl", texts("gate", size))
        harmful(model, name, 0.3)
        outcomes.append(model.night()["outcome"])
    assert outcomes == ["promoted", "promoted", "rejected"]
    assert len([*pathlib.Path(model.registry.folder).glob("gate-*.tfrecord")]) == 3  # of the runs that are kept


def test_nor_do_losses_that_no_night_is_sure_of(model):
    outcomes = []
    for more, name in enumerate("abcd"):
        model.write("held-out.jsonl", [*texts("code", 10), *texts("gate", 90 + more)])
        harmful(model, name, 5, "code")
        outcomes.append(model.night(replay_fraction=0)["outcome"])
    assert outcomes == ["promoted", "promoted", "undecided", "undecided"]


def test_a_champion_is_scored_on_a_grown_set_with_its_own_row_length(model):
    model.night("a")
    model.write("held-out.jsonl", texts("gate", 60))
    with mock.patch.object(gate_module, "scores_of", wraps=gate_module.scores_of) as scoring:
        model.night("b", max_target_length=16)
    assert [call.args[0].pipeline.max_target_length for call in scoring.call_args_list] == [64]


def test_only_a_night_in_which_no_shard_stands_out_may_be_averaged(model):
    def bars(night):
        return JobSpec.load(f"{night['run_dir']}/jobs/0001/spec.json").gate_bars

    first = model.night("a")
    assert bars(first) == () and bars(model.night("b")) == pytest.approx([first["gate_bits_per_byte"] * 1.0025])
    model.deliver("odd", [text[::-1] for text in texts("odd")])
    assert bars(model.night()) == ()


@pytest.mark.parametrize("damage", [lambda x: x[:200], lambda x: x[:40], lambda x: b"", lambda x: x[:-2] + b"\1\1"])
def test_a_champion_whose_scores_are_damaged_is_scored_again(model, damage):
    model.night("a")
    (path,) = pathlib.Path(model.registry.scores).iterdir()
    path.write_bytes(damage(path.read_bytes()))
    night = model.night("b")
    assert (night["outcome"], night["stages"]["gate"]["sets"]) == ("promoted", ["eval"])


def test_a_stuck_model_fails_its_nights_and_names_the_choices_until_one_is_promoted(model):
    model.night("a")
    harmful(model, "b", 5)
    model.night(), model.night(), model.night("c")
    model.deliver("junk", error_pages())
    stuck = model.command("retrain", "tiny").refused(1, "is stuck: 3 nights", "--release", "--add", "model_name")
    assert (stuck["status"], stuck["waiting_documents"]) == ("failed", 41)
    model.deliver("d")
    last = model.command("retrain", "tiny").refused(1, "4 nights", "surely worse")
    assert last["promotion"] == "rejected" and f"headrace promote {last['run_dir']}" in last["error"]
    assert model.command("retrain", "tiny").refused(1, "4 nights")["attempts"] == 0
    assert model.night(max_stalled_nights="none")["outcome"] == "skipped"
    model.command("promote", last["run_dir"]).ok()
    assert [model.night()[key] for key in ("outcome", "waiting_documents")] == ["skipped", 0]


def test_a_change_of_what_the_line_started_from_is_refused(model, tmp_path):
    model.deliver("a")
    one, other = (model.command("train", "tiny", run_name=name).ok()["run_dir"] for name in ("one", "other"))
    one, other = (f"{run}/checkpoints/{stand_in.STEPS}" for run in (one, other))
    model.night(load_parameters_path=one), model.night("b", load_parameters_path=one)
    model.command("retrain", "tiny", load_parameters_path=other).refused(2, "load_parameters_path", "from_scratch")
    model.command("retrain", "tiny", load_parameters_path=one, base_emb_dim=64).refused(2, "base_emb_dim")
    anew = model.night(load_parameters_path=other, from_scratch=True)
    assert (anew["outcome"], anew["stages"]["start"]["parent"]) == ("promoted", other)
    assert model.night("c", load_parameters_path=other)["outcome"] == "promoted"
    model.command("retrain", "tiny", load_parameters_path=one).refused(2, "from_scratch")


def test_so_is_another_tokenizer_in_a_folder(model):
    first = model.night("a")
    other = model.command("tokenizer", "tiny", tokenizer_path="", vocab_size=300).ok()["path"]
    model.command("retrain", "tiny", tokenizer_path=pathlib.Path(other).parent).refused(2, "tokenizer_path")
    assert model.night("b", tokenizer_path=f"{first['run_dir']}/tokenizer")["outcome"] == "promoted"
