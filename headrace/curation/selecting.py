"""Asks the conditions of `keep_where` of a shard's records, in step with the reading of its documents."""

import urllib.parse
from collections.abc import Sequence
from typing import Any

from headrace.curation.conditions import Condition, MismatchError
from headrace.datasets.manifest import Shard
from headrace.errors import DataError, SettingsError, listed
from headrace.formats import format_for
from headrace.formats.interface import FileFormat

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_values(path: str, conditions: Sequence[Condition]) -> dict[str, str | None]:
    """A folder like `lang=en` is a column of all the records under it."""
    parts = (urllib.parse.unquote(folder).partition("=") for folder in path.split("/")[:-1])
    wanted = {each.column for each in conditions}
    return {key: None if value == _HIVE_NULL else value for key, sign, value in parts if sign and key in wanted}


class Selector:
    def __init__(self, shard: Shard, file_format: FileFormat, conditions: Sequence[Condition]) -> None:
        assert shard.layout is not None
        self._where, self._format = (shard.file, shard.layout, shard.span), format_for(file_format)
        self._path, self._conditions = shard.file.path, conditions
        self._partitions = partition_values(self._path, conditions)
        names = [*{each.column: None for each in conditions}]
        self._records = self._format.read_fields(*self._where, names)
        self._unseen, self._has_records = {*names} - {*self._partitions}, False
        self.without_value = 0

    def _fields_at(self, position: int) -> dict[str, Any]:
        for at, fields in self._records:
            if at == position:
                return fields
            if at > position:
                break
        raise DataError(f"{self._path}, offset {position}: a column that keep_where needs is damaged.")

    def first_unmet(self, position: int) -> int:
        """The number of the first condition that this record does not meet, or else -1."""
        fields, self._has_records = self._partitions | self._fields_at(position), True
        self._unseen -= fields.keys()
        unmet = -1
        for number, condition in enumerate(self._conditions):  # all of them, so that a mistake always shows
            try:
                if not condition.holds(value := fields.get(condition.column)) and unmet < 0:
                    unmet, self.without_value = number, self.without_value + condition.is_missing(value)
            except MismatchError as error:
                raise SettingsError(
                    f"keep_where has {condition}, but in {self._path} the column {condition.column!r} holds {error}."
                ) from error
        return unmet

    def require_columns(self) -> None:
        """Once all records have been asked."""
        if self._unseen and self._has_records:
            raise SettingsError(
                f"keep_where names the column {min(self._unseen)!r}, which no record of {self._path} has. "
                f"The first has: {listed(self._format.field_names(*self._where))}."
            )
