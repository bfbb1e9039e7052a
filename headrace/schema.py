"""Base classes for what users set and for what Headrace stores."""

import json
import os
from typing import TYPE_CHECKING, Any, Self

import pydantic

from headrace import storage
from headrace.errors import HeadraceError, SettingsError, listed
from headrace.growth import STORED, Growing


def _without_example(schema: dict[str, Any]) -> None:
    schema["description"] = schema.get("description", "").partition("\n\n")[0]


class InvalidOptionsError(SettingsError, ValueError):
    """A ValueError too, as the first release raised one."""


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
                raise InvalidOptionsError("\n".join(explain(error))) from error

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
