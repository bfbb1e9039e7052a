"""Getting and losing a slice, without a job on it."""

import io
import json
import tarfile
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from configs.loader import load_config
from headrace import storage
from headrace.errors import HeadraceError, SettingsError
from tasks.stages.preflight import check_cloud, check_settings
from tests.support.cloud.resources import TICK, Fate
from tests.support.commands import headrace, wait_for
from tests.support.meters import heard
from tests.support.slices import ON_GS, started, submitted
from tpu_jobs.bundle import build_bundle
from tpu_jobs.launchers.cloud import api, compute_engine, queued_resource
from tpu_jobs.launchers.cloud.launcher import CloudLauncher
from tpu_jobs.launchers.cloud.slices import Launch
from tpu_jobs.launchers.sweep import sweep
from tpu_jobs.protocol.job_folder import JobFolder, retry_through_outage
from tpu_jobs.protocol.spec import ExitRecord
from tpu_jobs.watching import control
from tpu_jobs.watching.attempts import Cancelled, Work, run_job

KINDS = [("queued_resource", "v5p-16"), ("compute_engine", "v5p-8"), ("compute_engine", "v5p-16")]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    """The fake finishes an operation at once, and Google takes seconds."""
    quick = types.SimpleNamespace(sleep=lambda seconds: time.sleep(seconds / 10), monotonic=time.monotonic)
    for module in (compute_engine, queued_resource):
        monkeypatch.setattr(module, "time", quick)
    monkeypatch.setattr(api.call.retry, "sleep", quick.sleep)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.drill
def test_refused_quota_fails_at_once_with_each_zone_s_words(spec, cloud, kind):
    cloud.without_quota = {"us-east5-a", "us-east5-b"}
    with pytest.raises(HeadraceError, match=r"No quota for v5p.*us-east5-a: .*exceeded.*us-east5-b: ") as raised:
        run_job(Work(spec(*kind)), print, set())
    assert raised.type is HeadraceError and cloud.is_empty() and not cloud.created


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.drill
def test_waiting_for_capacity_times_out_and_leaves_nothing(spec, cloud, kind):
    cloud.without_capacity = {"us-east5-a", "us-east5-b"}
    with pytest.raises(HeadraceError, match="No capacity .* capacity_wait_seconds=3"):
        run_job(Work(spec(*kind, "zone_wait_seconds=1", "capacity_wait_seconds=3")), print, set())
    assert cloud.is_empty()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.drill
def test_submitting_twice_takes_one_slice_and_preemption_is_told_from_deletion(spec, cloud, kind):
    cloud.without_quota, cloud.lose_next_answer = {"us-east5-a"}, True
    started(spec(*kind))
    job, launcher = started(spec(*kind))
    (resource,) = cloud.created
    storage.write(f"{job.path}/host-0.started", b"")
    resource.preempt(0)
    assert wait_for(lambda: launcher.poll(job).exit_record).kind == "preempted"
    assert launcher.release(job).place == "us-east5-b" and cloud.is_empty()
    assert CloudLauncher(spec(*kind).config).poll(job).exit_record.kind == "lost"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.drill
def test_a_slice_that_fails_while_it_is_provisioned_is_asked_for_in_the_next_zone(spec, cloud, kind):
    cloud.fates = [Fate(ready_after=0.5, fails=True)]
    started(spec(*kind))
    assert [each.zone for each in cloud.created] == ["us-east5-a", "us-east5-b"]
    assert not any(each.zone == "us-east5-a" for each in cloud.resources.values())


@pytest.mark.parametrize("refusal", ["closed_queues", "without_queue"])
def test_a_zone_whose_queue_is_not_for_us_is_passed_over_until_every_zone_says_so(spec, cloud, refusal):
    setattr(cloud, refusal, {"us-east5-a", "us-east5-b"})
    with pytest.raises(HeadraceError, match=r"us-east5-a: .*[Qq]ueue.*us-east5-b: .*set other zones"):
        run_job(Work(spec(*KINDS[0], "run_name=refused")), print, set())
    setattr(cloud, refusal, {"us-east5-a"})
    started(spec(*KINDS[0]))
    assert [each.zone for each in cloud.created] == ["us-east5-b"]


