"""The fields of Prefect's run form, and the settings that they stand for."""

import contextlib
import itertools
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import pydantic
from prefect.context import FlowRunContext
from prefect.runtime import deployment, flow_run
from pydantic import Field, WithJsonSchema

from configs import loader
from configs.loader import (
    PRESETS,
    Layer,
    build,
    flatten,
    given_settings,
    layered,
    layers_of,
    load_config,
    merge,
    split_arguments,
)
from configs.reference import choices_of
from configs.run_config import GROUP_OF, RunConfig
from headrace import storage
from headrace.cache import Cache
from headrace.datasets.discovery import has_its_columns
from headrace.datasets.options import UNNAMED
from headrace.errors import HeadraceError, SettingsError, listed
from headrace.schema import Frozen, explain, fingerprint

log = logging.getLogger(__name__)

# Set by `serve`: where relative paths start, as its runs begin in a temporary folder.
WORKING_FOLDER = "HEADRACE_WORKING_FOLDER"
# Set by prefect.yaml: the CONFIG that lies beneath a work pool's parameters.
_POOL_CONFIG = "HEADRACE_CONFIG"
# Set by `serve`, as a `Served`.
SERVED = "HEADRACE_SERVED"
_WHOM_TO_TELL = ("model_name", "base_output_directory", "alert_block")


class Served(Frozen):
    """What `serve` was started with, and the settings that this gave then, which its forms show."""

    arguments: tuple[str, ...]
    config: RunConfig

    def version(self, config: RunConfig) -> str:
        """Of a deployment. A run that waited over a restart of `serve` tells by it that nobody changed its `config`."""
        return fingerprint(self.arguments, config.flat())


def folded(settings: Mapping[str, Any], whole: Mapping[str, Any]) -> dict[str, Any]:
    """The schema of `config`, as two tabs. The UI opens the one whose constant is the value, which shows nothing."""
    # A value that equals the constant would close the second tab again. Spaces around a name mean nothing.
    output = settings.get("output", {})
    opened = {**settings, "output": {**output, "run_name": f"{output.get('run_name', '')} "}}
    return {
        "anyOf": [
            {"title": "As deployed", "type": "object", "const": settings},
            {**whole, "title": "Show every setting", "default": opened},
        ]
    }


class _Folded:
    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> dict[str, Any]:
        return folded({}, handler(core_schema))


def _choice(values: Sequence[str], unset: str = "As deployed") -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "enum": ["", *values], "x-enum-varnames": [unset, *values]})


def _several(key: str, **more: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "array", "items": {"type": "string", "enum": choices_of(key)}, **more})


# The UI shows an optional number as two tabs, so 0 stands for none.
Steps = Annotated[int, Field(ge=0)]
LearningRate = Annotated[float, Field(ge=0)]
Preset = Annotated[str, _choice([*PRESETS])]
Data = Annotated[str, Field(description="A dataset's folder, a file or a pattern, on disk or in a bucket.")]
QualityFilters = Annotated[list[str], _several("quality_filters")]
Redact = Annotated[list[str], _several("redact", description="What to mask, beside what is deployed.")]
EvalTasks = Annotated[str, Field(description="lm-eval's tasks or your own, with commas between them.")]
EvalTaskPath = Annotated[str, Field(description="The folder with your own tasks.")]
Deduplicate = Annotated[str, _choice(choices_of("deduplicate"))]
Dtype = Annotated[str, _choice(["float32", "bfloat16", "float16", "q8_0"], "As suits the model")]
_START = "A run's folder, runs/NAME@champion, or a Hugging Face folder or hub name."
StartingModel = Annotated[str, Field(description=_START)]
_OVERRIDES = "Any other setting as key=value, applied last. The first may be a preset or a YAML file."
Overrides = Annotated[list[str], Field(description=_OVERRIDES)]
Settings = Annotated[RunConfig, _Folded(), Field(description="What the fields above are laid over.")]

_FOR_ANY_TRAINING = {
    "lora_rank": Annotated[int, Field(ge=0, description="Train adapters of this rank on the starting model.")],
    "eval_tasks": EvalTasks,
    "eval_task_path": EvalTaskPath,
    "redact": Redact,
}
_FOR_A_NIGHT = {
    "publish_to": Annotated[str, Field(description="The folder that a server loads each champion from.")],
    "publish_format": Annotated[str, _choice(choices_of("publish_format"))],
}


