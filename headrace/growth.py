"""How settings and stored files gain fields, while old files still load and old fingerprints still match."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

import pydantic
import pydantic_core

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
