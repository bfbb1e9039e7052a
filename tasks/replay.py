"""Computes the batches of a run again, without training."""

import contextlib
import dataclasses
import functools
import itertools
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import tokenizers

from configs.groups import TrainingOptions
from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import SettingsError
from headrace.formats.documents import place_of
from headrace.formats.interface import Integers, Mask
from headrace.meter import Meter
from headrace.pipeline.batches import State, Step, rows_of
from headrace.pipeline.builder import BaseBuilder
from headrace.pipeline.chat_rows import ChatRows
from headrace.pipeline.rows import Row
from headrace.pipeline.tally import Tally
from headrace.tokenizers.conversion import as_huggingface
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.tokenizer import Tokenizer
from tasks.reports.training import source_names
from tasks.starting.defaults import with_defaults
from tasks.starting.resuming import plan_to_keep
from tasks.starting.starting_point import PreparedData, job_spec
from tpu_jobs.accelerators import slice_of
from tpu_jobs.launchers import launcher_for
from tpu_jobs.objectives import objective_for
from tpu_jobs.progress import Progress
from tpu_jobs.run_record import RunRecord
from tpu_jobs.training.device_batches import batch_digest
from tpu_jobs.training.pipelines import Pipelines

OPENING, CLOSING = "\u27e6", "\u27e7"  # around targets


class RowTexts:
    """The rows of a batch as text, for `batches --text`."""

    def __init__(self, tokenizer: Tokenizer | None, sources: Sequence[str], is_shifted: bool) -> None:
        self._tokenizer, self._sources, self._is_shifted = tokenizer, sources, is_shifted

    @functools.cached_property
    def _converted(self) -> tokenizers.Tokenizer:
        assert self._tokenizer
        return as_huggingface(self._tokenizer)

    def _decode(self, ids: Integers, with_markers: bool = False) -> str:
        if not self._tokenizer:
            return " ".join(map(str, ids))
        if with_markers:
            return str(self._converted.decode(ids.tolist(), skip_special_tokens=False))
        return self._tokenizer.decode(ids.tolist())

    def _marked(self, ids: Integers, is_target: Mask) -> dict[str, Any]:
        firsts = [0, *(np.flatnonzero(np.diff(is_target)) + 1).tolist()]
        # By what comes before, since a run that is decoded alone might lose its leading space.
        edges = [len(self._decode(ids[:first], with_markers=True)) for first in firsts]
        text = self._decode(ids, with_markers=True)
        parts = (text[start:stop] for start, stop in itertools.pairwise([*edges, None]))
        runs = [*zip(parts, is_target[firsts], strict=True)]
        marked = "".join(f"{OPENING}{part}{CLOSING}" if counts else part for part, counts in runs)
        return {"text": text, "marked": marked, "targets": [part for part, counts in runs if counts]}

    def _pieces(self, row: Row) -> Iterator[dict[str, Any]]:
        window = row.window
        places = ((start, length) for start, length in window.rows[row.number] if length)
        for piece, (start, length) in zip(window.pieces(row.number), places, strict=True):
            file, offset = place_of(piece.path, piece.position)
            shown = {"file": file, "offset": offset, "text": self._decode(piece.ids)}
            if window.is_target is None:
                yield shown
                continue
            whole = slice(start, start + length + self._is_shifted)
            marks = self._marked(window.tokens[whole], window.is_target[whole])
            yield shown | marks if self._is_shifted else marks | shown  # a pair's `text` is without markers

    def of_step(self, step: Step, number: int) -> Iterator[dict[str, Any]]:
        for place, row in enumerate(rows_of(step)):
            if row:
                pieces = [*self._pieces(row)]
                text = "\n".join(piece["text"] for piece in pieces)
                yield {
                    "step": number,
                    "row": place,
                    "source": self._sources[row.source],
                    "text": text,
                    "pieces": pieces,
                }


def _devices(config: RunConfig) -> int:
    if config.training.global_batch_size:
        return 1
    if config.compute.accelerator_type:
        return slice_of(config).chips
    if (launcher := launcher_for(config)).rents_slice:
        return launcher.slice.chips
    import jax

    return jax.local_device_count() * config.compute.hosts


def _epochs_by_step(config: RunConfig, is_run: bool) -> dict[int, int | None]:
    """From which step on each number of epochs held. It decides when a mixture's source ends, so for a run it is
    the run's own, and not what is left after `steps` has cleared `num_epoch`."""
    if not is_run:
        return {0: config.training.epochs}
    record = RunRecord.load(config.run_folder.record)
    held = {step: record.settings_at(step) for step in (0, *(each.from_step for each in record.changes))}
    return {
        step: TrainingOptions(steps=each["steps"], num_epoch=each["num_epoch"]).epochs for step, each in held.items()
    }


