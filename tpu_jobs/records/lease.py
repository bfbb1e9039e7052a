"""The file by which a job, the sweep and other commands see that a flow is still there."""

import contextlib
import threading
import time
from collections.abc import Iterator

from headrace import storage
from headrace.errors import HeadraceError
from tpu_jobs.records.job_folder import JobFolder

_RENEWAL_SECONDS = 3.0


def renew(job: JobFolder) -> None:
    storage.write(job.lease, f"{time.time():.6f}".encode())


def seconds_unwatched(job: JobFolder) -> float:
    """By the clocks of two machines, so only good for long spans."""
    return time.time() - float(storage.read_from(job.lease, 0) or 0)


@contextlib.contextmanager
def held(job: JobFolder) -> Iterator[None]:
    """Renews on a thread, since creating or deleting a slice blocks for minutes."""
    done = threading.Event()

    def try_to_renew() -> None:
        with contextlib.suppress(HeadraceError, OSError):  # the watcher meets the same fault, and names it
            renew(job)

    def keep_renewing() -> None:
        while not done.wait(_RENEWAL_SECONDS):
            try_to_renew()

    try_to_renew()
    threading.Thread(target=keep_renewing, daemon=True).start()
    try:
        yield
    finally:
        done.set()
