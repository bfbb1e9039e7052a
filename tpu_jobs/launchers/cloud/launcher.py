"""Takes a slice for a job from the first zone that has one, and gives it back."""

import functools
import json
import logging
import pkgutil
import time

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError, TransientError
from tpu_jobs.accelerators import Slice, parse_slice
from tpu_jobs.bundle import build_bundle
from tpu_jobs.launchers.cloud.launch import Launch
from tpu_jobs.launchers.cloud.slices import Provisioner, SliceStatus, grace_seconds, script
from tpu_jobs.launchers.interface import DryRun, Launcher, Status, never_reported
from tpu_jobs.records.history import Usage, chip_hours_used
from tpu_jobs.records.job_folder import JobFolder
from tpu_jobs.records.spec import ExitKind, ExitRecord

log = logging.getLogger(__name__)

_LONGEST_POLL_SECONDS = 15
_ROUND_PAUSE_SECONDS = 60
_SECONDS_TO_APPEAR = 60  # a request that was accepted may not be readable at once
_SECONDS_TO_START, _SECONDS_TO_DELETE = 3600, 1200


# By launcher. Imported on demand, as each client takes seconds.
PROVISIONERS = {
    "queued_resource": "tpu_jobs.launchers.cloud.queued_resource:QueuedResources",
    "compute_engine": "tpu_jobs.launchers.cloud.compute_engine:ComputeEngine",
}


def provisioner_for(launcher: str, project: str) -> Provisioner:
    return pkgutil.resolve_name(PROVISIONERS[launcher])(project)  # type: ignore[no-any-return]


def delete_and_wait(provisioner: Provisioner, name: str, zone: str) -> None:
    """A slice that is half deleted still uses quota, and its hosts can still write into the run's folder."""
    started = time.monotonic()
    while not provisioner.delete(name, zone):
        if (waited := time.monotonic() - started) > _SECONDS_TO_DELETE:
            raise TransientError(f"{name} in {zone} is not deleted yet, and may still cost. Run `headrace sweep`.")
        time.sleep(min(0.2 + waited / 5, _LONGEST_POLL_SECONDS))


def _ended(kind: ExitKind, message: str) -> Status:
    return Status("ended", exit_record=ExitRecord(kind=kind, message=message))


