"""What each release stored must open, and resume, in every later one. The archives are never made again."""

import json
import pathlib
import tarfile

import pytest

from headrace import storage
from headrace.stores.run_folder import read_lines
from tests.releases.story import ROOT, SETTINGS
from tests.support.commands import headrace


@pytest.fixture(params=sorted(pathlib.Path(__file__).parent.glob("*.tar.gz")), ids=lambda path: path.name)
def release(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_its_run_resumes_from_its_cache_and_its_champion_is_continued(release, emulator):
    storage.remove(ROOT)
    emulator.upload(release, ROOT)
    resumed = headrace("train", f"{ROOT}/runs/stopped/settings.yaml", steps=6).ok()
    assert [name for name, stage in resumed["stages"].items() if stage["cached"]] == [
        "validate",
        "tokenizer",
        "pretokenize",
    ]
    now, then = (read_lines(f"{ROOT}/runs/{name}/metrics.jsonl") for name in ("stopped", "whole"))
    assert [line["batch_digest"] for line in now] == [line["batch_digest"] for line in then]
    assert [line["loss"] for line in now] == pytest.approx([line["loss"] for line in then], rel=1e-4)

    assert headrace("retrain", "tiny", **SETTINGS, steps=4).ok()["status"] == "skipped"
    continued = headrace("retrain", "tiny", **SETTINGS, steps=5).ok()
    assert continued["promotion"] == "promoted" and "against the best promoted" in continued["reason"]


def test_its_runs_open_from_a_disk_and_a_newer_format_is_refused(release):
    listed = headrace("runs", base_output_directory=release / "runs").ok()["runs"]
    assert [(run["steps"], run["standing"]) for run in listed] == [(4, "champion"), (3, None), (6, None)]
    assert headrace("export", release / "runs/whole", "--to", release / "exported").ok()["files"]
    assert "completed step: 5" in headrace("logs", release / "runs/whole", as_json=False).stdout

    record = release / "runs/whole/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 1000}))
    headrace("promote", release / "runs/whole").refused(1, "run.json has format version 1000", "Upgrade Headrace")
