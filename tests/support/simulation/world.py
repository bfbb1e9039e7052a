"""The fake services, the bucket and the hosts on one controlled clock. This one has no faults but those it is given."""

import math

from headrace.errors import TransientError
from tests.support.cloud.apis import GoogleApis
from tests.support.cloud.resources import Refused
from tests.support.simulation.bucket import MemoryBucket
from tests.support.simulation.cluster import ClusterApi
from tests.support.simulation.hosts import Luck, Trainer

_SECONDS_OF_GCSFS_RETRIES = 31


class Killed(BaseException):
    """Raised at each call of a watcher that has died, so that its `finally` blocks change nothing."""


class World(GoogleApis):
    tick_seconds, bad_data_at, longest_run_seconds = 10, math.inf, 3 * 86400
    unknown_flags = ()  # to its libtpu

    def __init__(self, spec, speeds, steps):
        super().__init__()
        self.spec, self.config, self.speeds, self.steps = spec, spec.config, speeds, steps
        self.bucket, self.cluster = MemoryBucket(self._call_storage), ClusterApi(self)
        self.trainers, self.checkpoints, self.journal, self.leased_job = [], [], [], None
        self.seconds = self.paid_seconds = 0.0
        self.poll_seconds, self.is_watcher_dead, self.is_ticking = 10, False, False
        self._ticked_until = 0.0

    def now(self):
        return 1e9 + self.seconds

    def note(self, text):
        self.journal.append(f"{self.seconds / 60:7.1f} min  {text}")

    def note_checkpoint(self, step):
        self.checkpoints.append(step)
        self.note(f"(the checkpoint of step {step} is whole)")

    # A world with faults overrides these.

    def luck(self):
        return Luck()

    def storage_is_down(self):
        return False

    def api_is_down(self):
        return False

    def before_call(self):
        if self.is_watcher_dead:
            raise Killed

    def loses_answer(self):
        return False

    def between_polls(self):
        """What other processes do."""

    def build(self, resource):
        self.trainers.append(trainer := Trainer(self, resource, luck := self.luck()))
        self.note(f"({resource.name} is provisioned: {resource.fate}, {luck})")
        return trainer.hosts

    def release_from_inside(self, resource):
        if self.config.compute.launcher != "kubernetes" and not self.api_is_down():
            resource.deleted = True

    def _tick(self):
        self.tick()
        self.trainers = [each for each in self.trainers if each.resource.path in self.resources]
        for trainer in self.trainers:
            trainer.tick()
        assert sum(each.is_live for each in self.trainers) <= 1, "two jobs are live"
        self.paid_seconds += self.tick_seconds * sum(each.resource.stage < 5 for each in self.trainers)
        if self.leased_job and not self.storage_is_down():
            self.leased_job.renew_lease()

    def advance(self, seconds):
        end, self.is_ticking = self.seconds + seconds, True
        assert end < self.longest_run_seconds, "the run never ends"
        while self._ticked_until + self.tick_seconds <= end:
            self.seconds = self._ticked_until = self._ticked_until + self.tick_seconds
            self._tick()
        self.seconds, self.is_ticking = end, False

    def sleep(self, seconds):
        """A watcher that polls each second would make a thousand runs take hours, so it polls less often here."""
        self.before_call()
        self.advance(self.poll_seconds if seconds <= 1 else seconds)
        self.between_polls()

    def _call(self, request):
        self.before_call()
        answer = request()
        self.before_call()
        # The client asks again, and hears of its own first request.
        return request() if self.loses_answer() else answer

    def _call_storage(self, request):
        if self.is_ticking:
            return request()
        if self.storage_is_down():
            self.before_call()
            self.advance(_SECONDS_OF_GCSFS_RETRIES)
            raise TransientError("Cloud Storage keeps failing.")
        return self._call(request)

    def serve(self, method, path, query, body):
        """The status and body of an API's answer."""
        api = self.cluster if self.config.compute.launcher == "kubernetes" else self
        self.before_call()
        try:
            if self.api_is_down():
                raise Refused(503, "The service is currently unavailable.")
            answer = api.answer(method, path, query, body)
            self.before_call()
            if self.loses_answer():
                raise Refused(504, "Deadline exceeded")
            return 200, answer
        except Refused as refusal:
            error = {"code": refusal.code, "message": refusal.message}
            return refusal.code, error | {"error": error}

    def left_behind(self):
        return [*self.resources, *self.cluster.services]
