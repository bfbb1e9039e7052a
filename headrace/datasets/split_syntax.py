"""TFDS's split language, and the shards that it selects: `train[:10%]`, `train[-5%:]+test`, `train[:2shard]`, `all`.

A slice of records becomes positions inside the shards at its ends.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from headrace.datasets.delivered_folder import DeliveredFolder
from headrace.datasets.document_folder import DocumentFolder, with_sizes
from headrace.datasets.manifest import Shard, Source
from headrace.datasets.shard_reading import require_downloaded
from headrace.datasets.tfds_folder import ListedShard, ListedSplit, TfdsFolder
from headrace.errors import DataError, SettingsError
from headrace.formats import format_for
from headrace.formats.interface import FileFormat, Span
from headrace.meter import Meter, metered
from headrace.parallel import map_in_threads

_TERM = re.compile(r"(?P<name>[\w-]+)(\[(?P<selector>[^\[\]]*)\])?")
_BOUND = re.compile(r"(?P<value>-?(\d{1,18}(_\d{1,18}){0,6}(\.\d*)?|\.\d+))(?P<unit>%|shard)?", re.ASCII)
_COUNTING_THREADS = 8


class Term(NamedTuple):
    """One operand of `+`."""

    text: str
    name: str
    start: float | None = None
    stop: float | None = None
    unit: str = ""  # "%", "shard", or nothing for records

    @property
    def whole_shards(self) -> bool:
        return self.unit == "shard" or (self.start is None and self.stop is None)

    def shard_range(self, shards: int) -> range:
        start, stop = (None if bound is None else int(bound) for bound in (self.start, self.stop))
        # In TFDS, `0shard` as an end is the end of the split, which makes `train[-1shard]` the last shard.
        return range(shards)[start : stop or None]

    def record_range(self, total: int) -> range:
        def position(bound: float | None, default: int) -> int:
            if bound is None:
                return default
            records = round(bound * total / 100.0) if self.unit == "%" else int(bound)
            if abs(records) > total:
                raise SettingsError(f"The split {self.text} reaches past the {total:,} records of {self.name}.")
            return records + total if records < 0 else records

        return range(position(self.start, 0), position(self.stop, total))


def _parse_term(text: str) -> Term:
    wrong = SettingsError(
        f"Cannot read the split {text!r}. Write it like train, train[:10%], train[1000:2000], "
        "train[:2shard] or train[-5%:]+validation."
    )
    if not (term := _TERM.fullmatch(text)):
        raise wrong
    name, selector = term["name"], term["selector"]
    if selector is None:
        return Term(text, name)
    if name == "all":
        raise SettingsError(f"{text}: `all` cannot be sliced. Slice each split, as in train[:10%]+test[:10%].")
    parts = selector.split(":")
    bounds = [_BOUND.fullmatch(part) for part in parts]
    if len(parts) > 2 or not any(bounds) or any(part and not bound for part, bound in zip(parts, bounds, strict=True)):
        raise wrong
    units = {bound["unit"] for bound in bounds if bound} - {None}
    unit = next(iter(units), "")
    values = [float(bound["value"]) if bound else None for bound in bounds]
    if len(units) > 1 or (unit != "%" and "." in selector):
        raise wrong
    if len(parts) == 2:
        return Term(text, name, values[0], values[1], unit)
    if unit != "shard":
        raise SettingsError(
            f"The split {text} lacks a colon. Write {name}[:{selector}] for the part before that point, "
            f"or {name}[{selector}:] for the part after it."
        )
    return Term(text, name, values[0], (values[0] or 0) + 1, unit)


def parse_split(text: str, existing: Sequence[str]) -> list[Term]:
    """`existing` are the dataset's splits, for which `all` stands."""
    terms = [_parse_term(re.sub(r"\s*([\[\]:%])\s*", r"\1", part.strip())) for part in text.split("+")]
    return [each for term in terms for each in ([Term(n, n) for n in existing] if term.name == "all" else [term])]


Folder = TfdsFolder | DeliveredFolder | DocumentFolder


def _record_counts(split: ListedSplit, term: Term) -> list[int]:
    def count(shard: ListedShard) -> int:
        if shard.records is not None:
            return shard.records
        if shard.file is None:
            raise DataError(f"{shard.path} is missing, so the records of {term.text} cannot be counted.")
        require_downloaded(shard.file)
        return format_for(split.format).count_records(shard.file)

    def bytes_to_read(shard: ListedShard) -> int:
        return shard.file.size if shard.file and shard.records is None else 0

    meter = Meter("counting records", sum(map(bytes_to_read, split.shards)))
    return map_in_threads(meter.counting(count, bytes_to_read), split.shards, _COUNTING_THREADS)


def _select_term(split: ListedSplit, term: Term) -> list[Shard | str]:
    """A path stands for a selected shard that is missing."""
    if term.whole_shards:
        chosen = (split.shards[index] for index in term.shard_range(len(split.shards)))
        return [Shard(file=each.file, records=each.records) if each.file else each.path for each in chosen]
    counts = _record_counts(split, term)
    wanted, first = term.record_range(sum(counts)), 0
    selected: list[Shard | str] = []
    for shard, count in zip(split.shards, counts, strict=True):
        start, stop = max(wanted.start - first, 0), min(wanted.stop - first, count)
        first += count
        if start >= stop:
            continue
        if shard.file is None:
            selected.append(shard.path)
        elif stop - start == count:
            selected.append(Shard(file=shard.file, records=count))
        else:
            with metered("locating the slice", shard.file.size):
                positions, found = format_for(split.format).positions(shard.file, [start, stop])
            if found != count:
                raise DataError(
                    f"{shard.path} holds {found:,} records where the metadata says {count:,}, "
                    f"so {term.text} cannot be located in it."
                )
            selected.append(Shard(file=shard.file, records=stop - start, slice=Span(*positions)))
    return selected


def select(folder: Folder, expression: str, file_format: FileFormat | None) -> Source:
    selected: list[Shard | str] = []
    for term in parse_split(expression, folder.split_names):
        split = folder.split(term.name, file_format)
        file_format = split.format  # the terms of a union share one format
        selected += _select_term(split, term)
    if expression.strip() == "all":  # a shard of `train_sft` is also one of `train`
        selected = [*dict.fromkeys(selected)]
    if not selected or file_format is None:
        raise SettingsError(f"The split {expression} of {folder.path} selects no records.")
    shards = tuple(each for each in selected if isinstance(each, Shard))
    missing = tuple(each for each in selected if isinstance(each, str))
    return with_sizes(Source(format=file_format, shards=shards, missing=missing))
