"""What each release stored must open, and resume, in every later one. The archives are never made again."""

import functools
import json

import jax
import numpy as np
import pytest

from headrace import storage
from headrace.registry import Registry
from headrace.run_folder import read_lines
from tests.releases.story import ROOT
from tests.support.checkpoints import optimizer_state
from tests.support.commands import headrace
from tests.support.in_process import headrace_in_process
from tpu_jobs.progress import Plan


@pytest.mark.drill
def test_its_run_resumes_from_its_cache_and_its_champion_is_continued(release, release_in_bucket, night, archive):
    resumed = headrace("train", f"{ROOT}/runs/stopped/settings.yaml", steps=6).ok()
    assert [name for name, stage in resumed["stages"].items() if stage["cached"]] == [
        "validate",
        "tokenizer",
        "pretokenize",
    ]
    now, then = (read_lines(f"{ROOT}/runs/{name}/metrics.jsonl") for name in ("stopped", "whole"))
    assert [line["batch_digest"] for line in now] == [line["batch_digest"] for line in then]
    assert [line["loss"] for line in now] == pytest.approx([line["loss"] for line in then], rel=1e-4)
    # Three of these six steps were added to the moments that the release stored.
    mine, theirs = (optimizer_state(run, 6) for run in (f"{ROOT}/runs/stopped", f"{release}/runs/whole"))
    counts = [value for path, value in jax.tree.leaves_with_path(mine) if "count" in jax.tree_util.keystr(path)]
    assert {*map(int, counts)} == {6} and (archive > 2 or {*mine} == {"count", "mu", "nu"})
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-7), mine, theirs)

    assert headrace_in_process("retrain", "tiny", **night, steps=4).ok()["status"] == "skipped"
    continued = headrace_in_process("retrain", "tiny", **night, steps=5, promotion_tolerance=0.03).ok()  # a small gate
    assert continued["promotion"] == "promoted" and "against the champion's" in continued["reason"]


def test_its_runs_open_from_a_disk_and_a_newer_format_is_refused(release):
    listed = headrace_in_process("runs", base_output_directory=release / "runs").ok()["runs"]
    assert [(run["steps"], run["standing"]) for run in listed] == [(4, "champion"), (3, None), (6, None)]
    assert headrace_in_process("export", release / "runs/whole", "--to", release / "exported").ok()["files"]
    assert "completed step: 5" in headrace_in_process("logs", release / "runs/whole", as_json=False).stdout

    record = release / "runs/whole/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 1000}))
    headrace_in_process("promote", release / "runs/whole").refused(
        1, "run.json has format version 1000", "Upgrade Headrace"
    )


def test_its_run_without_a_checkpoint_keeps_its_plan(release_in_bucket):
    run = f"{ROOT}/runs/whole"
    storage.remove(f"{run}/checkpoints")
    Plan.load(f"{run}/plan.json").replace(global_batch_size=4).save(f"{run}/plan.json")  # as on other devices
    assert headrace_in_process("batches", f"{run}/settings.yaml").ok()["global_batch_size"] == 4


@pytest.mark.drill
def test_its_night_that_was_cut_off_before_the_decision_is_finished_and_then_pruned(release_in_bucket, night):
    storage.remove(f"{ROOT}/runs/{Registry(f'{ROOT}/runs', 'default').read().champion.run_name}/summary.json")
    storage.remove(f"{ROOT}/runs/.registry/default/registry.json")
    decided = headrace_in_process("retrain", "tiny", **night, steps=4).ok()
    assert (decided["promotion"], decided["stages"]["train"]["jobs"]) == ("promoted", 0)
    for steps in (5, 6):
        headrace_in_process("retrain", "tiny", **night, steps=steps, promotion_tolerance=1, keep_runs=1).ok()
    assert not storage.stat(f"{decided['run_dir']}/run.json")
    assert headrace_in_process("batches", f"{ROOT}/runs/whole/settings.yaml").ok()["steps"] == 6
