"""Takes a slice for a job from the first zone that has one, and gives it back."""

import logging
import time

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError, TransientError
from tpu_jobs.accelerators import parse_slice
from tpu_jobs.cloud.bundle import build_bundle
from tpu_jobs.cloud.launch import Launch
from tpu_jobs.cloud.order import grace_seconds
from tpu_jobs.cloud.provisioner import Provisioner, Sighting, provisioner_for
from tpu_jobs.launching.history import chip_hours_used
from tpu_jobs.launching.job_folder import JobFolder
from tpu_jobs.launching.launcher import Status, Usage
from tpu_jobs.spec import ExitKind, ExitRecord

log = logging.getLogger(__name__)

_LONGEST_POLL_SECONDS = 15
_ROUND_PAUSE_SECONDS = 60
_SECONDS_TO_APPEAR = 60  # a request that was accepted may not be readable at once
_SECONDS_TO_DELETE = 1200


def delete_and_wait(provisioner: Provisioner, name: str, zone: str) -> None:
    """A slice that is half deleted still uses quota, and its hosts can still write into the run's folder."""
    started = time.monotonic()
    while not provisioner.delete(name, zone):
        if (waited := time.monotonic() - started) > _SECONDS_TO_DELETE:
            raise TransientError(f"{name} in {zone} is not deleted yet, and may still cost. Run `headrace sweep`.")
        time.sleep(min(0.2 + waited / 5, _LONGEST_POLL_SECONDS))


def _ended(kind: ExitKind, message: str) -> Status:
    return Status("ended", ending=ExitRecord(kind=kind, message=message))


