import json
import time
import uuid

import pytest

from headrace import storage
from headrace.run_folder import RunFolder, read_lines
from tests.support.cloud.service import FakeCloud
from tests.support.commands import Started
from tests.support.in_process import headrace_in_process
from tests.support.slices import spec_for
from tpu_jobs.protocol.job_folder import JobFolder

ZONES = ("us-east5-a", "us-east5-b")


@pytest.fixture(scope="session")
def linked_packages(tmp_path_factory):
    return tmp_path_factory.mktemp("linked")


@pytest.fixture
def cloud(tmp_path, emulator, linked_packages, clock, monkeypatch, request):
    cloud = FakeCloud(
        tmp_path, linked_packages, emulator.environment | clock.environment, getattr(request, "param", None)
    )
    for name, value in cloud.environment.items():
        monkeypatch.setenv(name, value)
    yield cloud
    cloud.stop()


@pytest.fixture(scope="session")
def bucket_settings(micro, _emulator):
    root = f"gs://bucket/{uuid.uuid4().hex[:8]}"
    _emulator.upload(micro["dataset_path"], f"{root}/data")
    paths = {"dataset_path": f"{root}/data", "cache_dir": f"{root}/cache", "base_output_directory": f"{root}/runs"}
    return micro | paths | {"project": "p", "zones": ",".join(ZONES), "eval_split": "none", "data_lanes": 4}


@pytest.fixture
def spec(emulator, cloud):
    """Of a job whose machines run nothing."""
    cloud.build = lambda resource: []
    return lambda launcher, tpu, *more: spec_for(launcher, tpu, f"base_output_directory={emulator.root}", *more)


@pytest.fixture
def digests(bucket_settings):
    return lambda steps: headrace_in_process("batches", "tiny", **bucket_settings, steps=steps).ok()["batch_digests"]


@pytest.fixture
def run(bucket_settings, cloud, clock):
    class Run:
        # A name that a shell would act on.
        name = f"a b$(touch x)'`id`&{uuid.uuid4().hex[:4]}"
        folder = RunFolder(f"{bucket_settings['base_output_directory']}/{name}")

        def start(self, launcher, accelerator_type, command="train", env=None, **changes):
            slice_ = {"launcher": launcher, "accelerator_type": accelerator_type, "run_name": self.name}
            return Started(command, "tiny", env=env, **bucket_settings | slice_ | changes)

        def lines(self):
            return read_lines(self.folder.metrics)

        def training(self, attempt=1):
            path = f"{self.folder.jobs}/{attempt:04d}/host-0.heartbeat.json"
            return lambda: storage.stat(path) and json.loads(storage.read(path))["steps_done"]

        def hurry_to_the_end_of(self, attempt):
            """Moves the clock on at each of host 0's heartbeats, so that only a host that is really silent seems so."""
            job = JobFolder.of_attempt(self.folder, attempt)
            while not storage.stat(job.outcome):
                beat = storage.stat(job.heartbeat(0))
                time.sleep(0.5)
                if storage.stat(job.exit(0)) or storage.stat(job.heartbeat(0)) != beat:
                    clock.advance(50)

        def summary(self):
            return json.loads(storage.read(self.folder.summary))

        def endings(self):
            outcomes = (f"{self.folder.jobs}/{n}/outcome.json" for n in storage.list_folder(self.folder.jobs).folders)
            return [json.loads(storage.read(path))["record"] for path in outcomes]

    return Run()
