"""Base classes for what users set and for what Headrace stores."""

import json
from typing import Any, Self

import pydantic

from headrace import storage
from headrace.errors import HeadraceError, listed
from headrace.growth import STORED, Growing


def _without_example(schema: dict[str, Any]) -> None:
    schema["description"] = schema.get("description", "").partition("\n\n")[0]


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


class Frozen(Growing):
    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Stored(Frozen):
    """A result that is saved as JSON. A subclass raises `format_version` when older releases would misread it."""

    format_version: int = 1

    def save(self, path: str) -> None:
        storage.write(path, self.model_dump_json(indent=1).encode())

    @classmethod
    def load(cls, path: str) -> Self:
        return cls.parse(storage.read(path), path)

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
