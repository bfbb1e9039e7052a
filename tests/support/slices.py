"""Jobs that only take a slice."""

from configs.loader import load_config
from tests.support.commands import wait_for
from tpu_jobs.launchers import launcher_for
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import JobSpec

ON_GS = ["tiny", "dataset_path=gs://b/data", "base_output_directory=gs://b/runs", "project=p", "zones=us-east5-a"]


def spec_for(launcher, tpu, *overrides):
    where = ["run_name=r", "zones=us-east5-a,us-east5-b", f"launcher={launcher}", f"accelerator_type={tpu}"]
    config = load_config([*ON_GS, *where, *overrides])
    shape = Architecture.from_options(config.model, 512)
    return JobSpec(config=config, architecture=shape, manifest_path="", data_fingerprint="", tokenizer_fingerprint="")


def submitted(spec):
    job, launcher = JobFolder.of_attempt(spec.config.run_folder, 1), launcher_for(spec.config)
    spec.save(job.spec)
    job.renew_lease()
    launcher.submit(job)
    return job, launcher


def started(spec):
    job, launcher = submitted(spec)
    wait_for(lambda: launcher.poll(job).state == "running", 60)
    return job, launcher
