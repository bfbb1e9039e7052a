"""Orbax checkpoints: asynchronous, pruned, and restored onto whatever mesh the job has now."""

import contextlib
import errno
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from headrace.errors import HeadraceError, TransientError
from headrace.pipeline.batches import State
from headrace.stores.run_folder import RunFolder
from tpu_jobs.model.weights import TrainState
from tpu_jobs.records.progress import Progress

_TRANSIENT = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED")
_TRANSIENT_STATUS = (408, 429, 500, 502, 503, 504)


@contextlib.contextmanager
def _translating_errors(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:  # Orbax and TensorStore raise ValueError, OSError and plain Exception
        causes = " ".join(str(each) for each in (error, error.__cause__) if each)
        if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in causes or "ENOSPC" in causes:
            raise HeadraceError(f"Cannot {action} {path}: No space left on device. Free some and run again.") from error
        status = getattr(error, "code", None) or getattr(error.__cause__, "code", None)
        if (
            isinstance(error, TimeoutError | ConnectionError)
            or status in _TRANSIENT_STATUS
            or any(word in causes for word in _TRANSIENT)
        ):
            raise TransientError(f"Cannot {action} {path}: {causes[:400]}.") from error
        missing = isinstance(error, FileNotFoundError) or re.search("DATA_LOSS|NOT_FOUND", causes)
        damaged = action == "restore" and missing
        fix = " It is damaged: move it away, and the checkpoint before it is used." if damaged else ""
        raise HeadraceError(f"Cannot {action} {path}: {causes[:400]}.{fix}") from error


def _array_handler() -> Any:
    # Plain Zarr. OCDBT pays for thousands of small arrays; with layers stacked there are a dozen large ones.
    return ocp.PyTreeCheckpointHandler(use_ocdbt=False)


def restore_item(folder: RunFolder, step: int, item: str, abstract: Any) -> Any:
    path = f"{folder.checkpoints}/{step}"
    with _translating_errors("restore", path), ocp.Checkpointer(_array_handler()) as reader:
        placement = ocp.checkpoint_utils.construct_restore_args(abstract)
        return reader.restore(f"{path}/{item}", args=ocp.args.PyTreeRestore(abstract, restore_args=placement))


def _gathered(position: State, lanes: int, sources: int) -> State:
    """Each host knows only its own lanes' cursors."""
    if jax.process_count() == 1:
        return position
    cursors = np.full((lanes, sources, 3), -1, np.int64)
    for lane, own in position["lanes"].items():
        cursors[int(lane)] = own
    # JAX would narrow 64-bit integers, so they travel as halves.
    everyone = np.ascontiguousarray(multihost_utils.process_allgather(cursors.view(np.int32))).view(np.int64)
    return position | {"lanes": {str(lane): each for lane, each in enumerate(everyone.max(axis=0).tolist())}}


class _LatestAndPinned:
    """Orbax asks at each save, so a checkpoint that is promoted during the run is kept too."""

    def __init__(self, folder: RunFolder, keep: int | None) -> None:
        self._folder, self._keep = folder, keep

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept = {*steps[-(self._keep or 0) :], *self._folder.pinned_steps()}
        return [step in kept for step in steps]


class Checkpoints:
    def __init__(self, folder: RunFolder, keep: int | None, lanes: int, sources: int) -> None:
        self._folder, self._lanes, self._sources = folder, lanes, sources
        self.latest = max(folder.checkpoint_steps(), default=0)
        self._keep = keep
        self._manager: Any = None

    def restore(self, abstract: TrainState) -> tuple[TrainState, Progress]:
        progress = Progress.of_checkpoint(self._folder, self.latest)
        return {item: restore_item(self._folder, self.latest, item, tree) for item, tree in abstract.items()}, progress

    def save(self, state: TrainState, progress: Progress) -> None:
        """Returns once the arrays are copied to the host; writing goes on beside training."""
        if progress.steps == self.latest or progress.position is None:
            return
        progress = progress.replace(position=_gathered(progress.position, self._lanes, self._sources))
        items = {item: ocp.args.PyTreeSave(tree) for item, tree in state.items()}
        with _translating_errors("write a checkpoint in", self._folder.checkpoints):
            self._manager = self._manager or ocp.CheckpointManager(
                self._folder.checkpoints,
                options=ocp.CheckpointManagerOptions(preservation_policy=_LatestAndPinned(self._folder, self._keep)),
                item_handlers={item: _array_handler() for item in state} | {"progress": ocp.JsonCheckpointHandler()},
            )
            saved = ocp.args.Composite(**items, progress=ocp.args.JsonSave(progress.model_dump()))
            self._manager.save(progress.steps, args=saved, force=True)
        self.latest = progress.steps

    def raise_if_failed(self) -> None:
        if self._manager:
            with _translating_errors("write a checkpoint in", self._folder.checkpoints):
                self._manager.check_for_errors()

    def wait(self) -> None:
        if self._manager:
            with _translating_errors("write a checkpoint in", self._folder.checkpoints):
                self._manager.wait_until_finished()