def _nearest_position(config: RunConfig, start: int) -> State | None:
    earlier = [step for step in config.run_folder.checkpoint_steps() if step <= start]
    return Progress.of_checkpoint(config.run_folder, earlier[-1]).position if earlier else None


def _steps_from(
    position: State | None, epochs: dict[int, int | None], builder: Callable[[int | None], BaseBuilder]
) -> Generator[Step, None, None]:
    for (_, count), (end, _) in itertools.pairwise([*epochs.items(), (None, None)]):
        done = position["step"] if position else 0
        if end is None or end > done:
            with contextlib.closing(iter(builder(count).build_steps())) as steps:
                if position:
                    steps.set_state(position)
                for step in itertools.islice(steps, None if end is None else end - done):
                    position = step.state
                    yield step


def _saved(steps: Iterable[Step], path: str, names: Iterable[str], shape: tuple[int, int]) -> Iterator[Step]:
    """Passes the steps on, and writes them as a .npz without holding them in memory."""
    with storage.named_if_full(tempfile.gettempdir()), contextlib.ExitStack() as stack:
        spools: dict[str, IO[bytes]] = {name: stack.enter_context(tempfile.TemporaryFile()) for name in names}
        count = 0
        for step in steps:
            for name, array in step.batch.items():
                spools[name].write(array.astype("<i4").tobytes())
            count += 1
            yield step
        with storage.writing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for name, spool in spools.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": "<i4", "fortran_order": False, "shape": (count, *shape)}
                    np.lib.format.write_array_header_1_0(member, header)
                    spool.seek(0)
                    shutil.copyfileobj(spool, member)


def replay(config: RunConfig, data: PreparedData, start: int, out: str | None, text: bool) -> dict[str, Any]:
    stop = config.training.steps
    if stop is not None and start > stop:
        raise SettingsError(f"--start {start} is past steps={stop}. To see that step alone, add steps={start + 1}.")
    spec = job_spec(with_defaults(config), data)
    plan = plan_to_keep(spec, data) if config.output.run_name else None
    tokenizer = load_tokenizer(data.tokenizer.path) if data.tokenizer else None
    rows = objective_for(config, data.to_read).rows
    pipelines = Pipelines(config, rows, data.to_read, tokenizer, spec.architecture.vocab_size)
    if plan:
        batch_size, pipelines = plan.global_batch_size, pipelines.under(plan)
    else:
        batch_size, pipelines = pipelines.first_batch(_devices(config))
    lanes = plan.data_lanes if plan else config.pipeline.data_lanes
    shape = batch_size, pipelines.training_length
    position = _nearest_position(config, start) if plan else None
    epochs = _epochs_by_step(config, bool(plan))
    tally = Tally()
    digests = []
    filled = 0
    row_texts = RowTexts(tokenizer, source_names(config), not rows.one_row_a_record)
    texts: list[dict[str, Any]] = []

    def builder(count: int | None) -> BaseBuilder:
        over = config.replace(num_epoch=count, steps=1)
        made: BaseBuilder = dataclasses.replace(pipelines, config=over).training(batch_size, lanes)
        return made

    with contextlib.closing(_steps_from(position, epochs, builder)) as iterator:
        passed = position["step"] if position else 0
        stop = stop or (RunRecord.load(config.run_folder.record).settings["steps"] if plan else None)
        count = None if stop is None else max(stop - passed, 0)
        steps: Iterator[Step] = itertools.islice(Meter("", count or 0, "steps").each(iterator), start - passed, count)
        if out:
            steps = _saved(steps, storage.absolute(out), rows.arrays, shape)
        for number, step in enumerate(steps, start):
            tally = tally.plus(step.tally)
            digests.append(batch_digest(step.batch, rows))
            texts += row_texts.of_step(step, number) if text else ()
            filled += int((step.batch["inputs_segmentation"] > 0).sum()) if rows is ChatRows else step.tally.tokens
    positions = len(digests) * batch_size * pipelines.training_length * rows.sequences_per_row
    fields = {"steps": len(digests), "start": start, "global_batch_size": batch_size, **tally._asdict()}
    fields |= {"dropped_tokens": tally.dropped_tokens, "fill": filled / max(positions, 1)}
    return fields | {"batch_digests": digests} | ({"texts": texts} if text else {})
