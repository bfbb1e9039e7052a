"""Google's real clients against fake services, whose machines really run the startup script and the job."""

import base64
import os
import pathlib
import signal
import threading

import pytest

from headrace import storage
from headrace.run_folder import RunFolder, read_lines
from tests.support import pages
from tests.support.cloud.service import TOKEN
from tests.support.commands import Started, headrace, wait_for
from tests.support.in_process import headrace_in_process
from tpu_jobs.compiling.compilers import libtpu_version
from tpu_jobs.protocol.job_folder import JobFolder

pytestmark = pytest.mark.drill

ENDLESS = {"steps": 10**6, "checkpoint_period": 10**6}


def test_the_flow_on_two_hosts_outlasts_a_full_zone_a_lost_answer_and_two_preemptions(
    run, cloud, emulator, digests, server
):
    cloud.without_capacity, cloud.lose_next_answer, cut = {"us-east5-a"}, True, threading.Event()

    def preempt_at_the_first_save_and_during_the_next_slice_s(method, path, byte_range):
        if method == "POST" and "/checkpoints/10/" in path and len(cloud.machines) == 2:
            cloud.created[-1].preempt()
        if method == "POST" and "/checkpoints/30/weights" in path and len(cloud.machines) == 4:
            log = JobFolder.of_attempt(run.folder, 2).log(1)  # without notice, what is not yet uploaded is lost
            wait_for(lambda: b"Resuming after step" in storage.read_from(log, 0))
            cloud.created[-1].preempt(notice_seconds=0)
            wait_for(lambda: not any(machine.processes() for machine in cloud.machines))
            cut.set()

    emulator.fault = preempt_at_the_first_save_and_during_the_next_slice_s
    settings = {"steps": 40, "checkpoint_period": 10, "zone_wait_seconds": 2, "provisioning_model": "spot"}
    with run.start("queued_resource", "v5p-16", "run", server.environment, **settings) as command:
        summary = command.finish(550).ok()
        assert cloud.is_empty() and not command.group() and cut.is_set()
    assert [each.zone for each in cloud.created] == ["us-east5-a", "us-east5-b"] * 3
    assert [each["kind"] for each in run.endings()] == ["preempted", "preempted", "completed"]
    assert [line["batch_digest"] for line in run.lines()] == digests(40)
    assert summary["attempts"] == 3 and 0 < summary["goodput"] < 1
    paid = summary["paid_seconds"]
    assert sum(paid.values()) == pytest.approx(summary["chip_hours"] * 3600 / 8, abs=5)  # a heartbeat may be stale
    assert min(paid[name] for name in ("setup", "compiling", "training", "saving")) > 0
    assert paid["training"] == pytest.approx(sum(line["seconds"] for line in run.lines()))
    assert summary["stages"]["compile"].get("fits") == (True if libtpu_version() else None)
    assert 0 < summary["chip_hours"] <= 8 * summary["stages"]["train"]["seconds"] / 3600
    logs = server.logs(server.last_flow_run(), until="train: 40 steps")
    assert "Stopped on request" in logs and "2 hosts" in logs and "completed step: 39" in logs

    shown = headrace("logs", run.folder.path, "--host", 1, as_json=False).stdout
    assert shown.count("Resuming after step") == 2 and "Attempt 3 ended as completed" in shown
    told = [logs, shown, *(str(each.body) for each in cloud.created)]
    told += [path.read_text() for machine in cloud.machines for path in machine.home.glob("[cs][oe][nt]*")]
    assert not any(TOKEN in text for text in told) and not list(cloud.machines[0].home.rglob("x"))


def test_in_an_instance_group_one_host_dies_one_hangs_and_the_flow_is_cancelled(run, cloud, digests, server):
    with run.start("compute_engine", "v5p-16", "run", server.environment, **ENDLESS) as command:
        command.wait_for(run.training(1), 0.5)
        cloud.machines[1].power_off()
        run.hurry_to_the_end_of(1)
        command.wait_for(run.training(2), 0.5)
        cloud.machines[3].signal(signal.SIGSTOP)
        run.hurry_to_the_end_of(2)
        command.wait_for(run.training(3), 0.5)
        command.process.terminate()
        assert command.finish().refused(1)["status"] == "cancelled" and cloud.is_empty() and not command.group()
    died, hung, _ = run.endings()
    assert died["kind"] == hung["kind"] == "lost" and "Host 1" in died["message"] and "Host 1" in hung["message"]
    assert run.folder.checkpoint_steps() == [steps := len(run.lines())]
    assert [line["batch_digest"] for line in run.lines()] == digests(steps)


