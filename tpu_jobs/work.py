"""Does what a job's spec asks for, on one host."""

from headrace.datasets.manifest import Manifest
from tpu_jobs.objectives import objective_for
from tpu_jobs.protocol.host import Host
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import JobResult, JobSpec
from tpu_jobs.scoring.job import score
from tpu_jobs.training.job import Job


def do_work(spec: JobSpec, job: JobFolder, host: Host) -> JobResult | None:
    """None if the job was asked to stop."""
    if spec.only_scores:
        return score(spec, job, host)
    return Job(spec, objective_for(spec.config, Manifest.load(spec.manifest_path)), job, host).run()
