import contextlib
import json
import os
import pty
import random
import subprocess

import pytest

import headrace as library
from tests.support import corpus, pages
from tests.support.commands import BIN, Started, headrace, metrics
from tests.support.in_process import headrace_in_process

GOOD = [pages.prose(seed, 8) for seed in range(40)]
JUNK = "<script>alert(1)</script> **Error** 404: 页面 not found"
RECIPE = {"quality_filters": "gopher_repetition,gopher_quality,c4,fineweb", "deduplicate": "near"}


@pytest.fixture
def data(tmp_path):
    corpus.write_shard(tmp_path / "data/a.jsonl", [*GOOD, *[JUNK] * 100], "jsonl")
    corpus.write_shard(tmp_path / "data/b.jsonl", [GOOD[3], f"Reposted: {GOOD[4]}"], "jsonl")
    return {"dataset_path": tmp_path / "data", "base_output_directory": tmp_path}


def test_the_command_accounts_for_every_document_and_writes_what_is_kept(data, tmp_path):
    flags = ("--to", tmp_path / "out", "--name", "clean", "--removed", tmp_path / "removed.jsonl")
    result = headrace_in_process("curate", *flags, **data, **RECIPE).ok()
    lines = [json.loads(line) for line in (tmp_path / "removed.jsonl").read_text().splitlines()]
    assert result["documents_in"] - result["documents_out"] == sum(result["removed"].values()) == len(lines)
    original = {"file": str(tmp_path / "data/a.jsonl"), "record": 4}
    assert lines[-1] == {
        "file": str(tmp_path / "data/b.jsonl"),
        "record": 1,
        "reason": "near_duplicate",
        "duplicate_of": original,
    }
    written = library.discover(library.DataOptions(dataset_path=tmp_path / "out"))
    assert len(corpus.texts_of(written.train, None)) == result["documents_out"] > 35
    headrace_in_process("curate", *flags, **data).refused(2, "already holds a dataset")
    headrace_in_process("curate", *flags[:2], **data).refused(2, "--name")
    headrace_in_process("curate", "--removed", tmp_path / "data/a.jsonl", **data).refused(2, "read as data")
    again = headrace_in_process("curate", **data, **RECIPE, as_json=False)
    assert "kept, but only in the cache (cached)" in again.stderr and "near_duplicate" in again.stdout
    assert "Nothing is removed" in headrace_in_process("curate", **data).stderr


def test_refused_data_is_still_listed_but_neither_written_nor_trained_on(data, train, tmp_path):
    settings = data | {"deduplicate": "exact", "max_removed_fraction": 0.5}
    flags = ("--to", tmp_path / "out", "--name", "clean", "--removed", tmp_path / "removed.jsonl")
    result = headrace_in_process("curate", *flags, **settings).refused(3, "exact_duplicate: 100")
    assert result["removed"] == {"exact_duplicate": 100} and not (tmp_path / "out").exists()
    assert len((tmp_path / "removed.jsonl").read_text().splitlines()) == 100
    assert [*train(**settings).refused(3, "max_removed_fraction=0.5")["stages"]] == ["discover", "validate", "curate"]


@pytest.mark.parametrize("more", [{}, {"pretokenize": True, "validation": "quick"}, {"dataset_type": "tfds"}])
def test_a_run_trains_on_what_is_kept_and_reports_the_rest(data, train, tmp_path, more):
    settings = data | RECIPE | more | {"steps": -1, "global_batch_size": 32, "cache_dir": tmp_path / "cache"}
    settings["report_text"] = True
    stages = train(**settings).ok()["stages"]
    assert stages["train"]["documents"] == stages["curate"]["documents_out"] < 41
    (rule,) = (name for name, count in stages["curate"]["removed"].items() if count >= 100)
    assert stages["curate"]["removed_bytes"][rule] >= 100 * len(JUNK) and JUNK in str(
        stages["curate"]["examples"][rule]
    )
    page = (tmp_path / "run/report.html").read_text()
    assert rule in page and "&lt;script&gt;alert" in page and "<script>alert" not in page
    if not more:
        assert train("batches", **settings).ok()["batch_digests"] == metrics(tmp_path / "run", "batch_digest")
        library.storage.remove(str(tmp_path / "cache"))
        assert train(**settings).ok()["stages"]["train"]["cached"]
        train(**settings | {"deduplicate": "exact"}).refused(3, "deduplicate was near")


