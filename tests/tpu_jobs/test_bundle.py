import io
import subprocess
import sys
import tarfile

import pytest

from configs.loader import load_config
from tpu_jobs.bundle import _NOT_FOR_THE_JOB, bundle_for, locked_requirements


def test_the_job_imports_nothing_that_its_hosts_do_not_install():
    pinned = {line.partition("==")[0] for line in locked_requirements(False, (), "tpu").splitlines()}
    absent, modules = [*_NOT_FOR_THE_JOB - pinned], "tpu_jobs.supervisor, tpu_jobs.work, tpu_jobs.training.job"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "prefect" in absent and done.returncode == 0, done.stderr


@pytest.mark.parametrize(("kinds", "is_needed"), [("email,secret", False), ("email,iban", True)])
def test_the_hosts_get_the_libraries_of_redaction_where_its_kinds_need_them(kinds, is_needed):
    config = load_config(["tiny", "accelerator_type=v5p-8", f"redact={kinds}"])
    with tarfile.open(fileobj=io.BytesIO(bundle_for(config))) as archive:
        pinned = archive.extractfile("requirements.txt").read().decode()
    assert ("python-stdnum==" in pinned) == ("phonenumberslite==" in pinned) == is_needed


@pytest.mark.parametrize(("devices", "plugin"), [("v5p-8", "tpu"), ("h100-8", "cuda13")])
def test_the_hosts_get_jax_for_their_devices(devices, plugin):
    with tarfile.open(fileobj=io.BytesIO(bundle_for(load_config(["tiny", f"accelerator_type={devices}"])))) as archive:
        assert f"jax[{plugin}]==" in archive.extractfile("requirements.txt").read().decode()
