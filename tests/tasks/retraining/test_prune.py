import contextlib
import os
import pathlib
import random
import threading
from unittest import mock

import pytest

from headrace import storage
from headrace.cache import entries_named_in
from headrace.errors import SettingsError
from headrace.storage.s3 import S3Storage
from tasks.runners import cache_use
from tasks.runners.stage import StageRunner
from tests.support import corpus, stand_in
from tests.support.commands import contents, wait_for
from tests.support.nights import error_pages, feeds_of, harmful, texts


def names(*nights):
    return {each["run_name"] for each in nights}


def test_nothing_goes_unless_asked_and_a_dry_run_says_what_would(model):
    nights = [model.night(name) for name in "abcde"]
    before = contents(model.root)
    planned = model.command("prune", "--dry-run", keep_runs=3).ok()
    assert contents(model.root) == before and model.runs() == names(*nights)
    assert not {each["run_dir"] for each in nights} & {*model.command("prune", "--dry-run").ok()["removed"]}
    assert model.command("prune", keep_runs=3).ok() == planned | {"dry_run": False}
    assert model.runs() == names(*nights[2:])
    gone = before.keys() - contents(model.root).keys()
    assert planned["bytes"] == sum(len(before[path]) for path in gone)
    assert model.command("prune", keep_runs=3).ok()["removed"] == []


def test_the_champion_a_rollback_and_the_lineage_outlast_any_number_of_other_nights(model):
    model.settings["keep_runs"] = 1
    nights = [model.night(name) for name in "abcd"]
    junk = model.deliver("junk", error_pages())
    skipped = [model.night() for _ in range(3)]
    assert model.runs() == names(*nights[-2:], skipped[-1])
    assert [each.run_name for each in model.records.line_of(model.records.champion)] == [
        each["run_name"] for each in nights[::-1]
    ]
    assert model.command("promote", "--rollback").ok()["champion"] == nights[-2]["run_name"]
    model.command("promote", "--rollback").refused(2, "is gone")
    model.deliver("mixed", [*texts("a"), *error_pages(), *texts("e")])
    night = model.night()
    assert (night["outcome"], night["new_documents"], night["quarantined"]) == ("promoted", 40, [junk])


@pytest.mark.parametrize("settings", [{}, {"deduplicate": "near", "decontaminate": True}, {"retrain_on": "all"}])
def test_what_the_next_night_needs_stays_in_the_cache(model, settings):
    model.settings |= settings | {"keep_runs": 1}
    for name in "abc":
        corpus.write_shard(f"{model.root}/data/{name}.jsonl.gz", texts(name), "jsonl")
        model.command("validate").ok()  # so that the night finds the whole validation cached
        model.night()
    model.night(), model.night()
    stages = model.night("d")["stages"]
    assert {stages[name]["shards_read"] for name in ("validate", "curate", "select") if name in stages} == {1}


def test_what_only_removed_data_needed_goes_and_strangers_stay(model):
    copy = corpus.write_shard(f"{model.root}/data/a.jsonl.gz", texts("a"), "jsonl")
    model.night()
    cache = pathlib.Path(model.config.cache_dir)
    strangers = [
        cache / "pip" / ("0" * 32) / "file",
        cache / "tokens/notes.txt",
        cache.parent / "default-202612270300/notes",
    ]
    for path in strangers:
        storage.write(str(path), b"")
    named = model.command(
        "train", "tiny", run_name="mine", grain_train_files=model.write("mine.jsonl", texts("mine"))
    ).ok()
    other = model.night(model_name="other", grain_train_files=model.write("other.jsonl", texts("other")))
    assert [*cache.glob("copies/*")]
    storage.remove(copy)
    for name in "bcd":
        model.night(name, keep_runs=1)
    assert (
        not [*cache.glob("copies/*")]
        and all(path.exists() for path in strangers)
        and names(named, other) < model.runs()
    )


def test_a_live_run_keeps_the_model_and_the_cache_that_it_reads(model):
    old = model.night("a")
    for name in "bcd":
        model.night(name)
    submit, submitted, may_end = stand_in._StandIn.submit, threading.Event(), threading.Event()

    def slowly(self, job):
        submitted.set()
        may_end.wait()
        submit(self, job)

    from flows import chain
    from flows.run import Run

    data = corpus.write_shard(f"{model.root}/own.jsonl.gz", texts("own"), "jsonl")
    config = model.config.replace(
        run_name="live", load_parameters_path=f"{old['run_dir']}/checkpoints/10", grain_train_files=data
    )
    ended = []
    with stand_in.training_stood_in(), mock.patch.object(stand_in._StandIn, "submit", slowly):
        (live := threading.Thread(target=lambda: ended.append(Run(StageRunner(config)).execute(chain.train)))).start()
        submitted.wait(60)
        removed = model.command("prune", keep_runs=1).ok()["removed"]
        may_end.set()
        live.join()
    assert len(model.runs()) == 4 and old["run_dir"] not in removed and ended[0].status == "completed"
    assert old["run_dir"] in model.command("prune", keep_runs=1).ok()["removed"]


