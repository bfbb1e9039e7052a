"""The conditions of `keep_where`, and how they are asked of a shard's records, in step with its documents.

A condition is parsed, and nothing in it is ever run.
"""

import contextlib
import datetime
import decimal
import operator
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.datasets.manifest import Shard, Source, Split
from headrace.errors import DataError, SettingsError, listed
from headrace.formats import format_for
from headrace.formats.interface import FileFormat

_OPERATORS = {
    "==": operator.eq, "!=": operator.ne, "<=": operator.le, ">=": operator.ge,
    "=": operator.eq, "<": operator.lt, ">": operator.gt,
}  # fmt: skip
_CONDITION = re.compile(
    rf"""(?P<column>[\w@$][\w.@$/ -]*?)(?P<optional>\s*\?)?\s*(?P<sign>{"|".join(_OPERATORS)})\s*"""
    r"""(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)'|(?P<bare>[^\s<>=!'"][^<>="]*))"""
)
_TRUTH = {"true": True, "false": False, "1": True, "0": False}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class _MismatchError(ValueError):
    """A column holds what a condition cannot be asked of."""


def _with_zone(time: datetime.datetime) -> datetime.datetime:
    return time.replace(tzinfo=time.tzinfo or datetime.UTC)


class Condition(NamedTuple):
    column: str
    sign: str
    text: str
    number: float | None  # if the text is one, and not in quotes
    is_optional: bool  # a record without a value meets it

    @classmethod
    def parse(cls, condition: str) -> "Condition":
        match = _CONDITION.fullmatch(condition.strip())
        if not match or re.search(r"(?i)\s(and|or)\s|&&|[|,]", match["bare"] or ""):
            raise ValueError(
                f"keep_where has {condition!r}. Write each condition as a column, one of = != < <= > >=, and a value, "
                "like 'score>=3' or 'lang=en'. A value is one text, in quotes if it holds a comma or a bar. "
                "Put commas between conditions, and in a shell one pair of quotes around all"
            )
        text = next(each for each in match.group("bare", "double", "single") if each is not None)
        number = None
        if match["bare"] and _NUMBER.fullmatch(text):
            number = int(text) if text.lstrip("+-").isdigit() else float(text)
        return cls(match["column"], match["sign"], text, number, bool(match["optional"]))

    def __str__(self) -> str:
        return f"{self.column}{'?' * self.is_optional}{self.sign}{self.text}"

    def _sides(self, value: Any) -> tuple[Any, Any]:
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if isinstance(value, bool):
            if self.text.lower() not in _TRUTH:
                raise _MismatchError("true or false")
            return value, _TRUTH[self.text.lower()]
        if isinstance(value, int | float | np.floating | decimal.Decimal):
            if self.number is None:
                raise _MismatchError("numbers")
            # NumPy compares a float32 with a float as a float32, so a stored 0.7 is not under 0.7.
            return float(value) if isinstance(value, decimal.Decimal) else value, self.number
        if isinstance(value, datetime.date):
            return self._times(value)
        if not isinstance(value, str):
            raise _MismatchError("lists or objects")
        if self.number is not None and _NUMBER.fullmatch(value.strip()):  # as CSV leaves numbers
            return decimal.Decimal(value), decimal.Decimal(self.text)
        if self.number is not None and self.sign.startswith(("<", ">")):
            raise _MismatchError("text that is no number. To compare texts, put the value in quotes")
        return value, self.text

    def _times(self, value: datetime.date) -> tuple[Any, Any]:
        with contextlib.suppress(ValueError):
            wanted = datetime.datetime.fromisoformat(self.text)
            if not isinstance(value, datetime.datetime):
                return value, wanted.date()
            return _with_zone(value), _with_zone(wanted)
        raise _MismatchError("dates, which are written like 2024-12-31")

    def is_missing(self, value: Any) -> bool:
        is_empty_cell = isinstance(value, str | bytes) and not value and self.number is not None
        return bool(value is None or value != value or is_empty_cell)

    def holds(self, value: Any) -> bool:
        return self.is_optional if self.is_missing(value) else bool(_OPERATORS[self.sign](*self._sides(value)))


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
        self._shard = shard
        self._format = file_format
        self._path = shard.file.path
        self._conditions = conditions
        self._partitions = partition_values(self._path, conditions)
        names = [*{each.column: None for each in conditions}]
        self._records = format_for(file_format).read_fields(shard.file, shard.layout, shard.span, names)
        self._unseen = {*names} - {*self._partitions}
        self._has_records = False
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
        fields = self._partitions | self._fields_at(position)
        self._has_records = True
        self._unseen -= fields.keys()
        unmet = -1
        for number, condition in enumerate(self._conditions):  # all of them, so that a mistake always shows
            value = fields.get(condition.column)
            try:
                if not condition.holds(value) and unmet < 0:
                    unmet = number
                    self.without_value += condition.is_missing(value)
            except _MismatchError as error:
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