class CloudLauncher(Launcher):
    needed_settings = ("accelerator_type", "project", "zones")
    remote = rents_slice = True

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self._options = config.cloud
        self._submitted = False
        self._launch: Launch | None = None
        self._status, self._changed_at, self._next_poll = Status("unknown"), time.monotonic(), 0.0

    @functools.cached_property
    def _tpu(self) -> Slice:
        return parse_slice(self._config.compute.accelerator_type)

    @functools.cached_property
    def _provisioner(self) -> Provisioner:
        return provisioner_for(self._config.compute.launcher, self._options.project)

    @property
    def hosts(self) -> int:
        return self._tpu.hosts

    def dry_run(self) -> DryRun:
        job = JobFolder.of_attempt(self._config.run_folder, 1)
        wanted = Launch.first(self._config, 0).slice_request(self._config, job)
        style = {"use_integers_for_enums": False, "always_print_fields_with_no_presence": False}
        requests = [
            {"type": type(message).__name__, "body": json.loads(type(message).to_json(message, **style))}
            for message in self._provisioner.requests(wanted)
        ]
        return DryRun(wanted.zone, requests, {name: script(name) for name in ("startup", "shutdown")})

    def check_access(self) -> None:
        self._provisioner.list_slices(self._options.zones[0])

    def submit(self, job: JobFolder) -> None:
        if not storage.stat(job.launch):
            extra = "eval" if self._config.training.eval_tasks else ""
            storage.write(job.code, build_bundle(self._config.pipeline.dataset_type == "tfds", extra))
            launch = Launch.first(self._config, chip_hours_used(self._config.run_folder))
            storage.create(job.launch, launch.model_dump_json(indent=1).encode())
        self._submitted = True

    def poll(self, job: JobFolder, fresh: bool = False) -> Status:
        if self._status.state == "ended" or (time.monotonic() < self._next_poll and not fresh):
            return self._status
        self._launch = launch = Launch.load_if_present(job.launch)
        try:
            status = self._advance(job, launch) if launch else Status("unknown")
        except TransientError:
            if (status := self._status).state != "running":  # heartbeats can tell about a running job
                raise
        if status != self._status:
            self._status, self._changed_at = status, time.monotonic()
        # Often after a change, and rarely once things are steady: the APIs limit requests a minute.
        self._next_poll = time.monotonic() + min((time.monotonic() - self._changed_at) / 20, _LONGEST_POLL_SECONDS)
        return status

    def _advance(self, job: JobFolder, launch: Launch) -> Status:
        wanted = launch.slice_request(self._config, job)
        may_request = self._submitted and not job.is_stopped()
        if launch.withdrawing:
            return self._next_zone(job, launch) if may_request else Status("waiting")
        if not launch.requested and may_request:
            if time.time() < launch.due_at:
                return Status("waiting", "no zone has capacity; asking again shortly")
            seen = self._provisioner.create(wanted)
            (launch := launch.replace(requested=True, due_at=time.time())).save(job.launch)
        else:
            seen = self._provisioner.status(wanted)
        if seen.state == "running":
            return self._running(job, launch)
        unseen = seen.state == "absent" and job.hosts_have_reported()  # it came and went while nobody watched
        if seen.state == "preempted" or launch.running_since or unseen:
            return self._gone(job, launch, seen.state == "preempted")
        return self._not_yet_running(job, launch, seen, may_request)

    def _running(self, job: JobFolder, launch: Launch) -> Status:
        now = time.time()
        if self._submitted and now - (launch.held_until or 0) > _LONGEST_POLL_SECONDS:
            launch.replace(requested=True, running_since=launch.running_since or now, held_until=now).save(job.launch)
        if now - (launch.running_since or now) > launch.deadline_seconds + grace_seconds(self._options):
            return _ended("preempted", "The slice has passed its deadline.")
        return Status("running", f"{self._tpu.name} in {launch.zone}, as {launch.name}")

    def _gone(self, job: JobFolder, launch: Launch, stopped: bool) -> Status:
        # A host that cannot reach the bucket shuts down, which looks like a preemption. Spot gets a second chance.
        before = JobFolder.of_attempt(self._config.run_folder, job.attempt - 1)
        excused = stopped and self._options.provisioning_model == "spot"
        if not job.hosts_have_reported() and not (excused and (job.attempt == 1 or before.hosts_have_reported())):
            return Status("ended", exit_record=never_reported(job))
        if stopped:
            return _ended("preempted", f"The slice in {launch.zone} was preempted.")
        return _ended("lost", f"The slice in {launch.zone}, or one of its hosts, is gone.")

    def _has_waited_enough(self, job: JobFolder, launch: Launch, seen: SliceStatus) -> bool:
        now = time.time()
        if seen.state == "starting":
            if not launch.starting_since:
                launch.replace(starting_since=now).save(job.launch)
            return now - (launch.starting_since or now) > _SECONDS_TO_START
        # With one zone, asking anew would only lose the place in its queue.
        others_wait = len(launch.zones) > 1 and now - launch.due_at > self._options.zone_wait_seconds
        return others_wait or now - launch.submitted_at > self._options.capacity_wait_seconds

    def _not_yet_running(self, job: JobFolder, launch: Launch, seen: SliceStatus, may_request: bool) -> Status:
        waited = time.time() - launch.due_at
        if seen.state == "failed":
            return _ended("failed", f"Google Cloud could not create the slice in {launch.zone}: {seen.detail}.")
        if seen.state == "absent" and not launch.requested:
            return Status("unknown")
        if seen.state == "absent" and waited > _SECONDS_TO_APPEAR:
            return _ended("lost", f"The request for a slice in {launch.zone} is gone.")
        refused = seen.state in ("no_capacity", "no_quota")
        if not may_request or not (refused or self._has_waited_enough(job, launch, seen)):
            return Status("waiting", f"{self._tpu.name} in {launch.zone} is {seen.detail or 'requested'}")
        refusal = tuple(seen) if refused else ("no_capacity", f"still waiting after {waited:.0f} s")
        log.info("%s", f"No slice in {launch.zone}: {refusal[1]}.")
        launch = launch.replace(withdrawing=True, refusals=launch.refusals | {launch.zone: refusal})
        launch.save(job.launch)
        return self._next_zone(job, launch)

    def _next_zone(self, job: JobFolder, launch: Launch) -> Status:
        delete_and_wait(self._provisioner, launch.name, launch.zone)
        reasons = "; ".join(f"{zone}: {detail}" for zone, (_, detail) in launch.refusals.items())
        if sum(kind == "no_quota" for kind, _ in launch.refusals.values()) == len(launch.zones):
            return _ended("failed", f"No quota for {self._tpu.name} ({reasons}). Ask for more, or set other zones.")
        if time.time() - launch.submitted_at > (timeout := self._options.capacity_wait_seconds):
            problem = f"No capacity for {self._tpu.name} within capacity_wait_seconds={timeout:g} ({reasons})."
            return _ended("failed", f"{problem} Add zones, or run again later.")
        if Launch.load(job.launch).turn == launch.turn:  # another flow that watches too may have gone on already
            launch.next_turn(min(_ROUND_PAUSE_SECONDS, self._options.zone_wait_seconds)).save(job.launch)
        return Status("waiting")

    def release(self, job: JobFolder) -> Usage:
        try:
            launch = Launch.load_if_present(job.launch) or self._launch
        except HeadraceError:  # a bucket that fails must not keep the slice alive
            if not (launch := self._launch):
                raise
        if not launch:
            return Usage(place="")
        # A slice that has stopped by itself was billed only until about when it was last seen.
        wanted = launch.slice_request(self._config, job)
        billed = self._status.state == "running" or self._provisioner.status(wanted).state == "running"
        until = time.time() if billed else launch.held_until or 0
        if launch.running_since:
            log.info("%s", f"Releasing {launch.name} in {launch.zone}.")
        delete_and_wait(self._provisioner, launch.name, launch.zone)
        return Usage(launch.zone, until - launch.running_since if launch.running_since else 0, self._tpu.chips)
