"""Headrace as a stranger gets it: with plain pip, outside the checkout, beside modules of the same names."""

import pathlib
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from headrace import storage
from tests.support import corpus
from tests.support.commands import Started, free_port
from tests.support.guides import LARGER_GATE, follow, write_inputs
from tests.support.prefect_server import PrefectApi

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

ROOT = pathlib.Path(__file__).parents[1]
VERSIONS = "3.11", "3.12"
SOURCE_FOR_THE_GUIDES = {"3.11": "wheel", "3.12": "git"}
WITH_LOWER_BOUNDS = "3.11"  # the other gets the newest releases


def lower_bounds():
    """Each direct dependency, pinned to the oldest release that Headrace accepts."""
    for each in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        (bound,) = (part.version for part in each.specifier if part.operator == ">=")
        yield f"{each.name}=={bound}"


@pytest.fixture(scope="module", params=[pytest.param(each, marks=pytest.mark.xdist_group(each)) for each in VERSIONS])
def scripts(request, tmp_path_factory):
    """An environment's `bin` folder. Both sources share it, so the dependencies are installed once."""
    folder = tmp_path_factory.mktemp(f"{request.param}-", numbered=False)
    command = ["env", f"PYENV_VERSION={request.param}", f"python{request.param}", "-m", "venv", folder]
    if subprocess.run(command).returncode:
        pytest.skip(f"needs python{request.param} on PATH")
    return folder / "bin"


def follow_the_guides_and_miss_each_extra(scripts, folder, here):
    write_inputs(folder)
    curated, trained = follow("clean-a-crawl", folder, scripts)
    assert "exact_duplicate" in curated and "Run clean completed" in trained
    nights, exported = follow("retrain-nightly", folder, scripts, changes=LARGER_GATE)
    assert nights.count("The model is promoted") == 2 and "new, " in nights
    assert "champion" in exported and (folder / "champion-model/model.safetensors").exists()

    gke = {"launcher": "kubernetes", "accelerator_type": "v5p-8", "base_output_directory": "gs://b/runs"}
    needs = {
        "mlflow": (["train", "demo"], {"trackers": "mlflow"}),
        "wandb": (["train", "demo"], {"trackers": "wandb"}),
        "eval": (["evaluate", "runs/clean"], {"eval_tasks": "hellaswag"}),
        "tpu": (["compile", "1b-v5p-8"], {}),
        "kubernetes": (["sweep"], gke),
        "redact": (["validate", "demo"], {"redact": "email,phone"}),
        "gguf": (["export", "runs/clean", "--to", "out", "--format", "gguf"], {}),
        "html": (["validate"], {"dataset_path": "site"}),
        "delta": (["discover"], {"dataset_path": "lake"}),
        "cuda": (["compile", "1b-h100-1"], {}),
        "s3": (["discover"], {"dataset_path": "s3://b/data"}),
        "ray": (["run", "demo"], {"ray_address": "local", "cache_dir": "empty"}),
    }
    assert (
        needs.keys() == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    )
    storage.write(f"{folder}/site/index.html", b"<p>The mill turns.</p>")
    storage.write(f"{folder}/lake/_delta_log/00000000000000000000.json", b"{}")
    corpus.write_shard(folder / "lake/part-0.parquet", ["The mill turns."], "parquet")
    for extra, (command, settings) in needs.items():
        assert f"pip install 'headrace[{extra}]'" in Started(*command, **settings, **here).finish().json["error"], extra


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_and_serve_work_beside_the_user_s_own_modules(scripts, source, tmp_path, monkeypatch):
    for name in ("PYTHONPATH", "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)

    def pip(*arguments):
        subprocess.run([scripts / "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)

    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", ROOT)
    pip("uninstall", "--yes", "headrace")
    version = scripts.parent.name.partition("-")[0]
    pins = lower_bounds() if version == WITH_LOWER_BOUNDS else ()
    url = next(tmp_path.glob("dist/*.whl")).as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    pip("install", "--no-compile", f"headrace @ {url}", *pins)  # most of the modules are never imported
    (tmp_path / "configs").mkdir()
    for name in ("tasks.py", "flows.py", "configs/__init__.py"):
        (tmp_path / name).write_text("raise SystemExit('a module of the user was imported')")
    here = {"program": scripts / "headrace", "cwd": tmp_path, "env": {"PREFECT_HOME": str(tmp_path / "home")}}

    assert Started("run", "demo", steps=5, **here).finish().ok()["sample"].startswith("Return the")
    if source == SOURCE_FOR_THE_GUIDES[version]:
        follow_the_guides_and_miss_each_extra(scripts, tmp_path, here)
    cloud = {"launcher": "queued_resource", "accelerator_type": "v5p-8", "project": "p", "zones": "us-east5-a"}
    plan = Started("run", "demo", "--dry-run", base_output_directory="gs://b/runs", **cloud, **here).finish().ok()
    assert plan["startup_script"].startswith("#!/bin/bash")
    bundling = "from tpu_jobs.bundle import build_bundle; assert build_bundle(True)"
    subprocess.run([scripts / "python", "-P", "-c", bundling], cwd=tmp_path, check=True)

    api = PrefectApi(port := free_port())
    with Started("serve", "demo", "--port", port, steps=5, **here) as serve:
        serve.wait_for(api.has_all_deployments, 0.5)
        flow_run = api.start_run("train/ad-hoc", "run_name=served")
        assert api.ended(flow_run)["state_name"] == "Completed", api.logs(flow_run)
        serve.process.terminate()
        assert serve.finish().code == 0 and (tmp_path / "runs/served/report.html").exists()

    if source == SOURCE_FOR_THE_GUIDES[version]:  # last, since the others have to miss these extras
        pip("install", "--no-compile", f"headrace[eval,gguf] @ {url}")
        (night,) = follow("serve-an-assistant", tmp_path, scripts)
        assert "The model is promoted" in night and (tmp_path / "served/current/model.gguf").exists()
