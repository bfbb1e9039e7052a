import gzip
import itertools
import json
import os
import pathlib
import random
import shutil
from unittest import mock

import pytest

from headrace import storage
from tasks.runners.cache_use import CacheUse, uses_of
from tasks.starting.ownership import owning
from tests.support import chat, corpus
from tests.support.commands import contents, killed_at_write
from tests.support.in_process import headrace_in_process
from tests.support.nights import Model, feeds_of, harmful, texts, trained_on

SECRET = "zq7xv"


def tickets(name, customer, count=20):
    return [
        {"text": f"{text} Müller {SECRET * (customer == 'acme')}", "customer": customer} for text in texts(name, count)
    ]


def deliver(model, name, records):
    content = "".join(json.dumps(each) + "\n" for each in records).encode()
    storage.write(f"{model.root}/data/{name}", gzip.compress(content) if name.endswith(".gz") else content)


def forget(model, *flags, **settings):
    """As somebody types it who knows only where the runs are."""
    return headrace_in_process("forget", *flags, base_output_directory=f"{model.root}/runs", **settings)


def holders(*folders):
    files = (file for folder in folders for file in storage.files_under(str(folder)))
    return [file.path for file in files if SECRET.encode() in storage.read(file.path)]


def three_nights(model, **settings):
    deliver(model, "a.jsonl", tickets("a", "other"))
    nights = [model.night(**settings)]
    deliver(model, "b.jsonl.gz", tickets("b", "other") + tickets("acme", "acme", 5))
    nights.append(model.night(**settings))
    deliver(model, "c.jsonl", tickets("c", "other"))
    return [each["run_name"] for each in (*nights, model.night(**settings))]


@pytest.mark.parametrize("settings", [{}, {"deduplicate": "near", "redact": "email"}, {"retrain_on": "all"}])
def test_the_models_that_saw_them_go_and_the_next_night_continues_the_clean_one(model, tmp_path, settings):
    first, *tainted = three_nights(model, **settings)
    before = contents(tmp_path / "runs")
    planned = forget(model, "--where", "customer=acme", "--dry-run").ok()
    assert contents(tmp_path / "runs") == before and holders(tmp_path / "runs")
    done = forget(model, "--where", "customer=acme").ok()
    assert (done["documents"], done["withdrawn"], done["champion"]) == (5, tainted, first)
    assert done == planned | {"dry_run": False} and "b.jsonl.gz still holds them" in done["not_reached"][0]
    assert model.runs() == {first} and not holders(tmp_path / "runs")
    night = model.night(**settings)
    assert (night["outcome"], night["new_documents"]) == ("promoted", 40) and "acme" not in feeds_of(night)
    assert night["stages"]["start"]["parent"].startswith(f"{tmp_path}/runs/{first}/")
    assert not holders(tmp_path / "runs") and model.night(**settings)["status"] == "skipped"
    again = forget(model, "--where", "customer=acme", "--dry-run").ok()
    assert not again["withdrawn"] and not holders(tmp_path / "runs")
    found = model.command("audit", f"{tmp_path}/runs/default@champion", "--find", tmp_path / "data/b.jsonl.gz").ok()
    assert found["found"] == 20 and found["forgotten"][0]["withdrawn"] == tainted


def test_in_a_bucket(emulator, tokenizer_path):
    model = Model(emulator.root, tokenizer_path)
    first, *tainted = three_nights(model)
    assert forget(model, "--where", "customer=acme").ok()["withdrawn"] == tainted
    assert model.runs() == {first} and model.night()["new_documents"] == 40 and not holders(f"{model.root}/runs")


def test_no_rollback_promotion_or_new_delivery_brings_them_back(model, tmp_path):
    _, second, third = three_nights(model)
    for name in (third, "copy"):
        shutil.copytree(tmp_path / "runs" / third, tmp_path / "backup" / name)
    forget(model, "--where", "customer=acme").ok()
    model.command("promote", "--rollback").refused(2, "no earlier champion")
    shutil.copytree(tmp_path / "backup", tmp_path / "runs", dirs_exist_ok=True)
    model.command("promote", tmp_path / "runs" / third).refused(2, "withdrawn")
    model.command("promote", tmp_path / "runs/copy").refused(2, "cannot be promoted")
    respelt = [each["text"].upper().replace("\n", "\r\n") for each in tickets("acme", "acme", 5)]
    (tmp_path / "pages").mkdir()
    for at, text in enumerate([*respelt, *texts("page")]):
        (tmp_path / f"pages/{at}.md").write_text(text + "\n")
    corpus.write_shard(tmp_path / "again.parquet", [each["text"] for each in tickets("acme", "acme", 5)], "parquet")
    night = model.night(
        grain_train_files=f"{tmp_path}/data,1;{tmp_path}/pages,1;{tmp_path}/again.parquet,1", from_scratch=True
    )
    assert feeds_of(night) == {"a", "b", "c", "page"} and night["stages"]["validate"]["forgotten"] == 15
    assert second not in model.runs()


