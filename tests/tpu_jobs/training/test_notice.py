from unittest import mock

import pytest

from configs.loader import load_config
from flows.chain import checked_manifest, prepare_tokens
from headrace.run_folder import read_lines
from tasks.starting.resuming import prepare_folder
from tasks.starting.starting_point import job_spec
from tpu_jobs.protocol.host import Host
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.training.job import Job


@pytest.mark.parametrize(("slow_from", "saved"), [(0, 5), (1000, 7)])
@pytest.mark.drill
def test_where_steps_are_slow_a_notice_saves_after_the_step_that_is_running(micro, tmp_path, slow_from, saved):
    own = {"base_output_directory": tmp_path, "run_name": "run", "steps": 12, "eval_split": "none"}
    config, done = load_config(["tiny", *(f"{key}={value}" for key, value in (micro | own).items())]), [0]
    data = prepare_tokens(config, checked_manifest(config))
    prepare_folder(spec := job_spec(config, data), data)
    host = Host(stop_requested=lambda: done[-1] >= 4, on_progress=lambda steps, planned: done.append(steps))
    with mock.patch("tpu_jobs.training.loop._SECONDS_OF_A_SLOW_STEP", slow_from):
        assert Job(spec, JobFolder.of_attempt(config.run_folder, 1), host).run() is None
    assert config.run_folder.checkpoint_steps() == [saved] == [len(read_lines(config.run_folder.metrics))]
    unbroken = config.replace(run_name="unbroken")
    prepare_folder(other := job_spec(unbroken, data), data)
    results = [Job(each, JobFolder.of_attempt(each.config.run_folder, 2), Host()).run() for each in (spec, other)]
    assert results[0] == results[1]
