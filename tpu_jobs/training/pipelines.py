"""The pipelines that a run's settings describe."""

import contextlib
import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from configs.run_config import RunConfig
from headrace.datasets.manifest import Manifest, Split
from headrace.pipeline.builder import PipelineBuilder, for_job
from headrace.pipeline.chat_rows import ChatRows
from headrace.pipeline.rows import RowMaker
from headrace.pipeline.spec import LATEST_ORDER_VERSION, bos_and_eos
from headrace.pipeline.tally import Tally
from headrace.pipeline.text_rows import TextRows
from headrace.tokenizers.tokenizer import Tokenizer
from tpu_jobs.objectives import objective_to_score
from tpu_jobs.progress import Plan, global_batch_size

_ENOUGH_STEPS = 50  # in an epoch
_MOST_ROWS_MEASURED = 1000
_LENGTH_STEP = 128  # as the splash kernel needs it

TFDS_ADVICE = (
    "dataset_type=tfds shuffles within a buffer, tokenizes every batch on every host and resumes by reading again. "
    "To move to Grain set dataset_type=grain: the path, name and splits stay. `headrace migrate` converts a file."
)


class EvalSet(NamedTuple):
    split: Split
    most_batches: int | None = None
    truncate: bool = False
    max_bad_fraction: float | None = None


