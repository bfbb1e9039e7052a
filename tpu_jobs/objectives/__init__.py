"""What a model is trained to do: a row maker and a loss. This file imports no JAX; the losses do."""

from typing import NamedTuple

from configs.run_config import RunConfig
from headrace.datasets.manifest import DataKind, Manifest
from headrace.formats.interface import is_labelled
from headrace.pipeline.chat_rows import ChatRows
from headrace.pipeline.pair_rows import PairRows
from headrace.pipeline.rows import RowMaker
from headrace.pipeline.text_rows import TextRows


class Objective(NamedTuple):
    rows: type[RowMaker]
    loss: str  # a subclass of `Loss`, as module:name


OBJECTIVES: dict[DataKind, Objective] = {
    "text": Objective(TextRows, "tpu_jobs.objectives.losses:NextTokenLoss"),
    "conversations": Objective(ChatRows, "tpu_jobs.objectives.losses:NextTokenLoss"),
    "pairs": Objective(PairRows, "tpu_jobs.objectives.losses:PreferenceLoss"),
}


def objective_for(config: RunConfig, manifest: Manifest | None = None) -> Objective:
    """By the settings, since a step is compiled before its data is found. Ids are text, unless they have labels."""
    if config.data.use_dpo:
        return OBJECTIVES["pairs"]
    has_labels = manifest and any(is_labelled(split.columns) for _, split in manifest.splits())
    return OBJECTIVES["conversations" if config.data.use_sft or has_labels else "text"]
