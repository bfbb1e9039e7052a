"""Validation and curation through Prefect's task runners give what one process gives."""

import json
import os
import subprocess
import sys

import pytest

import headrace
from tests.support import corpus, pages
from tests.support.commands import BIN, command_words, metrics
from tests.support.in_process import headrace_in_process
from tests.support.ray_nodes import HEAD, ISOLATED

_CHECK = """if __name__ == "__main__":
    import sys, prefect
    from configs.loader import load_config
    from tasks.stages.discover import discover_dataset
    from tasks.runners.prefect_runner import PrefectRunner
    from tasks.stages.validate import validate_shards

    @prefect.flow
    def check():
        config = load_config(sys.argv[2:])
        manifest = discover_dataset(config)
        with PrefectRunner(config).in_use():
            validate_shards.function(config, manifest)[0].save(sys.argv[1])

    check()
"""


_CURATE = """if __name__ == "__main__":
    import sys
    from configs.loader import load_config
    from flows import definitions

    definitions.curate(removed=sys.argv[1], config=load_config(sys.argv[2:]))
"""


@pytest.fixture
def curate(tmp_path):
    def curate(setting, before=(), environment=None):
        shards = {name: ["Short.", *(f"{name} {pages.prose(at + ord(name))}" for at in range(5))] for name in "abc"}
        options = {"quality_filters": "gopher_quality", "deduplicate": "near", "decontaminate": True}
        pages.curated(tmp_path, shards, sets={"eval": [pages.prose(99)]}, **options).write_removals(tmp_path / "alone")
        options |= {"grain_train_files": tmp_path / "in", "grain_eval_files": tmp_path / "eval.jsonl"}
        settings = [*(f"{key}={value}" for key, value in options.items()), f"base_output_directory={tmp_path}/runs"]
        command = [*before, sys.executable, "-c", _CURATE, tmp_path / "spread", *settings, setting]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        assert (removed := (tmp_path / "spread").read_text()) == (tmp_path / "alone").read_text()
        assert all(reason in removed for reason in ("too_few_words", "contaminated", "near_duplicate"))
        return done.stderr

    return curate


@pytest.fixture
def check(tmp_path):
    def check(shards, setting, before=(), environment=None):
        paths = corpus.write_dataset(tmp_path / "data", {"train": corpus.documents(3 * shards) * 2}, shards)["train"]
        corpus.flip(paths[3], 40)
        arguments = [tmp_path / "report.json", f"dataset_path={tmp_path}/data", f"cache_dir={tmp_path}/shared", setting]
        command = [*before, sys.executable, "-c", _CHECK, *arguments]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        manifest = headrace.discover(headrace.DataOptions(dataset_path=tmp_path / "data"))
        alone = headrace.validate(manifest, cache_dir=str(tmp_path / "own"))
        assert not alone.ok and json.loads((tmp_path / "report.json").read_text()) == alone.model_dump(mode="json")
        return done.stderr

    return check


@pytest.mark.drill
def test_many_shards_make_few_task_runs_in_local_processes(check, server):
    check(300, "validation_workers=2", environment=server.environment)
    assert server.tasks(server.last_flow_run(), 8) == {f"validate {at}/8": ("Completed", 1) for at in range(1, 9)}


@pytest.mark.drill
def test_curation_in_local_processes(curate, server):
    curate("validation_workers=2", environment=server.environment)
    assert "curate 3/3" in server.tasks(server.last_flow_run(), 14)


@pytest.mark.drill
def test_a_real_ray_cluster_gives_the_same_results(check, curate):
    # Ray listens on all interfaces and looks for a cloud, so it gets a network that has only loopback.
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if subprocess.run(["env", *isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and ip, and the right to make a network namespace")
    temporary_server = {
        "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
        "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    }
    assert "Using Ray cluster with 1 nodes" in check(6, "ray_address=local", isolated, temporary_server)
    assert "Using Ray cluster" in curate("ray_address=local", isolated, temporary_server)


@pytest.mark.drill
def test_the_data_stages_outlast_the_loss_of_one_of_two_ray_nodes(micro, tmp_path):
    if subprocess.run(["env", *ISOLATED, "ip", "link", "add", "type", "veth"], capture_output=True).returncode:
        pytest.skip("needs unshare and ip, and the right to make network namespaces")
    for shard in range(12):
        texts = ["Short.", *(pages.prose(at) for at in range(8 * shard, 8 * shard + 10))]
        corpus.write_shard(tmp_path / f"data/{shard}.jsonl", texts, "jsonl")
    settings = micro | {"dataset_path": tmp_path / "data", "base_output_directory": tmp_path, "steps": 3}
    settings |= {"quality_filters": "gopher_quality", "deduplicate": "near", "pretokenize": True}
    on_ray = settings | {"cache_dir": tmp_path / "shared", "run_name": "spread", "ray_address": f"ray://{HEAD}:10001"}
    command = [BIN / "headrace", *command_words(["run", "tiny"], on_ray, as_json=False)]
    nodes = [*ISOLATED, sys.executable, "-m", "tests.support.ray_nodes", tmp_path, "curate"]
    done = subprocess.run([*nodes, *command], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-5000:]
    assert done.stdout.split() == ["curate", "validate"]
    assert "Ray has lost a node" in done.stderr

    alone = headrace_in_process("train", "tiny", **settings, run_name="alone").ok()
    spread = json.loads((tmp_path / "spread/summary.json").read_text())["stages"]["curate"]
    assert spread["removed"] == alone["stages"]["curate"]["removed"] and len(spread["removed"]) > 1
    assert metrics(tmp_path / "spread", "batch_digest") == metrics(alone["run_dir"], "batch_digest")
