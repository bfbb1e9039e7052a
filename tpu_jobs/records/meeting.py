"""Hosts find each other through the job's folder, however far apart they start."""

import time
from collections.abc import Callable

from headrace import storage
from tpu_jobs.records.job_folder import JobFolder

_COORDINATOR_PORT = 8482


def meet(job: JobFolder, host: int, hosts: int, address: str, on_waiting: Callable[[int], None]) -> str:
    """The coordinator's address, once all are there. `on_waiting` hears how many have not started at all."""
    storage.write(job.address(host), address.encode())
    while True:
        files = {file.path for file in storage.list_folder(job.path).files}
        if all(job.address(each) in files for each in range(hosts)):
            return f"{storage.read(job.address(0)).decode()}:{_COORDINATOR_PORT}"
        if missing := sum(job.heartbeat(each) not in files for each in range(hosts)):
            on_waiting(missing)
        time.sleep(1)
