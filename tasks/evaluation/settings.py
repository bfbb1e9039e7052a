"""The settings with which a model is scored: the user's, and for the rest those that it was trained with."""

from collections.abc import Collection
from typing import Any

from configs.loader import build, load_config
from configs.run_config import GROUPS, RunConfig, setting_names
from headrace import model_files, storage
from headrace.datasets.options import DataOptions
from headrace.schema import Role, names_with
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.tokenizer import chat_of
from tpu_jobs.huggingface.sources import SavedRun, is_trained_on_conversations, read_architecture, run_at, tokenizer_of
from tpu_jobs.model.architecture import ADAPTER_FIELDS


def _names_what_to_score(settings: dict[str, Any]) -> bool:
    return any(settings.get(key) for key in setting_names(Role.EVAL_DATA))


def _inherited(run: SavedRun, brings_own_data: bool) -> dict[str, Any]:
    settings = run.record.settings
    keys = setting_names(Role.SCORING)
    if not brings_own_data:
        keys += [
            *DataOptions.model_fields,
            *names_with(Role.DATA, GROUPS["checks"]),
            *setting_names(Role.SCORED_TOKENS),
        ]
    elif settings["tokenize_train_data"] and not settings["use_dpo"] and not settings["use_sft"]:
        keys += setting_names(Role.COLUMNS)
    cache = settings["cache_dir"]
    shared = cache if cache and (not storage.is_local(cache) or any(storage.list_folder(cache))) else ""
    return {key: settings[key] for key in keys} | {
        "base_output_directory": run.folder.path.rpartition("/")[0],
        "cache_dir": shared,
    }


def for_scoring(config: RunConfig, location: str) -> RunConfig:
    """Scores every token of every document, with the model's own tokenizer if it has one."""
    own = tokenizer_of(location)
    tokenizer = {"tokenizer_path": own, "tokenizer_type": None} if own else {}
    whole = {"eval_steps": None, "use_truncation": config.data.is_tuning and config.pipeline.use_truncation}
    model = {"load_parameters_path": location, "load_full_state_path": "", "vocab_size": None}
    model |= read_architecture(location).model_dump(include=ADAPTER_FIELDS)
    return config.replace(run_name="", dataset_type="grain", pretokenize=False, **model, **whole, **tokenizer)


def _scoring_config(model: str, config: RunConfig, given: Collection[str]) -> RunConfig:
    """`given` are the names of the settings that the user chose."""
    location = model_files.locate(model)
    chosen = {key: value for key, value in config.flat().items() if key in given}
    read_architecture(location)  # it says what is wrong with a path that holds no model
    inherited: dict[str, Any] = {"dtype": "float32"}
    run = run_at(location)
    if run:
        location = run.checkpoint
        inherited = _inherited(run, _names_what_to_score(chosen))
    if "max_target_length" in chosen:
        inherited["eval_task_length"] = chosen["max_target_length"]
    if "base_output_directory" in chosen:
        inherited.pop("cache_dir", None)
    return for_scoring(build([inherited, chosen]).with_absolute_paths(), location)


def given_in_form(model: str, config: RunConfig, changed: set[str], overridden: set[str]) -> set[str]:
    """A deployment's settings are those of its own training. Of these, only where and how things run counts as given,
    and its data for a model that has none of its own."""
    values = config.flat()
    defaults = load_config([]).flat()
    execution = {*setting_names(Role.EXECUTION), "eval_task_path"}
    typed = (changed - execution) | overridden
    usable = execution
    if not run_at(model_files.locate(model)) and not _names_what_to_score({key: values.get(key) for key in typed}):
        usable = execution | {*DataOptions.model_fields, *setting_names(Role.DATA | Role.EVAL_DATA)}
    return typed | {key for key in usable if values[key] != defaults[key]}


def _lacks_a_template(config: RunConfig) -> bool:
    path = config.tokenizer.tokenizer_path
    return bool(path) and not chat_of(load_tokenizer(path)).template


def with_template_of(mine: RunConfig, theirs: RunConfig) -> RunConfig:
    """A model without a chat template borrows that of the one which it is compared with."""
    borrows = not _lacks_a_template(mine) and not theirs.tokenizer.chat_template_path and _lacks_a_template(theirs)
    return theirs.replace(chat_template_path=mine.tokenizer.tokenizer_path) if borrows else theirs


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
    return mine, with_template_of(mine, theirs).replace(use_truncation=mine.pipeline.use_truncation)
