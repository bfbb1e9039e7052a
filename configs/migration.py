"""Turns a MaxText or TFDS config into one of ours, and says what it could not carry over."""

import posixpath
import textwrap
from typing import Any, NamedTuple

import pydantic
import yaml

from configs import loader
from configs.groups import USUAL_MOMENTUM, USUAL_WEIGHT_DECAY
from configs.run_config import GROUP_OF, GROUPS
from headrace import storage
from headrace.errors import SettingsError

_GRAIN_SOURCE = ("grain_train_files", "grain_eval_files", "grain_file_type")
_MOST_BASE_CONFIGS = 8


class Migration(NamedTuple):
    settings: dict[str, dict[str, Any]]
    not_carried: dict[str, str]  # key: reason
    notes: list[str]

    def to_yaml(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for key, reason in self.not_carried.items():
            by_reason.setdefault(reason, []).append(key)
        remarks = [*self.notes, *(f"Not carried over ({why}): {', '.join(keys)}" for why, keys in by_reason.items())]
        wrapper = textwrap.TextWrapper(118, initial_indent="# ", subsequent_indent="#   ")
        comments = "".join(f"{wrapper.fill(' '.join(remark.split()))}\n" for remark in remarks)
        return yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True) + comments


def _with_bases(path: str, not_carried: dict[str, str], depth: int = 0) -> dict[str, Any]:
    settings = loader.read_mapping(path, repeats=True)
    for name in (*GROUPS, "dpo"):
        if isinstance(settings.get(name), dict):
            settings |= {str(key): value for key, value in settings.pop(name).items()}
    base = str(settings.pop("base_config", None) or "")
    if not base:
        return settings
    # MaxText looks beside the file, and then in its configs folder, which is some levels up.
    folders = [path.rsplit("/", levels)[0] for levels in range(1, path.rpartition("://")[2].count("/") + 1)]
    candidates = (storage.absolute(posixpath.join(folder, base)) for folder in folders)
    found = next(filter(storage.stat, candidates), None)
    if not found or found == path or depth >= _MOST_BASE_CONFIGS:
        not_carried["base_config"] = f"{base} was not found, so Headrace's defaults stand in for its values"
        return settings
    return _with_bases(found, not_carried, depth + 1) | settings


def _checked(key: str, value: Any) -> Any:
    """The value as its field's type, judged alone."""
    field = GROUPS[GROUP_OF[key]].model_fields[key]
    adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(field.rebuild_annotation())
    return adapter.dump_python(adapter.validate_python(loader.typed_value(key, value)), mode="json")


def migrate(path: str) -> Migration:
    not_carried: dict[str, str] = {}
    source = _with_bases(storage.absolute(path), not_carried)
    notes, old_type = [], str(source.pop("dataset_type", None) or "tfds").strip()
    if old_type not in ("tfds", "grain"):
        not_carried["dataset_type"] = f"Headrace has no {old_type} reader; set dataset_path or grain_train_files"
    if old_type != "grain":
        not_carried |= {key: f"unused with dataset_type {old_type}" for key in _GRAIN_SOURCE if source.pop(key, None)}
    if "preset" in source:
        notes.append(f"Add `preset: {source.pop('preset')}` again to build on it.")
    if str(source.pop("model_name", None) or "default") != "default":
        not_carried["model_name"] = "in MaxText it picks an architecture; set base_emb_dim and the other sizes"
    if source.get("eval_dataset_name") == source.get("dataset_name"):
        source.pop("eval_dataset_name", None)

    carried: dict[str, Any] = {"dataset_type": "grain"}
    if old_type == "tfds":
        carried["grain_file_type"] = "tfrecord"
    for key, value in source.items():
        if key not in GROUP_OF:
            not_carried[key] = "Headrace has no such setting"
        elif value not in (None, "", "None"):
            try:
                if (checked := _checked(key, value)) is not None:
                    carried[key] = checked
            except pydantic.ValidationError as error:
                not_carried[key] = error.errors()[0]["msg"].replace("Input should", "here it should")
    if str(source.get("steps")).strip() == "-1" and (schedule := carried.get("learning_rate_schedule_steps")):
        carried["steps"] = schedule  # as MaxText reads it; here it would mean one epoch
    if carried.keys() & {"learning_rate", "opt_type"}:  # its rate was tuned for MaxText's defaults, not for the recipe
        carried = {
            "opt_type": "adamw",
            "lr_schedule_type": "cosine",
            "adam_b1": USUAL_MOMENTUM,
            "adam_weight_decay": USUAL_WEIGHT_DECAY,
        } | carried
    if carried.get("opt_type") == "muon":
        notes.append("With Muon, learning_rate is on AdamW's scale here, which MaxText's may not be.")
    if carried.get("use_truncation"):
        notes.append("use_truncation is true, as before. Remove it to train on the whole of long documents.")
    if "," in carried.get("grain_train_files", ""):
        notes.append("Mixture weights count tokens here; in MaxText they count examples.")
    try:
        loader.build([carried])
    except SettingsError as error:
        notes.append(f"To mend before running: {error}")
    groups = {group: {key: value for key, value in carried.items() if GROUP_OF[key] == group} for group in GROUPS}
    return Migration({group: values for group, values in groups.items() if values}, not_carried, notes)
