"""Where a run stands: its schedule, what a checkpoint knows beside its arrays, and how training has gone lately."""

import math
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from configs.groups import TrainingOptions
from headrace.errors import SettingsError
from headrace.run_folder import PROGRESS_FILE, RunFolder
from headrace.schema import Added, Frozen, Stored

_LEAST_STEPS, _RECENT_STEPS = 10, 32
# A spike lies this far above the highest recent loss: in deviations of a step's noise, and at least in nats.
# In a small batch of web text, one page in another script can add over a nat.
_DEVIATIONS, _LEAST_MARGIN = 6, 1.5
_NORM_FACTOR = 10
_WORSE_THAN_START = 1.05
_NEAR_GUESSING = 0.98  # weights that have collapsed predict every token alike
# Both double with each rollback, as the last one evidently passed over too little.
_LASTING_STEPS, _STEPS_BEFORE_A_SPIKE = 10, 2


_DEFAULT_PER_DEVICE = 8


def has_learned(loss: float, guessing: float) -> bool:
    return loss < _NEAR_GUESSING * guessing


def is_ruined(loss: float, guessing: float, starting: float, highest: float) -> bool:
    """No better than guessing, and not for a want of steps: it is worse than it began, or was far worse on the way."""
    is_as_it_began = loss <= _WORSE_THAN_START * starting and highest <= starting + _LEAST_MARGIN  # false of NaN
    return not has_learned(loss, guessing) and not is_as_it_began


def has_forgotten(loss: float, guessing: float, starting: float) -> bool:
    """It has lost most of what its starting weights knew."""
    return loss > max((starting + guessing) / 2, _WORSE_THAN_START * starting)


class Limits(NamedTuple):
    """The compiled step changes nothing if it exceeds them. By default it only has to be finite."""

    top_loss: float = math.inf
    margin: float = 0.0
    gradient_norm: float = math.inf
    usual_terms: float = 1.0  # a batch with fewer is noisier, and gets more room


NO_UPDATE = Limits(top_loss=-math.inf)