@dataclasses.dataclass(frozen=True)
class Pipelines:
    config: RunConfig
    rows: type[RowMaker]
    manifest: Manifest
    tokenizer: Tokenizer | None
    vocab_size: int
    host_index: int = 0
    host_count: int = 1
    order_version: int = LATEST_ORDER_VERSION
    row_length: int = 0  # these two are the plan's, and hold for training only
    fill_to: int = 0

    def under(self, plan: Plan) -> "Pipelines":
        return dataclasses.replace(self, **plan.model_dump(include={"order_version", "row_length", "fill_to"}))

    @property
    def training_length(self) -> int:
        return self.row_length or self.config.pipeline.max_target_length

    def _builder(self, manifest: Manifest, reader: str, truncate: bool, size: int, lanes: int | None) -> Any:
        split, options = manifest.train, self.config.pipeline
        scoring = manifest is not self.manifest
        length = options.max_target_length if scoring else self.training_length
        shared: Any = {"host_index": self.host_index, "host_count": self.host_count, "vocab_size": self.vocab_size}
        builder: Any
        if reader == "tfds":
            from headrace.pipeline.tfds_builder import TfdsPipelineBuilder, tf_dataset, withholding

            builder = TfdsPipelineBuilder(tf_dataset(manifest, split), split.columns.names, **shared)
            builder = withholding(builder, split.withheld)
        else:
            builder = PipelineBuilder(manifest, **shared)
        # Their batches have the same arrays, so one step takes both.
        rows = objective_to_score(split).rows if scoring else self.rows
        rows = TextRows if rows is ChatRows and split.kind != "conversations" else rows
        builder = for_job(builder, rows, self.order_version, scoring, 0 if scoring else self.fill_to)
        builder = builder.with_prefetch(2, workers=options.grain_worker_count)
        if self.tokenizer and (split.tokenized_by or not split.columns.token_ids):
            # The tokenizer stage has already said so if a mark is missing.
            bos, eos = bos_and_eos(self.tokenizer, options.add_bos, options.add_eos)
            builder = builder.with_tokenization(self.tokenizer, add_bos=bool(bos), add_eos=bool(eos))
        if truncate:
            builder = builder.with_truncation()
        if rows.one_row_a_record:
            return builder.with_batching(size, length, lanes=lanes)
        return builder.with_shift().with_batching(size, length, pack=options.packing, lanes=lanes)

    def training(self, batch_size: int, lanes: int | None, reader: str | None = None) -> Any:
        options = self.config.pipeline
        reader = reader or options.dataset_type
        builder = self._builder(self.manifest, reader, options.use_truncation, batch_size, lanes)
        if options.enable_data_shuffling:
            builder = builder.with_shuffling(options.data_shuffle_seed, order_version=self.order_version)
        return builder.with_repeat(self.config.training.epochs)

    def evaluation(self, chosen: EvalSet, batch_size: int) -> Any:
        alone = Manifest(train=chosen.split, max_bad_fraction=chosen.max_bad_fraction)
        reader = "grain" if chosen.split.kind == "conversations" else self.config.pipeline.dataset_type
        return self._builder(alone, reader, chosen.truncate, batch_size, None)

    @property
    def eval_sets(self) -> dict[str, EvalSet]:
        config = self.config
        limits = config.training.eval_steps or None, config.pipeline.use_truncation, self.manifest.max_bad_fraction
        return {name: EvalSet(split, *limits) for name, split in self.manifest.eval_sets.items()}

    def _measured(self) -> tuple[int, int]:
        """The positions that one epoch fills, and the longest record's."""
        alone = dataclasses.replace(self, config=self.config.replace(num_epoch=1), host_index=0, host_count=1)
        positions = longest = 0
        with contextlib.closing(iter(alone.training(8, 1, "grain").build())) as batches:
            for batch in batches:
                positions += int(np.count_nonzero(batch.get("inputs_segmentation", 0)))
                longest = max(longest, *(int(each.max()) + 1 for name, each in batch.items() if "position" in name))
        return positions, longest

    def _fitted_to_a_small_set(self, size: int, devices: int) -> tuple[int, "Pipelines"]:
        """The batch that gives an epoch enough steps: fewer rows, and then less in each. No record is cut for it."""
        options, lanes = self.config.pipeline, self.config.pipeline.data_lanes
        rows = self.steps_per_epoch(size, lanes) * size
        if rows >= _ENOUGH_STEPS * size:
            return size, self
        least = math.lcm(lanes or 1, self.config.training.gradient_accumulation_steps)
        wanted = int(rows / _ENOUGH_STEPS)
        size = wanted - wanted % math.lcm(least, devices) or wanted - wanted % least or least
        if rows > _MOST_ROWS_MEASURED:
            return size, self
        positions, longest = self._measured()
        fill_to = 0
        if options.packing and not self.rows.one_row_a_record:
            fill_to = options.max_target_length if wanted >= least else math.ceil(positions / _ENOUGH_STEPS / size)
        length = min(math.ceil(max(longest, fill_to, 1) / _LENGTH_STEP) * _LENGTH_STEP, options.max_target_length)
        return size, dataclasses.replace(self, row_length=length, fill_to=fill_to if fill_to < length else 0)

    def first_batch(self, devices: int) -> tuple[int, "Pipelines"]:
        """The global batch size of a new run, and the pipelines with its rows."""
        config, options = self.config, self.config.training
        size = global_batch_size(options, devices)
        is_tuning = config.model.starting_model or config.data.is_tuning or self.manifest.train.is_tuning_data
        if not is_tuning or options.global_batch_size or options.per_device_batch_size:
            return size, self
        # A night keeps its model's batch, whatever the size of its delivery.
        is_night = config.output.run_name and config.run_folder.is_night()
        return (size, self) if is_night else self._fitted_to_a_small_set(size, devices)

    def steps_per_epoch(self, batch_size: int, lanes: int | None) -> float:
        """An estimate."""
        return float(self.training(batch_size, lanes, "grain").estimate_steps_per_epoch())

    def targets_in_a_row(self, batches: int) -> float:
        """The mean over the first batches of eight rows."""
        with contextlib.closing(iter(self.training(8, 1, "grain").build_steps())) as steps:
            tally = functools.reduce(Tally.plus, (step.tally for step in itertools.islice(steps, batches)), Tally())
        return tally.tokens / max(tally.rows, 1)

    def schedule_steps(self, batch_size: int, lanes: int | None, steps_are_a_limit: bool) -> int:
        """With `steps_are_a_limit`, the schedule ends with the epochs if they end first."""
        options = self.config.training
        steps = options.learning_rate_schedule_steps or options.steps
        if steps and not (steps_are_a_limit and options.epochs):
            return steps
        estimate = max(math.ceil(self.steps_per_epoch(batch_size, lanes) * (options.epochs or 1)), 1)
        return min(steps or estimate, estimate)

    def plan(self, devices: int, steps_are_a_limit: bool = False) -> Plan:
        size, fitted = self.first_batch(devices)
        lanes = self.config.pipeline.data_lanes
        is_grain = self.config.pipeline.dataset_type == "grain"
        lanes = fitted.training(size, lanes, "grain").count_lanes() if is_grain else lanes or 1
        steps = fitted.schedule_steps(size, lanes, steps_are_a_limit)
        rows: Any = {"order_version": self.order_version, "row_length": fitted.row_length, "fill_to": fitted.fill_to}
        return Plan(global_batch_size=size, data_lanes=lanes, learning_rate_schedule_steps=steps, **rows)
