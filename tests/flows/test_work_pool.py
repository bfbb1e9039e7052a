"""prefect.yaml, with a real worker."""

import json
import pathlib
import shutil

import pytest
from prefect.workers.process import ProcessWorker


@pytest.mark.drill
def test_a_worker_runs_the_same_deployments_with_the_pool_s_config_beneath_the_overrides(server, dataset, tmp_path):
    (tmp_path / "model.yaml").write_text(f"dataset_path: {dataset}\nbase_output_directory: {tmp_path}/runs\n")
    shutil.copy(pathlib.Path(__file__).parents[2] / "prefect.yaml", tmp_path)
    # Through the API: `prefect work-pool create` makes the server call GitHub.
    server.post(
        "work_pools/", name="headrace", type="process", base_job_template=ProcessWorker.get_default_base_job_template()
    )

    server.command_line("--no-prompt", "deploy", "--all", cwd=tmp_path, HEADRACE_CONFIG=str(tmp_path / "model.yaml"))
    names = ("train/ad-hoc", "retrain/scheduled", "check-data/ad-hoc", "sweep/scheduled", "evaluate/ad-hoc")
    assert [len(server.get(f"deployments/name/{name}")["schedules"]) for name in names] == [0, 1, 0, 1, 0]
    assert server.get("deployments/name/curate/ad-hoc")["parameter_openapi_schema"]["properties"].keys() > {
        "to",
        "name",
    }
    assert server.get("deployments/name/tune/ad-hoc")["parameter_openapi_schema"]["properties"].keys() > {"vary"}
    assert server.get("deployments/name/export/ad-hoc")["parameter_openapi_schema"]["properties"].keys() > {"to"}
    flow_run = server.start_run("check-data/ad-hoc", "validation=quick")
    server.command_line("worker", "start", "--pool", "headrace", "--run-once", cwd=tmp_path)
    assert server.ended(flow_run)["state_name"] == "Completed", server.logs(flow_run)
    summary = json.loads(next(tmp_path.glob("runs/check-*/summary.json")).read_text())
    assert [*summary["stages"]] == ["discover", "validate"] and "validate: quick" in server.logs(flow_run, "validate:")