def test_a_killed_flow_is_attached_to_and_can_be_followed_and_cancelled_from_elsewhere(run, cloud):
    cloud.without_capacity, cloud.lose_next_answer = {"us-east5-a"}, True
    with run.start("compute_engine", "v5p-8", **ENDLESS) as first:
        first.wait_for(lambda: cloud.machines, 0.1)
    with (
        Started("logs", run.folder.path, as_json=False) as logs,
        run.start("compute_engine", "v5p-8", **ENDLESS) as second,
    ):
        second.wait_for(run.training(), 0.5)
        assert headrace("sweep", project="p", zones="us-east5-b").ok()["slices"][0]["reason"] == "its run is live"
        no_access = dict.fromkeys(cloud.environment, "http://127.0.0.1:9/")
        cancelled = headrace("cancel", run.folder.path, env=no_access).ok()
        assert cloud.is_empty() and cancelled["steps"] == len(run.lines()) > 0
        result = second.finish()
        assert result.refused(1)["status"] == run.summary()["status"] == "cancelled" and "Attaching" in result.stderr
        assert f"completed step: {cancelled['steps'] - 1}," in logs.finish().stdout
    assert [each.zone for each in cloud.created] == ["us-east5-b"]
    assert not headrace("cancel", run.folder.path).ok()["cancelled"]


def test_a_slice_whose_flow_stays_away_saves_and_releases_itself(run, cloud, clock):
    with run.start("queued_resource", "v5p-8", **ENDLESS, unwatched_seconds=8) as command:
        command.wait_for(run.training(), 0.5)
    wait_for(lambda: clock.advance(8) or cloud.is_empty(), 120, 0.5)
    assert cloud.requests[-1][::2] == ("DELETE", f"Bearer {TOKEN}")
    assert run.folder.checkpoint_steps() == [len(run.lines())]


def test_the_run_stops_at_max_chip_hours_and_asks_for_no_other_slice(run, cloud):
    hours = 4 * 10 / 3600
    for _ in range(2):
        summary = (
            run.start("queued_resource", "v5p-8", **ENDLESS, max_chip_hours=hours).finish().refused(1, "max_chip_hours")
        )
        assert summary["stopped_by"] == "max_chip_hours" and summary["chip_hours"] > 0.9 * hours
        assert len(cloud.created) == 1 and cloud.is_empty()


def test_cancelled_while_waiting_the_request_is_withdrawn(run, cloud):
    cloud.without_capacity = {"us-east5-a"}
    with run.start("queued_resource", "v5p-8") as command:
        command.wait_for(lambda: cloud.resources, 0.1)
        os.killpg(command.process.pid, signal.SIGINT)
        summary = command.finish().refused(1)
    assert (summary["status"], summary["chip_hours"]) == ("cancelled", 0) and cloud.is_empty() and not cloud.machines


def test_a_failed_install_is_shown_and_not_tried_on_another_slice(run, cloud):
    cloud.machine_environment["PACKAGE_INDEX_IS_DOWN"] = "1"
    result = run.start("compute_engine", "v5p-8").finish()
    result.refused(1, "could not install the job")
    assert "Failed to fetch the package index" in result.stderr and len(cloud.created) == 1 and cloud.is_empty()


