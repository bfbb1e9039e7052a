"""Reads the documents that a user names, by a path or by a condition, as they lie in their files."""

import fnmatch
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace import storage
from headrace.cache import Cache
from headrace.curation.filtering import numbered_documents
from headrace.curation.keep_where import Condition, Selector
from headrace.curation.scratch import Ints
from headrace.datasets import file_names
from headrace.datasets.blocks import laid_out
from headrace.datasets.document_folder import DocumentFolder
from headrace.datasets.file_patterns import is_folder
from headrace.datasets.manifest import Shard, Source, Split
from headrace.datasets.options import DataOptions
from headrace.datasets.shard_reading import Reading, describe_damage
from headrace.datasets.split_syntax import select
from headrace.datasets.tfds_folder import raw_ids_in
from headrace.datasets.tuning_splits import with_kind
from headrace.errors import DataError, SettingsError
from headrace.formats import DOCUMENTS, format_by_name
from headrace.formats.conversations import spoken
from headrace.formats.document_text import is_document
from headrace.formats.documents import TEXT
from headrace.formats.interface import Columns, Documents
from headrace.storage.patterns import expand, walk


class Batch(NamedTuple):
    """Some documents of one shard, none of them blank."""

    shard: Shard
    reading: Reading
    numbers: Ints  # in the shard
    documents: Documents
    damage: list[str]


def is_named_by(pattern: str, path: str) -> bool:
    """As `expand` would have it, for a file that may be gone. A folder names all that is in it."""

    def matches(wanted: list[str], parts: list[str]) -> bool:
        if not wanted or not parts:
            return not wanted
        if wanted[0] == "**":
            return matches(wanted[1:], parts) or matches(wanted, parts[1:])
        return (wanted[0] == parts[0] or fnmatch.fnmatchcase(parts[0], wanted[0])) and matches(wanted[1:], parts[1:])

    return matches(pattern.split("/"), path.split("/"))


def splits_at(pattern: str, options: DataOptions, cache: Cache) -> list[Split]:
    """The documents among the files of an absolute pattern, and each shard on its own, since their kinds may differ."""
    matched = storage.Listing([], [pattern]) if is_folder(pattern) else expand(pattern)
    folders = (each for each in matched.folders if is_named_by(pattern, each))
    files = [*matched.files, *(file for folder in folders for file in walk(folder))]
    documents = [file for file in files if is_document(file.name) and not file.name.startswith(".")]
    splits = []
    if documents:
        source = select(DocumentFolder(pattern, documents, cache, has_splits=False), file_names.TRAIN, DOCUMENTS)
        splits.append(Split(name=pattern, sources=(source,), columns=Columns((TEXT,), token_ids=False)))
    columns = Columns(options.train_data_columns, not options.tokenize_train_data)
    for file in (each for each in files if each.size and not is_document(each.name)):
        if file.path == pattern or (format_by_name(file.name) and not file_names.is_side_file(file.name)):
            _, file_format = file_names.of_one_format(pattern, [file], None)
            raw_ids = raw_ids_in(file.path.rpartition("/")[0]) if columns.token_ids else ()
            source = Source(format=file_format, shards=(Shard(file=file),), raw_ids=raw_ids)
            splits.append(with_kind(Split(name=file.path, sources=(source,), columns=columns), options, cache, True))
    return splits


def each_shard_of(splits: Sequence[Split]) -> list[Split]:
    """One split for each, to be read with nothing replaced or left out."""
    whole = (each.read_with(redact=(), ban="", missing=()).replace(holdout_fraction=0.0) for each in splits)
    return [
        split.replace(sources=(source.replace(shards=(shard,)),))
        for split in whole
        if not split.is_held_out  # its shards are the training data's
        for source in split.sources
        for shard in source.shards
    ]


def batches_of(alone: Split, cache: Cache, conditions: Sequence[Condition] = ()) -> Iterator[Batch]:
    """Of a split with one shard: its documents that meet all conditions."""
    (source,) = laid_out(alone, cache).sources
    (shard,), reading = source.shards, Reading.of(source, alone)
    selector = Selector(shard, source.format, conditions) if conditions else None
    for numbers, documents in numbered_documents(shard, reading):
        records = zip(*documents.columns, strict=True)
        is_blank = (lambda ids: not len(ids)) if reading.columns.token_ids else (lambda x: not spoken(x).strip())
        is_kept = [not all(map(is_blank, record)) for record in records]
        if selector:
            try:
                unmet = [selector.first_unmet(int(position)) for position in documents.positions]
            except (SettingsError, DataError) as error:
                raise SettingsError(str(error).replace("keep_where", "--where")) from error
            is_kept = [kept and first < 0 for kept, first in zip(is_kept, unmet, strict=True)]
        damage = [describe_damage(each, shard, source.format) for each in documents.damage]
        yield Batch(shard, reading, numbers[is_kept] if is_kept else numbers, documents.only(is_kept), damage)
