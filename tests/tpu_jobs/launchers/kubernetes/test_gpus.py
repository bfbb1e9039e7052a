"""GPU nodes under the real control plane, as NVIDIA's device plugin shows them. The pods train on the CPU."""

import json
import subprocess

import pytest

from headrace import storage
from headrace.errors import HeadraceError
from headrace.run_folder import RunFolder, read_lines
from tests.support.commands import headrace, wait_for
from tests.support.in_process import headrace_in_process
from tests.support.slices import submitted
from tpu_jobs.watching.attempts import Work, run_job

pytestmark = pytest.mark.drill


def test_a_job_waits_with_the_scheduler_s_words_and_then_gets_the_nodes_that_offer_gpus(job_of, cluster):
    cluster.add_gpu_node(0)
    first = cluster.add_gpu_node(8)
    job, launcher = submitted(job_of("accelerator_type=h100-16"))
    wait_for(lambda: "Insufficient nvidia.com/gpu" in launcher.poll(job, fresh=True).detail, 60, 0.2)
    assert launcher.poll(job).state == "waiting"
    second = cluster.add_gpu_node(8)
    wait_for(lambda: launcher.poll(job, fresh=True).state == "running", 60, 0.2)
    pods = [pod["spec"] for pod in cluster.items("pods")]
    assert {pod["nodeName"] for pod in pods} == {first, second}
    (container,), volumes = pods[0]["containers"], {each["name"]: each for each in pods[0]["volumes"]}
    mounts = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert mounts["/dev/shm"]["emptyDir"] == {"medium": "Memory"}
    assert launcher.release(job).chips == 16 and cluster.is_empty()


def test_half_a_job_gives_its_gpus_back(job_of, cluster):
    cluster.add_gpu_node(8)
    with pytest.raises(HeadraceError, match=r"No capacity .*Insufficient nvidia\.com/gpu"):
        run_job(Work(job_of("accelerator_type=h100-16", "capacity_wait_seconds=4")), print, set())
    assert len(cluster.kubelet.containers) == 1 and cluster.is_empty()


def test_a_selector_chooses_the_kind_of_card_and_doctor_knows_the_nodes_size(job_of, cluster, bucket_settings):
    cluster.add_gpu_node(4, "NVIDIA-L4")
    wanted = cluster.add_gpu_node(4, "NVIDIA-H100")
    taint = {"key": "nvidia.com/gpu.product", "effect": "NoSchedule"}
    cluster.plane.ask("PATCH", f"/api/v1/nodes/{wanted}", {"spec": {"taints": [taint]}})
    more = "node_selector=nvidia.com/gpu.product=NVIDIA-H100", "pod_resources=cpu=8,memory=64Gi"
    job, launcher = submitted(job_of("accelerator_type=h100-2", *more))
    wait_for(lambda: launcher.poll(job, fresh=True).state == "running", 60, 0.2)
    assert [(x["spec"]["nodeName"], x["status"]["qosClass"]) for x in cluster.items("pods")] == [(wanted, "Guaranteed")]
    own = {"launcher": "kubernetes", "accelerator_type": "h100-8", "kube_context": "admin"}
    notes = [
        str(headrace_in_process("doctor", "tiny", **bucket_settings | own | more).ok()["notes"])
        for more in ({}, {"chips_per_host": 4})
    ]
    assert "Set chips_per_host=4" in notes[0] and "nodes for" not in notes[1] and "libtpu" not in notes[1]


def test_two_hosts_train_with_everything_on_s3_and_the_keys_only_in_a_secret(cluster, s3, micro, digests):
    cluster.add_gpu_node(2)
    cluster.add_gpu_node(2)
    keys = {name: value for name, value in s3.environment.items() if "KEY" in name}
    cluster.create("secrets", {"metadata": {"name": "headrace"}, "stringData": keys})
    s3.upload(micro["dataset_path"], f"{s3.root}/data")
    places = {"dataset_path": f"{s3.root}/data", "base_output_directory": s3.root, "cache_dir": ""}
    own = {"launcher": "kubernetes", "accelerator_type": "l4-4", "chips_per_host": 2, "run_name": "run"}
    settings = micro | places | own | {"eval_split": "none", "data_lanes": 4, "steps": 12}
    assert keys["AWS_SECRET_ACCESS_KEY"] not in headrace("run", "tiny", "--dry-run", **settings).stdout
    done = headrace("train", "tiny", **settings)
    folder = RunFolder(done.ok()["run_dir"])
    assert [line["batch_digest"] for line in read_lines(folder.metrics)] == digests(12) and "2 hosts" in done.stderr
    assert folder.checkpoint_steps() == [12] and cluster.is_empty()
    assert "jax[cuda13]==" in next(cluster.kubelet.containers[0].home.rglob("asked-for.txt")).read_text()


def test_pods_without_keys_for_s3_end_the_run_and_say_so(job_of, cluster, s3):
    cluster.add_gpu_node(1)
    cluster.kubelet.runs_commands = True
    with pytest.raises(HeadraceError, match=r"never wrote to .*Unable to locate credentials.*docs/buckets\.md"):
        run_job(Work(job_of("accelerator_type=l4-1", f"base_output_directory={s3.root}")), print, set())


def test_outside_google_a_pod_reaches_cloud_storage_with_a_key(job_of, cluster, cloud, tmp_path):
    cluster.add_gpu_node(1)
    cluster.kubelet.runs_commands = True
    cluster.kubelet.environment["GCE_METADATA_HOST"] = "127.0.0.1:9"
    private = subprocess.run(["openssl", "genrsa", "2048"], capture_output=True, text=True, check=True).stdout
    key = {"type": "service_account", "client_email": "hosts@p.iam.example", "private_key": private}
    (path := tmp_path / "key.json").write_text(json.dumps(key | {"token_uri": cloud.token_url}))
    secret = {"metadata": {"name": "headrace"}, "stringData": {"GOOGLE_APPLICATION_CREDENTIALS": str(path)}}
    cluster.create("secrets", secret)
    job, launcher = submitted(job_of("accelerator_type=l4-1"))
    wait_for(lambda: launcher.poll(job) and storage.stat(f"{job.path}/host-0.started"), 120, 0.3)
    launcher.release(job)
