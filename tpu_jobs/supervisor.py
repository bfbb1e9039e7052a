"""Supervises one host's trainer: keeps its log, heartbeat and exit record in the job's folder."""

import argparse
import contextlib
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from tpu_jobs.records.clock import ChangeTimer
from tpu_jobs.records.outages import JOB_PATIENCE_SECONDS, SECONDS_OF_AN_OUTAGE, make_host_patient
from tpu_jobs.records.reporter import Reporter
from tpu_jobs.records.spec import Heartbeat
from tpu_jobs.records.time_sheet import TimeSheet

_BEAT_SECONDS = 1.0
_BUCKET_BEAT_SECONDS = 3.0
_SECONDS_TO_SAVE = 120


class Supervisor:
    def __init__(self, arguments: argparse.Namespace, trainer: "subprocess.Popen[bytes]", status: int) -> None:
        self._asked_at: float | None = None
        self._trainer, self._status = trainer, status
        self._started_at, self._started_by_wall_clock = time.monotonic(), time.time()
        signal.signal(signal.SIGTERM, lambda *_: self._ask_to_stop())
        make_host_patient(arguments.job)
        self._reporter = Reporter(arguments.job, arguments.host, arguments.lease_seconds, bool(arguments.address))
        self._beat_seconds = _BUCKET_BEAT_SECONDS if arguments.job.startswith("gs://") else _BEAT_SECONDS
        self._messages: dict[str, Any] = {"steps_done": 0, "steps_planned": 0}
        self._progress, self._sheet = ChangeTimer(), TimeSheet(self._started_at)

    def _ask_to_stop(self) -> None:
        self._asked_at = self._asked_at or time.monotonic()
        self._trainer.terminate()

    def _report(self) -> bool:
        heartbeat = Heartbeat(
            seconds=time.monotonic() - self._started_at,
            quiet_seconds=self._progress.seconds,
            steps_done=self._messages["steps_done"],
            steps_planned=self._messages["steps_planned"],
            started_at=self._started_by_wall_clock,
            spent=self._sheet.totals(time.monotonic()),
        )
        return self._reporter.beat(heartbeat)

    @contextlib.contextmanager
    def _excusing_an_outage(self) -> Iterator[None]:
        """While storage held this process up, it held up the trainer and the watcher too."""
        started = time.monotonic()
        yield
        if SECONDS_OF_AN_OUTAGE < time.monotonic() - started < JOB_PATIENCE_SECONDS:
            self._progress.restart()
            self._reporter.excuse_the_watcher()
            self._asked_at = self._asked_at and time.monotonic()

    def _beat(self) -> None:
        with self._excusing_an_outage():
            is_stopped = self._report()
        if is_stopped or self._reporter.is_abandoned():
            self._ask_to_stop()
        if self._asked_at and time.monotonic() - self._asked_at > _SECONDS_TO_SAVE:
            self._trainer.kill()

    def _hear(self, message: dict[str, Any]) -> None:
        self._messages |= message
        self._progress.restart()  # any message is progress
        if "activity" in message:
            self._sheet.switch(message["activity"], message["since"])

    def _relay(self) -> None:
        assert self._trainer.stdout is not None
        pipes, unfinished, beat_at = [self._trainer.stdout.fileno(), self._status], b"", 0.0
        while pipes:
            for pipe in select.select(pipes, [], [], self._beat_seconds / 2)[0]:
                if not (content := os.read(pipe, 1 << 16)):
                    pipes.remove(pipe)
                elif pipe == self._status:
                    *lines, unfinished = (unfinished + content).split(b"\n")
                    for line in lines:
                        self._hear(json.loads(line))
                else:
                    with self._excusing_an_outage():
                        self._reporter.log(content)
            if time.monotonic() - beat_at > self._beat_seconds:
                self._beat()
                beat_at = time.monotonic()

    def run(self) -> None:
        try:
            self._relay()
            with contextlib.suppress(OSError):  # on a full disk, the exit record matters more
                self._report()
            self._reporter.finish(self._messages.get("exit"), self._trainer.wait())
        finally:
            self._trainer.kill()
