"""One run in a world whose faults follow from a seed, and what must hold however they fall."""

import collections
import contextlib
import math
import random

from headrace.errors import DataError
from tests.support.cloud.resources import Fate
from tests.support.simulation.hosts import Luck, Speeds
from tests.support.simulation.wiring import living_in
from tests.support.simulation.world import Killed, World
from tests.support.slices import spec_for
from tpu_jobs.launchers.sweep import sweep
from tpu_jobs.protocol.history import Outcome, last_job
from tpu_jobs.watching.attempts import Work, run_job

LAUNCHERS = ("queued_resource", "compute_engine", "kubernetes")
_HOURS_OF_FAULTS, _SWEEP_SECONDS = 6, 900
# Few enough that many runs lose more slices than this, and would end if progress did not reset the count.
_MAX_PREEMPTIONS, _UNLUCKY_IN_A_ROW = 4, 2


class FaultyWorld(World):
    def __init__(self, launcher, seed):
        self.random = dice = random.Random(f"{launcher} {seed}")
        payment = dice.choice(["spot", "spot", "on_demand", *(["flex_start"] if launcher != "queued_resource" else [])])
        settings = [f"provisioning_model={payment}", f"max_preemptions={_MAX_PREEMPTIONS}"]
        settings += ["project=", "zones="] if launcher == "kubernetes" else []
        speeds = Speeds(dice.uniform(30, 200), 20, dice.uniform(20, 200), 2, 0, dice.choice([5, 40]))
        super().__init__(
            spec_for(launcher, dice.choice(["v5p-8", "v5p-16"]), *settings), speeds, dice.randint(300, 1500)
        )
        self.poll_seconds, self.forgets_labels = dice.choice([20, 30]), dice.random() < 0.5
        self.bad_data_at = dice.uniform(0, self.steps - 1) if dice.random() < 0.05 else math.inf
        self._outages = {name: self._spans(4000, 600) for name in ("storage", "api")}
        self._shortages = {zone: self._spans(3000, 1500) for zone in (*self.config.cloud.zones, "default")}
        self.closed_queues = {"us-east5-a"} if dice.random() < 0.1 else set()
        self._loss_rate, self._sweep_at = dice.choice([0, 0.02, 0.1]), dice.choice([_SWEEP_SECONDS, math.inf])
        self.jobs_seen = set()
        self.calls_to_live, self._unlucky, self.seen = math.inf, 0, collections.Counter()

    def _spans(self, mean_gap, longest):
        spans, end = [], -120
        while end < _HOURS_OF_FAULTS * 3600:
            start = end + 120 + self.random.expovariate(1 / mean_gap)
            spans.append((start, end := start + self.random.uniform(30, longest)))
        return spans

    def _is_within(self, spans):
        while spans and spans[0][1] < self.seconds:
            del spans[0]
        return bool(spans) and spans[0][0] <= self.seconds

    def storage_is_down(self):
        return self._is_within(self._outages["storage"])

    def api_is_down(self):
        return self._is_within(self._outages["api"])

    def tick(self):
        self.without_capacity = {zone for zone, spans in self._shortages.items() if self._is_within(spans)}
        super().tick()

    def loses_answer(self):
        return self.random.random() < self._loss_rate

    def before_call(self):
        self.calls_to_live -= 1
        self.is_watcher_dead = self.calls_to_live < 0
        super().before_call()
        if self.random.random() < 0.01:  # the world moves on between any two calls
            self.advance(self.tick_seconds)

    def note_checkpoint(self, step):
        self._unlucky = 0 if step > max(self.checkpoints, default=0) else self._unlucky
        super().note_checkpoint(step)

    def fate(self):
        dice, ready_after = self.random, self.random.uniform(30, 400)
        first = dice.uniform(0, ready_after)  # one host starts while the slice is provisioned, and another long after
        apart = (first, first + dice.uniform(0, 1200)) if dice.random() < 0.3 else ()
        fails = self._unlucky < _UNLUCKY_IN_A_ROW and dice.random() < 0.15
        return Fate(ready_after, apart, fails, dice.uniform(0, 120), gone_after=dice.uniform(0, 200))

    def luck(self):
        """After two slices that got nowhere comes one that lasts long enough, so every run can advance."""
        dice, self._unlucky = self.random, self._unlucky + 1
        if self._unlucky > _UNLUCKY_IN_A_ROW:
            return Luck(preempted_after=dice.uniform(3600, 7200))

        def maybe(chance):
            return dice.expovariate(1 / 1000) if dice.random() < chance else math.inf

        is_spot = self.config.cloud.provisioning_model == "spot"
        luck = Luck(maybe(0.8 if is_spot else 0.2), dice.choice([0, 30]), maybe(0.15), maybe(0.05), dice.random() < 0.1)
        return luck._replace(fails_at_step=1 + maybe(0.1))

    @contextlib.contextmanager
    def as_another_process(self):
        own, self.calls_to_live = self.calls_to_live, math.inf
        yield
        self.calls_to_live = own

    def between_polls(self):
        if self.seconds >= self._sweep_at:
            self._sweep_at = math.inf
            with self.as_another_process():
                for each in sweep(self.config).slices:
                    assert not (each.stray and each.reason == "no flow watches its job" and self.was_watched(each.job))
            self._sweep_at = self.seconds + _SWEEP_SECONDS

    def was_watched(self, job):
        return self.leased_job and self.leased_job.path == job

    def idle(self, seconds):
        self.calls_to_live, end = math.inf, self.seconds + seconds
        while self.seconds < end:
            self.sleep(min(300, max(end - self.seconds, 2)))


