"""Layers a preset, a file and `key=value` overrides into a `RunConfig`."""

import contextlib
import difflib
import pathlib
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import pydantic
import yaml

from configs.groups import TrackerName
from configs.run_config import GROUP_OF, GROUPS, RunConfig, added_settings
from headrace import storage
from headrace.errors import IS_IN_A_FORM, SettingsError, listed
from headrace.limits import MAX_CONFIG_BYTES
from headrace.run_folder import RunFolder
from headrace.schema import explain

_KEPT_TAGS = ("tag:yaml.org,2002:merge", "tag:yaml.org,2002:null")
PRESETS = {path.stem: str(path) for path in sorted((pathlib.Path(__file__).parent / "presets").glob("*.yaml"))}

# Setting the key clears the others, if they came from an earlier layer.
_CLEARS = {
    "steps": "num_epoch",
    "num_epoch": "steps",
    "per_device_batch_size": "global_batch_size",
    "global_batch_size": "per_device_batch_size",
    "dataset_path": "grain_train_files",
    "tokenizer_path": "vocab_size",
    "load_parameters_path": "vocab_size load_full_state_path",
    "load_full_state_path": "vocab_size load_parameters_path",
}
_OVERRIDES = "the overrides"  # of a command, or of a form
_MAXTEXT_ONLY = {"base_config", "hardware", "decoder_block", "logical_axis_rules", "mesh_axes", "weight_dtype"}
_SWITCH = re.compile("^(use|enable)_")
_QUOTES = ("''", '""', "\u2018\u2019", "\u201c\u201d")

Layer = dict[str, Any]


class _TextLoader(yaml.SafeLoader):
    """Reads every scalar as text: the settings' own types decide what `no`, `1e-3` or `010` means."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _NoRepeatsLoader(_TextLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


def _require_bounded(content: Any, where: str) -> None:
    """Aliases let a few lines stand for billions of values."""
    pending = [content]
    for _ in range(MAX_CONFIG_BYTES):
        if not pending:
            return
        value = pending.pop()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    raise SettingsError(f"{where} expands past the limit of {MAX_CONFIG_BYTES:,} values.")


def _parse(text: bytes, where: str, repeats: bool) -> Any:
    try:
        return yaml.load(text, _TextLoader if repeats else _NoRepeatsLoader)
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{where} is not UTF-8 text (at position {error.position}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " YAML needs spaces where this has a tab." if "\\t" in str(error.problem) else ""
        if ":\xa0".encode() in text:
            hint += " A colon has a no-break space after it; type a plain one."
        raise SettingsError(f"{where}{line}: {error.problem}.{hint}") from error
    except (RecursionError, ValueError) as error:
        raise SettingsError(f"{where} cannot be read as YAML: {error}.") from error


def read_mapping(path: str, *, repeats: bool = False) -> dict[str, Any]:
    """With `repeats`, the last of two equal keys wins; otherwise they are an error."""
    file = storage.stat(path)
    if not file:
        raise SettingsError(f"There is no file {path}.")
    if file.size > MAX_CONFIG_BYTES:
        raise SettingsError(f"{path} has {file.size:,} bytes, over the limit of {MAX_CONFIG_BYTES:,} for settings.")
    content = _parse(storage.read(path), path, repeats)
    _require_bounded(content, path)
    if not isinstance(content, dict | None):
        raise SettingsError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return {str(key).strip(): value for key, value in (content or {}).items()}


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] + text[-1] in _QUOTES else text


def _is_list(annotation: Any) -> bool:
    return any(typing.get_origin(each) is tuple for each in (annotation, *typing.get_args(annotation)))


def typed_value(key: str, value: Any) -> Any:
    """Prepares what a person typed for the field's own validation."""
    field = GROUPS[GROUP_OF[key]].model_fields[key]
    optional = field.default is None or type(None) in typing.get_args(field.annotation)
    value = value.strip() if isinstance(value, str) else value
    if value is None or (optional and isinstance(value, str) and value.lower() in ("", "none", "null")):
        return None if optional else "" if field.annotation is str else field.default
    if isinstance(value, str) and _is_list(field.annotation):
        return [_unquoted(item) for item in value.removeprefix("[").removesuffix("]").split(",") if item.strip()]
    if isinstance(value, str) and isinstance(field.default, bool):
        return value.lower()
    if isinstance(value, str) and "int" in str(field.annotation) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)  # 1e6 steps
    return value


def _hint(key: str) -> str:
    if tracker := next((name for name in typing.get_args(TrackerName) if name in key), None):
        return f"Did you mean trackers={tracker}?"
    # That two switches both start with `use_` says nothing.
    by_stem = {_SWITCH.sub("", name): name for name in GROUP_OF}
    nearest = difflib.get_close_matches(_SWITCH.sub("", key), by_stem, 1, 0.6)
    return f"Did you mean {by_stem[nearest[0]]}?" if nearest else "`headrace config` prints all settings."


