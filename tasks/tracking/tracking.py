"""Passes on what a job writes into its run's folder. Nothing here can hold a run up for long, or fail it."""

import contextvars
import logging
import os
import re
import threading
import time
from typing import Any

from configs.run_config import RunConfig
from headrace import storage
from headrace.datasets.manifest import EVAL
from headrace.run_folder import LineTail, RunFolder
from tasks.reports.summary import RunSummary
from tasks.tracking.services import SERVICES, Point, TrackedRun

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SENDS, _SECONDS_BEFORE_LAST_TRIES = 5, (0, 1, 3)
_SECONDS_TO_FINISH, _SECONDS_WHEN_CANCELLED = 60, 5  # Prefect kills a cancelled flow soon


def _id_of(folder: RunFolder) -> str:
    """It lasts over resumes, and goes when the run starts anew."""
    path = f"{folder.tracking}/id"
    storage.create(path, os.urandom(12).hex().encode())
    return storage.read(path).decode()


def _point(section: str, line: dict[str, Any]) -> Point:
    numbers = {key: value for key, value in line.items() if isinstance(value, int | float)}
    values = {f"{section}/{key}": value for key, value in numbers.items() if key not in ("step", "time")}
    return Point(section, line["step"], line["time"], values)


def _how_the_rest_arrives(summary: RunSummary) -> str:
    if summary.status != "completed":
        return "It gets the rest if the run is resumed."
    if summary.promotion:
        return f"All of it is in {summary.run_dir}"
    return f"`headrace train {summary.run_dir}/settings.yaml` sends the rest, and trains nothing."


class _Sender:
    def __init__(self, service: str, config: RunConfig) -> None:
        self.service, self._config = service, config
        self._run: TrackedRun | None = None
        self._tails: dict[str, LineTail] = {}
        self._summary: RunSummary | None = None
        self._is_down = False
        self._ending = threading.Event()
        self.is_whole = False
        self.thread = threading.Thread(target=contextvars.copy_context().run, args=(self._keep_sending,), daemon=True)
        self.thread.start()

    def _send_what_is_new(self) -> TrackedRun:
        folder = self._config.run_folder
        self._run = self._run or SERVICES[self.service](self._config, _id_of(folder))
        self._tails = self._tails or {"train": LineTail(folder.metrics), EVAL: LineTail(folder.evaluations)}
        for section, tail in self._tails.items():
            while lines := tail.read():
                self._run.send([_point(line.get("set", section), line) for line in lines])
        return self._run

    def _try_to_send(self, summary: RunSummary | None) -> bool:
        try:
            run = self._send_what_is_new()
            if summary:
                run.finish(summary)
        except Exception as error:
            if not self._is_down:
                cause = re.sub(r"//[^/\s]*@", "//", str(error))[:300]  # an address may hold a password
                log.warning("%s", f"{self.service} takes no metrics, and training goes on: {cause}")
            self._run = None if self._run and self._run.is_opened_again else self._run
            self._tails = {}
            self._is_down = True
        else:
            self._is_down = False
        return not self._is_down

    def _keep_sending(self) -> None:
        while not self._summary:
            self._try_to_send(None)
            self._ending.wait(_SECONDS_BETWEEN_SENDS)
        for pause in _SECONDS_BEFORE_LAST_TRIES:
            time.sleep(pause)
            if self._try_to_send(self._summary):
                self.is_whole = True
                return

    def end_with(self, summary: RunSummary) -> None:
        self._summary = summary
        self._ending.set()


class Tracking:
    def __init__(self) -> None:
        self._senders: list[_Sender] = []

    def start(self, config: RunConfig) -> None:
        """Once the folder is this run's. Later calls do nothing."""
        self._senders = self._senders or [_Sender(service, config) for service in dict.fromkeys(config.output.trackers)]

    def finish(self, summary: RunSummary) -> None:
        deadline = time.monotonic() + (_SECONDS_WHEN_CANCELLED if summary.status == "cancelled" else _SECONDS_TO_FINISH)
        for sender in self._senders:
            sender.end_with(summary)
        for sender in self._senders:
            sender.thread.join(max(deadline - time.monotonic(), 0))
            if not sender.is_whole:
                log.warning("%s", f"{sender.service} does not have all of this run. {_how_the_rest_arrives(summary)}")