@pytest.mark.parametrize("launcher", ["queued_resource", "compute_engine"])
def test_a_slice_works_on_s3_with_keys_that_are_only_in_a_secret(run, cloud, s3, micro, digests, launcher):
    s3.upload(micro["dataset_path"], f"{s3.root}/data")
    own = {"dataset_path": f"{s3.root}/data", "host_secret": "keys", "steps": 3}
    if launcher == "queued_resource":  # the other has its runs in the other cloud
        own |= {"base_output_directory": s3.root, "cache_dir": ""}
    run.start(launcher, "v5p-8", "run", **own).finish().refused(2, "There is no projects/p/secrets/keys")
    assert not cloud.created

    lines = [f'export {name}="{value}"' for name, value in s3.environment.items() if "KEY" in name]
    as_saved = "\r\n".join(["\ufeff# the team's keys", *lines, "", "NOTE=it's $(touch x) #1"]).encode()
    secret = "/v1/projects/p/secrets/keys"
    cloud.catalogue[secret] = {"name": secret}
    cloud.catalogue[f"{secret}/versions/latest:access"] = {"payload": {"data": base64.b64encode(as_saved).decode()}}
    folder = RunFolder(run.start(launcher, "v5p-8", **own).finish().ok()["run_dir"])
    assert [line["batch_digest"] for line in read_lines(folder.metrics)] == digests(3) and cloud.is_empty()
    assert folder.checkpoint_steps() == [3] and not [*cloud.machines[0].home.rglob("x")]
    kept = [
        str(cloud.created[0].body).encode(),
        *(x.read_bytes() for x in cloud.machines[0].home.iterdir() if x.is_file()),
    ]
    assert not any(s3.environment["AWS_SECRET_ACCESS_KEY"].encode() in each for each in kept)


def test_hosts_that_may_not_read_their_secret_say_so(run, cloud):
    run.start("compute_engine", "v5p-8", host_secret="keys").finish().refused(1, "secretmanager.secretAccessor")
    assert len(cloud.created) == 1 and cloud.is_empty()


def test_a_model_in_a_bucket_is_scored_on_a_slice(run, cloud, bucket_settings):
    here = {key: value for key, value in bucket_settings.items() if key not in ("project", "zones")}
    trained = headrace_in_process("train", "tiny", **here | {"eval_split": "auto"}, steps=2).ok()
    slice_ = {"launcher": "queued_resource", "accelerator_type": "v5p-8", "project": "p", "zones": "us-east5-a"}
    scored = headrace("evaluate", trained["run_dir"], **slice_).ok()
    assert scored["sets"]["eval"] == pytest.approx(trained["evaluations"]["eval"], rel=1e-4)
    assert len(cloud.created) == 1 and cloud.is_empty() and storage.stat(scored["document_scores"]["eval"])


def test_a_slice_trains_on_a_folder_of_pages_as_they_are_redacted_here(run, bucket_settings, emulator):
    for at in range(60):
        storage.write(f"{emulator.root}/docs/{at % 3}/{at}.md", f"Ask kim@example.org. {pages.prose(at, 4)}".encode())
    own = {"dataset_path": f"{emulator.root}/docs", "redact": "email", "steps": 4}
    run.start("queued_resource", "v5p-8", **own).finish().ok()
    redacted, plain = (
        headrace_in_process("batches", "tiny", **bucket_settings | own | more).ok()["batch_digests"]
        for more in ({}, {"redact": ""})
    )
    assert [line["batch_digest"] for line in run.lines()] == redacted != plain


_UV = pathlib.Path(__file__).parents[4] / ".tools/bin/uv"


@pytest.mark.slow
@pytest.mark.parametrize("cloud", [_UV], indirect=True)
def test_the_pinned_packages_install_from_the_package_index(run, cloud):
    cloud.machine_environment |= {name: value for name, value in os.environ.items() if name.startswith(("UV_", "SSL_"))}
    assert run.start("queued_resource", "v5p-8", steps=3).finish().ok()["steps"] == 3 and cloud.is_empty()
    assert list(cloud.machines[0].home.glob("venv/lib/*/site-packages/jaxlib"))
    assert storage.stat(f"{run.folder.jobs}/0001/code.tar.gz")


def test_pause_releases_a_compute_engine_slice_and_delete_ends_the_paused_command(run, cloud, server):
    with run.start("compute_engine", "v5p-8", "run", server.environment, **ENDLESS) as command:
        command.wait_for(run.training(), 0.5)
        server.pause(flow_run := server.run_named(run.name))
        command.wait_for(server.has_saved_for_a_pause(flow_run), 0.5)
        assert cloud.is_empty() and run.folder.checkpoint_steps() == [len(run.lines())]
        server.delete(flow_run)
        assert command.finish().refused(1)["status"] == "cancelled"