class CloudLauncher:
    def __init__(self, config: RunConfig) -> None:
        self._config, self._options = config, config.cloud
        self._tpu = parse_slice(config.compute.accelerator_type)
        self._provisioner = provisioner_for(config.compute.launcher, config.cloud.project)
        self.hosts = self._tpu.hosts
        self._submitted = False
        self._launch: Launch | None = None
        self._status, self._changed_at, self._next_poll = Status("unknown"), time.monotonic(), 0.0

    def submit(self, job: JobFolder) -> None:
        if not storage.stat(job.launch):
            storage.write(job.code, build_bundle(self._config.pipeline.dataset_type == "tfds"))
            launch = Launch.first(self._config, chip_hours_used(self._config.run_folder))
            storage.create(job.launch, launch.model_dump_json(indent=1).encode())
        self._submitted = True

    def poll(self, job: JobFolder) -> Status:
        if self._status.state != "ended" and time.monotonic() >= self._next_poll:
            self._launch = launch = Launch.load_if_present(job.launch)
            status = self._advance(job, launch) if launch else Status("unknown")
            if status != self._status:
                self._status, self._changed_at = status, time.monotonic()
            # Often after a change, and rarely once things are steady: the APIs limit requests a minute.
            self._next_poll = time.monotonic() + min((time.monotonic() - self._changed_at) / 20, _LONGEST_POLL_SECONDS)
        return self._status

    def _advance(self, job: JobFolder, launch: Launch) -> Status:
        order = launch.order(self._config, job)
        acting = self._submitted and not storage.stat(job.stop)
        if not launch.requested and acting:
            if time.time() < launch.due_at:
                return Status("waiting", "no zone has capacity; asking again shortly")
            sighting = self._provisioner.create(order)
            (launch := launch.replace(requested=True, due_at=time.time())).save(job.launch)
        else:
            sighting = self._provisioner.look(order)
        if sighting.state == "running":
            return self._running(job, launch)
        if sighting.state == "preempted":
            return _ended("preempted", f"The slice in {launch.zone} was preempted.")
        if launch.running_since or (sighting.state == "absent" and storage.stat(job.heartbeat(0))):
            return self._gone(job, launch)
        return self._not_yet_running(job, launch, sighting, acting)

    def _running(self, job: JobFolder, launch: Launch) -> Status:
        now = time.time()
        if now - (launch.held_until or 0) > _LONGEST_POLL_SECONDS:
            launch.replace(requested=True, running_since=launch.running_since or now, held_until=now).save(job.launch)
        if now - (launch.running_since or now) > launch.deadline_seconds + grace_seconds(self._options):
            return _ended("preempted", "The slice has passed its deadline.")
        return Status("running", f"{self._tpu.name} in {launch.zone}, as {launch.name}")

    def _gone(self, job: JobFolder, launch: Launch) -> Status:
        if any(storage.stat(path) for path in (job.heartbeat(0), job.exit(0))):
            return _ended("lost", f"The slice in {launch.zone}, or one of its hosts, is gone.")
        return _ended(
            "failed",
            f"The slice in {launch.zone} ended without a word from its hosts. "
            f"Check that their service account may read and write {self._config.run_folder.path}.",
        )

    def _not_yet_running(self, job: JobFolder, launch: Launch, sighting: Sighting, acting: bool) -> Status:
        waited, options = time.time() - launch.due_at, self._options
        if sighting.state == "failed":
            return _ended("failed", f"Google Cloud could not create the slice in {launch.zone}: {sighting.detail}.")
        if sighting.state == "absent" and not launch.requested:
            return Status("unknown")
        if sighting.state == "absent" and waited > _SECONDS_TO_APPEAR:
            return _ended("lost", f"The request for a slice in {launch.zone} is gone.")
        if acting and sighting.state in ("no_capacity", "no_quota"):
            return self._next_zone(job, launch, sighting)
        out_of_time = time.time() - launch.submitted_at > options.capacity_wait_seconds
        # With one zone, asking anew would only lose the place in its queue.
        others_wait = len(launch.zones) > 1 and waited > options.zone_wait_seconds
        if acting and sighting.state == "waiting" and (out_of_time or others_wait):
            return self._next_zone(job, launch, Sighting("no_capacity", f"still waiting after {waited:.0f} s"))
        return Status("waiting", f"{self._tpu.name} in {launch.zone} is {sighting.detail or 'requested'}")

    def _next_zone(self, job: JobFolder, launch: Launch, refusal: Sighting) -> Status:
        delete_and_wait(self._provisioner, launch.name, launch.zone)
        refusals = launch.refusals | {launch.zone: (refusal.state, refusal.detail)}
        told = "; ".join(f"{zone}: {detail}" for zone, (_, detail) in refusals.items())
        if [kind for kind, _ in refusals.values()] == ["no_quota"] * len(launch.zones):
            return _ended("failed", f"No quota for {self._tpu.name} ({told}). Ask for more, or set other zones.")
        if time.time() - launch.submitted_at > (patience := self._options.capacity_wait_seconds):
            return _ended(
                "failed",
                f"No capacity for {self._tpu.name} within capacity_wait_seconds={patience:g} ({told}). "
                "Add zones, or run again later.",
            )
        log.info("%s", f"No slice in {launch.zone}: {refusal.detail}.")
        turn = launch.turn + 1
        pause = 0 if turn % len(launch.zones) else min(_ROUND_PAUSE_SECONDS, self._options.zone_wait_seconds)
        launch.replace(turn=turn, due_at=time.time() + pause, requested=False, refusals=refusals).save(job.launch)
        return Status("waiting")

    def release(self, job: JobFolder) -> Usage:
        try:
            launch = Launch.load_if_present(job.launch) or self._launch
        except HeadraceError:  # a bucket that fails must not keep the slice alive
            if not (launch := self._launch):
                raise
        if not launch:
            return Usage(place="")
        held = not self._provisioner.delete(launch.name, launch.zone)
        until = time.time() if held else launch.held_until or 0
        if held:
            log.info("%s", f"Releasing {launch.name} in {launch.zone}.")
            delete_and_wait(self._provisioner, launch.name, launch.zone)
        # A stopped slice that nobody watched has not been billed since: by then it had released itself.
        until = min(until, (launch.held_until or 0) + self._options.unwatched_seconds + grace_seconds(self._options))
        return Usage(launch.zone, until - launch.running_since if launch.running_since else 0, self._tpu.chips)