def test_a_model_that_saw_only_a_respaced_copy_is_withdrawn_too(model):
    deliver(model, "a.jsonl", [*tickets("a", "other"), {"text": tickets("acme", "acme")[0]["text"] + "\n\n"}])
    first = model.night()
    deliver(model, "b.jsonl", tickets("acme", "acme"))
    assert forget(model, "--where", "customer=acme").ok()["withdrawn"] == [first["run_name"]]


@pytest.mark.parametrize(
    "flags", [("--files", "data/customer=acme"), ("--files", "data/**/x*.md"), ("--where", "customer=acme")]
)
def test_every_version_of_a_file_is_forgotten_though_it_was_deleted(model, tmp_path, monkeypatch, flags):
    def write(folder, stem, records):
        for at, each in enumerate(records):
            storage.write(f"{tmp_path}/data/{folder}/{stem}{at}.md", f"{each['text']}\nMail {at}@example.org.".encode())

    model.settings["redact"] = "email"
    write("customer=other", "a", tickets("a", "other"))
    first = model.night()
    for version in ("old", "new"):
        write("customer=acme", "x", tickets(version, "acme"))
        model.night()
    shutil.rmtree(tmp_path / "data/customer=acme")
    monkeypatch.chdir(tmp_path)
    done = forget(model, *flags).ok()
    assert (done["documents"], done["champion"], done["not_reached"]) == (40, first["run_name"], [])
    write("restored", "y", tickets("old", "acme") + tickets("b", "other"))
    assert model.night()["new_documents"] == 20 and not holders(tmp_path / "runs")


def test_a_condition_also_asks_the_shards_of_earlier_nights_and_names_those_that_are_gone(model, tmp_path):
    _, *tainted = three_nights(model)
    (tmp_path / "data/a.jsonl").unlink()
    done = forget(model, "--where", "customer=acme", grain_train_files=tmp_path / "data/c.jsonl").ok()
    assert done["withdrawn"] == tainted and "a.jsonl no longer holds 20 records" in done["not_reached"][1]


def test_without_a_clean_checkpoint_the_next_night_starts_from_the_base(model, tmp_path):
    three_nights(model, keep_runs=1)
    assert forget(model, "--where", "customer=acme").ok()["champion"] is None
    night = model.night(keep_runs=1)
    assert (night["outcome"], feeds_of(night), night["stages"]["start"]["parent"]) == ("promoted", {*"abc"}, "")
    assert model.night("d")["new_documents"] == 20


def test_the_same_data_as_a_pruned_night_had_is_trained_on_again(model, tmp_path):
    model.night("a", keep_runs=1)
    for name in ("x1", "x2"):
        model.night(name, keep_runs=1)
    forget(model, "--files", tmp_path / "data/x*").ok()
    for each in (tmp_path / "data").glob("x*"):
        each.unlink()
    assert model.night()["outcome"] == "promoted"


def test_the_next_night_is_not_held_to_a_withdrawn_model_s_score(model, tmp_path):
    model.night("a")
    model.deliver("gift", [f"{each} HARM -20" for each in texts("gift")])
    model.night()
    forget(model, "--files", tmp_path / "data/gift.jsonl").ok()
    assert model.night("b")["outcome"] == "promoted"


def test_a_rejected_model_goes_too_and_the_champion_stays(model, tmp_path):
    first = model.night("a")
    model.deliver("bad", harmful("bad"))
    rejected = model.night()
    done = forget(model, "--files", tmp_path / "data/bad.jsonl").ok()
    assert (done["withdrawn"], done["champion"]) == ([rejected["run_name"]], first["run_name"])


def test_the_gate_and_a_clean_run_s_quotations_lose_them(model, tmp_path):
    model.settings |= {"grain_eval_files": "", "holdout_fraction": 0.4}
    deliver(model, "a.jsonl", tickets("a", "other", 100) + tickets("acme", "acme"))
    model.night()
    assert any("/gate-" in path for path in holders(tmp_path / "runs"))
    forget(model, "--where", "customer=acme").ok()
    quoting = {"keep_where": "customer=other", "report_text": True, "max_removed_fraction": 1}
    deliver(model, "b.jsonl", [*tickets("b", "other", 60), {"text": f"{SECRET} short", "customer": "late"}])
    clean = model.night(**quoting)
    assert clean["outcome"] == "promoted" and f"{clean['run_dir']}/report.html" in holders(tmp_path / "runs")
    assert not forget(model, "--where", "customer=late").ok()["withdrawn"] and not holders(tmp_path / "runs")


