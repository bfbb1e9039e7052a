"""Orbax checkpoints: asynchronous, checksummed, pruned, and restored onto whatever mesh the job has now."""

import contextlib
import errno
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import numpy.typing as npt
import orbax.checkpoint as ocp
import tensorstore
from jax.experimental import multihost_utils

from headrace import storage
from headrace.errors import HeadraceError, TransientError
from headrace.meter import metered
from headrace.pipeline.batches import State
from headrace.run_folder import COMMIT_MARK, PROGRESS_FILE, RunFolder, require_intact, write_checksums
from headrace.storage.scratch import temporary_folder
from tpu_jobs import staging
from tpu_jobs.model.model import AbstractWeights, TrainState, Weights
from tpu_jobs.progress import Progress
from tpu_jobs.protocol.job_folder import WATCHER_OUTAGE_TIMEOUT_SECONDS

_TRANSIENT = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED")
_TRANSIENT_STATUS = (408, 429, 500, 502, 503, 504)
_CHUNK_BYTES = 32 << 20
_USUAL_BYTES_A_SECOND = 500e6  # a guess for the time left, since Orbax says nothing until it is done
_UPLOADS = itertools.count()  # a barrier's name can be used only once
_ON_SHARED_STORAGE = ocp.options.MultiprocessingOptions()
_EACH_ON_ITS_DISK = ocp.options.MultiprocessingOptions(primary_host=None)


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


def _array_handler(hosts: Any = _ON_SHARED_STORAGE) -> Any:
    # Plain Zarr. OCDBT pays for thousands of small arrays; with layers stacked there are a dozen large ones.
    # And without the hosts' notes on how they cut each array, which nothing reads and a long outage would make fatal.
    of_arrays = ocp.type_handlers.ArrayHandler(primary_host=hosts.primary_host)
    handlers = ocp.type_handlers.create_type_handler_registry((jax.Array, of_arrays))
    return ocp.PyTreeCheckpointHandler(use_ocdbt=False, type_handler_registry=handlers, multiprocessing_options=hosts)


def _own_regions(array: jax.ShapeDtypeStruct) -> list[staging.Region]:
    return [*array.sharding.addressable_devices_indices_map(array.shape).values()] if array.sharding else [()]


def _restore_item(checkpoint: str, item: str, tree: Any) -> Any:
    own_regions = {
        jax.tree_util.keystr(path, simple=True, separator="."): _own_regions(array)
        for path, array in jax.tree.leaves_with_path(tree)
    }
    with (
        _translating_errors("restore", checkpoint),
        staging.readable(f"{checkpoint}/{item}", own_regions) as folder,
        ocp.Checkpointer(_array_handler()) as reader,
    ):
        how = ocp.checkpoint_utils.construct_restore_args(tree)
        return reader.restore(folder, args=ocp.args.PyTreeRestore(tree, restore_args=how))


def restore(checkpoint: str, abstract: TrainState) -> TrainState:
    """The items that `abstract` has, once the whole checkpoint has matched its checksums."""
    require_intact(checkpoint)
    size = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(abstract))
    with metered("loading the weights", size, usual_rate=_USUAL_BYTES_A_SECOND):
        return {item: _restore_item(checkpoint, item, tree) for item, tree in abstract.items()}


def restore_weights(checkpoint: str, abstract: AbstractWeights) -> Weights:
    weights: Weights = restore(checkpoint, {"weights": abstract})["weights"]
    return weights


def _in_chunks(array: jax.Array) -> Any:
    """Whole layers, so that one can be read without the whole stack."""
    of_a_layer = math.prod(array.sharding.shard_shape(array.shape)[1:]) * array.dtype.itemsize
    return ocp.SaveArgs(chunk_byte_size=max(of_a_layer, _CHUNK_BYTES), shard_axes=(0,) if array.ndim == 3 else ())


class SavedWeights:
    """A checkpoint's weights on this host, a layer at a time."""

    def __init__(self, checkpoint: str) -> None:
        require_intact(checkpoint)
        self._checkpoint = checkpoint
        self._blocks: dict[str, tuple[range, npt.NDArray[np.float32]]] = {}

    def _read(self, name: str, region: staging.Region) -> npt.NDArray[np.float32]:
        with staging.readable(f"{self._checkpoint}/weights", {name: [region]}) as weights:
            folder = f"{weights}/{name}/"
            place = {"driver": "file", "path": folder} if storage.is_local(folder) else folder
            array = tensorstore.open({"driver": "zarr", "kvstore": place}, read=True).result()
            return np.asarray(array[region].read().result())

    def whole(self, name: str) -> npt.NDArray[np.float32]:
        with _translating_errors("restore", self._checkpoint):
            return self._read(name, ())

    def layer(self, name: str, layer: int) -> npt.NDArray[np.float32]:
        """Layers that were saved together are read together, and held until the last has been asked for."""
        layers, values = self._blocks.pop(name, (range(0), np.empty(0, np.float32)))
        if layer not in layers:
            with _translating_errors("restore", self._checkpoint):
                (count, *_), (together, *_) = staging.zarr_layout(f"{self._checkpoint}/weights/{name}")
                layers = range(count)[layer - layer % together :][:together]
                values = self._read(name, (slice(layers.start, layers.stop),))
        if layer != layers[-1]:
            self._blocks[name] = layers, values
        return np.asarray(values[layers.index(layer)])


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