def test_a_group_keeps_trying_by_itself_and_runs_only_once_its_topology_is_active(spec, cloud):
    cloud.without_capacity, cloud.fates = {"us-east5-a"}, [Fate(topology_after=1.5)]
    threading.Timer(2, cloud.without_capacity.clear).start()
    started(spec(*KINDS[2]))
    assert [each.topology for each in cloud.created] == ["ACTIVE"]


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.drill
def test_flex_start_waits_for_capacity_within_google_s_limits_and_asks_again_when_it_expires(spec, cloud, kind):
    cloud.without_capacity = {"us-east5-a"}
    job, launcher = submitted(spec(*kind, "provisioning_model=flex_start", "zones=us-east5-a", "zone_wait_seconds=1"))
    wait_for(lambda: "PENDING" in launcher.poll(job).detail, 20)
    cloud.created[0].deleted = True
    with mock.patch("tpu_jobs.launchers.cloud.launcher._SECONDS_TO_APPEAR", 1):
        wait_for(lambda: launcher.poll(job).state == "waiting" and len(cloud.created) == 2, 20)
    cloud.without_capacity = set()
    wait_for(lambda: launcher.poll(job).state == "running", 20)
    assert "FLEX_START" in json.dumps(launcher.dry_run().requests)


def test_the_sweep_finds_a_slice_that_does_not_echo_its_labels(spec, cloud, emulator):
    cloud.forgets_labels = True
    live, ended = (started(spec(*KINDS[0], f"run_name={name}"))[0] for name in ("live", "ended"))
    storage.write(ended.outcome, b"{}")
    elsewhere = sweep(spec(*KINDS[0], f"base_output_directory={emulator.root}/other").config)
    assert len(cloud.resources) == len(elsewhere.errors) == 2 and "base_output_directory" in elsewhere.errors[0]
    assert {each.job: each.stray for each in sweep(spec(*KINDS[0]).config).slices} == {
        live.path: False,
        ended.path: True,
    }
    assert [*cloud.resources.values()] == cloud.created[:1]


def test_a_failed_install_is_tried_again_only_if_the_same_code_has_been_installed_before(spec):
    first, launcher = submitted(spec(*KINDS[0]))
    launcher.submit(second := JobFolder.of_attempt(spec(*KINDS[0]).config.run_folder, 2))
    failed = ExitRecord(kind="crashed", message="A host could not install the job.")
    assert launcher.explain(second, 0, failed).kind == "crashed"
    storage.write(first.heartbeat(0), b"{}")
    assert launcher.explain(second, 0, failed).kind == "lost"
    storage.write(first.code, b"another release")
    assert launcher.explain(second, 0, failed).kind == "crashed"


@pytest.mark.drill
def test_a_zone_that_is_down_is_passed_over_and_a_busy_read_does_not_end_the_run(spec, cloud):
    cloud.broken_zones = {"us-east5-a"}
    job, launcher = submitted(spec(*KINDS[0], "zone_wait_seconds=2"))
    wait_for(lambda: retry_through_outage(lambda: launcher.poll(job)).state == "running", 60)
    cloud.refusals = [("GET", 429, "Quota exceeded for quota group 'default'"), ("GET", 503, "No capacity to serve")]
    assert launcher.poll(job, fresh=True).state == "running" and not cloud.refusals
    assert {each.zone for each in cloud.created} == {"us-east5-b"}


def test_a_flex_start_instance_that_fails_while_it_waits_says_why(spec, cloud):
    cloud.without_capacity = {"us-east5-a"}
    job, launcher = submitted(spec(*KINDS[1], "provisioning_model=flex_start", "zones=us-east5-a"))
    launcher.poll(job)
    (operation,) = cloud._operations.values()
    operation |= {
        "status": "DONE",
        "error": {"errors": [{"code": "CONDITION_NOT_MET", "message": "Policy forbids it"}]},
    }
    cloud.created[0].deleted = True
    assert "Policy forbids it" in wait_for(lambda: launcher.poll(job).exit_record, 20).message


def test_a_slice_that_came_up_in_part_is_billed_can_be_cancelled_and_its_zone_goes_last(spec, cloud):
    cloud.fates, wanted = [Fate(ready_after=10**6)], spec(*KINDS[2])
    job, launcher = submitted(wanted)
    wait_for(lambda: "starting" in launcher.poll(job).detail, 20)
    storage.write(f"{job.path}/host-1.started", b"")
    Launch.load(job.launch).replace(withdrawing=True).save(job.launch)
    storage.write(job.stop, b"")
    assert launcher.poll(job, fresh=True).state == "ended" and launcher.release(job).seconds > 0 and cloud.is_empty()
    CloudLauncher(wanted.config).submit(second := JobFolder.of_attempt(wanted.config.run_folder, 2))
    assert Launch.load(second.launch).zone == "us-east5-b"