def test_the_champion_is_scored_again_on_a_gate_that_has_lost_documents_or_is_redacted(model, tmp_path):
    model.write("held-out.jsonl", [*(f"{each} kim@example.org" for each in texts("gate", 40)), f"private {SECRET}"])
    model.night("a")
    assert not forget(model, "--files", model.write("request.jsonl", [f"private {SECRET}"])).ok()["withdrawn"]
    for name, settings in (("b", {}), ("c", {"redact": "email"})):
        night = model.night(name, **settings)
        assert night["outcome"] == "promoted" and night["stages"]["gate"]["sets"] == ["eval"]
    gate = model.records.gate_sets["eval"]
    content = pathlib.Path(gate.path(model.registry.folder)).read_bytes()
    assert gate.documents == content.count(b"[EMAIL]") == 40 and not holders(tmp_path / "runs")


def test_conversations(model, tmp_path):
    def chats(name, customer):
        turns = ([("user", "Why?"), ("assistant", each["text"])] for each in tickets(name, customer))
        return [{"messages": [{"role": a, "content": b} for a, b in each], "customer": customer} for each in turns]

    model.night("a")
    deliver(model, "../chats.jsonl", chats("x", "acme") + chats("y", "other"))
    files = f"{tmp_path}/data,1;{tmp_path}/chats.jsonl,1"
    assert forget(model, "--where", "customer=acme", grain_train_files=files).ok()["documents"] == 20
    assert model.command("validate", grain_train_files=files).ok()["records"] == 40


class Killed(BaseException):
    pass


@pytest.mark.parametrize("survived", [0, 1, 2, 3, 6, 11, 17, 26])
def test_one_that_is_cut_off_holds_the_nights_and_can_be_run_again(model, tmp_path, survived):
    first, *tainted = three_nights(model)
    calls, remove = itertools.count(), storage.remove

    def until_killed(path):
        if next(calls) >= survived and not path.endswith(".owner"):
            raise Killed
        remove(path)

    with mock.patch.object(storage, "remove", until_killed):
        assert forget(model, "--where", "customer=acme").code
    model.command("retrain", "tiny").refused(2, "`headrace forget` has not finished")
    os.unlink(tmp_path / "data/b.jsonl.gz")
    assert forget(model, *(("--where", "customer=acme") if survived % 2 else ())).ok()["withdrawn"] == tainted
    assert model.runs() >= {first} and not model.runs() & {*tainted} and not holders(tmp_path / "runs")
    assert len(model.records.forgettings) == 1 and model.night()["outcome"] == "promoted"


@pytest.mark.drill
def test_a_real_kill_at_any_write_loses_nothing_and_a_second_one_finishes(model, tmp_path):
    first, *tainted = three_nights(model)
    runs, before = tmp_path / "runs", model.records
    shutil.copytree(runs, tmp_path / "saved")

    def killed_at(write):
        shutil.rmtree(runs)
        shutil.copytree(tmp_path / "saved", runs)
        return killed_at_write(write, "forget", "--where", "customer=acme", base_output_directory=runs)

    writes, were_banned = killed_at(0).stderr.split().count("write"), set()
    for write in (1, *random.Random(0).sample(range(2, writes - 20), 6)):
        assert killed_at(write).code == -9
        were_banned.add(bool(model.records.ban))
        if model.records != before:
            model.command("retrain", "tiny").refused(2, "`headrace forget` has not finished")
        assert forget(model, "--where", "customer=acme").ok()["withdrawn"] == tainted
        assert model.runs() & {first, *tainted} == {first} and not holders(runs)
        assert model.night()["new_documents"] == 40 and not holders(runs)
    assert were_banned == {False, True}


def test_a_withdrawn_run_s_folder_goes_though_a_kill_has_left_it_empty(model, tmp_path):
    first, second, _ = three_nights(model)
    forget(model, "--where", "customer=acme").ok()
    (tmp_path / "runs" / second).mkdir()
    forget(model, "--where", "customer=acme").ok()
    assert model.runs() == {first}


