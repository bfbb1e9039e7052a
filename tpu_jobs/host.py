"""The process that a launcher starts on each host. It starts the trainer and supervises it.

It is a process of its own, so that it can still report when the trainer is killed, crashes or hangs.
"""

import argparse
import contextlib
import math
import os
import signal
import subprocess
import sys
from typing import Any

from headrace.errors import HeadraceError, TransientError


def _start_trainer() -> tuple["subprocess.Popen[bytes]", int]:
    status, trainer_end = os.pipe()
    command = [sys.executable, "-P", "-u", "-m", "tpu_jobs.trainer", *sys.argv[1:], f"--status={trainer_end}"]
    # Whatever the user's own: through TensorFlow, Orbax would not wait out an outage of storage.
    environment = {"TF_CPP_MIN_LOG_LEVEL": "2"} | os.environ | {"EPATH_USE_TF": "false"}
    streams: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    trainer = subprocess.Popen(command, pass_fds=[trainer_end], env=environment, **streams)
    os.close(trainer_end)
    return trainer, status


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("job")
    parser.add_argument("--host", type=int, required=True)
    parser.add_argument("--hosts", type=int, required=True)
    parser.add_argument("--coordinator", help="For hosts that start together on one machine.")
    parser.add_argument("--address", help="For the host of a slice: its own, with or without a port.")
    parser.add_argument("--lease-seconds", type=float, required=True)
    parser.add_argument("--deadline-seconds", type=float, default=math.inf, help="When to save and end.")
    parser.add_argument("--status", type=int, help="For the trainer: the pipe to its supervisor.")
    return parser.parse_args()


def main() -> None:
    # Ctrl-C reaches the whole process group; the watcher turns it into an orderly stop. The trainer inherits this.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    arguments = parse_arguments()
    try:
        trainer, status = _start_trainer()
        signal.signal(signal.SIGTERM, lambda *_: trainer.terminate())
        # Imported only now, so that the trainer's much longer start runs meanwhile.
        from tpu_jobs.supervisor import Supervisor

        Supervisor(arguments, trainer, status).run()
    except (OSError, HeadraceError) as error:
        # When the job's folder cannot be written, standard error is the only way left to name the cause.
        with contextlib.suppress(OSError):
            cause = getattr(error, "strerror", None) or error
            print(f"Cannot write to {arguments.job}: {cause}", file=sys.stderr, flush=True)
        os._exit(os.EX_TEMPFAIL if isinstance(error, TransientError) else os.EX_IOERR)


if __name__ == "__main__":
    main()
