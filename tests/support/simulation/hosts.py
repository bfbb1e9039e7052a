"""A model of what runs on a slice: the hosts' scripts and supervisors, and the trainer that they share."""

import math
from typing import NamedTuple

from headrace import storage
from headrace.run_folder import PROGRESS_FILE
from tests.support.cloud import libtpu
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import ExitRecord, Heartbeat, JobResult, JobSpec
from tpu_jobs.training.loop import SaveTimer

_STOPPED = ExitRecord(kind="preempted", message="The job was told to stop.")
ABORTED = ExitRecord(kind="crashed", message="The trainer ended with SIGABRT.")
_BAD_CHIP = ExitRecord(kind="crashed", message="JaxRuntimeError: UNKNOWN: TPU initialization failed: open(/dev/vfio/0)")
BAD_DATA = ExitRecord(kind="data", message="A record is damaged.")
_JAX_HEARTBEAT_SECONDS, _GRACE_SECONDS = 100, 120


class Speeds(NamedTuple):
    """In seconds."""

    install: float
    restore: float
    compile: float
    step: float
    pause_to_save: float
    write: float


class Luck(NamedTuple):
    """What befalls a slice, in seconds from when its hosts are made."""

    preempted_after: float = math.inf
    notice_seconds: float = 30
    host_dies_after: float = math.inf
    hangs_after: float = math.inf
    has_bad_chip: bool = False
    fails_at_step: float = math.inf  # counted from where this slice starts; 0 is before the first
    failure: ExitRecord = ABORTED


class Host:
    def __init__(self, trainer, number):
        self._trainer, self._world, self._job, self.number = trainer, trainer.world, trainer.job, number
        self.is_on = self.has_died = False
        self.installed_at = self.ended_at = self.record = None
        self._lease, self._lease_at = None, math.inf

    def boot(self):
        self.is_on = True

    def power_off(self):
        self.is_on = False

    def give_notice(self, runs_script):
        self._trainer.is_asked_to_stop |= self.supervises
        return lambda: self.supervises

    @property
    def supervises(self):
        return self.is_on and not self.ended_at and self._world.now() >= (self.installed_at or math.inf)

    def tick(self):
        world, job, now = self._world, self._job, self._world.now()
        if not self.is_on:
            return
        if self.ended_at:
            return world.release_from_inside(self._trainer.resource) if now > self.ended_at + _GRACE_SECONDS else None
        if world.storage_is_down():
            self._lease_at = now
        elif not self.installed_at:
            storage.write(f"{job.path}/host-{self.number}.started", b"")
            self.installed_at = now + world.speeds.install
        elif self.record:
            self.record.save(job.exit(self.number))
            self.ended_at = now
        elif self.supervises:
            self._trainer.heartbeat(now - self.installed_at).save(job.heartbeat(self.number))
            if (lease := storage.stat(job.lease)) != self._lease or self._lease_at == math.inf:
                self._lease, self._lease_at = lease, now
            is_abandoned = now - self._lease_at > world.config.cloud.unwatched_seconds
            self._trainer.is_asked_to_stop |= job.is_stopped() or is_abandoned


class Trainer:
    def __init__(self, world, resource, luck):
        self.world, self.resource, self.job = world, resource, JobFolder(resource.metadata["headrace-job"])
        self.hosts, self._luck = [Host(self, number) for number in range(resource.hosts)], luck
        self.made_at = self._active_at = world.now()
        self.is_asked_to_stop, self._steps, self._writing, self._alone_since = False, None, None, None
        self._life = self._live()

    def heartbeat(self, seconds):
        steps = {"steps_done": int(self._steps or 0), "steps_planned": 0 if self._steps is None else self.world.steps}
        return Heartbeat(seconds=seconds, quiet_seconds=self.world.now() - self._active_at, **steps)

    @property
    def is_live(self):
        """It may write into the run's folder."""
        return any(host.supervises for host in self.hosts)

    def _end(self, record, *hosts):
        for host in hosts or self.hosts:
            if host.supervises and not host.record:
                host.record = record

    def _pause(self, seconds):
        end = self.world.now() + seconds
        while self.world.now() < end:
            yield

    def _save(self):
        while self._writing:
            yield
        yield from self._pause(self.world.speeds.pause_to_save)
        self._writing = int(self._steps), self.world.now() + self.world.speeds.write

    def _live(self):
        world, timer = self.world, SaveTimer(self.world.config)
        if self._luck.has_bad_chip:
            return self._end(_BAD_CHIP, self.hosts[-1])
        flags = JobSpec.load(self.job.spec).libtpu_environment()["LIBTPU_INIT_ARGS"]
        if complaint := libtpu.complaint(world.config.compute.accelerator_type, flags, world.unknown_flags):
            return self._end(ExitRecord.of_error(RuntimeError(f"Unable to initialize backend 'tpu': {complaint}")))
        first = world.config.run_folder.steps_saved()
        yield from self._pause(world.speeds.restore * bool(first) + world.speeds.compile)
        if self._luck.fails_at_step == 0:
            return self._end(self._luck.failure, self.hosts[-1])
        self._steps = first
        timer.start(world.now())
        while self._steps < world.steps and not self.is_asked_to_stop:
            yield
            self._steps = min(self._steps + world.tick_seconds / world.speeds.step, world.steps)
            if self._steps > world.bad_data_at:
                return self._end(BAD_DATA)
            if self._steps >= first + self._luck.fails_at_step:
                yield  # a supervisor's last heartbeat comes before its exit record
                return self._end(self._luck.failure, self.hosts[-1])
            if timer.is_due(world.now()):
                yield from self._save()
                timer.note_save(world.now())
        yield from self._save()
        while self._writing:
            yield
        unscored = {"train_loss": 1, "evaluations": {}, "tally": {}, "positions": 0, "sample": None}
        result = JobResult(steps=int(self._steps), stopped_by="steps", **unscored)
        self._end(ExitRecord(kind="completed", result=result) if result.steps == world.steps else _STOPPED)

    def _meet_its_luck(self, age):
        if age > self._luck.preempted_after and self.resource.notice_seconds is None:
            self.resource.preempt(self._luck.notice_seconds)
        if age > self._luck.host_dies_after and self.hosts[-1].supervises:
            self.hosts[-1].is_on, self.hosts[-1].has_died = False, True

    def _work(self, now):
        if self._writing and now >= self._writing[1]:
            for mark in (PROGRESS_FILE, "commit_success.txt"):
                storage.write(f"{self.world.config.run_folder.checkpoint(self._writing[0])}/{mark}", b"")
            self.world.note_checkpoint(self._writing[0])
            self._writing = None
        self._active_at = now
        next(self._life, None)

    def tick(self):
        now, hosts = self.world.now(), self.hosts
        self._meet_its_luck(now - self.made_at)
        is_hung = now - self.made_at > self._luck.hangs_after
        if any(host.record or host.has_died for host in hosts):
            self._alone_since = self._alone_since or now
            if now > self._alone_since + _JAX_HEARTBEAT_SECONDS:
                self._end(ABORTED)
        elif self.is_asked_to_stop and (self._steps is None or is_hung):
            self._end(_STOPPED)
        elif self.world.storage_is_down() or not all(host.supervises for host in hosts):
            self._active_at = now
        elif not is_hung:
            self._work(now)
        for host in hosts:
            host.tick()
