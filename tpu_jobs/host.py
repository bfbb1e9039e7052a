"""Supervises one host's trainer: keeps its log, heartbeat and exit record in the job's folder.

It is a process of its own, so that it can still report when the trainer is killed, crashes or hangs.
"""

import argparse
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

from headrace.errors import HeadraceError, TransientError
from tpu_jobs.records.clock import ChangeTimer

_BEAT_SECONDS = 1.0
_BUCKET_BEAT_SECONDS = 3.0
_SECONDS_TO_SAVE = 120


def _start_trainer() -> tuple["subprocess.Popen[bytes]", int]:
    status, trainer_end = os.pipe()
    command = [sys.executable, "-P", "-u", "-m", "tpu_jobs.trainer", *sys.argv[1:], f"--status={trainer_end}"]
    # Orbax's path library would import TensorFlow to reach a bucket.
    environment = {"TF_CPP_MIN_LOG_LEVEL": "2"} | os.environ | {"EPATH_USE_TF": "false"}
    streams: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    trainer = subprocess.Popen(command, pass_fds=[trainer_end], env=environment, **streams)
    os.close(trainer_end)
    return trainer, status


class Supervisor:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._asked_at: float | None = None
        self._trainer, self._status = _start_trainer()
        signal.signal(signal.SIGTERM, lambda *_: self._ask_to_stop())
        # Imported only now, so that the trainer's much longer start runs meanwhile.
        from tpu_jobs.records.reporter import Reporter

        self._reporter = Reporter(arguments.job, arguments.host, arguments.lease_seconds)
        self._beat_seconds = _BUCKET_BEAT_SECONDS if arguments.job.startswith("gs://") else _BEAT_SECONDS
        self._messages: dict[str, Any] = {"steps_done": 0, "steps_planned": 0}
        self._progress = ChangeTimer()

    def _ask_to_stop(self) -> None:
        self._asked_at = self._asked_at or time.monotonic()
        self._trainer.terminate()

    def _beat(self) -> None:
        if self._reporter.beat(self._progress.seconds, self._messages["steps_done"], self._messages["steps_planned"]):
            self._ask_to_stop()
        if self._asked_at and time.monotonic() - self._asked_at > _SECONDS_TO_SAVE:
            self._trainer.kill()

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
                        self._messages |= json.loads(line)
                    self._progress.observe(time.monotonic())  # any message is progress
                else:
                    self._reporter.log(content)
            if time.monotonic() - beat_at > self._beat_seconds:
                self._beat()
                beat_at = time.monotonic()

    def run(self) -> None:
        try:
            self._relay()
            self._reporter.finish(self._messages.get("exit"), self._trainer.wait())
        finally:
            self._trainer.kill()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("job")
    parser.add_argument("--host", type=int, required=True)
    parser.add_argument("--hosts", type=int, required=True)
    parser.add_argument("--coordinator")
    parser.add_argument("--lease-seconds", type=float, required=True)
    parser.add_argument("--status", type=int, help="For the trainer: the pipe to its supervisor.")
    return parser.parse_args()


def main() -> None:
    # Ctrl-C reaches the whole process group; the watcher turns it into an orderly stop. The trainer inherits this.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    arguments = parse_arguments()
    try:
        Supervisor(arguments).run()
    except (OSError, HeadraceError) as error:
        # When the job's folder cannot be written, standard error is the only way left to name the cause.
        with contextlib.suppress(OSError):
            cause = getattr(error, "strerror", None) or error
            print(f"Cannot write to {arguments.job}: {cause}", file=sys.stderr, flush=True)
        os._exit(os.EX_TEMPFAIL if isinstance(error, TransientError) else os.EX_IOERR)


if __name__ == "__main__":
    main()