def test_a_slice_whose_hosts_never_report_is_not_bought_again(spec, cloud):
    with pytest.raises(HeadraceError, match="service account"):
        run_job(Work(spec(*KINDS[0], "stall_timeout_seconds=1")), print, set())
    assert len(cloud.created) == 1 and cloud.is_empty()


@pytest.mark.drill
def test_two_flows_go_through_the_zones_together_and_take_one_slice(spec, cloud):
    cloud.without_capacity, job = {"us-east5-a"}, spec(*KINDS[0], "zone_wait_seconds=1")
    with ThreadPoolExecutor(2) as pool:
        flows = [pool.submit(run_job, Work(job), print, set()) for _ in range(2)]
        wait_for(lambda: cloud.created and cloud.created[-1].state == "ACTIVE")
        control.cancel(job.config.run_folder)
    assert [type(flow.exception()) for flow in flows] == [Cancelled] * 2
    assert [each.zone for each in cloud.created] == ["us-east5-a", "us-east5-b"] and cloud.is_empty()


def as_of_a_later_release(job):
    stored = json.loads(storage.read(job.spec))
    stored["config"]["cloud"]["slices"] = 2
    stored["config"]["cloud"]["provisioning_model"] = "calendar"
    stored["config"]["curation"] = {"languages": ["en"]}
    storage.write(job.spec, json.dumps(stored | {"format_version": 2}).encode())


@pytest.mark.parametrize("later", [False, True])
def test_cancel_releases_the_slice_itself_when_no_flow_is_left(spec, cloud, clock, later):
    job, _ = started(wanted := spec(*KINDS[0]))
    if later:
        as_of_a_later_release(job)
    with ThreadPoolExecutor(1) as pool:
        cancelled = pool.submit(control.cancel, wanted.config.run_folder)
        wait_for(lambda: clock.advance(30) or cancelled.done(), pause=0.5)
    assert cancelled.result() and cloud.is_empty()


@pytest.mark.drill
def test_the_sweep_command_releases_a_stray_of_a_later_release(spec, cloud):
    job, _ = started(spec(*KINDS[0]))
    as_of_a_later_release(job)
    storage.write(job.lease, str(time.time() - 7200).encode())
    answer = headrace("sweep", project="p", zones="us-east5-a").ok()
    found = {"name": cloud.created[0].name, "zone": "us-east5-a", "job": job.path}
    assert answer == {"slices": [found | {"stray": True, "reason": "no flow watches its job"}], "dry_run": False}
    assert cloud.is_empty()


@pytest.mark.drill
def test_the_sweep_releases_strays_and_nothing_else(spec, cloud, emulator):
    names = ["live", "ended", "unwatched", "removed", "unreadable"]
    jobs = {name: started(spec(*kind, f"run_name={name}"))[0] for name, kind in zip(names, KINDS * 2)}
    storage.write(jobs["ended"].outcome, b"{}")
    storage.write(jobs["unwatched"].lease, str(time.time() - 7200).encode())
    storage.remove(jobs["removed"].path)
    emulator.fault = lambda method, path, byte_range: 403 if "unreadable" in path else None
    theirs = {"tpu": {"nodeSpec": [{"node": {"acceleratorType": "v5p-8", "metadata": {"headrace-job": "gs://b/x"}}}]}}
    cloud.create("/v2/projects/p/locations/us-east5-a/queuedResources", theirs | {"name": "headrace-theirs-a"})
    cloud.create("/compute/v1/projects/p/zones/us-east5-a/instances", {"name": "headrace-web-a"})
    config, before = spec(*KINDS[0]).config, len(cloud.resources)

    listed = sweep(config, dry_run=True)
    time.sleep(3 * TICK)
    assert len(cloud.resources) == before and len(listed.errors) == 1
    assert {each.job.split("/")[-3] for each in listed.slices if each.stray} == {"ended", "unwatched", "removed"}
    with heard() as steps:
        assert sweep(config).slices == listed.slices
    assert [each[1:3] for each in steps["releasing"]] == [(done, 3) for done in range(4)]  # kept ones would be no pace
    assert [*cloud.resources.values()] == [cloud.created[at] for at in (0, 4, 5, 6)]

    emulator.heal()
    cloud.disabled_apis = {"compute"}
    assert (len((swept := sweep(config)).warnings), swept.errors) == (2, [])
    cloud.disabled_apis = {"v2"}
    assert "disabled" in sweep(config).errors[0]


