"""One attempt's folder, the only channel between a job and whoever watches it.

Both write there every few seconds, and time each other by how long the other's files stay the same. So no two machines'
clocks have to agree.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Self

from headrace import retries, storage
from headrace.errors import HeadraceError
from headrace.parallel import repeating
from headrace.run_folder import RunFolder

ERROR_LINE = "the job failed: "  # starts the lines of a host's log that its exit record holds too
_LEASE_RENEWAL_SECONDS = 3.0

# How long each side waits for a service that is down. A host that gave up would lose the steps since its checkpoint.
JOB_OUTAGE_TIMEOUT_SECONDS = 1200
# Longer, so that the watcher never ends a job that is still waiting.
WATCHER_OUTAGE_TIMEOUT_SECONDS = 1800
SECONDS_OF_AN_OUTAGE = 10  # a write that takes longer has waited for one


def retry_through_outage(action: Callable[[], retries.Result]) -> retries.Result:
    """For the watcher's side. The action must be safe to repeat."""
    return retries.wait_out(action, WATCHER_OUTAGE_TIMEOUT_SECONDS)


def now() -> float:
    """In seconds. A drill moves it on in all its processes at once, through the size of a file."""
    skipped = os.environ.get("HEADRACE_CLOCK_FILE")
    return time.monotonic() + (os.path.getsize(skipped) if skipped else 0)


class ChangeTimer:
    """Times how long something stays the same."""

    def __init__(self) -> None:
        self._seen: object = None
        self._since = now()

    def observe(self, value: object) -> bool:
        """Whether it differs from what was observed before."""
        changed = value != self._seen
        if changed:
            self._seen, self._since = value, now()
        return changed

    def leave_out(self, seconds: float) -> None:
        self._since += seconds

    def restart(self) -> None:
        self._since = now()

    @property
    def seconds(self) -> float:
        return now() - self._since


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.spec = f"{path}/spec.json"
        self.lease = f"{path}/lease"  # rewritten while somebody watches
        self.stop = f"{path}/stop"  # asks the job to save and end
        self.launch = f"{path}/launch.json"  # the launcher's own notes
        self.launcher_log = f"{path}/launcher.log"  # what Slurm said
        self.code = f"{path}/code.tar.gz"  # what a cloud machine runs
        self.outcome = f"{path}/outcome.json"  # written once the machines are released

    @classmethod
    def of_attempt(cls, run: RunFolder, attempt: int) -> Self:
        return cls(f"{run.jobs}/{attempt:04d}")

    @classmethod
    def all_of(cls, run: RunFolder) -> list[Self]:
        attempts = sorted(int(name) for name in storage.list_folder(run.jobs).folders if name.isdecimal())
        return [cls.of_attempt(run, attempt) for attempt in attempts]

    @property
    def attempt(self) -> int:
        return int(self.path.rpartition("/")[2])

    def earlier(self) -> list[Self]:
        """The run's attempts before this one, latest first."""
        jobs = self.path.rpartition("/")[0]
        return [type(self)(f"{jobs}/{attempt:04d}") for attempt in range(self.attempt - 1, 0, -1)]

    def hosts_have_reported(self) -> bool:
        return any(file.name.startswith("host-") for file in storage.list_folder(self.path).files)

    def is_stopped(self) -> bool:
        return bool(storage.stat(self.stop) or storage.stat(self.outcome))

    def renew_lease(self) -> None:
        """By it a job, the sweep and other commands see that a flow is still there."""
        with contextlib.suppress(HeadraceError, OSError):  # the watcher meets the same fault, and names it
            storage.write(self.lease, f"{time.time():.6f}".encode())

    @contextlib.contextmanager
    def holding_lease(self) -> Iterator[None]:
        """Renews on a thread, since creating or deleting a slice blocks for minutes."""
        self.renew_lease()
        with repeating(_LEASE_RENEWAL_SECONDS, self.renew_lease, wait_seconds=0):  # a late renewal does no harm
            yield

    def seconds_unwatched(self) -> float:
        """By the clocks of two machines, so only good for long spans."""
        return time.time() - float(storage.read_from(self.lease, 0) or 0)

    def log(self, host: int) -> str:
        return f"{self.path}/host-{host}.log"

    def log_from(self, host: int, offset: int) -> tuple[list[str], int]:
        """The whole lines past `offset`, and where they end."""
        lines, newline, _ = storage.read_from(self.log(host), offset).rpartition(b"\n")
        return lines.decode(errors="replace").splitlines(), offset + len(lines) + len(newline)

    def document_scores(self, eval_set: int, host: int) -> str:
        return f"{self.path}/documents-{eval_set}-{host}.npy"

    def tpu_log(self, host: int) -> str:
        return f"{self.path}/host-{host}.tpu.log"

    def address(self, host: int) -> str:
        return f"{self.path}/host-{host}.address"

    def heartbeat(self, host: int) -> str:
        return f"{self.path}/host-{host}.heartbeat.json"

    def exit(self, host: int) -> str:
        return f"{self.path}/host-{host}.exit.json"


class FolderActivity:
    """Tells from a job's folder alone whether anybody is there."""

    def __init__(self, job: JobFolder) -> None:
        self._job = job
        self._timer = ChangeTimer()
        self._has_changed()

    def _has_changed(self) -> bool:
        return self._timer.observe(storage.list_folder(self._job.path))

    def idle_seconds(self) -> float:
        self._has_changed()
        return self._timer.seconds

    def changes_within(self, seconds: float) -> bool:
        while self._timer.seconds < seconds:
            time.sleep(1)
            if self._has_changed():
                return True
        return False