def test_a_live_night_is_waited_for_and_another_run_keeps_its_cache_until_it_ends(model, tmp_path):
    *_, last = three_nights(model)
    with owning(f"{tmp_path}/runs/{last}"):
        forget(model, "--where", "customer=acme").refused(1, "is at work")
    assert not model.records.ban
    entries = {name for use in uses_of(model.config.cache_dir).values() for name in use.entries}
    note = f"{model.config.cache_dir}/.users/other.json"
    CacheUse(run_dir=f"{tmp_path}/runs/other", starting_model="", entries=entries, live_until=9e12).save(note)
    assert "A live run uses" in forget(model, "--where", "customer=acme").ok()["not_reached"][-1]
    assert holders(tmp_path / "runs")
    os.unlink(note)
    model.night()
    assert not holders(tmp_path / "runs")


def test_models_that_are_not_its_own_are_named_and_left(model, tmp_path):
    deliver(model, "a.jsonl", tickets("a", "other") + tickets("acme", "acme"))
    base = model.command("train", "tiny", run_name="base").ok()
    start = f"{base['run_dir']}/checkpoints/{base['steps']}"
    model.night(load_parameters_path=start)
    other = model.night(model_name="other")
    said = " ".join(forget(model, "--where", "customer=acme").ok()["not_reached"])
    assert f"{base['run_dir']} has seen" in said and f"{other['run_dir']} has seen" in said
    assert any(SECRET in each for each in trained_on(other))
    model.command("promote", base["run_dir"]).refused(2, "was taught forgotten documents")
    model.command("retrain", "tiny", load_parameters_path=start).refused(2, "was taught forgotten")


def test_what_was_tuned_from_a_withdrawn_model_and_promoted_goes_with_it(model, tmp_path):
    runs = [model.night("a")]
    for name in ("sft", "dpo"):
        start, data = (
            f"{runs[-1]['run_dir']}/checkpoints/{runs[-1]['steps']}",
            model.write(f"{name}.jsonl", texts(name)),
        )
        runs.append(
            model.command("train", "tiny", run_name=name, grain_train_files=data, load_parameters_path=start).ok()
        )
    model.command("promote", runs[-1]["run_dir"]).ok()
    model.command("promote", runs[0]["run_dir"], model_name="prod").ok()
    done = forget(model, "--files", tmp_path / "data/a.jsonl").ok()
    assert (done["withdrawn"], done["champion"]) == ([runs[0]["run_name"], "dpo"], None)
    assert "/sft has seen them" in done["not_reached"][1] and "The model prod has promoted" in done["not_reached"][2]


def test_a_run_without_a_ledger_is_named_and_cannot_be_promoted_once_its_data_is_gone(model, tmp_path):
    model.night("a", "b")
    quick = model.command("train", "tiny", run_name="quick", validation="quick").ok()
    assert "/quick has seen them" in forget(model, "--files", tmp_path / "data/b.jsonl").ok()["not_reached"][1]
    (tmp_path / "data/b.jsonl").unlink()
    model.command("promote", quick["run_dir"]).refused(2, "was taught forgotten documents")


@pytest.mark.parametrize("are_documents", [False, True])
def test_the_held_out_documents_of_a_deleted_file_leave_the_gate(model, tmp_path, are_documents):
    model.settings |= {"grain_eval_files": "", "holdout_fraction": 0.4}
    for name, records in (("a", tickets("a", "other", 100)), ("acme", tickets("acme", "acme"))):
        if not are_documents:
            deliver(model, f"{name}.jsonl", records)
        for at, each in enumerate(records) if are_documents else ():
            storage.write(f"{tmp_path}/data/{name}/{at}.md", each["text"].encode())
    model.night()
    storage.remove(gone := f"{tmp_path}/data/acme{'' if are_documents else '.jsonl'}")
    assert forget(model, "--files", gone).ok()["documents"] == 20 and not holders(tmp_path / "runs")


@pytest.mark.parametrize("with_files", [False, True])
def test_records_that_a_snapshot_has_since_replaced_are_named_as_not_searched(model, tmp_path, with_files):
    for more in (tickets("old", "acme", 5), tickets("b", "other") + tickets("new", "acme", 5)):
        deliver(model, "a.jsonl", tickets("a", "other") + more)
        model.night()
    done = forget(model, "--where", "customer=acme", *("--files", tmp_path / "data") * with_files).ok()
    assert "a.jsonl no longer holds 5 records that the model was given" in done["not_reached"][1]


