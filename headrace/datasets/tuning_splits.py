"""Looks at the first shard of each source, to tell what kind of data a split holds and which columns are read.

It refuses nothing: validation names the records that cannot be read, with the columns that they have.
"""

import contextlib
import itertools
from collections.abc import Iterator

from headrace.cache import Cache
from headrace.datasets.manifest import Shard, Source, Split
from headrace.datasets.options import UNNAMED, DataOptions
from headrace.datasets.shard_reading import OpenShard, Reading, lay_out
from headrace.datasets.tuning_columns import MEANINGS, PAIR, QUESTIONS, in_pair_order, without_side_columns
from headrace.datasets.tuning_records import TEXT, Record
from headrace.errors import DataError
from headrace.formats import format_for
from headrace.formats.conversations import MESSAGES
from headrace.formats.interface import TARGET_MASK, Columns, label_names

ColumnTypes = dict[str, str]

_IDS = "input_ids"
_MOST_SHARDS_TRIED = 8
_NO_COLUMNS = Columns(("",), token_ids=False)  # so that Parquet is not copied


def _first_shards(source: Source, columns: Columns, cache: Cache) -> Iterator[Shard]:
    """The next is for when one is damaged, which must not change the kind of a source."""
    for shard in itertools.islice((each for each in source.shards if each.file.size), _MOST_SHARDS_TRIED):
        with contextlib.suppress(DataError):
            yield shard.replace(layout=lay_out(shard.file, source.format, cache, columns))


def column_types(source: Source, cache: Cache) -> ColumnTypes:
    for shard in _first_shards(source, _NO_COLUMNS, cache):
        with contextlib.suppress(DataError):
            if shard.layout and (types := format_for(source.format).open(shard.layout).column_types(shard.span)):
                return types | {each.column: "token ids" for each in source.raw_ids}
    return {}


def _with_shapes(split: Split, cache: Cache) -> Split:
    examples: list[Record] = []
    for source in split.without_text().sources:
        reading = Reading.of(source, split)
        shards = _first_shards(source, reading.stored_columns, cache)
        records = next(filter(None, (OpenShard(each, reading).records_at_ends() for each in shards)), [])
        if records:
            examples.append(max(records, key=lambda record: len(record.shape)))  # the one with the most columns
    shapes = tuple(dict.fromkeys(each.shape for each in examples))
    return split.replace(shapes=shapes, has_messages=any(each.has_messages for each in examples))


def _with_labels(split: Split, types: list[ColumnTypes]) -> Split:
    """A column of ids gets a second one if the data tells which of them are targets."""
    column = split.columns.names[0]
    labels = [*map(label_names, types)]
    if not any(labels) or column in labels[0]:
        return split
    shapes = dict.fromkeys(f"token ids from {', '.join([column, *names])}" for names in labels)
    return split.replace(shapes=tuple(shapes), columns=Columns((column, TARGET_MASK), token_ids=True))


def _as_pairs(split: Split, cache: Cache) -> Split:
    names = in_pair_order(without_side_columns(split.columns.names))
    named: tuple[str, ...] | None = None
    if names == UNNAMED:
        names, named = PAIR, ()
    elif len(names) == 2 and not split.columns.token_ids:
        seen = {MEANINGS.get(name) for source in split.sources for name in column_types(source, cache)}
        if seen & {*QUESTIONS}:
            names, named = (PAIR[0], *names), names
    split = split.replace(columns=split.columns._replace(names=names), named_columns=named)
    return split if split.columns.token_ids else _with_shapes(split, cache)


def _as_conversations(split: Split, cache: Cache) -> Split:
    def read_as(*columns: str, named: tuple[str, ...] | None = None) -> Split:
        changes = {"columns": Columns(columns, token_ids=False), "named_columns": named, "holds_conversations": True}
        return _with_shapes(split.replace(**changes), cache)

    names = split.columns.names
    parts = without_side_columns(names)
    if names == UNNAMED:
        return read_as("messages", named=())
    if len(names) == 2 and names[0] == parts[0] and MEANINGS.get(names[1]) in ("tools", None):
        with_tools = read_as(*names)
        if len(parts) == 1 or with_tools.shapes:
            return with_tools
    return read_as("+".join(parts), named=parts)


def _by_their_own_columns(split: Split, types: list[ColumnTypes], cache: Cache, is_named_for_it: bool) -> Split:
    """A source that lacks the column of text holds conversations, if its records read as such."""
    (column,) = split.columns.names
    names_messages = any(each.get(column) == MESSAGES for each in types)
    text_column = UNNAMED[0] if names_messages else column
    # One that cannot be read is left to validation.
    are_text = [not each or (text_column in each and each.get(column) != MESSAGES) for each in types]
    is_mistyped = is_named_for_it and (text_column,) != UNNAMED and not any(are_text)
    if all(are_text) or is_mistyped or any("chosen" in each for each in types if text_column not in each):
        return split
    by_name = split if names_messages else split.replace(columns=Columns(UNNAMED, token_ids=False))
    found = [*zip(split.sources, are_text, strict=True)]
    alone = (by_name.replace(sources=(each,)) for each, is_text in found if not is_text)
    if not all({*_as_conversations(each, cache).shapes} - {TEXT} for each in alone):
        return split
    sources = tuple(each.replace(text_column=text_column) if is_text else each for each, is_text in found)
    return _as_conversations(by_name.replace(sources=sources), cache)


def with_kind(split: Split, options: DataOptions, cache: Cache, is_for_training: bool) -> Split:
    """`split` has the columns of the settings."""
    if options.use_dpo:
        return _as_pairs(split, cache)
    is_one_corpus = [each.format for each in split.sources] in (["tfrecord"], ["arrayrecord"], ["documents"])
    if is_one_corpus and not options.use_sft and not split.columns.token_ids:
        return split  # so that finding a large corpus takes only a listing
    types = [column_types(source, cache) for source in split.sources]
    has_own_columns = not is_for_training and bool(options.eval_data_columns)
    if not options.use_sft and split.columns.token_ids:
        return _with_labels(split, types)
    if not options.use_sft:
        return _by_their_own_columns(split, types, cache, is_named_for_it=is_for_training or has_own_columns)
    names = split.columns.names
    column = _IDS if names == UNNAMED else names[0]
    has_ids = all(each.get(column) == "token ids" for each in types)
    if has_ids or split.columns.token_ids:
        column = column if has_ids else names[0]
        ids = split.replace(columns=Columns((column,), token_ids=True), shapes=(f"token ids from {column}",))
        return _with_labels(ids, types)
    conversations = _as_conversations(split, cache)
    is_text = len(names) == 1 and all(each.get(names[0]) == "text" for each in types)
    return split if has_own_columns and is_text and {*conversations.shapes} <= {TEXT} else conversations