def work_of(world):
    def finished():
        job = last_job(world.config.run_folder)
        outcome = job and Outcome.load_if_present(job.outcome)
        return outcome.record.result if outcome else None

    return Work(world.spec, finished)


def _run_and_restart(world):
    """How the run ends, for a user who starts a killed watcher again, unless they never come back."""
    dice = world.random
    for _ in range(dice.choice([0, 1, 2, 4])):
        world.calls_to_live = int(math.exp(dice.uniform(0, math.log(3000))))
        try:
            return run_job(work_of(world), lambda done, planned: None, world.jobs_seen)[0]
        except Killed:
            world.note("(the watcher dies)")
            world.seen["deaths of the watcher"] += 1
            if dice.random() < 0.1:
                return None
            world.idle(dice.choice([5, 60, 600, 3000]))
    world.calls_to_live = math.inf
    return run_job(work_of(world), lambda done, planned: None, world.jobs_seen)[0]


def _check_an_abandoned_run(world):
    """No machine outlives its flow for long, sweep or no sweep; and a sweep leaves nothing."""
    world.idle(4 * 3600)
    if not any(host.has_died for trainer in world.trainers for host in trainer.hosts):
        assert not any(host.is_on for trainer in world.trainers for host in trainer.hosts), "a machine is still on"
    world.idle(3 * 3600)
    for _ in range(3):  # on its schedule, as one may fall into the last outage
        if not (errors := sweep(world.config).errors):
            break
        world.note(f"(the sweep fails: {errors})")
        world.idle(_SWEEP_SECONDS)
    assert not errors, errors


def _check(world):
    try:
        result = _run_and_restart(world)
    except DataError:
        assert world.bad_data_at < math.inf
        world.seen["runs that failed, as they had to"] += 1
    else:
        if result:
            assert world.bad_data_at == math.inf and result.steps == world.steps in world.checkpoints, "a false success"
        else:
            _check_an_abandoned_run(world)
        world.seen["completed runs" if result else "abandoned runs"] += 1
    assert not world.left_behind(), f"leaked: {world.left_behind()}"
    world.seen["runs with more losses than max_preemptions"] += len(world.jobs_seen) > _MAX_PREEMPTIONS + 1


def simulate(launcher, seed, show=None):
    """What the run met, counted. Raises if anything that must hold does not."""
    world = FaultyWorld(launcher, seed)
    try:
        with living_in(world):
            _check(world)
    except Exception as error:
        error.add_note(f"Replay it with: python -m tests.support.simulation {launcher} {seed}")
        raise
    finally:
        if show:
            show("\n".join(world.journal))
    return world.seen + collections.Counter({"slices": len(world.created), "hours": world.seconds / 3600})
