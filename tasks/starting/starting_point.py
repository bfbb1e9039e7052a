"""What a run inherits, from the model that it continues and from its own earlier start, and the job that follows."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from configs.run_config import RunConfig
from headrace.datasets.manifest import EVAL, RULES, Manifest, Split
from headrace.datasets.options import DataOptions
from headrace.errors import SettingsError
from headrace.pipeline.tally import Tally
from headrace.registry import Registry
from headrace.run_folder import RunFolder
from headrace.schema import Role, names_with
from headrace.tokenizers.loading import load_to_compare, load_tokenizer
from headrace.tokenizers.options import DEFAULT_VOCAB_SIZE
from headrace.tokenizers.report import TokenizerReport
from tpu_jobs.huggingface import sources
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.protocol.spec import JobSpec
from tpu_jobs.run_record import Defaults, RunRecord
from tpu_jobs.step_plan import ChosenPlan

log = logging.getLogger(__name__)

_LORA_ALPHA = 32.0  # at which one learning rate suits any rank


def record_to_resume(config: RunConfig) -> RunRecord | None:
    """A run without a checkpoint has nothing to resume, and starts anew."""
    if not config.output.run_name or not config.run_folder.checkpoint_steps():
        return None
    return RunRecord.load_if_present(config.run_folder.record)


def has_settings(record: RunRecord, config: RunConfig, keys: Iterable[str]) -> bool:
    settings = config.flat()
    return all(record.settings[key] == settings[key] for key in keys)


def _folder_as_begun(config: RunConfig) -> RunFolder | None:
    """The run's own if it has begun, or else that of the run that it branches from."""
    folder = config.run_folder
    earlier = RunRecord.load_if_present(folder.record) if config.output.run_name else None
    same_data = earlier and has_settings(earlier, config, DataOptions.model_fields)
    if earlier and (folder.checkpoint_steps() or (same_data and not earlier.settings["enable_checkpointing"])):
        return folder
    return sources.open_run(config.model.load_full_state_path).folder if config.model.load_full_state_path else None


def record_as_begun(config: RunConfig) -> RunRecord | None:
    return RunRecord.load(folder.record) if (folder := _folder_as_begun(config)) else None


def manifest_as_begun(config: RunConfig) -> Manifest | None:
    return Manifest.load(folder.manifest) if (folder := _folder_as_begun(config)) else None


def data_rules(config: RunConfig) -> int:
    """The version of the rules under which the run began."""
    begun = manifest_as_begun(config)
    return begun.train.rules if begun else RULES


def stored_splits(config: RunConfig) -> dict[str, Split]:
    """Of a run that an earlier release began, those that the settings still name. Today's discovery might find other
    files there, and the run's place in the data depends on its own."""
    folder = _folder_as_begun(config)
    if not folder or not folder.checkpoint_steps():
        return {}
    if folder.is_night() or config.curation.is_wanted:  # then its manifest names copies
        return {}
    begun = Manifest.load(folder.manifest)
    if begun.train.rules == RULES:
        return {}
    before, now = RunRecord.load(folder.record).settings, config.flat()
    changed = [key for key in names_with(Role.DATA, DataOptions) if before[key] != now[key]]
    if any("eval" not in key for key in changed):
        return {}
    keeps_eval = not changed and not begun.train.holdout_fraction
    return {"train": begun.train} | ({EVAL: begun.eval} if begun.eval and keeps_eval else {})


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


def _with_adapters(config: RunConfig, inherited: Architecture) -> Architecture:
    """Those of the starting model go on if the run has any, and are else merged into the weights that it trains."""
    options = config.model
    rank = options.lora_rank or (inherited.lora_rank if options.load_full_state_path else None)
    if not rank:
        return inherited.without_adapters
    shape = inherited.replace(lora_rank=rank, lora_alpha=options.lora_alpha or inherited.lora_alpha or _LORA_ALPHA)
    if inherited.lora_rank and shape != inherited and not record_to_resume(config):  # which has its own refusal
        raise SettingsError(
            f"{options.starting_model} has adapters with lora_rank={inherited.lora_rank} and "
            f"lora_alpha={inherited.lora_alpha:g}. Go on with those values, or export it and start from that export."
        )
    return shape


