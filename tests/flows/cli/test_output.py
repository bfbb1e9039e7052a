"""What reaches the terminal, and what happens when a stream or a disk takes no more."""

import io
import json
import logging
import os
import resource
import subprocess
import sys

import pytest

from headrace import storage
from headrace.storage.appending import GrowingFile
from tasks.runners import progress
from tests.support import corpus
from tests.support.commands import BIN, headrace
from tests.support.in_process import headrace_in_process

CODES, SHOWN = "\x1b]0;title\x07\x9b2J\r", r"\x1b]0;title\x07\x9b2J\r"


def has_no_codes(text):
    return text.replace("\n", "").isprintable()


@pytest.fixture
def coded(tmp_path, cache_dir):
    """Settings for a shard with codes in its name and in its only key."""
    (shard := tmp_path / f"a{CODES}b.jsonl").write_text(json.dumps({f"key{CODES}": "words"}) + "\n")
    return {"grain_train_files": tmp_path / "*.jsonl", "cache_dir": cache_dir, "base_output_directory": shard.parent}


@pytest.mark.parametrize("command", ["discover", "validate", "train"])
def test_escape_codes_in_a_file_s_name_or_a_key_are_shown_as_text(coded, tmp_path, command):
    if command != "train":
        corpus.write_shard(tmp_path / f"a{CODES}b.jsonl", corpus.documents(5), "jsonl")
        with open(tmp_path / f"a{CODES}b.jsonl", "a") as shard:
            shard.write("damage\n")
    _, stdout, stderr = headrace_in_process(command, "tiny", as_json=False, **coded)
    assert SHOWN in (stdout if command == "discover" else stderr) and has_no_codes(stdout + stderr)


def test_so_they_are_in_warnings_and_tracebacks_and_json_keeps_them(monkeypatch):
    def fail(_):
        logging.getLogger("headrace.any").warning("%s", CODES)
        raise ValueError(CODES)

    monkeypatch.setattr("configs.loader.load_config", fail)
    result = headrace_in_process("config")
    assert result.stderr.count(SHOWN) == 3 and has_no_codes(result.stderr) and CODES in result.json["error"]


def test_so_they_are_in_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", shown := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_BAR", 0)
    with progress.terminal_progress("stage") as listener:
        listener(progress.Reached(CODES, 1, 2))
    assert SHOWN in shown.getvalue() and "\x1b]" not in shown.getvalue()


@pytest.mark.drill
def test_so_they_are_under_prefect_as_a_command_and_as_a_flow(server, coded):
    result = headrace("run", "tiny", as_json=False, env=server.environment, **coded)
    assert SHOWN in result.stderr and has_no_codes(result.stderr)
    # As in a process of `serve` or of a worker, where Prefect's own handler prints.
    script = """if True:
        import sys
        from configs.loader import load_config
        from flows.definitions import train
        train(config=load_config(sys.argv[1:]), return_state=True)
    """
    command = [sys.executable, "-c", script, "tiny", *(f"{key}={value}" for key, value in coded.items())]
    printed = subprocess.run(command, env=os.environ | server.environment, capture_output=True).stderr.decode()
    assert SHOWN in printed and has_no_codes(printed)


def into_a_closed_pipe(*arguments, with_errors=False):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [BIN / "headrace", *arguments], stdout=pipe, stderr=pipe if with_errors else -1, text=True
        )
    return done.returncode, done.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["--version"], ["config", "--json"]], ids=str)
def test_a_closed_pipe_is_quiet(arguments):
    assert into_a_closed_pipe(*arguments) == (0, "")


def test_a_closed_pipe_keeps_the_status_of_a_failure(tmp_path, cache_dir):
    (shard := tmp_path / "a.jsonl").write_text('{"text": "a"}\ndamage\n')
    assert (
        into_a_closed_pipe("validate", f"grain_train_files={shard}", f"cache_dir={cache_dir}", with_errors=True)[0] == 3
    )


def test_a_broken_pipe_inside_a_command_is_a_failure(monkeypatch):
    def fail(_):
        raise BrokenPipeError(32, "Broken pipe")

    monkeypatch.setattr("configs.loader.load_config", fail)
    headrace_in_process("config").refused(1, "Broken pipe")


def test_a_full_standard_output_is_named():
    with open("/dev/full", "w") as full:
        done = subprocess.run([BIN / "headrace", "config", "--json"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: No space left on device: standard output.\n")


@pytest.mark.parametrize(
    "write",
    [
        storage.write,
        storage.create,
        lambda path, content: storage.update(path, lambda _: content),
        lambda path, content: GrowingFile(path).append(content),
    ],
    ids=["write", "create", "update", "append"],
)
def test_a_write_that_finds_no_room_names_its_file(tmp_path, write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            write(str(tmp_path / "file"), bytes(9 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.filename == str(tmp_path / "file")
