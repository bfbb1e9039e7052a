"""Writes the tables of docs/settings.md from the models, so that the page cannot drift from them."""

import enum
import pathlib
import typing
from typing import Any

import yaml

from configs.run_config import GROUP_OF, GROUPS, RunConfig
from headrace.curation.options import QUALITY_FILTERS
from headrace.curation.quality.rules import limits_of

# `group.*` stands for those of a group that no task names, so a new setting always has a place.
_TASKS = {
    "What most runs set": "dataset_path grain_train_files holdout_fraction load_parameters_path steps num_epoch "
    "learning_rate global_batch_size max_target_length run_name base_output_directory",
    "Choose the data": "data.*",
    "Check the data": "checks.*",
    "Clean the data": "curation.*",
    "Train or choose a tokenizer": "tokenizer.*",
    "Turn documents into batches": "pipeline.*",
    "Shape a new model": "model.*",
    "Tune for chat or on preferences": "use_sft chat_template_path rehearse_chat use_dpo dpo_beta",
    "Set the optimizer and its schedule": "training.*",
    "Evaluate": "eval_split eval_dataset_name grain_eval_files eval_sets eval_data_columns tokenize_eval_data "
    "eval_interval eval_steps eval_tasks eval_task_path apply_chat_template eval_task_length sample_prompt",
    "Save, branch and recover": "enable_checkpointing checkpoint_period checkpoint_seconds max_num_checkpoints_to_keep "
    "load_full_state_path skip_step_on_spikes max_rollbacks max_retries max_preemptions stall_timeout_seconds "
    "heartbeat_timeout_seconds",
    "Fit the devices": "dtype attention remat_policy per_device_batch_size gradient_accumulation_steps hosts "
    "ici_data_parallelism ici_fsdp_parallelism ici_tensor_parallelism",
    "Run on TPUs or a cluster": "compute.* cloud.*",
    "Retrain on a schedule": "model_name retraining.*",
    "Keep and watch results": "output.* enable_tensorboard profiler skip_first_n_steps_for_profiler profiler_steps",
}


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, enum.EnumType):
        return [*map(str, annotation)]
    parts = typing.get_args(annotation)
    choices = [choice for part in parts for choice in _choices(part)]
    return [*choices, "true", "false"] if choices and bool in parts else choices


def choices_of(key: str) -> list[str]:
    return _choices(GROUPS[GROUP_OF[key]].model_fields[key].annotation)


def _row(key: str, default: Any) -> str:
    shown = "" if default in (None, "", []) else f"`{yaml.safe_dump([default], default_flow_style=True)[1:-2]}`"
    choices = ", ".join(f"`{choice}`" for choice in choices_of(key) if choice)
    if choices:
        choices = f"{'Any' if isinstance(default, list) else 'One'} of {choices}. "
    return f"| `{key}` | `{GROUP_OF[key]}` | {shown} | {choices}{GROUPS[GROUP_OF[key]].model_fields[key].description} |"


def with_current_tables(page: str) -> str:
    lines, left = [page.partition("\n## ")[0]], RunConfig().flat()
    named = {key for names in _TASKS.values() for key in names.split()}
    for task, names in _TASKS.items():
        lines += [f"## {task}\n", "| Setting | Group | Default | Meaning |", "|---|---|---|---|"]
        for name in names.split():
            rest = [key for key in left if GROUP_OF[key] == name.removesuffix(".*") and key not in named]
            lines += [_row(key, left.pop(key)) for key in (rest if name.endswith(".*") else [name])]
        lines.append("")
    assert not left, f"no task has {[*left]}"
    lines += ["## The quality filters' rules\n", "| Rule | Its reason for removing a document |", "|---|---|"]
    lines += [f"| `{each.name}` | {each.why} |" for each in limits_of(QUALITY_FILTERS, {})]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    page = pathlib.Path("docs/settings.md")
    page.write_text(with_current_tables(page.read_text()))
