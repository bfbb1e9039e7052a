"""What the job does about a model that has gone wrong: it goes back, or it fails. All hosts decide alike."""

import math
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils

from headrace.errors import counted
from headrace.run_folder import RunFolder
from tpu_jobs.model.model import Weights
from tpu_jobs.progress import NO_UPDATE, Rollback, Rollbacks, has_forgotten, has_learned, is_ruined
from tpu_jobs.protocol.history import finished_steps
from tpu_jobs.protocol.spec import Diverged
from tpu_jobs.run_record import RunRecord
from tpu_jobs.training.device_batches import Inputs
from tpu_jobs.training.loop import Loop
from tpu_jobs.training.step import step_controls


def _wait_for_all_hosts() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("recovery")


def _sound_checkpoints(loop: Loop, folder: RunFolder) -> list[int]:
    """The run never goes back behind a model that it has finished with, that was promoted, or that is a base."""
    loop.checkpoints.wait()
    _wait_for_all_hosts()
    steps, finished = folder.checkpoint_steps(), finished_steps(folder) | folder.kept_steps()
    floor = max(finished & {*steps}, default=0)
    return [step for step in steps if floor <= step <= max(loop.progress.health.sound_until, floor)]


def _remove_checkpoints_after(folder: RunFolder, step: int) -> None:
    _wait_for_all_hosts()  # each has made its own list
    if jax.process_index() == 0:
        folder.remove_checkpoints(later for later in folder.checkpoint_steps() if later > step)
    _wait_for_all_hosts()


def _fail(loop: Loop, folder: RunFolder, problem: str, advice: str = "Lower learning_rate.") -> NoReturn:
    kept = max(_sound_checkpoints(loop, folder), default=0)
    _remove_checkpoints_after(folder, kept)  # the next try must not resume from ruined weights
    raise Diverged(f"{problem} {f'The checkpoint of step {kept} is kept. ' if kept else ''}{advice}")


def roll_back(loop: Loop, folder: RunFolder) -> Rollbacks:
    """Records the rollback, and then removes the checkpoints that it makes void."""
    rollbacks, progress, budget = loop.rollbacks, loop.progress, loop.options.max_rollbacks
    onset, last = progress.steps - progress.health.spikes_in_a_row, progress.steps - 1
    reason = f"steps {onset} to {last} were all skipped; at the last, {loop.last_spike}"
    if len(rollbacks.made) >= budget:
        problem = (
            f"Training diverged after {counted(len(rollbacks.made), 'rollback')} (max_rollbacks={budget}): {reason}."
        )
        advice = (
            f"Lower learning_rate, or look at the data with `headrace batches {folder.settings} --text --start {onset} "
            f"steps={onset + 1}`. If it is meant to change there, set skip_step_on_spikes=false."
        )
        _fail(loop, folder, problem, advice)
    blamed, sound = onset - rollbacks.steps_blamed_before, _sound_checkpoints(loop, folder)
    back_to = max((step for step in sound if step <= blamed), default=min(sound, default=progress.first_step))
    made = Rollback(back_to=back_to, first_step=max(blamed, back_to), last_step=last, reason=reason)
    rollbacks = rollbacks.replace(made=(*rollbacks.made, made))
    if jax.process_index() == 0:
        rollbacks.save(folder.rollbacks)
        RunRecord.load(folder.record).gone_back_to(back_to).save(folder.record)
    _remove_checkpoints_after(folder, back_to)
    return rollbacks


def _loss_on(loop: Loop, batches: Sequence[Inputs]) -> float:
    """Through the training step, which is compiled already and can be told to change nothing."""
    loss = terms = 0.0
    for inputs in batches:
        loop.state, outputs = loop.train_step(loop.state, *inputs, step_controls(0, 0, NO_UPDATE))
        if not math.isfinite(outputs.gradient_norm):  # weights that overflow in a norm give the loss of guessing
            return math.nan
        loss, terms = loss + float(outputs.sums["loss"]), terms + float(outputs.terms)
    return loss / max(terms, 1)


def require_sound_model(
    loop: Loop, folder: RunFolder, batches: Sequence[Inputs], start: Callable[[], Weights], has_gate: bool
) -> None:
    """Judged on training batches: held-out data of another kind can make a sound model look worse than guessing.
    What a model has forgotten is left to the gate, if there is one."""
    weights_finite = jax.jit(lambda weights: jnp.stack([jnp.isfinite(each).all() for each in weights.values()]).all())
    loss, guessing = _loss_on(loop, batches), loop.steps.loss.of_guessing(loop.steps.model.shape)
    if not math.isfinite(loss) or not weights_finite(loop.state["weights"]):
        _fail(
            loop, folder, "Training diverged: the weights, or the loss or gradient that they give, are NaN or infinite."
        )
    skipped, steps = loop.progress.health.skipped_steps, loop.progress.steps - loop.progress.first_step
    if skipped > steps / 2:
        why = f"; at the last spike, {loop.last_spike}" if loop.last_spike else ""
        _fail(loop, folder, f"Training diverged: {skipped:,} of its {steps:,} steps were skipped{why}.")
    health = loop.progress.health

    def is_unsound(starting: float) -> bool:
        forgot = not has_gate and has_forgotten(loss, guessing, starting)
        return forgot or is_ruined(loss, guessing, starting, health.highest_loss)

    if has_learned(loss, guessing) and not is_unsound(health.first_loss or loss):
        return  # without loading the starting weights again
    trained = loop.steps.model.trained(loop.state["weights"])
    loop.state = loop.state | {"weights": loop.state["weights"] | start()}
    starting = _loss_on(loop, batches)
    loop.state = loop.state | {"weights": loop.state["weights"] | trained}
    if is_unsound(starting):
        figures = f"its loss is {loss:.4g}, where guessing gives {guessing:.4g} and its starting weights {starting:.4g}"
        _fail(loop, folder, f"Training diverged, and ruined the model: {figures}.")
