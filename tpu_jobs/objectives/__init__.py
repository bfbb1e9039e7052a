"""What a model is trained to do: a row maker and a loss. This file imports no JAX; the losses do."""

from typing import NamedTuple

from configs.run_config import RunConfig
from headrace.datasets.manifest import DataKind, Manifest, Split
from headrace.formats.interface import is_labelled
from headrace.pipeline.chat_rows import ChatRows
from headrace.pipeline.pair_rows import PairRows
from headrace.pipeline.rows import RowMaker
from headrace.pipeline.text_rows import TextRows


class Objective(NamedTuple):
    rows: type[RowMaker]
    loss: str  # a subclass of `Loss`, as module:name
    scoring_loss: str = ""  # for evaluation, if that measures more


_LOSSES = "tpu_jobs.objectives.losses"
OBJECTIVES: dict[DataKind, Objective] = {
    "text": Objective(TextRows, f"{_LOSSES}:NextTokenLoss"),
    "conversations": Objective(ChatRows, f"{_LOSSES}:NextTokenLoss", f"{_LOSSES}:AnswerLoss"),
    "pairs": Objective(PairRows, f"{_LOSSES}:PreferenceLoss"),
}


def objective_for(config: RunConfig, manifest: Manifest | None = None) -> Objective:
    """By the settings alone, for a step that is compiled before its data is found. Ids without labels are text."""
    if config.data.use_dpo:
        return OBJECTIVES["pairs"]
    has_labels = manifest and any(is_labelled(split.columns) for _, split in manifest.splits())
    has_masks = config.data.use_sft or has_labels or (manifest and manifest.train.kind == "conversations")
    return OBJECTIVES["conversations" if has_masks else "text"]


def objective_to_score(split: Split) -> Objective:
    """Each set is scored by its own kind, whatever the run trains on."""
    if split.is_scored_alone:
        return Objective(PairRows, f"{_LOSSES}:UnreferencedPreferenceLoss")
    if split.kind == "ids":
        return OBJECTIVES["conversations" if is_labelled(split.columns) else "text"]
    rows, loss, scoring_loss = OBJECTIVES[split.kind]
    return Objective(rows, scoring_loss or loss)
