"""Takes a slice for a job from the first zone that has one, and gives it back."""

import contextlib
import functools
import logging
import pkgutil
import time
from typing import ClassVar

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError, TransientError
from headrace.schema import DamagedFileError
from tpu_jobs.accelerators import Slice
from tpu_jobs.bundle import bundle_for
from tpu_jobs.launchers.cloud.failures import ZONE_REFUSALS, SliceStatus, classify
from tpu_jobs.launchers.cloud.slices import BOOT_DISK_GB, Launch, Provisioner, SliceRequest, grace_seconds, script
from tpu_jobs.launchers.interface import Check, DryRun, Launcher, Status, checked
from tpu_jobs.protocol.history import Usage, chip_hours_used
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import ExitKind, ExitRecord, Heartbeat

log = logging.getLogger(__name__)

_LONGEST_POLL_SECONDS = 15
_ROUND_PAUSE_SECONDS = 60
_SECONDS_TO_APPEAR = 60  # a request that was accepted may not be readable at once
_SECONDS_TO_START = 3600
_SECONDS_TO_DELETE = 1200

# By launcher. Imported on demand, as each client takes seconds.
PROVISIONERS = {
    "queued_resource": "tpu_jobs.launchers.cloud.queued_resource:QueuedResources",
    "compute_engine": "tpu_jobs.launchers.cloud.compute_engine:ComputeEngine",
}


def delete_and_wait(provisioner: Provisioner, name: str, zone: str) -> None:
    """A slice that is half deleted still uses quota, and its hosts can still write into the run's folder."""
    started = time.monotonic()
    while not provisioner.delete(name, zone):
        waited = time.monotonic() - started
        if waited > _SECONDS_TO_DELETE:
            raise TransientError(f"{name} in {zone} is not deleted yet, and may still cost. Run `headrace sweep`.")
        time.sleep(min(0.2 + waited / 5, _LONGEST_POLL_SECONDS))


def _ended(kind: ExitKind, message: str) -> Status:
    return Status("ended", exit_record=ExitRecord(kind=kind, message=message))


def _launch_of(job: JobFolder) -> Launch | None:
    with contextlib.suppress(DamagedFileError):  # as that of a local attempt reads
        return Launch.load_if_present(job.launch)
    return None


def _got_to_its_steps(job: JobFolder) -> bool:
    heartbeat = Heartbeat.load_if_present(job.heartbeat(0))
    return bool(heartbeat and heartbeat.steps_planned)


def _has_installed_before(job: JobFolder) -> bool:
    def bundle(attempt: JobFolder) -> str | None:
        return file.stamp if (file := storage.stat(attempt.code)) else None

    own = bundle(job)
    return any(bundle(each) == own and storage.stat(each.heartbeat(0)) for each in job.earlier())


def _was_partly_up(job: JobFolder) -> bool:
    with contextlib.suppress(HeadraceError):  # a bucket that fails must not keep the slice alive
        return job.hosts_have_reported()
    return False


