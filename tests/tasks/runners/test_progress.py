import itertools
import os
import pty
import re
import subprocess
import time
import types

import pytest

from headrace.meter import Meter, Reached
from tasks.runners import progress
from tests.support import corpus
from tests.support.commands import BIN, wait_for
from tests.support.compiler import compiler_stood_in
from tests.support.in_process import headrace_in_process
from tpu_jobs.huggingface.weight_loading import load_predictor
from tpu_jobs.model.predictor import Sampling


def test_the_rate_is_the_recent_one_and_leaves_out_the_compiling(monkeypatch):
    pace = progress.RateEstimator()

    def at(seconds, done):
        monkeypatch.setattr(time, "monotonic", lambda: seconds)
        return pace.of(Reached("", done, 1500, "steps"))

    assert [str(at(*each)) for each in ((0, 0), (300, 1))] == ["0 of 1,500 steps", "1 of 1,500 steps"]
    assert str(at(310, 21)) == "21 of 1,500 steps, 2 a second, 12 min left"
    at(1000, 300)
    assert (str(slower := at(1400, 400)), slower.percent) == ("400 of 1,500 steps, 0.25 a second, 1 h 13 min left", 26)
    assert at(1500, 350).rate is None  # resumed from a checkpoint


def test_silent_work_counts_down_from_its_estimate_and_says_when_it_is_over_it(monkeypatch):
    pace, now = progress.RateEstimator(), [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def text_at(seconds, shown):
        now[0] = seconds
        return str(shown)

    first = pace.of(Reached("", 0, 2, "plans", 1 / 20))
    assert text_at(15, first) == "0 of 2 plans, expecting 20 s each, about 25 s left"
    assert text_at(50, first) == "0 of 2 plans, expecting 20 s each, 10 s over the estimate"
    assert text_at(60, pace.of(Reached("", 1, 2, "plans", 1 / 20))) == "1 of 2 plans, 50 s each, about 40 s left"


def test_without_a_terminal_there_are_plain_lines_and_a_finished_step_gives_way(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=itertools.count(0, 2).__next__))
    with caplog.at_level("INFO", progress.log.name), progress.terminal_progress("curate"):
        meter = Meter("filters", 12_000_000)
        meter.add(3_000_000)
        wait_for(lambda: "curate: filters: 3.0 of 12.0 MB, 1.5 a second, 6 s left" in caplog.messages, 30)
        meter.finish()
        assert wait_for(lambda: re.fullmatch(r"curate: \d+ s so far", caplog.messages[-1]), 30)


@pytest.mark.drill
def test_a_terminal_gets_a_bar_few_step_lines_and_no_library_s_noise(micro, tmp_path):
    settings = micro | {"base_output_directory": tmp_path, "run_name": "run", "steps": 10**6}
    ours, theirs = pty.openpty()
    command = [BIN / "headrace", "train", "tiny", *(f"{key}={value}" for key, value in settings.items())]
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "120"}, b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        try:
            while not re.search(rb"of 1,000,000 steps, [\d.,]+ a second, .* left", shown):
                shown += os.read(ours, 1 << 16)
        finally:
            process.terminate()
        while b"cancelled" not in shown:
            shown += os.read(ours, 1 << 16)
    lines = re.split(r"[\r\n]+", re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode()).strip())
    known = (
        "discover",
        "validate",
        "tokenizer",
        "train",
        "By the recipe",
        "Training",
        "completed step",
        "Sav",
        "Stop",
        "warning",
        "error",
    )
    assert [line for line in lines if line and not line.startswith(known)] == []
    logged = (tmp_path / "run/jobs/0001/host-0.log").read_text().count("completed step")
    assert shown.count(b"completed step") < logged == len((tmp_path / "run/metrics.jsonl").read_text().splitlines())


@pytest.fixture
def with_time_left(monkeypatch):
    """Runs a command, and gives the labels of its bars that had a rate and the time left."""
    labels, note = set(), progress._Reporter.note

    def note_and_look(reporter, reached):
        note(reporter, reached)
        label, text, _ = reporter._status()
        if re.search(r"(a second|each), .* left", text):
            labels.add(label)

    def run(*command, **settings):
        labels.clear()
        return headrace_in_process(*command, **settings).ok(), labels

    monkeypatch.setattr(progress._Reporter, "note", note_and_look)
    return run


def test_convert_and_the_tokenizer_show_a_rate_and_the_time_left(with_time_left, tmp_path, cache_dir):
    for seed in range(2):
        (tmp_path / f"{seed}.txt").write_text("\n".join(corpus.documents(200, seed)))
    files = (tmp_path / "0.txt", "--validation", tmp_path / "1.txt")
    assert "convert: storing shards" in with_time_left("convert", *files, "--to", tmp_path / "data", "--name", "x")[1]
    data = {"dataset_path": tmp_path / "data", "dataset_name": "x", "cache_dir": cache_dir}
    _, labels = with_time_left("tokenizer", "tiny", **data, vocab_size=500)
    assert labels >= {"tokenizer: sampling", "tokenizer: finding pieces", "tokenizer: pruning pieces"}


def test_export_and_generate_show_a_rate_and_the_time_left_and_give_the_same_as_without(
    with_time_left, micro, tmp_path
):
    run_dir = headrace_in_process("train", "tiny", **micro, steps=1).ok()["run_dir"]
    exported, labels = with_time_left("export", run_dir, "--to", tmp_path / "out")
    steps = "checking the checkpoint", "writing", "scoring the run", "checking the export", "publishing"
    assert labels == {f"export: {step}" for step in steps}
    assert "model.safetensors" in exported["files"]
    predictor, add_bos = load_predictor(run_dir)
    unheard = predictor.continue_text("The", Sampling(8), add_bos).new_ids
    for model in (run_dir, tmp_path / "out"):
        sample, labels = with_time_left("generate", model, "--prompt", "The", "--max-tokens", 8, "--temperature", 0)
        assert labels >= {"generate: loading the weights", "generate: sampling"} and sample["new_ids"] == unheard


def test_compile_and_batches_show_the_time_left(with_time_left, micro, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with compiler_stood_in():
        assert with_time_left("compile", "1b-v5p-8", remat_policy="full")[1] == {"compile"}
    monkeypatch.setattr("headrace.meter._SECONDS_BETWEEN_COUNTS", 0)
    assert "batches" in with_time_left("batches", "tiny", "--start", 9, **micro | {"steps": 10})[1]