def test_a_tried_request_leaves_no_copy_and_a_named_tokenizer_stays(model, tmp_path):
    model.deliver("a", texts("a", 100))
    model.settings["tokenizer_path"] = model.command("tokenizer", "tiny", tokenizer_path="", vocab_size=300).ok()[
        "path"
    ]
    model.night()
    deliver(model, "../request.jsonl.gz", tickets("acme", "acme"))
    assert forget(model, "--files", tmp_path / "request.jsonl.gz", "--dry-run").ok()["documents"] == 20
    assert not holders(tmp_path / "runs")
    assert "The tokenizer" in forget(model, "--files", tmp_path / "data/a.jsonl").ok()["not_reached"][-1]
    assert model.night("b")["outcome"] == "promoted"


def test_a_request_that_names_nothing_is_refused_and_changes_nothing(model, tmp_path):
    forget(model, "--where", "customer=acme").refused(2, "no model yet")
    three_nights(model)
    before = model.records
    forget(model).refused(2, "Say what to forget")
    forget(model, "--where", "customer=acne").refused(2, "No document matches customer=acne")
    forget(model, "--where", "custommer!=other").refused(2, "No document matches")
    forget(model, "--where", "customer").refused(2, "--where has")
    forget(model, "--where", "customer>3").refused(2, "--where has", "no number")
    forget(model, "--files", tmp_path / "data/a.jsonl", "--files", tmp_path / "data/z.jsonl").refused(2, "z.jsonl")
    assert model.records == before


@pytest.fixture
def real(micro, tmp_path, tokenizer_path):
    model = Model(tmp_path, tokenizer_path, micro)
    model.settings |= {"publish_to": tmp_path / "served", "promotion_tolerance": 0.05, "cache_dir": tmp_path / "cache"}
    return model


@pytest.mark.drill
def test_an_adapter_goes_back_to_the_clean_one_and_goes_with_its_base(real, tmp_path):
    base = real.night("a")
    real.settings["lora_rank"] = 4
    clean, tainted = (real.night(name) for name in "bc")
    done = forget(real, "--files", tmp_path / "data/c.jsonl").ok()
    assert (done["withdrawn"], done["published"]) == ([tainted["run_name"]], clean["published"])
    night = real.night("d")
    assert (night["outcome"], night["new_documents"]) == ("promoted", 20)
    assert night["stages"]["start"]["parent"].startswith(clean["run_dir"])
    done = forget(real, "--files", tmp_path / "data/a.jsonl").ok()
    assert done["withdrawn"] == [each["run_name"] for each in (base, clean, night)]
    assert not real.runs() and not os.listdir(tmp_path / "served")


@pytest.mark.drill
@pytest.mark.parametrize("kind", ["ids", "pairs"])
@pytest.mark.parametrize("flags", [("--where", "customer=acme"), ("--files", "data/acme.jsonl")])
def test_token_ids_and_pairs(real, tmp_path, monkeypatch, kind, flags):
    def records(name):
        for each in tickets(name, name):
            text = each["text"][:20] + each["text"][-10:]
            pair = {"prompt": text, "chosen": " the object", "rejected": " no way out"}
            yield ({"ids": [*text.encode()]} if kind == "ids" else pair) | {"customer": name}

    def night(name):
        deliver(real, f"{name}.jsonl", records(name))
        return real.night()

    own = {"train_data_columns": "ids", "tokenize_train_data": False}
    if kind == "pairs":
        start = real.command("train", "tiny", grain_train_files=real.write("start.jsonl", texts("start"))).ok()
        own = {"use_dpo": True, "load_parameters_path": start["run_dir"], "tokenizer_path": ""}
    real.settings |= own | {"grain_eval_files": chat.write_lines(tmp_path / "held.jsonl", records("gate"))}
    clean, *tainted = (night(name)["run_name"] for name in ("a", "acme", "c"))
    monkeypatch.chdir(tmp_path)
    done = forget(real, *flags).ok()
    assert (done["documents"], done["withdrawn"], done["champion"]) == (20, tainted, clean)
    after = real.night()
    assert (after["outcome"], after["new_documents"], after["stages"]["validate"]["forgotten"]) == ("promoted", 20, 20)
    assert not holders(tmp_path / "runs", tmp_path / "cache")


def test_what_is_served_goes_back_to_the_clean_model_or_to_none(real, tmp_path):
    first, second = (real.night(name) for name in "ab")
    done = forget(real, "--files", tmp_path / "data/b.jsonl").ok()
    assert done["published"] == first["published"] == str((tmp_path / "served/current").resolve())
    assert second["published"] in done["erased"] and not os.path.exists(second["published"])
    assert forget(real, "--files", tmp_path / "data/a.jsonl").ok()["published"] is None
    assert not os.listdir(tmp_path / "served")
