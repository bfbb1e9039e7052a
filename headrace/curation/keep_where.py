"""Asks the conditions of `keep_where` of a shard's records, in step with the reading of its documents."""

import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.curation.conditions import Condition, MismatchError
from headrace.datasets.manifest import Shard, Source, Split
from headrace.errors import DataError, SettingsError, listed
from headrace.formats import format_for
from headrace.formats.interface import FileFormat

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_values(path: str, conditions: Sequence[Condition]) -> dict[str, str | None]:
    """A folder like `lang=en` is a column of all the records under it."""
    parts = (urllib.parse.unquote(folder).partition("=") for folder in path.split("/")[:-1])
    wanted = {each.column for each in conditions}
    return {key: None if value == _HIVE_NULL else value for key, sign, value in parts if sign and key in wanted}


def _no_such_column(condition: Condition, shard: Shard, file_format: FileFormat, where: str) -> SettingsError:
    assert shard.layout is not None
    names = format_for(file_format).field_names(shard.file, shard.layout, shard.span)
    fix = f" If records without it are to be kept, write {condition._replace(is_optional=True)}."
    return SettingsError(
        f"keep_where names the column {condition.column!r}, which no record of {where} has. "
        f"The first has: {listed(names)}.{'' if condition.is_optional else fix}"
    )


def conditions_by_source(
    conditions: Sequence[Condition], split: Split, absent: Mapping[Shard, Sequence[str]]
) -> list[tuple[Condition, ...]]:
    """Refuses a column that may be mistyped or renamed. `absent` has those that each shard with records lacks.

    What a whole source of a mixture lacks cannot equal anything there, so its `!=` becomes optional.
    """

    def in_source(condition: Condition, source: Source) -> Condition:
        shards = [shard for shard in source.shards if shard in absent]
        lacking = [shard for shard in shards if condition.column in absent[shard]]
        if not lacking:
            return condition
        if all(condition.column in columns for columns in absent.values()):
            where = lacking[0].file.path + (" or of any other shard" if len(absent) > 1 else "")
            raise _no_such_column(condition, lacking[0], source.format, where)
        if condition.is_optional or (condition.sign == "!=" and lacking == shards):
            return condition._replace(is_optional=True)
        raise _no_such_column(condition, lacking[0], source.format, lacking[0].file.path)

    return [tuple(in_source(each, source) for each in conditions) for source in split.sources]


class Selector:
    def __init__(self, shard: Shard, file_format: FileFormat, conditions: Sequence[Condition]) -> None:
        assert shard.layout is not None
        self._shard, self._format = shard, file_format
        self._path, self._conditions = shard.file.path, conditions
        self._partitions = partition_values(self._path, conditions)
        names = [*{each.column: None for each in conditions}]
        self._records = format_for(file_format).read_fields(shard.file, shard.layout, shard.span, names)
        self._unseen, self._has_records = {*names} - {*self._partitions}, False
        self.without_value = self.kept_without_value = 0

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
        if unmet < 0:
            self.kept_without_value += any(each.is_missing(fields.get(each.column)) for each in self._conditions)
        return unmet

    def absent_columns(self, is_in_mixture: bool) -> tuple[str, ...]:
        """Once all records have been asked. One that no other shard could excuse is refused at once."""
        absent = self._unseen if self._has_records else set()
        for each in self._conditions:
            if each.column in absent and not each.is_optional and not (is_in_mixture and each.sign == "!="):
                raise _no_such_column(each, self._shard, self._format, self._path)
        return tuple(sorted(absent))
