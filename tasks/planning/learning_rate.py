"""The learning rate of a run that gives none."""

import logging
from collections.abc import Iterator

from configs.groups import RATE_FOR_NEW_WEIGHTS
from configs.run_config import RunConfig
from headrace import storage
from headrace.stores.run_folder import RunFolder
from tasks.planning import starting_point
from tpu_jobs.records.run_record import RunRecord

log = logging.getLogger(__name__)

# Adam's step moves a layer's output in proportion to its width. At a width of 4,096 these give 1e-5 and 5e-7, as the
# published recipes for such models do.
_TUNING_RATE_TIMES_WIDTH, _DPO_RATE_TIMES_WIDTH = 0.04, 0.002


def _earlier_nights(config: RunConfig) -> Iterator[RunRecord]:
    base, champion = config.output.base_output_directory, config.registry.read().champion
    if champion and not config.retraining.from_scratch:
        yield RunRecord.load(config.registry.run_folder(champion).record)
    for name in sorted(storage.list_folder(base).folders):
        folder = RunFolder(f"{base}/{name}")
        is_its_night = name.startswith(f"{config.output.model_name}-") and storage.stat(folder.retraining)
        record = RunRecord.load_if_present(folder.record) if is_its_night else None
        if record and all(record.settings[key] == config.flat()[key] for key in ("load_parameters_path", "use_dpo")):
            yield record


def default_learning_rate(config: RunConfig, is_night: bool = False) -> float:
    """A run that has begun, its branches and a model's later nights keep the one that they had."""
    earlier = next(_earlier_nights(config), None) if is_night else starting_point.record_as_begun(config)
    if earlier:
        return earlier.default_learning_rate
    if not (shape := starting_point.inherited_architecture(config)):
        return RATE_FOR_NEW_WEIGHTS
    rate = (_DPO_RATE_TIMES_WIDTH if config.data.use_dpo else _TUNING_RATE_TIMES_WIDTH) / shape.base_emb_dim
    return min(float(f"{rate:.0e}"), RATE_FOR_NEW_WEIGHTS / (30 if config.data.use_dpo else 3))


def with_learning_rate(config: RunConfig, is_night: bool = False) -> RunConfig:
    if config.training.learning_rate is not None:
        return config
    if (rate := default_learning_rate(config, is_night)) != RATE_FOR_NEW_WEIGHTS:
        kind = "DPO on" if config.data.use_dpo else "tuning"
        log.info(f"Chose learning_rate={rate:g}, which suits {kind} a trained model of this width.")
    return config.replace(learning_rate=rate)