def test_the_cache_is_left_alone_while_another_command_prepares_data(model):
    model.night("a")
    model.command("validate", grain_train_files=model.write("other.jsonl", texts("other"))).ok()
    with cache_use.noted(StageRunner(model.config)):
        wait_for(lambda: any(use.is_live for use in cache_use.uses_of(model.config.cache_dir).values()))
        assert model.command("prune").ok()["removed"] == []
    assert model.command("prune").ok()["removed"]


@pytest.mark.parametrize("live_until", [0, 1e12])
def test_a_run_in_a_bucket_that_cannot_be_read_keeps_its_entries_and_stops_no_pruning(model, live_until, monkeypatch):
    old, *_ = (model.night(name) for name in "abc")
    model.command("validate", grain_train_files=model.write("other.jsonl", texts("other"))).ok()
    unused = [path for path in model.command("prune", "--dry-run").ok()["removed"] if entries_named_in(path)]
    theirs = tuple(name for path in unused for name in entries_named_in(path))
    use = cache_use.CacheUse(run_dir="s3://theirs/run", starting_model="", entries=theirs, live_until=live_until)
    use.save(f"{model.config.cache_dir}/.users/theirs.json")
    monkeypatch.setattr(S3Storage, "list_folder", mock.Mock(side_effect=SettingsError("Access is denied.")))
    removed = model.command("prune", keep_runs=1).ok()["removed"]
    assert old["run_dir"] in removed and unused and all(map(os.path.exists, unused))


def test_a_run_that_starts_while_pruning_looks_around_keeps_the_cache_too(model):
    model.night("a")
    model.command("validate", grain_train_files=model.write("other.jsonl", texts("other"))).ok()
    with contextlib.ExitStack() as stack:

        def starting(*_):
            stack.enter_context(cache_use.noted(StageRunner(model.config)))
            return []

        with mock.patch("tasks.retraining.prune.old_runs", starting):
            assert model.command("prune").ok()["removed"] == []


def test_silent_nights_push_out_no_model_and_an_archived_run_or_one_to_start_from_stays(model, tmp_path):
    archived, start, *_ = (model.night(name) for name in "abcd")
    os.rename(archived["run_dir"], tmp_path / "archive")
    os.symlink(tmp_path / "archive", archived["run_dir"])
    with mock.patch.object(stand_in, "_train", side_effect=KeyboardInterrupt):
        model.command("train", "tiny", run_name="mine", load_parameters_path=f"{start['run_dir']}/checkpoints/10")
    model.deliver("bad", harmful("bad"))
    rejected, *_ = (model.night(keep_runs=1) for _ in range(4))
    assert names(archived, start, rejected) < model.runs() and (tmp_path / "archive/checkpoints/10").exists()
    assert model.command("promote", rejected["run_dir"]).ok()["champion"] == rejected["run_name"]


def test_an_interrupted_night_is_kept_to_be_resumed(model):
    model.settings["keep_runs"] = 1
    model.night("a")
    with mock.patch("flows.retraining.submit_candidate", side_effect=KeyboardInterrupt):
        model.deliver("b")
        cut_off = model.command("retrain", "tiny").json
    model.command("retrain", "tiny", grain_train_files="nowhere").refused(2)
    night = model.night()
    assert night["run_name"] == cut_off["run_name"] and night["stages"]["train"]["cached"]


def test_a_fault_at_any_point_of_pruning_fails_no_night_and_the_next_one_finishes_it(model):
    rng, remove = random.Random(0), storage.remove

    def failing(path):
        if path.rpartition("/")[2] in ("run.json", "checkpoints", "jobs", "tokenizer") and rng.random() < 0.4:
            raise OSError("the disk is busy")
        remove(path)

    with mock.patch.object(storage, "remove", failing):
        assert {model.night(name, keep_runs=1)["outcome"] for name in "abcdef"} == {"promoted"}
    assert len(model.runs()) > 2 and "g" in feeds_of(model.night("g", keep_runs=1)) and len(model.runs()) == 2


def test_runs_that_were_moved_without_their_registry_are_refused_and_never_pruned(model, tmp_path):
    champion = [model.night(name) for name in "ab"][-1]
    (new := tmp_path / "new").mkdir()
    for name in model.runs():
        os.rename(tmp_path / "runs" / name, new / name)
    model.settings |= {"base_output_directory": new, "keep_runs": 1}
    model.deliver("c")
    model.command("retrain", "tiny").refused(2, "was promoted", ".registry")
    assert model.command("prune").ok() and len([*new.glob("*/checkpoints/10")]) == 2
    assert model.night(model_name="other")["outcome"] == "promoted"
    os.rename(tmp_path / "runs/.registry/default", new / ".registry/default")
    night = model.night()
    assert night["new_documents"] == 20 and champion["run_name"] in night["stages"]["start"]["parent"]
