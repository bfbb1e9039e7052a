"""Getting and losing pods under the real control plane, without a job in them."""

import json
import threading
import time

import pytest
import yaml

from headrace import storage
from headrace.errors import HeadraceError
from tests.support.commands import headrace, wait_for
from tests.support.in_process import headrace_in_process
from tests.support.slices import started, submitted
from tpu_jobs.launchers import launcher_for
from tpu_jobs.launchers.sweep import sweep
from tpu_jobs.protocol.spec import Heartbeat, placement_of
from tpu_jobs.watching.attempts import Work, run_job

pytestmark = pytest.mark.drill


def ending(job, launcher):
    return wait_for(lambda: launcher.poll(job, fresh=True).exit_record, 60, 0.2)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (
            ["accelerator_type=v6e-16", "capacity_wait_seconds=4"],
            "No capacity .* unschedulable .*0/2 nodes are available",
        ),
        (["image=registry.example/gone:1"], "image cannot be pulled .*gone:1: not found"),
        (["service_account=nobody"], 'no pod can be made .*serviceaccount "nobody" not found'),
        (["queue=night", "capacity_wait_seconds=2"], "No capacity .* it is queued"),
        (["kube_context=stranger"], 'User "stranger" cannot .*docs/kubernetes.md'),
        (["kube_context=other"], "No cluster is known.*other"),
    ],
)
def test_a_job_that_cannot_start_says_why_and_leaves_nothing(job_of, cluster, overrides, words):
    cluster.add_slice()
    cluster.kubelet.missing_images = {"registry.example/gone:1"}
    with pytest.raises(HeadraceError, match=words):
        run_job(Work(job_of(*overrides)), print, set())
    assert cluster.is_empty()


@pytest.mark.parametrize(
    ("event", "has_trained", "kind", "words"),
    [
        ("eviction", True, "preempted", "a pod was evicted"),
        ("memory", False, "failed", "lack of memory"),
        ("memory", True, "lost", "lack of memory"),
        ("deadline", True, "preempted", "passed its deadline"),
    ],
)
def test_each_way_to_lose_a_pod_is_told_apart_even_afterwards(job_of, cluster, event, has_trained, kind, words):
    cluster.add_slice()
    job, launcher = started(job_of(*(["max_slice_hours=0.001"] if event == "deadline" else [])))
    Heartbeat(seconds=1, quiet_seconds=0, steps_done=0, steps_planned=10 * has_trained).save(job.heartbeat(0))
    if event == "eviction":
        cluster.evict(cluster.kubelet.containers[1])
    if event == "memory":
        cluster.kubelet.containers[1].run_out_of_memory()
    wait_for(lambda: "Failed" in [each["type"] for each in cluster.items("jobs")[0]["status"].get("conditions", [])])
    record = ending(job, launcher)
    assert record.kind == kind and words in record.message
    assert launcher.release(job).place == f"headrace/{cluster.namespace}" and cluster.is_empty()


def test_a_queued_job_waits_for_kueue_and_is_preempted_when_kueue_takes_it_back(job_of, cluster):
    cluster.add_slice()
    job, launcher = submitted(job_of("queue=night", "labels=team=ml"))
    wait_for(lambda: "queued" in launcher.poll(job).detail)
    labels = cluster.items("jobs")[0]["metadata"]["labels"]
    assert (labels["kueue.x-k8s.io/queue-name"], labels["team"]) == ("night", "ml") and not cluster.items("pods")
    cluster.suspend(False)
    wait_for(lambda: launcher.poll(job).state == "running", 60)
    (service,), pods = cluster.items("services"), cluster.items("pods")
    assert service["spec"]["clusterIP"] == "None" and {pod["spec"]["subdomain"] for pod in pods} == {
        service["metadata"]["name"]
    }
    storage.write(f"{job.path}/host-0.started", b"")
    cluster.suspend(True)
    assert "Kueue suspended it" in ending(job, launcher).message


