"""The 8B preset on spot slices that are preempted every four hours, with default settings."""

from configs.loader import load_config
from tests.support.cloud.resources import Fate
from tests.support.simulation.hosts import Luck, Speeds
from tests.support.simulation.wiring import living_in
from tests.support.simulation.world import World
from tests.support.slices import ON_GS
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.weight_specs import weight_count
from tpu_jobs.protocol.spec import JobSpec
from tpu_jobs.watching.attempts import Work, run_job

# Assumptions, each on the slow side. docs/performance.md repeats them.
_HOSTS, _BYTES_PER_WEIGHT, _BYTES_PER_SECOND_AND_HOST = 16, 12, 100e6
_BOOT_SECONDS, _SECONDS_BETWEEN_FIRST_AND_LAST_HOST = 120, 300
_SPEEDS = Speeds(install=180, restore=120, compile=300, step=8, pause_to_save=10, write=0)


class _SpotWorld(World):
    def fate(self):
        delays = (_BOOT_SECONDS + _SECONDS_BETWEEN_FIRST_AND_LAST_HOST * at / (_HOSTS - 1) for at in range(_HOSTS))
        return Fate(_BOOT_SECONDS, tuple(delays), gone_after=120)

    def luck(self):
        # Up to five minutes either way, so that it does not always fall at one point between two checkpoints.
        return Luck(preempted_after=4 * 3600 + len(self.created) * 247 % 600 - 300)


def share_of_paid_time_in_kept_steps(launcher, hours):
    """And the checkpoint's size. A slice is paid for from when it is given capacity until it is off."""
    config = load_config(["8b-v5p-128", *ON_GS[1:], "run_name=r", f"launcher={launcher}", "provisioning_model=spot"])
    shape = Architecture.from_options(config.model, config.tokenizer.vocab_size)
    spec = JobSpec(config=config, architecture=shape, manifest_path="", data_fingerprint="", tokenizer_fingerprint="")
    size = weight_count(shape) * _BYTES_PER_WEIGHT
    speeds = _SPEEDS._replace(write=size / _HOSTS / _BYTES_PER_SECOND_AND_HOST)
    world = _SpotWorld(spec, speeds, int(hours * 3600 / speeds.step))
    with living_in(world):
        result, attempts = run_job(Work(spec), lambda done, planned: None, set())
    assert attempts > hours / 4 and not world.left_behind()
    return result.steps * speeds.step / world.paid_seconds, size
