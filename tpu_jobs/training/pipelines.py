"""The pipelines that a run's settings describe."""

import dataclasses
import logging
from typing import Any, Literal

from configs.run_config import RunConfig
from headrace.datasets.manifest import Manifest
from headrace.pipeline.builder import PipelineBuilder
from headrace.pipeline.windows import default_lanes
from headrace.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TFDS_ADVICE = (
    "dataset_type=tfds shuffles within a buffer, tokenizes every batch on every host and resumes by reading again. "
    "To move to Grain set dataset_type=grain: the path, name and splits stay. `headrace migrate` converts a file."
)


@dataclasses.dataclass(frozen=True)
class Inputs:
    config: RunConfig
    manifest: Manifest
    tokenizer: Tokenizer | None
    vocab_size: int
    host_index: int = 0
    host_count: int = 1

    def _builder(self, role: Literal["train", "eval"], dataset_type: str) -> Any:
        split, options, pairs = getattr(self.manifest, role), self.config.pipeline, self.config.data.use_dpo
        shared: Any = {
            "host_index": self.host_index,
            "host_count": self.host_count,
            "use_dpo": pairs,
            "vocab_size": self.vocab_size,
        }
        builder: Any
        if dataset_type == "tfds":
            from headrace.pipeline.tf_records import tf_dataset
            from headrace.pipeline.tfds_builder import TfdsPipelineBuilder

            builder = TfdsPipelineBuilder(tf_dataset(self.manifest, split), split.columns.names, **shared)
        else:
            builder = PipelineBuilder(self.manifest, split=role, **shared)
        if self.tokenizer and (split.tokenized_by or not split.columns.token_ids):
            # The tokenizer stage has already said so if a mark is missing.
            add_bos = options.add_bos and self.tokenizer.bos_id is not None
            add_eos = options.add_eos and self.tokenizer.eos_id is not None
            builder = builder.with_tokenization(self.tokenizer, add_bos=add_bos, add_eos=add_eos)
        builder = builder.with_truncation() if options.use_truncation else builder
        return (builder if pairs else builder.with_shift()).with_prefetch(2, workers=options.grain_worker_count)

    def _batched(self, builder: Any, batch_size: int, lanes: int | None) -> Any:
        options = self.config.pipeline
        pack = options.packing and not self.config.data.use_dpo
        return builder.with_batching(batch_size, options.max_target_length, pack=pack, lanes=lanes)

    def training(self, batch_size: int, lanes: int | None, dataset_type: str | None = None) -> Any:
        options = self.config.pipeline
        builder = self._builder("train", dataset_type or options.dataset_type).with_repeat(self.config.training.epochs)
        if options.enable_data_shuffling:
            builder = builder.with_shuffling(options.data_shuffle_seed)
        return self._batched(builder, batch_size, lanes)

    def evaluation(self, batch_size: int) -> Any:
        assert self.manifest.eval is not None
        options = self.config.pipeline
        lanes = default_lanes(self.manifest.eval.data_bytes, batch_size, options.max_target_length)
        return self._batched(
            self._builder("eval", options.dataset_type), batch_size, lanes if options.dataset_type == "grain" else 1
        )