def _require_known(keys: Iterable[str], where: str) -> None:
    unknown = [key for key in keys if key not in GROUP_OF]
    if unknown and where != _OVERRIDES and (_MAXTEXT_ONLY & {*unknown} or len(unknown) > 5):
        raise SettingsError(
            f"{where} looks like a MaxText config: Headrace has no {listed(unknown, 3)}. "
            f"`headrace migrate {where}` prints what carries over."
        )
    if unknown:
        problems = (f"Unknown setting {key!r} in {where}. {_hint(key.lower().lstrip('-'))}" for key in unknown)
        raise SettingsError("\n".join(problems))


def flatten(settings: Mapping[str, Any], where: str) -> Layer:
    """Accepts leaves at the top, in their groups, or as `group.leaf`."""
    flat: Layer = {}
    for name, content in settings.items():
        grouped = name in GROUPS and isinstance(content, dict | None)
        for key, value in (content or {}).items() if grouped else [(name, content)]:
            group, _, leaf = (f"{name}.{key}" if grouped else str(key)).strip().rpartition(".")
            if leaf in flat:
                raise SettingsError(f"{leaf} is set twice in {where}.")
            if group and GROUP_OF.get(leaf, group) != group:
                raise SettingsError(f"In {where}, {leaf} belongs under {GROUP_OF[leaf]}, not under {group}.")
            flat[leaf] = value
    return flat


def _file_layers(name: str) -> list[Layer]:
    name = name.strip()
    path = PRESETS.get(name) or storage.absolute(name)
    if not storage.stat(path):
        raise SettingsError(f"{name!r} is neither a file nor a preset. The presets are: {', '.join(PRESETS)}.")
    settings = read_mapping(path)
    preset = settings.pop("preset", None)
    if preset is not None and str(preset) not in PRESETS:
        raise SettingsError(f"{name} builds on the preset {preset!r}. The presets are: {', '.join(PRESETS)}.")
    layer = flatten(settings, name)
    _require_known(layer, name)
    run = RunFolder(path.rpartition("/")[0])
    if path == run.settings and storage.stat(run.record):  # perhaps written by an earlier release
        layer = added_settings() | layer
    return [*(_file_layers(preset) if preset else []), layer]


def _override_layer(overrides: Sequence[str]) -> Layer:
    layer: Layer = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key.strip():
            raise SettingsError(
                f"Expected key=value, not {override!r}. "
                + ("" if IS_IN_A_FORM.get() else "If the shell expanded a pattern or split a value, put it in quotes.")
            )
        given = flatten({key.strip(): _unquoted(value)}, _OVERRIDES)
        if "keep_where" in given and "keep_where" in layer:  # dropping the first would keep what it excludes
            raise SettingsError("keep_where is given twice. Put all conditions into one, with commas between them.")
        layer |= given
    _require_known(layer, _OVERRIDES)
    return layer


def merge(layers: Sequence[Layer]) -> Layer:
    merged: Layer = {}
    for layer in layers:
        layer = {key: typed_value(key, value) for key, value in layer.items()}
        for key, others in _CLEARS.items():
            if layer.get(key) and layer[key] != "-1":
                merged = {name: value for name, value in merged.items() if name not in others.split()}
        merged |= layer
    return merged


def build(layers: Sequence[Layer]) -> RunConfig:
    merged = merge(layers)
    grouped = {group: {key: value for key, value in merged.items() if GROUP_OF[key] == group} for group in GROUPS}
    try:
        return RunConfig.model_validate(grouped)
    except pydantic.ValidationError as error:
        raise SettingsError("\n".join(explain(error, depth=1))) from error


def split_arguments(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """CONFIG, if there is one, and the overrides."""
    first = arguments[0] if arguments else None
    is_override = first and "=" in first and not first.endswith((".yaml", ".yml"))
    if first is None or is_override or first.partition("=")[0] in GROUP_OF:
        return [], arguments
    return arguments[:1], arguments[1:]


def layers_of(arguments: Sequence[str]) -> list[Layer]:
    files, overrides = split_arguments(arguments)
    return [*(layer for name in files for layer in _file_layers(name)), _override_layer(overrides)]


def given_settings(arguments: Sequence[str]) -> set[str]:
    return {key for layer in layers_of(arguments) for key in layer}


def load_config(arguments: Sequence[str], base: RunConfig | None = None) -> RunConfig:
    """`arguments` are `[CONFIG] [key=value ...]`, where CONFIG is a preset or a YAML file."""
    return layered(base, arguments)


def layered(base: RunConfig | None, *arguments: Sequence[str]) -> RunConfig:
    """Several lists of arguments, each over the one before. Only the result has to be valid."""
    layers = [layer for each in arguments for layer in layers_of(each)]
    return build([base.flat() if base else {}, *layers]).with_absolute_paths()
