"""The settings with which a model is scored: the user's, and for the rest those that it was trained with."""

from collections.abc import Collection
from typing import Any

from configs.loader import build, load_config
from configs.run_config import RunConfig, setting_names
from headrace import model_files, storage
from headrace.datasets.options import DataOptions
from headrace.schema import Role
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.tokenizer import chat_of
from tpu_jobs.huggingface.sources import SavedRun, is_trained_on_conversations, read_architecture, run_at, tokenizer_of

_OF_THE_MODEL = ("max_target_length", "add_bos", "add_eos", "dtype", "packing", "dpo_beta")
_COLUMNS = ("train_data_columns", "eval_data_columns", "tokenize_train_data", "tokenize_eval_data")
_WHAT_TO_SCORE = {"dataset_path", "grain_eval_files", "eval_sets", "eval_tasks"}


def _inherited(run: SavedRun, brings_own_data: bool) -> dict[str, Any]:
    settings, keys = run.record.settings, [*_OF_THE_MODEL]
    if not brings_own_data:
        keys += [*DataOptions.model_fields, "validation", "on_bad_data", "max_bad_fraction", "use_truncation"]
    elif settings["tokenize_train_data"] and not settings["use_dpo"] and not settings["use_sft"]:
        keys += _COLUMNS
    cache = settings["cache_dir"]
    shared = cache if cache and (storage.in_bucket(cache) or any(storage.list_folder(cache))) else ""
    return {key: settings[key] for key in keys} | {
        "base_output_directory": run.folder.path.rpartition("/")[0],
        "cache_dir": shared,
    }


def for_scoring(config: RunConfig, location: str) -> RunConfig:
    """Scores every token of every document, with the model's own tokenizer if it has one."""
    tokenizer = {"tokenizer_path": own, "tokenizer_type": None} if (own := tokenizer_of(location)) else {}
    is_whole_records = config.data.use_dpo or config.data.use_sft
    whole = {"eval_steps": None, "use_truncation": is_whole_records and config.pipeline.use_truncation}
    model = {"load_parameters_path": location, "load_full_state_path": "", "vocab_size": None}
    return config.replace(run_name="", dataset_type="grain", pretokenize=False, **model, **whole, **tokenizer)


def _scoring_config(model: str, config: RunConfig, given: Collection[str]) -> RunConfig:
    """`given` are the names of the settings that the user chose."""
    location, chosen = model_files.locate(model), {key: value for key, value in config.flat().items() if key in given}
    read_architecture(location)  # it says what is wrong with a path that holds no model
    inherited: dict[str, Any] = {"dtype": "float32"}
    if run := run_at(location):
        location, inherited = run.checkpoint, _inherited(run, any(chosen.get(key) for key in _WHAT_TO_SCORE))
    if "max_target_length" in chosen:
        inherited["eval_task_length"] = chosen["max_target_length"]
    if "base_output_directory" in chosen:
        inherited.pop("cache_dir", None)
    return for_scoring(build([inherited, chosen]).with_absolute_paths(), location)


def given_in_form(model: str, config: RunConfig, changed: set[str], overridden: set[str]) -> set[str]:
    """A deployment's settings are those of its own training. Of these, only where and how things run counts as given,
    and its data for a model that has none of its own."""
    values, defaults = config.flat(), load_config([]).flat()
    execution = {*setting_names(Role.EXECUTION), "eval_task_path"}
    typed, usable = (changed - execution) | overridden, execution
    if not run_at(model_files.locate(model)) and not any(values[key] for key in typed & _WHAT_TO_SCORE):
        usable = execution | {*DataOptions.model_fields, *setting_names(Role.DATA), "eval_tasks"}
    return typed | {key for key in usable if values[key] != defaults[key]}


def _lacks_a_template(config: RunConfig) -> bool:
    path = config.tokenizer.tokenizer_path
    return bool(path) and not chat_of(load_tokenizer(path)).template


def scoring_configs(
    model: str, against: str, config: RunConfig, given: Collection[str]
) -> tuple[RunConfig, RunConfig | None]:
    """The second model is scored on the first one's data, and shares its cache."""
    mine = _scoring_config(model, config, given)
    if not against:
        return mine, None
    theirs = _scoring_config(against, config, given).model_copy(update={"data": mine.data, "output": mine.output})
    # A longer context would flatter a model with no length of its own, and leave out fewer conversations.
    if mine.data.use_sft or not run_at(theirs.model.load_parameters_path):
        theirs = theirs.replace(max_target_length=mine.pipeline.max_target_length)
    if mine.training.eval_tasks and mine.training.apply_chat_template is None:  # both get the same prompts
        applies = any(is_trained_on_conversations(each.model.load_parameters_path) for each in (mine, theirs))
        mine, theirs = (each.replace(apply_chat_template=applies) for each in (mine, theirs))
    if mine.training.apply_chat_template and not mine.tokenizer.chat_template_path and _lacks_a_template(mine):
        mine = mine.replace(chat_template_path="" if _lacks_a_template(theirs) else theirs.tokenizer.tokenizer_path)
    needs_one = mine.data.use_sft or mine.training.apply_chat_template
    if (
        needs_one
        and not _lacks_a_template(mine)
        and not theirs.tokenizer.chat_template_path
        and _lacks_a_template(theirs)
    ):
        theirs = theirs.replace(chat_template_path=mine.tokenizer.tokenizer_path)
    return mine, theirs.replace(use_truncation=mine.pipeline.use_truncation)
