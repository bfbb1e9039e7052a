"""What a run takes for the optimizer's settings that it leaves unset.

A run that has begun, its branches and a model's later nights keep what they had. Any other run gets what suits a
trained model, or the recipe for new weights. That needs the run's length, so its numbers wait for the data.
"""

import contextlib
import logging
import statistics
from collections.abc import Iterator
from typing import Any, Literal

from configs.run_config import RunConfig
from headrace import storage
from headrace.registry import Candidate, Registry
from headrace.run_folder import RunFolder
from headrace.schema import DamagedFileError
from tasks.reports.summary import RunSummary
from tasks.starting.recipe import BY_LENGTH, FOR_ANY_LENGTH, recipe_for, rough_length
from tasks.starting.starting_point import PreparedData, has_settings, record_as_begun, record_to_resume
from tpu_jobs.protocol.history import last_job
from tpu_jobs.run_record import Defaults, RunRecord

log = logging.getLogger(__name__)

_TUNING_RATE, _DPO_RATE = 2e-5, 1e-6  # as in TRL
_LORA_RATE, _LORA_DPO_RATE = 2e-4, 1e-5
# The rates and warm-ups that the presets of 0.2.0 gave. Its runs do not record where a value came from.
OF_EARLIER_PRESETS = (3e-4, 0.1), (3e-3, 0.1), (1e-3, 0.02), (5e-4, 0.02), (3e-4, 0.01)
_OF_A_START = "model_name", "load_parameters_path", "use_dpo", "base_emb_dim", "base_num_decoder_layers"
_MIN_WARMUP_STEPS = 20  # a shorter run never reaches the full rate


def _for_a_trained_model(config: RunConfig) -> Defaults:
    of_tuning, of_dpo = (_LORA_RATE, _LORA_DPO_RATE) if config.model.lora_rank else (_TUNING_RATE, _DPO_RATE)
    return Defaults.with_cosine(of_dpo if config.data.use_dpo else of_tuning).replace(chosen_for="a trained model")


def _may_be_a_default(settings: dict[str, Any]) -> bool:
    return any(settings["learning_rate"] == rate for rate, _ in OF_EARLIER_PRESETS)


def _as_first_stored(line: list[Candidate], defaults: Defaults) -> Defaults:
    """For a line from before the recipe. A rate that one night was given must not become the model's, and only the
    first night has the warm-up that was set."""
    earlier = [each for each in line if "init_scale" not in each.lineage.settings]
    stored = [each.lineage.settings for each in [each for each in earlier if each.work] or earlier]
    if not stored:
        return defaults
    rate = statistics.mode(each["learning_rate"] for each in [*filter(_may_be_a_default, stored)] or stored)
    return Defaults.with_cosine(rate, stored[-1]["warmup_steps_fraction"])


def _started_alike(config: RunConfig, folder: RunFolder) -> RunRecord | None:
    """If it is a night that did not diverge."""
    with contextlib.suppress(DamagedFileError):
        record = RunRecord.load_if_present(folder.record) if folder.is_night() else None
        if record and has_settings(record, config, _OF_A_START):
            summary = RunSummary.load_if_present(folder.summary)
            return None if summary and summary.stopped_by == "divergence" else record
    return None


def _earlier_nights(config: RunConfig) -> Iterator[RunRecord]:
    """The champion, and then those that started as this one would."""
    registry = Registry.of(config.output)
    base, records = registry.base, registry.read()
    if records.champion and not config.retraining.from_scratch:
        record = RunRecord.load(registry.run_folder(records.champion).record)
        if not record.defaults.chosen_for:
            record = record.replace(defaults=_as_first_stored(records.line_of(records.champion), record.defaults))
        yield record
    doubtful = []
    for name in sorted(storage.list_folder(base).folders):
        found = _started_alike(config, RunFolder(f"{base}/{name}")) if name.startswith(registry.model_name) else None
        if found and (found.defaults.chosen_for or _may_be_a_default(found.settings)):
            yield found
        elif found:
            doubtful.append(found)
    yield from doubtful


def _of_a_live_start(config: RunConfig) -> RunRecord | None:
    """Its job may be running with no checkpoint yet, and can be attached to only with the same values."""
    job = last_job(config.run_folder) if config.output.run_name else None
    record = RunRecord.load_if_present(config.run_folder.record) if job and not storage.stat(job.outcome) else None
    return record if record and has_settings(record, config, (*_OF_A_START, "steps", "num_epoch")) else None


def of_a_run(config: RunConfig) -> Defaults | None:
    """None if they are the recipe's, and still to be fitted."""
    begun = record_as_begun(config)
    goes_on = record_to_resume(config) or config.model.load_full_state_path
    if begun and (goes_on or not begun.defaults.is_recipe):
        return begun.defaults
    if live := _of_a_live_start(config):
        return live.defaults
    return _for_a_trained_model(config) if config.model.starting_model or config.model.lora_rank else None


