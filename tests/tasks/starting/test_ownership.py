"""Two commands for one folder. Training is stood in for, or left out."""

import concurrent.futures
import os
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest

from configs.loader import load_config
from flows.run import Run
from headrace.errors import SettingsError
from tasks.runners.stage import StageRunner, named
from tasks.starting import ownership
from tests.support.commands import wait_for
from tpu_jobs.watching.attempts import Cancelled
from tpu_jobs.watching.watcher import INTERRUPTED, Interruption, Stop


class Command:
    """In a thread. Once it has the folder, it works until it is told how to end."""

    def __init__(self, pool, config):
        self.works, self.ending, self.interruption = threading.Event(), concurrent.futures.Future(), Interruption()
        self.ended = pool.submit(self._run, config)

    def _chain(self, config):
        named(config, "run")
        self.works.set()
        return self.ending.result(60)

    def _run(self, config):
        INTERRUPTED.set(self.interruption)
        return Run(StageRunner(config)).execute(self._chain)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(ownership.log, "info", lambda *_: waiting.set())
    waiting = threading.Event()

    def start(*settings, waits=False):
        waiting.clear()
        command = Command(pool, load_config([f"base_output_directory={tmp_path}", *settings]))
        wait_for(lambda: command.ended.done() or (waiting if waits else command.works).is_set(), 60)
        return command

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield start


def test_a_second_waits_leaves_no_trace_when_stopped_and_else_goes_on_after_the_first(start, tmp_path):
    first, second, third = start(), start(waits=True), start(waits=True)
    assert isinstance(start("steps=3").ended.exception(), SettingsError)
    second.interruption.cause = Stop("Cancel was pressed.")
    assert "already running goes on" in second.ended.exception(60).summary.error
    assert not (tmp_path / "run/summary.json").exists() and not third.works.is_set()
    for command in (first, third):
        command.ending.set_result({})
        assert command.ended.result(60).status == "completed"


def test_whoever_waits_does_not_undo_the_first_one_s_cancellation(start):
    first, second = start(), start(waits=True)
    first.ending.set_exception(Cancelled())
    assert isinstance(second.ended.exception(60), Cancelled) and not second.works.is_set()


def test_an_owner_counts_only_while_it_lives(tmp_path):
    with ownership.owning(str(tmp_path)):
        owner = ownership.owner_of(str(tmp_path))
    (dead := subprocess.Popen([sys.executable, "-S", "-c", ""])).wait()
    assert owner.replace(process=os.getppid()).is_alive and owner.replace(machine="other").is_alive
    assert not owner.is_alive and not owner.replace(process=dead.pid).is_alive
    assert not owner.replace(machine="other", renewed_at=time.time() - 60).is_alive


def test_an_owner_that_is_interrupted_as_it_leaves_holds_nothing(tmp_path):
    interrupted = mock.patch.object(ownership.storage, "remove", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt), ownership.owning(str(tmp_path)):
        assert ownership.owner_of(str(tmp_path))
    assert ownership.owner_of(str(tmp_path)) is None
