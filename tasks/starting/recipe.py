"""The recipe for new weights: what a run takes for the optimizer's settings, from its width and its length.

docs/training.md gives the source of each rule, and docs/performance.md what was measured.
"""

import math
from typing import NamedTuple

from configs.groups import USUAL_MOMENTUM, USUAL_WEIGHT_DECAY
from configs.run_config import RunConfig
from headrace.datasets.manifest import Split
from tpu_jobs.launchers import launcher_for
from tpu_jobs.progress import global_batch_size
from tpu_jobs.run_record import Defaults

# The one measured point. The rules below carry its rate to other runs.
_RATE, _WIDTH, _STEPS = 0.032, 128, 200
_LENGTH_EXPONENT = 0.32  # arXiv 2409.19913
_SHARE_FOR_ADAMW, _SHARE_FOR_A_NIGHT = 1 / 4, 1 / 6
_WARMUP_SHARE, _MOST_WARMUP_STEPS = 0.1, 200
_SHORT_RUN_STEPS, _SHORT_MOMENTUM = 800, 0.8  # early on, a gradient is soon out of date
_MOST_DECAY_IN_A_PASS, _MOST_DECAY_IN_A_STEP = 4, 0.11
_USUAL_BYTES_A_TOKEN = 4

# What has to be known before the data is, since it shapes the compiled step or names a night.
FOR_ANY_LENGTH = {"opt_type": "muon", "lr_schedule_type": "linear", "init_scale": 0.5}
BY_LENGTH = "learning_rate", "warmup_steps_fraction", "adam_b1", "adam_weight_decay"


class Length(NamedTuple):
    steps: float
    passes: float  # over the data

    @classmethod
    def of(cls, config: RunConfig, steps_per_epoch: float) -> "Length":
        options, steps_per_epoch = config.training, max(steps_per_epoch, 1e-6)
        steps = min(options.steps or math.inf, (options.epochs or math.inf) * steps_per_epoch)
        return cls(steps, steps / steps_per_epoch)


def _rough_rows(config: RunConfig, train: Split, bytes_per_token: float) -> float:
    pipeline, records = config.pipeline, train.records
    if records and train.kind == "pairs":
        return records
    size = sum(shard.lengths.total if shard.lengths else shard.data_bytes for shard in train.shards)
    is_in_ids = train.columns.token_ids and all(shard.lengths for shard in train.shards)
    rows = size / (1 if is_in_ids else bytes_per_token or _USUAL_BYTES_A_TOKEN) / pipeline.max_target_length
    rows = min(rows, records) if records and pipeline.use_truncation else rows
    return rows if pipeline.packing else max(rows, records or 0)


def rough_length(config: RunConfig, train: Split, bytes_per_token: float) -> Length:
    """From the data's size, with nothing read. An error of a tenth moves the rate by 3%."""
    options = config.training
    batch = options.global_batch_size or global_batch_size(options, launcher_for(config).devices().chips)
    return Length.of(config, _rough_rows(config, train, bytes_per_token) / batch)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _weight_decay(rate: float, steps: float, passes: float) -> float:
    """A model memorizes data that repeats, unless its weights forget within a part of one pass: arXiv 2405.13698."""
    if passes <= 1:
        return USUAL_WEIGHT_DECAY
    in_a_step = min(min(passes / 2, _MOST_DECAY_IN_A_PASS) * passes / steps, _MOST_DECAY_IN_A_STEP)
    # In whole doublings, which is as exact as the length is known.
    return float(USUAL_WEIGHT_DECAY * 2 ** math.floor(math.log2(max(in_a_step / rate / USUAL_WEIGHT_DECAY, 1))))


def recipe_for(config: RunConfig, length: Length) -> Defaults:
    steps = max(config.training.learning_rate_schedule_steps or length.steps, _STEPS)
    # Muon's update is scaled up by the root of the width, and muP wants its size not to depend on that.
    rate = _rounded(_RATE * math.sqrt(_WIDTH / config.model.base_emb_dim) * (_STEPS / steps) ** _LENGTH_EXPONENT)
    passes = 1 if config.data.is_tuning else length.passes  # answers are meant to be learnt by heart
    return Defaults(
        chosen_for="new weights",
        learning_rates={"muon": rate, "adamw": _rounded(rate * _SHARE_FOR_ADAMW)},
        settings=FOR_ANY_LENGTH
        | {
            "warmup_steps_fraction": _rounded(min(_WARMUP_SHARE, _MOST_WARMUP_STEPS / steps)),
            "adam_b1": _SHORT_MOMENTUM if steps < _SHORT_RUN_STEPS else USUAL_MOMENTUM,
            "adam_weight_decay": _weight_decay(max(rate, config.training.learning_rate or 0), steps, passes),
        },
    )


def for_one_more_pass(kept: Defaults) -> Defaults:
    """For a night on new data. At the rate that suits new weights, it would undo more than it could learn."""
    if not kept.is_recipe:
        return kept
    rates = {name: _rounded(rate * _SHARE_FOR_A_NIGHT) for name, rate in kept.learning_rates.items()}
    return kept.replace(learning_rates=rates, settings=kept.settings | {"adam_weight_decay": USUAL_WEIGHT_DECAY})
