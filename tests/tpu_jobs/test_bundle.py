import subprocess
import sys

from tpu_jobs.bundle import _NOT_FOR_THE_JOB, locked_requirements


def test_the_job_imports_nothing_that_its_hosts_do_not_install():
    pinned = {line.partition("==")[0] for line in locked_requirements(False, "", "tpu").splitlines()}
    absent, modules = [*_NOT_FOR_THE_JOB - pinned], "tpu_jobs.supervisor, tpu_jobs.work, tpu_jobs.training.job"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "prefect" in absent and done.returncode == 0, done.stderr
