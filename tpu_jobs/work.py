"""Does what a job's spec asks for, on one host."""

from tpu_jobs.protocol.host import Host
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import JobResult, JobSpec
from tpu_jobs.scoring.job import score
from tpu_jobs.training.job import Job


def do_work(spec: JobSpec, job: JobFolder, host: Host) -> JobResult | None:
    """None if the job was asked to stop."""
    return score(spec, job, host) if spec.only_scores else Job(spec, job, host).run()
