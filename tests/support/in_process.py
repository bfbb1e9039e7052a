"""The `headrace` command and its job inside the test's process. Starting their own would take most of ten seconds.

For tests of what a run computes. Those of processes, signals and output streams start the real command.
"""

import contextlib
import io
import logging
import signal
from unittest import mock

import jax

from flows.cli import app
from flows.cli.output import run_command
from tests.support.commands import Result, command_words
from tpu_jobs.launchers import LAUNCHERS
from tpu_jobs.launchers.interface import Launcher, Status
from tpu_jobs.protocol.history import Usage
from tpu_jobs.protocol.host import Host
from tpu_jobs.protocol.spec import ExitRecord, JobSpec
from tpu_jobs.work import do_work


class _InProcessLauncher(Launcher):
    hosts = 1

    def submit(self, job):
        spec = JobSpec.load(job.spec)
        # On one device, like the real trainer's, so that the two give the same bits.
        with mock.patch("jax.devices", lambda one=jax.devices()[:1]: one):  # noqa: B008
            result = do_work(spec, job, Host())
        ExitRecord(kind="completed", result=result).save(job.exit(0))

    def poll(self, job, fresh=False):
        return Status("running")

    def release(self, job):
        return Usage()


def jobs_in_process():
    return mock.patch.dict(LAUNCHERS, local=_InProcessLauncher)


def headrace_in_process(*arguments, as_json=True, jobs=jobs_in_process, **settings):
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with contextlib.ExitStack() as stack:
        for name in ("headrace", "tpu_jobs", "tasks", "flows"):  # the command sets up logging and signals for good
            stack.enter_context(mock.patch.multiple(logging.getLogger(name), handlers=[], propagate=True))
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        with jobs(), contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            code = run_command(app, command_words(arguments, settings, as_json))
    return Result(code, stdout.buffer.getvalue().decode(), stderr.getvalue())
