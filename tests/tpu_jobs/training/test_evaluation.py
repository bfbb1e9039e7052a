import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import headrace
from configs.loader import load_config
from flows.chain import prepare_tokens
from headrace.datasets.gate import Gate
from headrace.run_folder import read_lines
from tasks.starting.resuming import prepare_folder
from tasks.starting.starting_point import job_spec
from tests.support import corpus
from tpu_jobs.protocol.host import Host
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.training.job import Job


def test_each_named_set_is_checked_and_scored_and_a_gate_is_a_copy_of_one(micro, tmp_path):
    own = {"base_output_directory": tmp_path, "run_name": "r", "steps": 4, "eval_interval": 2, "eval_steps": 1}
    config = load_config(["tiny", *(f"{key}={value}" for key, value in (micro | own).items())])
    found = headrace.discover(config.data)
    path = corpus.write_shard(
        tmp_path / "other", ["twelve bytes", "and some more of them", min(corpus.documents(600), key=len)]
    )
    other = headrace.discover(headrace.DataOptions(grain_train_files=path)).train
    report = headrace.validate(found.with_splits({"other": other}), cache_dir=config.cache_dir)
    assert [each.message for each in report.problems] == [
        "train overlaps with other in 1 document; a run uses none for both"
    ]
    renamed = headrace.validate(found.with_splits({"renamed": other}), cache_dir=config.cache_dir)
    assert [*renamed.statistics] == ["train", "eval", "renamed"] and not renamed.shards_read

    gate = Gate.draw(report.manifest, 1000, str(tmp_path), "other").split(str(tmp_path))
    data = prepare_tokens(config, report.manifest)._replace(gates=(gate,))
    prepare_folder(spec := job_spec(config, data), data)
    result = Job(spec, JobFolder.of_attempt(config.run_folder, 1), Host()).run()
    lines = read_lines(config.run_folder.evaluations)
    assert [(line["step"], line["set"]) for line in lines] == [(1, "eval"), (1, "other"), (3, "eval"), (3, "other")]
    assert result.evaluations == {"eval": lines[2], "other": lines[3]} and result.evaluation == lines[2]
    assert lines[3]["documents"] == 3 and lines[2]["documents"] < 40 and lines[2]["loss"] != lines[3]["loss"]
    assert result.gate_bits_per_byte == pytest.approx(lines[3]["bits_per_byte"], rel=1e-5)
    events = EventAccumulator(config.run_folder.tensorboard).Reload()
    assert [event.value for event in events.Scalars("other/loss")] == pytest.approx(
        [lines[1]["loss"], lines[3]["loss"]]
    )
