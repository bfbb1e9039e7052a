"""Kueue, Autopilot, Workload Identity and GKE's node pools, played on the real control plane."""

import pytest

from headrace.errors import HeadraceError, SettingsError
from tasks.doctor import examine
from tasks.stages.preflight import check_cloud
from tests.support.cloud import gke
from tests.support.commands import wait_for
from tests.support.slices import started, submitted
from tpu_jobs.launchers import launcher_for
from tpu_jobs.protocol.spec import placement_of
from tpu_jobs.watching.attempts import Work, run_job

pytestmark = pytest.mark.drill


@pytest.fixture(scope="module")
def kueue(control_plane):
    gke.install_kueue(control_plane)


def queued(spec, cluster, **queue):
    job, launcher = submitted(spec)
    launcher.poll(job)
    gke.act_as_kueue(cluster, **queue)
    return lambda: launcher.poll(job, fresh=True)


def findings(config):
    return {each.name: each for each in examine(config)}


def test_a_queue_that_covers_only_tpus_admits_the_job(job_of, cluster, kueue):
    cluster.add_slice()
    status = queued(job_of("queue=night"), cluster)
    wait_for(lambda: status().state == "running", 20, 0.2)


def test_a_queued_job_shows_kueue_s_reason_or_the_permission_that_hides_it(job_of, cluster, kueue):
    status = queued(job_of("queue=night"), cluster, has_quota=False)
    assert status().state == "waiting" and "insufficient unused quota for google.com/tpu" in status().detail
    (role,) = cluster.items("roles")
    of_the_last_release = {"rules": [rule for rule in role["rules"] if "workloads" not in rule["resources"]]}
    cluster.plane.ask("PATCH", f"{cluster.path('roles')}/headrace", of_the_last_release)
    wait_for(lambda: "may not list workloads" in status().detail, 20, 0.2)
    assert status().state == "waiting"


def test_a_job_that_its_queue_can_never_admit_fails_at_once(job_of, cluster, kueue):
    status = queued(job_of("queue=night", "disk_gb=50"), cluster)
    assert "ephemeral-storage unavailable in ClusterQueue" in status().exit_record.message


def test_autopilot_takes_a_slice_of_several_hosts_and_too_small_a_disk_is_refused_beforehand(job_of, cluster):
    gke.act_as_autopilot(cluster)
    cluster.add_slice()
    with pytest.raises(SettingsError, match=r"1 GB of disk.*disk_gb=\d+"):
        check_cloud(job_of().config)
    check_cloud((spec := job_of("disk_gb=50")).config)
    assert cluster.is_empty()
    started(spec)
    assert cluster.items("pods")[0]["spec"]["containers"][0]["resources"]["limits"]["ephemeral-storage"] == "50Gi"


def test_eight_chips_on_two_nodes_are_named_by_the_doctor_and_used_with_chips_per_host(job_of, cluster):
    cluster.add_slice(2, "2x4", "tpu-v6e-slice")
    nodes = findings(job_of("accelerator_type=v6e-8", "kube_context=admin").config)["nodes for v6e-8"]
    assert "chips_per_host=4" in nodes.fix
    job, launcher = started(job_of("accelerator_type=v6e-8", "chips_per_host=4"))
    assert len(cluster.kubelet.containers) == launcher_for(placement_of(job)).hosts == 2
    assert launcher.release(job).chips == 8 and cluster.is_empty()


def test_a_bucket_without_uniform_access_is_refused_unless_the_pods_act_as_a_google_account(job_of, cluster):
    linked = {"name": "linked", "annotations": {"iam.gke.io/gcp-service-account": "hosts@p.iam.gserviceaccount.com"}}
    cluster.create("serviceaccounts", {"metadata": linked})
    fix = "gcloud storage buckets update gs://bucket --uniform-bucket-level-access"
    with gke.uniform_access(False):
        assert any(each.ok is False and fix in each.fix for each in findings(job_of().config).values())
        with pytest.raises(SettingsError, match=fix):
            check_cloud(job_of().config)
        check_cloud(job_of("service_account=linked").config)


def test_a_pod_that_the_bucket_refuses_passes_its_words_on(job_of, cluster):
    cluster.add_slice()
    cluster.kubelet.runs_commands = True
    with gke.uniform_access(False), pytest.raises(HeadraceError, match="412.*requires that Uniform Bucket Level"):
        run_job(Work(job_of()), print, set())
    assert cluster.is_empty()