def _of_a_night(config: RunConfig) -> Defaults | None:
    adapts = bool(config.model.lora_rank)
    alike = next((each for each in _earlier_nights(config) if bool(each.architecture.lora_rank) == adapts), None)
    if alike:
        return alike.defaults
    has_champion = Registry.of(config.output).read().champion and not config.retraining.from_scratch
    return _for_a_trained_model(config) if config.model.starting_model or has_champion else None


def kept_by_night(config: RunConfig, continues: bool) -> Defaults | None:
    """Given the night's settings before they name its parent. New weights get the recipe fitted to tonight's data."""
    if begun := record_to_resume(config):
        return begun.defaults
    found = _of_a_night(config)
    return found if found and (continues or not found.is_recipe) else None


def _rehearsal(config: RunConfig, is_night: bool, is_rate_chosen: bool) -> Literal["auto", False] | None:
    """None leaves it to the job, which rehearses a chat model on documents alone."""
    if config.data.is_tuning:
        return "auto" if is_rate_chosen and config.data.use_sft else False
    earlier = next(_earlier_nights(config), None) if is_night else record_as_begun(config)
    was_tuned = earlier and (earlier.settings["use_sft"] or earlier.settings["use_dpo"])
    if earlier and earlier.settings["rehearse_chat"] is False and not was_tuned:  # as all of 0.2.0's have it
        return False
    return "auto" if is_rate_chosen else None


def _where_unset(config: RunConfig, values: dict[str, Any]) -> RunConfig:
    settings = config.flat()
    config = config.replace(**{key: value for key, value in values.items() if settings[key] is None})
    return config.replace(learning_rate_final_fraction=config.training.final_share)


def filled(config: RunConfig, defaults: Defaults) -> RunConfig:
    rate = defaults.learning_rates[config.training.opt_type or defaults.settings["opt_type"]]
    return _where_unset(config, defaults.settings | {"learning_rate": rate})


def with_defaults(config: RunConfig, is_night: bool = False) -> RunConfig:
    """All that can be told before the data is prepared. A run that gives its own rate gets no rehearsal for tuning and
    no least warm-up, unless it asks for them."""
    options, defaults = config.training, _of_a_night(config) if is_night else of_a_run(config)
    is_rate_chosen = bool(options.learning_rate is None and defaults and defaults.chosen_for == "a trained model")
    least_warmup = _MIN_WARMUP_STEPS if is_rate_chosen and options.warmup_steps_fraction != 0 else 0
    own = {"min_warmup_steps": least_warmup, "rehearse_chat": _rehearsal(config, is_night, is_rate_chosen)}
    # A night is named after its settings, so the first and the later ones must leave the same ones open.
    if not defaults or (is_night and defaults.is_recipe):
        kept = {key: defaults.settings[key] for key in FOR_ANY_LENGTH} if defaults else FOR_ANY_LENGTH
        return _where_unset(config, kept | own)
    config = filled(config, defaults.replace(settings=defaults.settings | own))
    if is_rate_chosen:
        kind = "DPO on" if config.data.use_dpo else "adapting" if config.model.lora_rank else "tuning"
        log.info(f"Chose learning_rate={config.training.learning_rate:g}, which suits {kind} a trained model.")
    return config


def _recipe_on(config: RunConfig, data: PreparedData) -> Defaults:
    bytes_per_token = data.tokenizer.bytes_per_token if data.tokenizer else 0
    return recipe_for(config, rough_length(config, data.checked.train, bytes_per_token))


def defaults_for(config: RunConfig, data: PreparedData) -> Defaults:
    """Once the data is prepared."""
    return data.defaults or of_a_run(config) or _recipe_on(config, data)


def with_decay_for(config: RunConfig, data: PreparedData, kept: Defaults | None) -> Defaults | None:
    """A night's weight decay goes by how often its own data repeats, and not by how often the first night's did."""
    if not kept or not kept.is_recipe or record_to_resume(config):
        return kept
    decay = _recipe_on(config.replace(learning_rate=filled(config, kept).training.learning_rate), data)
    return kept.replace(settings=kept.settings | {"adam_weight_decay": decay.settings["adam_weight_decay"]})


def announce_recipe(config: RunConfig, data: PreparedData, defaults: Defaults) -> None:
    log.info(f"By the recipe for new weights and your settings: {in_settings(config)}.")
    options = config.training
    if record_to_resume(config) and not config.model.starting_model and options.opt_type:
        kept, suited = (each.learning_rates[options.opt_type] for each in (defaults, _recipe_on(config, data)))
        if options.learning_rate == kept > 2 * suited:
            log.warning(
                f"The run keeps the rate that suited its first length. For this one, give learning_rate={suited}."
            )


def in_settings(config: RunConfig) -> str:
    """Those that the recipe can give, as they would be typed."""
    settings = config.flat()
    return " ".join(f"{key}={settings[key]}" for key in (*FOR_ANY_LENGTH, *BY_LENGTH))