class Checkpoints:
    def __init__(self, folder: RunFolder, keep: int | None, lanes: int, sources: int) -> None:
        self._folder, self._keep, self._lanes, self._sources = folder, keep, lanes, sources
        self.latest = folder.steps_saved()
        self._writer: Any = None
        self._saving = Progress()
        self._is_staged, self._written_in = not storage.is_native(folder.path), folder.checkpoints
        self._scratch = contextlib.ExitStack()  # of the save that is under way

    def prune(self, sound_until: int) -> None:
        """Keeps the newest, the pinned ones, and the last one that later steps have shown to be sound."""
        if self._keep and jax.process_index() == 0:
            steps = self._folder.checkpoint_steps()
            newest = sorted({*steps, self._saving.steps})[-self._keep :]
            sound = [step for step in steps if step <= sound_until]
            self._folder.remove_checkpoints({*steps} - {*newest, *sound[-1:]})

    def _before_commit(self) -> None:
        """On Orbax's thread, once every host has written. On disk the folder still has its temporary name."""
        names, step = storage.list_folder(self._written_in).folders, str(self._saving.steps)
        (name,) = (name for name in names if name.partition(".orbax")[0] == step)
        if self._is_staged:
            self._upload_and_commit(f"{self._written_in}/{name}")
        else:
            write_checksums(f"{self._written_in}/{name}")
        self.prune(self._saving.health.sound_until)

    def _upload_and_commit(self, own_part: str) -> None:
        """Every host runs this. The marks are those that Orbax leaves in a bucket."""
        checkpoint = self._folder.checkpoint(self._saving.steps)
        staging.upload(own_part, checkpoint)
        wait_for_all = ocp.multihost.get_barrier_sync_fn()
        wait_for_all(key=f"uploaded-{next(_UPLOADS)}", timeout_ms=1000 * WATCHER_OUTAGE_TIMEOUT_SECONDS)
        if jax.process_index() == 0:
            for item in storage.list_folder(checkpoint).folders:
                storage.write(f"{checkpoint}/{item}/{COMMIT_MARK}", b"Uploaded.")
            write_checksums(checkpoint)
            storage.write(f"{checkpoint}/{COMMIT_MARK}", b"Uploaded.")

    def _new_writer(self, state: TrainState) -> Any:
        hosts = _EACH_ON_ITS_DISK if self._is_staged else _ON_SHARED_STORAGE
        options = ocp.AsyncOptions(
            timeout_secs=WATCHER_OUTAGE_TIMEOUT_SECONDS,
            post_finalization_callback=self._before_commit,
            # That would give an outage only five minutes, and take one host's folders for a sign that all have theirs.
            create_directories_asynchronously=False,
        )
        handler = ocp.CompositeCheckpointHandler(
            **{item: _array_handler(hosts) for item in state},
            progress=ocp.JsonCheckpointHandler(multiprocessing_options=hosts),
            composite_options=ocp.CompositeOptions(multiprocessing_options=hosts, async_options=options),
        )
        return ocp.AsyncCheckpointer(handler, async_options=options, multiprocessing_options=hosts)

    def save(self, state: TrainState, progress: Progress) -> None:
        """Returns once the arrays are copied to the host; writing and checksums go on beside training."""
        if progress.steps == self.latest or progress.position is None:
            return
        self.wait()
        self._saving = progress.replace(position=_gathered(progress.position, self._lanes, self._sources))
        items = {item: ocp.args.PyTreeSave(tree, jax.tree.map(_in_chunks, tree)) for item, tree in state.items()}
        if self._is_staged:
            self._written_in = self._scratch.enter_context(temporary_folder())
        if self._is_staged and jax.process_index() == 0:  # as `force` would; no host writes before all have got there
            storage.remove(f"{self._folder.checkpoint(progress.steps)}/{PROGRESS_FILE}")
            storage.remove(self._folder.checkpoint(progress.steps))
        with _translating_errors("write a checkpoint in", self._written_in):
            self._writer = self._writer or self._new_writer(state)
            saved = ocp.args.Composite(**items, progress=ocp.args.JsonSave(self._saving.model_dump()))
            self._writer.save(f"{self._written_in}/{progress.steps}", args=saved, force=True)
        self.latest = progress.steps

    def raise_if_failed(self) -> None:
        if self._writer:
            with _translating_errors("write a checkpoint in", self._written_in):
                self._writer.check_for_errors()

    def wait(self) -> None:
        if self._writer:
            with self._scratch, _translating_errors("write a checkpoint in", self._written_in):
                self._writer.wait_until_finished()