class CloudLauncher(Launcher):
    needed_settings: ClassVar[tuple[str, ...]] = ("accelerator_type", "project", "zones")
    place_settings: ClassVar[tuple[str, ...]] = ("project", "zones")
    """That say where its slices are. Without any, they are in the cluster that the environment names."""
    remote = True
    reaches: ClassVar[tuple[storage.Backend, ...]] = (storage.GCS,)  # other buckets need `host_secret`
    ships_code = True
    rents_slice = True
    _advice_without_capacity = "Add zones, or run again later."
    _shortest_poll_seconds = 0.0

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self._options = config.cloud
        self._submitted = False
        self._launch: Launch | None = None
        self._status = Status("unknown")
        self._changed_at = time.monotonic()
        self._next_poll = 0.0

    @functools.cached_property
    def provisioner(self) -> Provisioner:
        connect = pkgutil.resolve_name(PROVISIONERS[self._config.compute.launcher])
        return connect(self._options.project)  # type: ignore[no-any-return]

    @property
    def hosts(self) -> int:
        return self.slice.hosts

    def zones(self) -> tuple[str, ...]:
        return self._options.zones

    def first_request(self, zone: str, devices: Slice | None = None) -> SliceRequest:
        job, devices = JobFolder.of_attempt(self._config.run_folder, 1), devices or self.slice
        return Launch.first(self._config, (zone,), devices.chips, 0).slice_request(self._config, job, devices)

    def _request(self, launch: Launch, job: JobFolder) -> SliceRequest:
        return launch.slice_request(self._config, job, self.slice)

    def dry_run(self) -> DryRun:
        wanted = self.first_request(self._options.zones[0])
        scripts = {name: script(name) for name in ("startup", "shutdown")} | {"bootstrap": storage.bootstrap_program()}
        return DryRun(wanted.zone, self.provisioner.requests(wanted), scripts)

    def _zones_that_fail(self) -> dict[str, HeadraceError]:
        errors = {}
        for zone in self.zones():
            try:
                self.provisioner.list_slices(zone)
            except HeadraceError as error:
                errors[zone] = error
        if len(errors) == len(self.zones()):
            # If one of them is only down, that is worth waiting for.
            raise max(errors.values(), key=lambda error: isinstance(error, TransientError))
        return errors

    def check_access(self) -> None:
        self._zones_that_fail()

    def _needs_secret(self, path: str) -> bool:
        return not storage.is_local(path) and storage.backend_of(path) not in self.reaches

    def out_of_reach(self, name: str, path: str) -> str | None:
        problem = super().out_of_reach(name, path)
        if not self._needs_secret(path):
            return problem
        return None if self._options.host_secret else f"{problem} Or give them keys in host_secret (docs/buckets.md)."

    def check_bucket(self, bucket: str) -> None:
        if self._needs_secret(bucket):
            from tpu_jobs.launchers.cloud.doctor import require_secret

            require_secret(self._options)

    def disk_gb(self) -> float:
        return self._options.disk_gb or BOOT_DISK_GB

    def diagnose(self) -> list[Check]:
        from tpu_jobs.launchers.cloud.doctor import diagnose

        is_queued = self._config.compute.launcher == "queued_resource"
        enable = f"gcloud services enable {'tpu' if is_queued else 'compute'}.googleapis.com"
        fix = f"Log in, and run `{enable} --project {self._options.project}`. docs/tpu.md lists the roles needed."
        access = checked("the API answers", self.check_access, fix)
        if not access.ok:
            return [access]
        failing = self._zones_that_fail()
        misses = [Check(zone, False, str(error), f"Take {zone} out of zones.") for zone, error in failing.items()]
        requests = [self.first_request(zone) for zone in self.zones() if zone not in failing]
        return [access, *misses, *diagnose(requests, is_queued)]

    def _zones_in_turn(self, job: JobFolder) -> tuple[str, ...]:
        """A zone whose last slice came up and did not work goes to the end."""
        zones = self.zones()
        for before in job.earlier()[:1]:
            launch = _launch_of(before) if before.hosts_have_reported() else None
            if launch and launch.zone in zones and not _got_to_its_steps(before):
                after = zones.index(launch.zone) + 1
                return zones[after:] + zones[:after]
        return zones

    def _first_launch(self, job: JobFolder) -> Launch:
        """A zone that will not show its slices is never asked for one, which nobody could follow or release."""
        refusals = {}
        for zone, error in self._zones_that_fail().items():
            if not isinstance(error, TransientError):
                refusals[zone] = "refused", str(error).rstrip(".")
                log.warning("%s", f"{zone} is left out. {error}")
        zones = tuple(zone for zone in self._zones_in_turn(job) if zone not in refusals)
        used = chip_hours_used(self._config.run_folder)
        return Launch.first(self._config, zones, self.slice.chips, used).replace(refusals=refusals)

    def submit(self, job: JobFolder) -> None:
        if not storage.stat(job.launch):
            if self.ships_code:
                storage.write(job.code, bundle_for(self._config))
            launch = self._first_launch(job)
            storage.create(job.launch, launch.model_dump_json(indent=1).encode())
        self._submitted = True

    def explain(self, job: JobFolder, host: int, record: ExitRecord) -> ExitRecord:
        if "could not install" in record.message and _has_installed_before(job):
            return record.replace(kind="lost")  # the package index is down, or the network
        seen = classify("host", record.message)
        if record.kind != "crashed" or seen.state != "lost":
            return record
        log_path = job.tpu_log(host) if storage.stat(job.tpu_log(host)) else job.log(host)
        return ExitRecord(kind="lost", message=f"{seen.detail.rstrip('.')}. Host {host}'s log is {log_path}.")

    def poll(self, job: JobFolder, fresh: bool = False) -> Status:
        if self._status.state == "ended" or (time.monotonic() < self._next_poll and not fresh):
            return self._status
        self._launch = launch = Launch.load_if_present(job.launch)
        try:
            status = self._advance(job, launch) if launch else Status("unknown")
        except TransientError:
            if self._status.state != "running":  # heartbeats can tell about a running job
                raise
            status = self._status
        if status != self._status:
            self._status, self._changed_at = status, time.monotonic()
        # Often after a change, and rarely once things are steady: the APIs limit requests a minute.
        pause = max((time.monotonic() - self._changed_at) / 20, self._shortest_poll_seconds)
        self._next_poll = time.monotonic() + min(pause, _LONGEST_POLL_SECONDS)
        return status

    def _advance(self, job: JobFolder, launch: Launch) -> Status:
        wanted = self._request(launch, job)
        may_request = self._submitted and not job.is_stopped()
        if launch.withdrawing and job.is_stopped():
            return _ended("preempted", "The job was told to stop before it had started.")
        if launch.withdrawing:
            return self._next_zone(job, launch) if may_request else Status("waiting")
        if not launch.requested and may_request and not job.hosts_have_reported():
            if time.time() < launch.due_at:
                return Status("waiting", "no zone has capacity; asking again shortly")
            seen = self._ask_for(wanted, launch)
            launch = launch.replace(requested=True, due_at=time.time())
            launch.save(job.launch)
        else:
            seen = self.provisioner.status(wanted)
        if seen.state == "running":
            return self._running(job, launch)
        if seen.state == "held":
            return Status("waiting", seen.detail)
        if launch.running_since or seen.state in ("crashed", "cancelled"):
            return self._gone(job, launch, seen)
        # Some hosts start while the slice is provisioned, and a slice may come and go while nobody watches.
        if seen.state not in ("waiting", "starting") and job.hosts_have_reported():
            return self._gone(job, launch, seen)
        return self._not_yet_running(job, launch, seen, may_request)

    def _ask_for(self, wanted: SliceRequest, launch: Launch) -> SliceStatus:
        try:
            return self.provisioner.create(wanted)
        except TransientError as error:
            if len(launch.zones) == 1 or time.time() - launch.due_at < self._options.zone_wait_seconds:
                raise
            return SliceStatus("no_capacity", str(error))  # it may be only this zone that is down

    def _running(self, job: JobFolder, launch: Launch) -> Status:
        now = time.time()
        if self._submitted and now - (launch.held_until or 0) > _LONGEST_POLL_SECONDS:
            launch.replace(requested=True, running_since=launch.running_since or now, held_until=now).save(job.launch)
        if now - (launch.running_since or now) > launch.deadline_seconds + grace_seconds(self._options):
            return _ended("preempted", "The slice has passed its deadline.")
        return Status("running", f"{self.slice.name} in {launch.zone}, as {launch.name}")

    def _gone(self, job: JobFolder, launch: Launch, seen: SliceStatus) -> Status:
        why = f": {seen.detail}" if seen.detail else ""
        stopped = seen.state in ("stopping", "preempted")
        if seen.state == "cancelled":
            return _ended("failed", f"Somebody has cancelled the job in {launch.zone}{why}. Run again to resume.")
        if seen.state == "node_failed":
            return _ended("lost", f"A node of the slice in {launch.zone} has failed{why}.")
        if seen.state in ("failed", "out_of_memory") and not _got_to_its_steps(job):
            return _ended("failed", f"The slice in {launch.zone} failed{why}.")
        if not job.hosts_have_reported():
            # A host that cannot reach the bucket shuts down, which looks like a preemption.
            is_likely = self._options.provisioning_model == "spot" or job.attempt == 1
            record = self.never_reported(job, stopped and is_likely)
            return _ended(record.kind, f"{record.message} Then {seen.detail}." if seen.detail else record.message)
        if stopped:
            return _ended("preempted", f"The slice in {launch.zone} was preempted{why}.")
        return _ended("lost", f"The slice in {launch.zone}, or one of its hosts, is gone{why}.")

    def _seconds_to_start(self) -> float:
        return _SECONDS_TO_START

    def _has_waited_enough(self, job: JobFolder, launch: Launch, seen: SliceStatus) -> bool:
        now = time.time()
        if seen.state in ("starting", "stopping"):
            if not launch.starting_since:
                launch.replace(starting_since=now).save(job.launch)
            return now - (launch.starting_since or now) > self._seconds_to_start()
        # With one zone, asking anew would only lose the place in its queue.
        others_wait = len(launch.zones) > 1 and now - launch.due_at > self._options.zone_wait_seconds
        return others_wait or now - launch.submitted_at > self._options.capacity_wait_seconds

    def _not_yet_running(self, job: JobFolder, launch: Launch, seen: SliceStatus, may_request: bool) -> Status:
        waited = time.time() - launch.due_at
        if seen.state in ("failed", "out_of_memory"):
            return _ended("failed", f"The slice could not be started in {launch.zone}: {seen.detail}.")
        if seen.state == "absent" and not launch.requested:
            return Status("unknown")
        may_appear = seen.state == "absent" and waited < _SECONDS_TO_APPEAR
        pending = may_appear or seen.state in ("waiting", "starting", "stopping")
        if not may_request or (pending and not self._has_waited_enough(job, launch, seen)):
            return Status(
                "waiting", f"{self.slice.name} in {launch.zone} is {seen.state}: {seen.detail or 'requested'}"
            )
        why = seen.detail or ("the request is gone" if seen.state == "absent" else "it was taken back before it ran")
        if pending:
            why = f"still {seen.state} after {waited:.0f} s: {seen.detail or 'requested'}"
        refusal = seen.state if seen.state in ZONE_REFUSALS else "no_capacity", why
        log.info("%s", f"No slice in {launch.zone}: {refusal[1]}.")
        launch = launch.replace(withdrawing=True, refusals=launch.refusals | {launch.zone: refusal})
        launch.save(job.launch)
        return self._next_zone(job, launch)

    def _next_zone(self, job: JobFolder, launch: Launch) -> Status:
        delete_and_wait(self.provisioner, launch.name, launch.zone)
        if job.hosts_have_reported():  # their files would be taken for those of the next slice's hosts
            return _ended("lost", f"The slice in {launch.zone} never came up whole: {launch.refusals[launch.zone][1]}.")
        reasons = "; ".join(f"{zone}: {detail}" for zone, (_, detail) in launch.refusals.items())
        answers = [launch.refusals.get(zone, ("waiting", "")) for zone in launch.zones]
        if all(kind == "no_quota" for kind, _ in answers):
            return _ended("failed", f"No quota for {self.slice.name} ({reasons}). Ask for more, or set other zones.")
        if all(kind in ZONE_REFUSALS for kind, _ in answers):
            is_invalid = all(words.startswith(("HTTP 400", "HTTP 404")) for _, words in answers)
            problem = f"Every zone refused {self.slice.name} ({reasons}). Run `headrace doctor`, or set other zones."
            return _ended("settings" if is_invalid else "failed", problem)
        timeout = self._options.capacity_wait_seconds
        if time.time() - launch.submitted_at > timeout:
            problem = f"No capacity for {self.slice.name} within capacity_wait_seconds={timeout:g} ({reasons})."
            return _ended("failed", f"{problem} {self._advice_without_capacity}")
        if Launch.load(job.launch).turn == launch.turn:  # another flow that watches too may have gone on already
            launch.next_turn(min(_ROUND_PAUSE_SECONDS, self._options.zone_wait_seconds)).save(job.launch)
        return Status("waiting")

    def release(self, job: JobFolder) -> Usage:
        try:
            launch = Launch.load_if_present(job.launch) or self._launch
        except HeadraceError:  # a bucket that fails must not keep the slice alive
            if not self._launch:
                raise
            launch = self._launch
        if not launch:
            return Usage(place="")
        # A slice that has stopped by itself was billed only until about when it was last seen.
        wanted = self._request(launch, job)
        billed = self._status.state == "running" or self.provisioner.status(wanted).state == "running"
        until = time.time() if billed else launch.held_until or 0
        since = launch.running_since
        if not since and launch.starting_since and _was_partly_up(job):
            since = launch.starting_since
            until = min(time.time(), launch.starting_since + _SECONDS_TO_START)
        if launch.running_since:
            log.info("%s", f"Releasing {launch.name} in {launch.zone}.")
        delete_and_wait(self.provisioner, launch.name, launch.zone)
        return Usage(launch.zone, until - since if since else 0, self.slice.chips, since)
