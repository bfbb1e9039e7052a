import json

import pytest

from headrace import storage
from headrace.run_folder import RunFolder
from tpu_jobs.protocol.history import Outcome, Usage, cost_of
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import ExitRecord, Heartbeat


@pytest.mark.parametrize(
    ("seen_from", "seen_for", "setup", "lost"),
    [
        (900, 700, 300, 200),  # it booted for 100 s, and was released 100 s after its last heartbeat
        (900, 590, 300, 100),  # it went between two looks
        (1300, 200, 200, 100),  # the host started before the slice was seen running
    ],
)
def test_every_paid_second_is_counted_once(tmp_path, seen_from, seen_for, setup, lost):
    run = RunFolder(str(tmp_path))
    job, spent = JobFolder.of_attempt(run, 1), {"setup": 200, "compiling": 40, "training": 250, "saving": 10}
    Heartbeat(seconds=500, quiet_seconds=0, steps_done=5, steps_planned=9, started_at=1000, spent=spent).save(
        job.heartbeat(0)
    )
    Outcome.of(job, ExitRecord(kind="preempted"), Usage("zone", seen_for, 4, seen_from)).save(job.outcome)
    storage.write(run.metrics, "".join(json.dumps({"step": step, "seconds": 50}) + "\n" for step in range(5)).encode())
    cost = cost_of(run, steps_kept=3)
    assert cost["paid_seconds"] == spent | {"setup": setup, "evaluating": 0, "training": 150, "lost": lost}
    assert sum(cost["paid_seconds"].values()) == pytest.approx(cost["chip_hours"] * 3600 / 4)
