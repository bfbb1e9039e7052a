"""What a run inherits: from the model that it continues, and from its own earlier start."""

import logging

from configs.run_config import RunConfig
from headrace.datasets.manifest import LATEST_RULES, Manifest, Split
from headrace.datasets.options import DataOptions
from headrace.errors import SettingsError
from headrace.stores.run_folder import RunFolder
from headrace.tokenizers.loading import load_to_compare, load_tokenizer
from headrace.tokenizers.options import DEFAULT_VOCAB_SIZE
from tpu_jobs.exchange import sources
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.records.run_record import RunRecord

log = logging.getLogger(__name__)


def record_to_resume(config: RunConfig) -> RunRecord | None:
    """A run without a checkpoint has nothing to resume, and starts anew."""
    if not config.output.run_name or not config.run_folder.checkpoint_steps():
        return None
    return RunRecord.load_if_present(config.run_folder.record)


def _folder_as_begun(config: RunConfig) -> RunFolder | None:
    """The run's own if it has begun, or else that of the run that it branches from."""
    folder = config.run_folder
    earlier = RunRecord.load_if_present(folder.record) if config.output.run_name else None
    settings = config.flat()
    same_data = earlier and all(earlier.settings[key] == settings[key] for key in DataOptions.model_fields)
    if earlier and (folder.checkpoint_steps() or (same_data and not earlier.settings["enable_checkpointing"])):
        return folder
    return sources.open_run(config.model.load_full_state_path).folder if config.model.load_full_state_path else None


def record_as_begun(config: RunConfig) -> RunRecord | None:
    return RunRecord.load(folder.record) if (folder := _folder_as_begun(config)) else None


def data_as_begun(config: RunConfig) -> Split | None:
    return Manifest.load(folder.manifest).train if (folder := _folder_as_begun(config)) else None


def data_rules(config: RunConfig) -> int:
    begun = data_as_begun(config)
    return begun.rules if begun else LATEST_RULES


def rules_for_scoring(config: RunConfig) -> int:
    """Documents are held out by their hash, so under other rules a run would be scored on what it has trained on."""
    run = sources.run_at(config.model.load_parameters_path) if config.data.holdout_fraction else None
    return (
        Manifest.load(run.folder.manifest).train.rules
        if run and run.record.settings["holdout_fraction"]
        else LATEST_RULES
    )


def _inherited_architecture(config: RunConfig) -> Architecture | None:
    location = config.model.starting_model
    if not location:
        return None
    earlier = record_to_resume(config)
    if earlier and location in (earlier.settings["load_parameters_path"], earlier.settings["load_full_state_path"]):
        return earlier.architecture  # the source may be gone by now
    return sources.read_architecture(location)


def tokenizer_path(config: RunConfig) -> str:
    """The tokenizer to load; nothing if one is to be trained."""
    if config.tokenizer.tokenizer_path or not _inherited_architecture(config):
        return config.tokenizer.tokenizer_path
    return sources.tokenizer_of(config.model.starting_model)


def vocab_size_for_ids(config: RunConfig) -> int:
    """The model's vocabulary, known before any tokenizer is trained."""
    if inherited := _inherited_architecture(config):
        return inherited.vocab_size
    options = config.tokenizer
    if options.tokenizer_path:  # a vocab_size that is too small is the tokenizer stage's to refuse
        return max(load_to_compare(options.tokenizer_path).vocab_size, options.vocab_size or 0)
    return options.vocab_size or DEFAULT_VOCAB_SIZE


def _has_only_unused_tokens_past(config: RunConfig, size: int) -> bool:
    """Gemma 3's tokenizer ends with a token for images, which its text models lack and no text gives."""
    tokenizer = load_tokenizer(config.run_folder.tokenizer if record_to_resume(config) else tokenizer_path(config))
    is_spelled = (config.tokenizer.special_tokens_in_text or tokenizer.special_tokens_in_text) == "spell"
    unused = {*tokenizer.special_tokens.values()} - {tokenizer.bos_id, tokenizer.eos_id}
    return is_spelled and unused.issuperset(range(size, tokenizer.vocab_size))


def architecture(config: RunConfig, tokenizer_size: int | None = None) -> Architecture:
    inherited = _inherited_architecture(config)
    if not inherited:
        size = (config.tokenizer.vocab_size or tokenizer_size) if tokenizer_size else vocab_size_for_ids(config)
        return Architecture.from_options(config.model, size or DEFAULT_VOCAB_SIZE)
    location = config.model.starting_model
    if (tokenizer_size or 0) > inherited.vocab_size and _has_only_unused_tokens_past(config, inherited.vocab_size):
        tokenizer_size = inherited.vocab_size
    if (tokenizer_size or 0) > inherited.vocab_size or config.tokenizer.vocab_size not in (None, inherited.vocab_size):
        raise SettingsError(
            f"{location} has a vocabulary of {inherited.vocab_size}, but this run's is "
            f"{config.tokenizer.vocab_size or tokenizer_size}. "
            "Leave vocab_size and tokenizer_path unset, and both follow the model."
        )
    if config.output.run_name and inherited != Architecture.from_options(config.model, inherited.vocab_size):
        log.info("%s", f"The model's shape is that of {location}, whatever the settings say.")
    return inherited
