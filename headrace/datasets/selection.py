"""Turns a split expression into shards, with record slices as positions inside the boundary shards."""

from headrace.datasets.delivered_folder import DeliveredFolder
from headrace.datasets.manifest import Shard, Source
from headrace.datasets.shard_reading import require_downloaded
from headrace.datasets.split_syntax import Term, parse_split
from headrace.datasets.tfds_folder import ListedShard, ListedSplit, TfdsFolder
from headrace.errors import DataError, SettingsError
from headrace.formats import format_for
from headrace.formats.interface import FileFormat, Span
from headrace.meter import Meter, metered
from headrace.parallel import map_in_threads

_COUNTING_THREADS = 8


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


def select(folder: TfdsFolder | DeliveredFolder, expression: str, file_format: FileFormat | None) -> Source:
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
    return Source(format=file_format, shards=shards, missing=tuple(each for each in selected if isinstance(each, str)))
