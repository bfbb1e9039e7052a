"""The rows of CSV and TSV files, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.errors import DataError, SettingsError, listed
from headrace.limits import MAX_RECORD_BYTES

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # which no line holds
_MOST_TITLE_LINES = 50
_COLUMN_NAME = re.compile(r"[^\W\d]\w{0,39}([ .-]\w{1,20})?")


class Row(NamedTuple):
    line: int
    size: int
    cells: list[str] | str  # the wanted ones, or what is wrong with the row


class _Header(NamedTuple):
    line: int  # from 0
    separator: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))

    def places(self, name: str) -> list[int]:
        alike = [at for at, cell in enumerate(self.cells) if cell.casefold() == name.casefold()]
        return [at for at in alike if self.cells[at] == name] or alike


def _as_header(number: int, line: str) -> _Header:
    """By the separator that finds the most names."""
    line = line.removeprefix("\ufeff")
    cut = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for each in _SEPARATORS}
    ways = (_Header(number, separator, [cell.strip() for cell in cells]) for separator, cells in cut.items())
    return max(ways, key=lambda header: (header.width, len(header.cells)))


def _find_header(path: str, lines: list[str], names: Sequence[str]) -> _Header:
    filled = [header for header in itertools.starmap(_as_header, enumerate(lines)) if header.width]
    found = [header for header in filled if all(map(header.places, names))]
    if not found:
        widest = max(filled[:5], key=lambda header: header.width, default=_Header(0, "", []))
        cells = [*filter(None, widest.cells)]
        # Without a header, the line is a record.
        there = (
            listed([*map(repr, cells)])
            if all(map(_COLUMN_NAME.fullmatch, cells))
            else "cells that do not look like names"
        )
        wanted = " and ".join(map(repr, names))
        raise SettingsError(f"{path} has no header with {wanted}. Line {widest.line + 1} has: {there}. Use --column.")
    header = found[0]
    following = next((each for each in filled if each.line > header.line), None)
    if header.width == 1 and following in found and following.width > 1:  # a title that reads like the column
        header = following
    if twice := [name for name in names if len(header.places(name)) > 1]:
        raise DataError(f"{path}, line {header.line + 1}: several columns are called {twice[0]!r}. Rename all but one.")
    return header


def _fault(cells: list[str], header: _Header, last_place: int, is_whole_line: bool) -> str | None:
    # Excel leaves out empty cells at the end of some rows.
    if len(cells) < len(header.cells) and not (is_whole_line and len(cells) > last_place):
        return f"the row has {len(cells)} of the header's {len(header.cells)} cells"
    if any(cell.strip() for cell in cells[len(header.cells) :]):
        return f"the row has more cells than the header; one that holds {header.separator!r} needs quotes"
    return None


def read_table(path: str, lines: Iterator[str], names: Sequence[str]) -> Iterator[Row]:
    """Passes over what stands above the header, empty rows, and the header where it is repeated."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    first = [*itertools.islice(lines, _MOST_TITLE_LINES)]
    header = _find_header(path, first, names)
    places, last_line, number = [header.places(name)[0] for name in names], "", header.line + 1

    def below_header() -> Iterator[str]:
        nonlocal last_line
        for last_line in itertools.chain(first[header.line + 1 :], lines):  # noqa: UP028
            yield last_line

    # With one column, nothing tells which separator the writer would have quoted.
    separator = header.separator if len(header.cells) > 1 else _NO_SEPARATOR
    spaced = bool(re.search(f"{re.escape(separator)} ", first[header.line]))
    rows = csv.reader(below_header(), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        for cells in rows:
            plain = [cell.removeprefix("\ufeff").strip() for cell in cells]
            if any(plain) and (plain != header.cells or len(plain) == 1):
                fault = _fault(cells, header, max(places), last_line.endswith("\n"))
                yield Row(number + 1, sum(map(len, cells)), fault or [cells[place] for place in places])
            number = header.line + 1 + rows.line_num
    except csv.Error as error:  # where the next row starts is unknown
        raise DataError(
            f"{path}, line {number + 1}: a quotation mark is not closed, or text follows it ({error}). "
            "The file is cut off, or a quote inside a cell is not doubled."
        ) from error