def test_preflight_names_a_bucket_that_cannot_be_written_and_an_api_that_is_off(spec, cloud, emulator):
    config = spec(*KINDS[0]).config
    assert check_cloud(config).hosts == 2 and not any(storage.list_folder(config.run_folder.path))
    cloud.disabled_apis = {"v2"}
    with pytest.raises(HeadraceError, match="No permission in the project p: This API"):
        check_cloud(config)
    emulator.fault = lambda method, path, byte_range: 403 if method == "POST" else None
    with pytest.raises(HeadraceError, match="No permission for gs://"):
        check_cloud(config)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["project=", "zones="], "needs project.*\n.*needs zones"),
        (["dataset_path=data", "cache_dir=cache"], "cache_dir is /.*\n.*dataset_path is /"),
        (["dataset_path=s3://b/a"], "dataset_path is s3://b/a, .*cannot reach. Put it on gs://.*host_secret"),
        (["grain_train_files=gs://b/a*,1;b*,1"], "grain_train_files is /.*cannot reach"),
        (["load_parameters_path=/runs/a"], "load_parameters_path is /runs/a"),
        (["accelerator_type=v4-8"], "Set launcher=queued_resource"),
        (["provisioning_model=reserved"], "needs the name"),
        (["launcher=queued_resource", "provisioning_model=flex_start"], "needs launcher=compute_engine"),
        (["launcher=kubernetes", "service_account=a@p.iam"], "name a ServiceAccount"),
        (["launcher=kubernetes", "namespace=My_Team"], "namespace=My_Team"),
        (["launcher=queued_resource", "chips_per_host=4"], "need launcher=compute_engine"),
        (["launcher=queued_resource", "disk_gb=200"], "need launcher=compute_engine"),
        (["accelerator_type=v6e-16", "chips_per_host=8"], "a host of v6e-16 has 4"),
        (["libtpu_flags=xla_fast=true"], "is not a flag"),
        (["zones=us-east5"], "not a zone"),
        (["labels=Team=ML"], "lower-case"),
        (["labels=managed-by=me"], "its own slices"),
    ],
)
def test_wrong_cloud_settings_are_named(overrides, words):
    with pytest.raises(SettingsError, match=words):
        check_settings(load_config([*ON_GS, "launcher=compute_engine", "accelerator_type=v6e-8", *overrides]))


@pytest.mark.drill
def test_a_dry_run_prints_the_requests_and_sends_none(cloud, emulator):
    chosen = ["network=n", "subnetwork=s", "service_account=a@p.iam", "labels=team=ml", "external_ips=false"]
    queued = ["launcher=queued_resource", "accelerator_type=v5e-16", "provisioning_model=spot"]
    answer = headrace("run", *ON_GS, *chosen, *queued, "run_name=my$run", "--dry-run").ok()
    resource = answer["requests"][0]["body"]["queuedResource"]
    node = resource["tpu"]["nodeSpec"][0]["node"]
    assert resource["spot"] == {} and node["labels"] == {"team": "ml", "managed-by": "headrace"}
    assert (node["acceleratorType"], node["runtimeVersion"]) == ("v5litepod-16", "v2-alpha-tpuv5-lite")
    assert node["networkConfig"] == {"network": "n", "subnetwork": "s"} and node["serviceAccount"]["email"] == "a@p.iam"
    assert node["metadata"]["startup-script"] == answer["startup_script"] and "my$run" not in answer["startup_script"]
    reserved = ["launcher=compute_engine", "accelerator_type=v6e-16", "provisioning_model=reserved", "reservation=mine"]
    shown = headrace("train", *ON_GS, *chosen, *reserved, "--dry-run", as_json=False).stdout
    assert all(word in shown for word in ('"4x4"', "ct6e-standard-4t", '"mine"', '"targetSize": 4', "#!/bin/bash"))
    assert not cloud.requests


def test_the_bundle_holds_the_running_code_and_exact_versions():
    with tarfile.open(fileobj=io.BytesIO(build_bundle(with_tensorflow=False))) as archive:
        pins = dict(line.split("==") for line in archive.extractfile("requirements.txt").read().decode().split())
        assert {"tpu_jobs/host.py", "configs/presets/tiny.yaml"} < {*archive.getnames()}
    assert {"jax[tpu]", "jaxlib", "tensorstore"} < {*pins} and not {"prefect", "tensorflow", "headrace"} & {*pins}
