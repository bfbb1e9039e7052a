"""One attempt's folder, the only channel between a job and whoever watches it."""

import time
from typing import Self

from headrace import storage
from headrace.stores.run_folder import RunFolder


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.spec = f"{path}/spec.json"
        self.lease = f"{path}/lease"  # rewritten while somebody watches
        self.stop = f"{path}/stop"  # asks the job to save and end
        self.launch = f"{path}/launch.json"  # the launcher's own notes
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

    def renew_lease(self) -> None:
        storage.write(self.lease, f"{time.time():.6f}".encode())

    def seconds_unwatched(self) -> float:
        """By the clocks of two machines, so only good for long spans."""
        return time.time() - float(storage.read_from(self.lease, 0) or 0)

    def log(self, host: int) -> str:
        return f"{self.path}/host-{host}.log"

    def heartbeat(self, host: int) -> str:
        return f"{self.path}/host-{host}.heartbeat.json"

    def exit(self, host: int) -> str:
        return f"{self.path}/host-{host}.exit.json"