def _behind_a_tab(title: str, fields: Mapping[str, Any]) -> WithJsonSchema:
    """So that the form stays on its first screen."""
    shown = {name: pydantic.TypeAdapter(kind).json_schema() | {"title": name} for name, kind in fields.items()}
    opened = {"title": title, "type": "object", "properties": shown, "default": {"eval_tasks": ""}}
    return WithJsonSchema({"anyOf": [{"title": "As deployed", "type": "object", "const": {}}, opened]})


More = Annotated[dict[str, Any], _behind_a_tab("LoRA, tasks, redaction", _FOR_ANY_TRAINING)]
MoreForANight = Annotated[
    dict[str, Any], _behind_a_tab("LoRA, tasks, redaction, publishing", _FOR_ANY_TRAINING | _FOR_A_NIGHT)
]


def is_on_a_pool() -> bool:
    return bool(deployment.id) and WORKING_FOLDER not in os.environ


def _validated(config: object) -> RunConfig:
    try:
        return RunConfig.model_validate(config)
    except pydantic.ValidationError as error:
        raise SettingsError("\n".join(explain(error, depth=1))) from error


def _with_preset(config: RunConfig, preset: str) -> RunConfig:
    """What another preset had set must not shine through, or a TPU preset would train in `tiny`'s float32."""
    settings = config.flat()
    for name in PRESETS:
        theirs = load_config([name]).flat()
        for key in given_settings([name]):
            if GROUP_OF[key] != "data" and settings.get(key) == theirs[key]:
                del settings[key]
    return load_config([preset], build([settings]))


def _changes(config: RunConfig, since: RunConfig) -> Layer:
    before = since.flat()
    return {key: value for key, value in config.flat().items() if value != before[key]}


def _deployed(config: RunConfig) -> tuple[RunConfig, Sequence[str]]:
    """What the form showed as `config`, and the arguments that give the deployment's settings now."""
    if SERVED in os.environ:
        served = Served.model_validate_json(os.environ[SERVED])
        context = FlowRunContext.get()
        is_untouched = context and context.flow_run and context.flow_run.deployment_version == served.version(config)
        return config if is_untouched else served.config, served.arguments
    name = os.environ.get(_POOL_CONFIG) if is_on_a_pool() else None
    return RunConfig(), [name] if name else []


