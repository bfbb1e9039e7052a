"""A short run in a world that has only the faults that a test gives it."""

from tests.support.simulation.hosts import Luck, Speeds
from tests.support.simulation.wiring import living_in
from tests.support.simulation.world import World
from tests.support.slices import spec_for
from tpu_jobs.protocol.history import outcomes
from tpu_jobs.watching.attempts import Work, run_job


class CalmWorld(World):
    def __init__(self, launcher, tpu, *settings):
        speeds = Speeds(install=20, restore=10, compile=20, step=10, pause_to_save=0, write=10)
        super().__init__(spec_for(launcher, tpu, *settings), speeds, steps=20)
        self.lucks = []  # of the next slices

    def luck(self):
        return self.lucks.pop(0) if self.lucks else Luck()

    def run(self):
        """How each attempt ended."""
        with living_in(self):
            result, _ = run_job(Work(self.spec), lambda done, planned: None, set())
            assert result.steps == self.steps and not self.left_behind()
            return [each.record.kind for each in outcomes(self.config.run_folder).values()]
