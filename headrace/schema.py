"""What users set and what Headrace stores: the base classes, each setting's role, and how both gain fields
while old files still load and old fingerprints still match."""

import dataclasses
import enum
import functools
import hashlib
import json
import os
from typing import TYPE_CHECKING, Any, Self

import pydantic
import pydantic_core

from headrace import storage
from headrace.errors import HeadraceError, SettingsError, listed

STORED = "stored"  # the context of a validation that reads what some release wrote


@dataclasses.dataclass(frozen=True, eq=False)
class Added:
    """Marks a field that the first release lacked, with the value that says what Headrace did then."""

    earlier: Any


@dataclasses.dataclass(frozen=True, eq=False)
class ChangedDefault:
    """Marks a setting whose default is no longer the first release's."""

    earlier: Any


@functools.cache
def added_fields(model: type[pydantic.BaseModel]) -> dict[str, Any]:
    fields = model.model_fields.items()
    return {name: mark.earlier for name, field in fields for mark in field.metadata if isinstance(mark, Added)}


def first_default(model: type[pydantic.BaseModel], name: str) -> Any:
    """What a user of the first release got by not setting it."""
    field = model.model_fields[name]
    return next((mark.earlier for mark in field.metadata if isinstance(mark, Added | ChangedDefault)), field.default)