def _as_typed(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()


def _with_its_own_columns(config: RunConfig, typed: Collection[str]) -> RunConfig:
    """Columns that new data has stay, since its `text` may be what they were named to avoid."""
    data = config.data
    is_named = data.train_data_columns != UNNAMED and "train_data_columns" not in typed
    if not is_named or has_its_columns(data, Cache(config.cache_dir)):
        return config
    log.info("%s", f"The new data has no {listed([*data.train_data_columns])}, so its usual columns are read.")
    cleared: Layer = {"train_data_columns": UNNAMED, "tokenize_train_data": True}
    cleared |= {"eval_data_columns": None, "tokenize_eval_data": None}
    if data.grain_eval_files or data.eval_sets:  # which is still the deployed data
        tokenize = data.tokenize_train_data if data.tokenize_eval_data is None else data.tokenize_eval_data
        cleared |= {
            "eval_data_columns": data.eval_data_columns or data.train_data_columns,
            "tokenize_eval_data": tokenize,
        }
    return config.replace(**{key: value for key, value in cleared.items() if key not in typed})


class Form(NamedTuple):
    """An empty field changes nothing. `config` comes unchecked."""

    config: object
    overrides: Sequence[str] = ()
    preset: str = ""
    data: str = ""
    starting_model: str = ""
    steps: int = 0
    learning_rate: float = 0
    quality_filters: Sequence[str] = ()
    deduplicate: str = ""
    more: Mapping[str, Any] = {}  # by the settings' own names
    reads_file: bool = True

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> "Form":
        given = {key: parameters[key] for key in cls._fields if parameters.get(key) is not None}
        given["more"] = {key: parameters.get(key) for key in _FOR_ANY_TRAINING} | given.get("more", {})
        return cls(given.pop("config", {}), **given)

    def _data_settings(self, beneath: Layer, typed: Collection[str]) -> list[str]:
        """What described the deployed data is cleared, unless it was `typed` in this form."""
        data = self.data.strip().strip("'\"")
        if not data:
            return []
        is_files = any(mark in data for mark in "*?") or storage.stat(storage.absolute(data))
        place = [f"grain_train_files={data}", "dataset_path="] if is_files else [f"dataset_path={data}"]
        cleared = {"dataset_name": "", "eval_dataset_name": "", "train_split": "train", "grain_file_type": "none"}
        if str(beneath["eval_split"]).lower() not in ("", "none"):
            cleared["eval_split"] = "auto"
        return [*place, *(f"{key}={value}" for key, value in cleared.items() if key not in typed)]

    def _field_settings(self, redacted: Sequence[str] = ()) -> list[str]:
        typed = {
            "load_parameters_path": self.starting_model,
            "steps": self.steps,
            "learning_rate": self.learning_rate,
            "quality_filters": self.quality_filters,
            "deduplicate": self.deduplicate,
            **self.more,
        }
        if typed.get("redact"):  # choosing one kind must not lay the others bare
            typed["redact"] = [_as_typed(typed["redact"]), *redacted]
        return [f"{key}={_as_typed(value)}" for key, value in typed.items() if value and _as_typed(value)]

    def given_settings(self) -> set[str]:
        """The names of those that the fields and the overrides give."""
        return given_settings(self._field_settings()) | given_settings(self.overrides)

    def _laid_over(self, config: RunConfig, more: Sequence[str]) -> RunConfig:
        files, overrides = split_arguments(self.overrides)
        config = _with_preset(config, self.preset) if self.preset else config
        beneath = merge([config.flat(), *layers_of(files)])
        typed = given_settings([*overrides, *more])
        typed |= self.changed_settings() if SERVED in os.environ or is_on_a_pool() else set()
        data = self._data_settings(beneath, typed)
        config = layered(config, files, [*data, *self._field_settings(beneath["redact"])], [*overrides, *more])
        return _with_its_own_columns(config, typed) if data else config

    def _with_file(self, config: RunConfig) -> RunConfig:
        """The deployment's file as it is now, under what was changed in the form."""
        shown, arguments = _deployed(config)
        if not arguments or not self.reads_file:
            return config
        edits = _changes(load_config(arguments), shown)
        if SERVED in os.environ and flow_run.flow_name != "train":  # the others name their own folders
            edits.pop("run_name", None)
        return build([config.flat() | merge([edits, _changes(config, shown)])])

    def settings(self, *more: str) -> RunConfig:
        """`more` are further overrides."""
        with contextlib.chdir(os.environ.get(WORKING_FOLDER, ".")):
            config = self._laid_over(self._with_file(_validated(self.config)), more)
        output = config.output.base_output_directory
        if is_on_a_pool() and output.startswith(f"{storage.absolute('.')}/"):
            raise SettingsError(
                f"base_output_directory is {output}, in the worker's temporary folder. Give a full path."
            )
        return config

    def changed_settings(self) -> set[str]:
        """The names of those that were changed under "Show every setting"."""
        config = _validated(self.config)
        return {*_changes(config, _deployed(config)[0])}

    def settings_for_a_failure(self) -> RunConfig:
        """As much as can be read of wrong settings: enough, mostly, to say whose run failed and whom to tell."""
        for form in (self, Form(self.config)):
            with contextlib.suppress(HeadraceError, OSError):
                return form.settings()
        given = self.config.model_dump() if isinstance(self.config, RunConfig) else self.config
        layers = []
        pool_config = os.environ.get(_POOL_CONFIG)
        with contextlib.suppress(HeadraceError, OSError):
            if is_on_a_pool() and pool_config:
                layers.append(flatten(loader.read_mapping(storage.absolute(pool_config)), pool_config))
        with contextlib.suppress(HeadraceError):
            layers.append(flatten(given, "config") if isinstance(given, dict) else {})
        defaults = RunConfig().flat()
        telling = {}
        for layer, key in itertools.product(layers, _WHOM_TO_TELL):
            with contextlib.suppress(HeadraceError):
                if layer.get(key, defaults[key]) != defaults[key]:
                    telling[key] = build([{key: layer[key]}]).flat()[key]
        return build([telling])