class Health(Frozen):
    """How training has gone lately, and so which steps it accepts next."""

    recent: tuple[tuple[int, float, float, int], ...] = ()
    """Of the last accepted steps: the number, loss, gradient norm and the loss's terms."""
    first_loss: float | None = None
    highest_loss: Annotated[float, Added(0.0)] = 0.0
    """Of the accepted steps."""
    good_in_a_row: int = 0
    spikes_in_a_row: int = 0
    sound_until: int = 0
    """Later steps have shown the checkpoints up to here to be sound."""
    skipped_steps: int = 0
    skipped_tokens: int = 0
    last_skipped: int | None = None

    # The step before is usually still running. These two never count it, so that a resumed run decides the same.

    def skipped_before(self, step: int) -> int:
        return self.skipped_steps - (self.last_skipped == step - 1)

    def limits(self, step: int) -> Limits:
        known = [each for each in self.recent if each[0] < step - 1][-_RECENT_STEPS:]
        if len(known) < _LEAST_STEPS:
            return Limits()
        _, losses, norms, terms = np.array(known).T
        noise = np.diff(losses).std() / math.sqrt(2)  # by differences, so that a falling loss is no noise
        margin = max(_DEVIATIONS * noise, _LEAST_MARGIN)
        top = losses[-_RECENT_STEPS // 2 :].max()  # while the loss falls fast, older ones would hide a spike
        return Limits(top, margin, _NORM_FACTOR * max(norms.max(), 1.0), terms.mean())

    def after_update(self, step: int, loss: float, norm: float, terms: int, guessing: float) -> Self:
        first = loss if self.first_loss is None else self.first_loss
        highest = max(self.highest_loss, loss)
        good = 0 if is_ruined(loss, guessing, first, highest) else self.good_in_a_row + 1
        sound = step - _STEPS_BEFORE_A_SPIKE if good > _STEPS_BEFORE_A_SPIKE else self.sound_until
        recent = (*self.recent[-_RECENT_STEPS:], (step, loss, norm, terms))
        changes = {"good_in_a_row": good, "spikes_in_a_row": 0, "sound_until": max(sound, self.sound_until)}
        return self.replace(recent=recent, first_loss=first, highest_loss=highest, **changes)

    def after_skip(self, step: int, tokens: int, is_spike: bool) -> Self:
        counts = {"skipped_steps": self.skipped_steps + 1, "skipped_tokens": self.skipped_tokens + tokens}
        spikes = self.spikes_in_a_row + 1 if is_spike else 0
        return self.replace(good_in_a_row=0, spikes_in_a_row=spikes, last_skipped=step, **counts)


class Rollback(Frozen):
    back_to: int
    """The checkpoint, by its steps done."""
    first_step: int
    last_step: int
    """The batches of these steps, and those between, are passed over."""
    reason: str

    def describe(self) -> str:
        passed = f"passed over the batches of steps {self.first_step} to {self.last_step}"
        return f"Rolled back to step {self.back_to}, and {passed}: {self.reason}."


class Rollbacks(Stored):
    made: tuple[Rollback, ...] = ()

    @classmethod
    def of_run(cls, folder: RunFolder) -> Self:
        return cls.load_if_present(folder.rollbacks) or cls()

    def pass_over(self, step: int) -> bool:
        return any(each.first_step <= step <= each.last_step for each in self.made)

    @property
    def lasting_steps(self) -> int:
        """So many spikes in a row lead to the next one."""
        return _LASTING_STEPS << len(self.made)

    @property
    def steps_blamed_before(self) -> int:
        """The update that did the harm comes before the first step that shows it."""
        return _STEPS_BEFORE_A_SPIKE << len(self.made)


class Plan(Stored):
    """What a run's first start fixes, because it depends on the devices, the data or the release."""

    global_batch_size: int
    data_lanes: int
    learning_rate_schedule_steps: int
    order_version: Annotated[int, Added(1)]
    row_length: Annotated[int, Added(0)] = 0
    """For a small set, if all its records are shorter than `max_target_length`."""
    fill_to: Annotated[int, Added(0)] = 0
    """For a set that would fill too few rows: packing adds nothing to a row beyond so many tokens."""


def global_batch_size(options: TrainingOptions, devices: int) -> int:
    if options.global_batch_size:
        return options.global_batch_size
    rows = (options.per_device_batch_size or _DEFAULT_PER_DEVICE) * devices
    if not math.isclose(rows, round(rows)):
        raise SettingsError(
            f"per_device_batch_size={options.per_device_batch_size:g} on {devices} device(s) is no whole number "
            "of rows."
        )
    return round(rows) * options.gradient_accumulation_steps


class Progress(Stored):
    """What a checkpoint knows beside its arrays."""

    steps: int = 0
    tally: dict[str, int] = {}
    position: dict[str, Any] | None = None
    """The pipeline's state, with every lane."""
    health: Annotated[Health, Added(Health())] = Health()
    rollbacks: Annotated[int, Added(0)] = 0
    """How many had been made. One that was recorded since may have made this checkpoint void."""
    first_step: Annotated[int, Added(0)] = 0
    """Of a branch."""
    starting_scores: Annotated[dict[str, dict[str, Any]] | None, Added(None)] = None
    """Of the model that the run started from, on each set."""
    averaged: Annotated[bool, Added(False)] = False
    """The weights lie between those that the steps gave and those that the run started from."""

    @classmethod
    def of_checkpoint(cls, folder: RunFolder, step: int) -> Self:
        progress = cls.load(f"{folder.checkpoint(step)}/{PROGRESS_FILE}")
        # The first release kept no health, and stopped at the first loss that was not finite.
        return progress.replace(health=Health(sound_until=step)) if progress.health == Health() else progress