class Growing(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The one upgrade hook: stored fields as today's. A class extends it where `Added` cannot say enough."""
        return added_fields(cls) | fields

    @pydantic.model_validator(mode="before")
    @classmethod
    def _upgrade_if_stored(cls, fields: Any, info: pydantic.ValidationInfo) -> Any:
        return cls._upgraded(fields) if info.context == STORED and isinstance(fields, dict) else fields


def used_fields(model: pydantic.BaseModel) -> dict[str, Any]:
    """All but the added ones that still have their earlier value."""
    added = added_fields(type(model))
    return {name: value for name, value in model if name not in added or value != added[name]}


def _without_unused_additions(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [each if isinstance(each, str | int) else _without_unused_additions(each) for each in value]
    if isinstance(value, dict):
        return {key: _without_unused_additions(each) for key, each in value.items()}
    if isinstance(value, pydantic.BaseModel):
        return _without_unused_additions(used_fields(value))
    return value


def fingerprint(*parts: object) -> str:
    """A stable hash of models and JSON-like values. An added field counts only once it leaves its earlier value."""
    text = json.dumps(pydantic_core.to_jsonable_python(_without_unused_additions(parts)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Role(enum.Flag):
    """What a setting changes. Resuming, retraining and the caches choose settings by this alone."""

    DATA = enum.auto()
    """Which documents are read. A resumed run compares their content, so the data may move."""
    TOKENIZER = enum.auto()
    """Which tokenizer is loaded or trained. A resumed run compares its content too."""
    ORDER = enum.auto()
    """What each step sees of those documents. Fixed for a run."""
    MODEL = enum.auto()
    """What the weights are, and where they start. Fixed for a run."""
    OPTIMIZER = enum.auto()
    """Which state the optimizer keeps. Fixed for a run and its branches."""
    OPTIMIZATION = enum.auto()
    """How the weights are trained. A resumed run may change it."""
    OUTPUTS = enum.auto()
    """What a run scores and saves along the way. The model stays the same."""
    EXECUTION = enum.auto()
    """Only when, where and how fast it runs."""

    # A setting may have any of these beside one of the above.
    COMPILED = enum.auto()
    """It shapes the compiled step."""
    PLACEMENT = enum.auto()
    """It is needed to find a job's machines and release them."""
    DURATION = enum.auto()
    """It says only how long a run goes on."""
    SELECTION = enum.auto()
    """It decides which documents a night takes, and so may explain a loss."""
    SCORING = enum.auto()
    """A model is scored with the value that it was trained with, on any data."""
    SCORED_TOKENS = enum.auto()
    """Which tokens of an evaluation set count, so that scores under two values do not compare."""
    EVAL_DATA = enum.auto()
    """It names something to score on."""
    COLUMNS = enum.auto()
    """Which columns of a record are read, and as what."""
    BATCH = enum.auto()
    """How many documents a batch holds."""
    RECOVERY = enum.auto()
    """It may save a run that would diverge."""

    FIXED = ORDER | MODEL | OPTIMIZER
    TRAINED_MODEL = DATA | TOKENIZER | ORDER | MODEL | OPTIMIZER | OPTIMIZATION


def names_with(roles: Role, group: type[pydantic.BaseModel]) -> list[str]:
    """The group's settings that have any of these roles."""
    fields = group.model_fields.items()
    return [name for name, field in fields for mark in field.metadata if isinstance(mark, Role) and mark & roles]


def fields_with(roles: Role, options: pydantic.BaseModel) -> dict[str, Any]:
    """For a cache key. Like a fingerprint, it leaves out an added setting that has its earlier value."""
    used = used_fields(options)
    return {name: used[name] for name in names_with(roles, type(options)) if name in used}


def _without_example(schema: dict[str, Any]) -> None:
    schema["description"] = schema.get("description", "").partition("\n\n")[0]


def explain(error: pydantic.ValidationError, depth: int = 0) -> list[str]:
    """A line for each problem. `depth` is the number of groups around the settings."""
    lines = []
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
        message = "there is no such setting" if problem["type"] == "extra_forbidden" else message
        key, given = next(iter(problem["loc"][depth:]), None), problem["input"]
        shown = given if isinstance(given, str | int | float) else f"({type(given).__name__})"
        lines.append(f"{key}={str(shown)[:200]}: {message}." if key else f"{message}.")
    return lines


class Options(Growing):
    """A group of settings, each with a `Role`. The docstring under a field is its description in Prefect's form."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        validate_default=True,
        # The form shows each setting under the name that files and overrides use.
        field_title_generator=lambda name, field: name,
        json_schema_extra=_without_example,
    )

    if not TYPE_CHECKING:  # type checkers derive the arguments from the fields

        def __init__(self, /, **settings: Any) -> None:
            try:
                super().__init__(**settings)
            except pydantic.ValidationError as error:
                raise SettingsError("\n".join(explain(error))) from error

        __init__.__pydantic_base_init__ = True  # so that pydantic still validates nested groups itself


class Frozen(Growing):
    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Stored(Frozen):
    """A result that is saved as JSON. A subclass raises `format_version` when older releases would misread it."""

    format_version: int = 1

    def save(self, path: str | os.PathLike[str]) -> None:
        storage.write(storage.absolute(os.fspath(path)), self.model_dump_json(indent=1).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls.parse(storage.read(storage.absolute(os.fspath(path))), os.fspath(path))

    @classmethod
    def parse(cls, content: bytes, path: str) -> Self:
        try:
            fields = json.loads(content)
            version, known = fields["format_version"], cls.model_fields["format_version"].default
            if version > known:
                raise HeadraceError(
                    f"{path} has format version {version}, and this Headrace reads up to {known}. Upgrade Headrace."
                )
            return cls.model_validate(fields, context=STORED)
        except (ValueError, KeyError, TypeError) as error:
            problems = error.errors() if isinstance(error, pydantic.ValidationError) else []
            if unknown := [str(each["loc"][-1]) for each in problems if each["type"] == "extra_forbidden"]:
                raise HeadraceError(
                    f"{path} has settings of a later release: {listed(unknown)}. Upgrade Headrace."
                ) from error
            raise DamagedFileError(f"{path} is damaged or was not written by Headrace: {error}") from error

    @classmethod
    def load_if_present(cls, path: str) -> Self | None:
        try:
            return cls.load(path)
        except FileNotFoundError:
            return None


class DamagedFileError(HeadraceError):
    """A file that Headrace stored can no longer be read."""