def test_two_jobs_get_a_whole_slice_each_and_the_sweep_releases_only_the_stray(job_of, cluster):
    jobs = [submitted(job_of(f"run_name={name}")) for name in ("live", "stray")]
    wait_for(lambda: all("unschedulable" in launcher.poll(job).detail for job, launcher in jobs), 60)
    cluster.add_slice()
    cluster.add_slice()
    wait_for(lambda: all(launcher.poll(job).state == "running" for job, launcher in jobs), 60)
    pools = {(pod["spec"]["subdomain"], pod["spec"]["nodeName"][:-2]) for pod in cluster.items("pods")}
    storage.write(jobs[1][0].lease, str(time.time() - 7200).encode())
    swept = sweep(job_of().config)
    assert len(pools) == 2 and {each.job: each.stray for each in swept.slices} == {
        jobs[0][0].path: False,
        jobs[1][0].path: True,
    }
    assert [len(cluster.items(kind)) for kind in ("jobs", "services", "pods")] == [1, 1, 2]

    # The job is still found when the user has gone on to another context and namespace.
    cluster.plane.write_kubeconfig(cluster.kubeconfig, "stranger", "default")
    launcher_for(placement_of(jobs[0][0])).release(jobs[0][0])
    assert cluster.is_empty()


@pytest.mark.parametrize("payment", ["spot", "flex_start", "reserved reservation=mine"])
def test_the_dry_run_needs_no_cluster_and_the_cluster_takes_what_it_prints(cluster, payment):
    settings = (
        f"dataset_path=gs://b/d base_output_directory=gs://b/r accelerator_type=v5e-16 provisioning_model={payment}"
    )
    arguments = "run", "tiny", "launcher=kubernetes", *settings.split(), "--dry-run"
    job, _ = headrace(*arguments, env={"KUBECONFIG": "/nonexistent"}).ok()["requests"]
    pod = cluster.create("jobs?dryRun=All&fieldValidation=Strict", job["body"])["spec"]["template"]["spec"]
    assert {"tpu-v5-lite-podslice", "4x4"} < {*pod["nodeSelector"].values()} and job["body"]["spec"]["completions"] == 4
    assert pod["containers"][0]["resources"]["limits"] == {"google.com/tpu": "4"}


def test_the_doctor_asks_the_cluster_and_creates_nothing(cluster, bucket_settings):
    def doctor(**changes):
        slice_ = {"launcher": "kubernetes", "accelerator_type": "v5p-16", "zones": ""}
        answer = headrace_in_process("doctor", "tiny", **bucket_settings | slice_ | changes).json
        return {each["name"]: each["detail"] + each["fix"] for each in answer["checks"] if not each["ok"]}, answer[
            "notes"
        ]

    missed, notes = doctor()
    assert not missed and "may not list nodes" in str(notes)
    assert "may not create jobs, get jobs" in doctor(kube_context="stranger")[0]["permissions"]
    missed, notes = doctor(kube_context="admin", service_account="hosts", queue="night")
    assert "kubectl create serviceaccount hosts" in missed["the pods' service account"] and "the queue" in missed
    assert "0 of the 2 needed" in str(notes) and cluster.is_empty()
    assert '"nowhere" not found' in doctor(kube_context="admin", namespace="nowhere")[0]["the cluster accepts the Job"]


def test_pods_that_may_not_use_the_bucket_end_the_run_with_their_error(job_of, cluster, emulator):
    cluster.add_slice()
    cluster.kubelet.runs_commands = True
    emulator.fault = lambda method, path, byte_range: 403 if ".started" in path else None
    with pytest.raises(HeadraceError, match="never wrote to .*service account.*HTTP Error 403"):
        run_job(Work(job_of()), print, set())
    assert len(cluster.kubelet.containers) <= 2 and cluster.is_empty()


def test_a_token_that_could_not_be_renewed_once_does_not_end_the_run(job_of, cluster, tmp_path):
    token = {"token": "headrace-token", "expirationTimestamp": "2020-01-01T00:00:00Z"}
    credential = {"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential", "status": token}
    (stored := tmp_path / "credential").write_text(json.dumps(credential))
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["users"][1]["user"] = {
        "exec": {"apiVersion": credential["apiVersion"], "command": "cat", "args": [str(stored)]}
    }
    cluster.kubeconfig.write_text(yaml.safe_dump(config))
    job, launcher = submitted(job_of())
    launcher.poll(job)
    stored.write_text(json.dumps(credential).replace("headrace-token", "expired"))
    threading.Timer(2, stored.write_text, [json.dumps(credential)]).start()
    assert launcher.poll(job, fresh=True).state == "waiting" and "headrace-token" in stored.read_text()