def require_base_for_adapters(config: RunConfig) -> None:
    if config.model.lora_rank and not config.model.starting_model:
        raise SettingsError("lora_rank needs a trained model to adapt. Give one as load_parameters_path.")


def architecture(config: RunConfig, tokenizer_size: int | None = None) -> Architecture:
    inherited = _inherited_architecture(config)
    if not inherited:
        size = (config.tokenizer.vocab_size or tokenizer_size) if tokenizer_size else vocab_size_for_ids(config)
        return _with_adapters(config, Architecture.from_options(config.model, size or DEFAULT_VOCAB_SIZE))
    location = config.model.starting_model
    if (tokenizer_size or 0) > inherited.vocab_size and _has_only_unused_tokens_past(config, inherited.vocab_size):
        tokenizer_size = inherited.vocab_size
    if (tokenizer_size or 0) > inherited.vocab_size or config.tokenizer.vocab_size not in (None, inherited.vocab_size):
        raise SettingsError(
            f"{location} has a vocabulary of {inherited.vocab_size}, but this run's is "
            f"{config.tokenizer.vocab_size or tokenizer_size}. "
            "Leave vocab_size and tokenizer_path unset, and both follow the model."
        )
    as_set = Architecture.from_options(config.model, inherited.vocab_size)
    if config.output.run_name and inherited.without_adapters != as_set:
        log.info("%s", f"The model's shape is that of {location}, whatever the settings say.")
    return _with_adapters(config, inherited)


class PreparedData(NamedTuple):
    checked: Manifest
    to_read: Manifest  # the same, or its token shards
    tokenizer: TokenizerReport | None
    gates: tuple[Split, ...] = ()
    gate_bars: tuple[float, ...] = ()
    keeps_optimizer: bool = False  # of the model that it starts from
    keeps_answers: bool = False  # that it rehearsed
    left_out: Tally = Tally()  # while pretokenizing, so that the job never sees it
    chosen_plan: ChosenPlan | None = None
    defaults: Defaults | None = None  # that a night keeps from its model's earlier ones


def job_spec(config: RunConfig, data: PreparedData) -> JobSpec:
    folder, tokenizer = config.run_folder, data.tokenizer
    return JobSpec(
        config=config,
        architecture=architecture(config, tokenizer.vocab_size if tokenizer else None),
        manifest_path=folder.manifest if data.to_read is data.checked else folder.token_manifest,
        data_fingerprint=data.checked.content_fingerprint,
        tokenizer_fingerprint=tokenizer.fingerprint if tokenizer else None,
        gate=data.gates[0] if data.gates else None,
        other_gates=data.gates[1:],
        gate_bars=data.gate_bars,
        keeps_optimizer=data.keeps_optimizer,
        keeps_answers=data.keeps_answers,
        chosen_plan=data.chosen_plan,
    )


def with_champions(config: RunConfig, is_night: bool = False) -> RunConfig:
    """Looks up a starting model that is named like `runs/news@champion`. A run that has begun, and a model's later
    nights, keep the checkpoint that the name meant at their start."""
    for key in ("load_parameters_path", "load_full_state_path"):
        if not (named := Registry.named_by(getattr(config.model, key))):
            continue
        records = Registry.of(config.output).read() if is_night and not config.retraining.from_scratch else None
        record = RunRecord.load_if_present(config.run_folder.record) if config.output.run_name else None
        earlier = record.settings[key] if record and not is_night else ""
        if records and records.champion:
            earlier = records.line_of(records.champion)[-1].lineage.parent
        was_its_champion = earlier in (f"{named.base}/{each.id}" for each in named.read().candidates)
        config = config.replace(**{key: earlier if was_its_champion else named.champion_checkpoint()})
    return config