def test_the_tokenizer_is_trained_on_what_is_kept(data):
    def ids_of_junk(**settings):
        return len(
            library.load_tokenizer(
                headrace_in_process("tokenizer", **data, vocab_size=500, **settings).ok()["path"]
            ).encode("页面")
        )

    assert ids_of_junk() < 4 and ids_of_junk(quality_filters="gopher_quality") >= 6


@pytest.mark.drill
def test_retraining_skips_a_delivery_of_copies_and_keeps_the_gate_out_even_when_it_is_edited(data, train, tmp_path):
    held_out = [f"Home\n{pages.prose(f'eval {at}', 8)}" for at in range(5)]
    corpus.write_shard(tmp_path / "data/validation.jsonl", held_out, "jsonl")
    corpus.write_shard(tmp_path / "data/c.jsonl", held_out[:2], "jsonl")
    settings = data | {"quality_filters": "c4", "deduplicate": "near", "eval_split": "auto", "run_name": ""}
    settings |= {"steps": -1, "global_batch_size": 32}
    assert train("retrain", **settings).ok()["stages"]["train"]["withheld_documents"] == 2
    corpus.write_shard(tmp_path / "data/d.jsonl", [JUNK, *GOOD], "jsonl")
    night = train("retrain", **settings).ok()
    assert night["status"] == "skipped" and night["stages"]["curate"]["shards_read"] == 1
    corpus.write_shard(tmp_path / "data/validation.jsonl", [pages.prose("other")], "jsonl")
    night = train("retrain", **settings, decontaminate=True).ok()
    assert night["stages"]["curate"]["removed"]["contaminated:gate"] == 2
    replayed = headrace_in_process("batches", f"{night['run_dir']}/settings.yaml").ok()
    assert replayed["batch_digests"] == metrics(tmp_path / night["run_name"], "batch_digest")


def test_a_terminal_shows_a_bar(data):
    ours, theirs = pty.openpty()
    at_once = "import tasks.runners.progress as t, flows.cli; t._SECONDS_BEFORE_A_BAR = 0; flows.cli.main()"
    command = [BIN / "python", "-c", at_once, "curate", "deduplicate=exact"]
    command += [f"{key}={value}" for key, value in data.items()]
    shown, environment = b"", os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.DEVNULL, env=environment) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how a terminal says that the other side has closed
            while content := os.read(ours, 1 << 16):
                shown += content
    os.close(ours)
    assert process.returncode == 0 and b"curate: duplicates" in shown and "━".encode() in shown


@pytest.mark.drill
def test_a_killed_run_goes_on_where_it_was(tmp_path):
    rng, lines = random.Random(0), pages.prose(0, 20_000).splitlines()
    for shard in range(12):
        texts = ["\n".join(rng.sample(lines, 10)) for _ in range(4000)]
        corpus.write_shard(
            tmp_path / f"data/{shard:02d}.jsonl", [*texts, *GOOD, *(f"Again {text}" for text in texts[:800])], "jsonl"
        )
    (scratch := tmp_path / "tmp").mkdir()
    settings = RECIPE | {"dataset_path": tmp_path / "data", "env": {"TMPDIR": str(scratch)}, "validation_workers": 1}

    def done(step):
        return len([*tmp_path.glob(f"cache/curation/{step}/*/result.json")])

    for step in ("filtered", "duplicates"):
        with Started("curate", **settings, cache_dir=tmp_path / "cache") as command:
            command.wait_for(lambda step=step: done(step) >= 3)
        assert done(step) < 12
    assert any(scratch.iterdir())
    resumed = headrace("curate", "--removed", tmp_path / "resumed", **settings, cache_dir=tmp_path / "cache").ok()
    headrace(
        "curate", "--removed", tmp_path / "whole", **settings | {"validation_workers": 2}, cache_dir=tmp_path / "other"
    ).ok()
    assert not resumed["shards_read"] and not any(scratch.iterdir()) and resumed["removed"]["near_duplicate"] > 9000
    assert (tmp_path / "resumed").read_text() == (tmp_path / "whole").read_text()
