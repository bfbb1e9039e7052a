"""The learning rate of a run that gives none, and what goes with it."""

import contextlib
import logging
from collections.abc import Iterator

from configs.groups import RATE_FOR_NEW_WEIGHTS
from configs.run_config import RunConfig
from headrace import storage
from headrace.schema import DamagedFileError
from headrace.stores.run_folder import RunFolder
from tasks.planning import starting_point
from tpu_jobs.records.run_record import RunRecord

log = logging.getLogger(__name__)

_TUNING_RATE, _DPO_RATE = 2e-5, 1e-6  # as in TRL
_MIN_WARMUP_STEPS = 20  # a shorter run never reaches the full rate


def _earlier_nights(config: RunConfig) -> Iterator[RunRecord]:
    base, champion = config.output.base_output_directory, config.registry.read().champion
    if champion and not config.retraining.from_scratch:
        yield RunRecord.load(config.registry.run_folder(champion).record)
    for name in sorted(storage.list_folder(base).folders):
        folder = RunFolder(f"{base}/{name}")
        is_its_night = name.startswith(f"{config.output.model_name}-") and storage.stat(folder.retraining)
        record = None
        with contextlib.suppress(DamagedFileError):
            record = RunRecord.load_if_present(folder.record) if is_its_night else None
        if record and all(record.settings[key] == config.flat()[key] for key in ("load_parameters_path", "use_dpo")):
            yield record


def default_learning_rate(config: RunConfig, is_night: bool = False) -> float:
    """A run that has begun, its branches and a model's later nights keep the one that they had."""
    earlier = next(_earlier_nights(config), None) if is_night else starting_point.record_as_begun(config)
    if earlier:
        return earlier.default_learning_rate
    if not config.model.starting_model:
        return RATE_FOR_NEW_WEIGHTS
    return _DPO_RATE if config.data.use_dpo else _TUNING_RATE


def with_learning_rate(config: RunConfig, is_night: bool = False) -> RunConfig:
    """Fills in the rate, the warm-up and the rehearsal. A run that gives its own rate gets only what it asks for."""
    options = config.training
    rate = default_learning_rate(config, is_night) if options.learning_rate is None else options.learning_rate
    if is_chosen := options.learning_rate is None and rate != RATE_FOR_NEW_WEIGHTS:
        kind = "DPO on" if config.data.use_dpo else "tuning"
        log.info(f"Chose learning_rate={rate:g}, which suits {kind} a trained model.")
    defaults = {
        "learning_rate": rate,
        "min_warmup_steps": _MIN_WARMUP_STEPS if is_chosen and options.warmup_steps_fraction else 0,
        "rehearse_chat": "auto" if is_chosen and config.data.use_sft else False,
    }
    return config.replace(**{key: value for key, value in defaults.items() if getattr(options, key) is None})
