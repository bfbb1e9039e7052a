"""Looks at the first shard of each source, to tell what kind of tuning data a split holds.

It refuses nothing: validation names the records that cannot be read, with the columns that they have.
"""

import contextlib

from headrace.cache import Cache
from headrace.datasets.manifest import LATEST_RULES, Shard, Source, Split
from headrace.datasets.options import UNNAMED
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.datasets.tuning_columns import MEANINGS, PAIR, QUESTIONS, in_pair_order, without_side_columns
from headrace.datasets.tuning_records import TEXT
from headrace.errors import DataError
from headrace.formats import format_for
from headrace.formats.interface import TARGET_MASK, Columns, label_names

_IDS = "input_ids"


def _first_shard(source: Source, split: Split, cache: Cache) -> Shard | None:
    shard = next((each for each in source.shards if each.file.size), None)
    with contextlib.suppress(DataError):
        return shard and shard.replace(layout=Reading.of(source, split).lay_out(shard.file, cache))
    return None


def _column_types(source: Source, split: Split, cache: Cache) -> dict[str, str]:
    # With no column to read, Parquet is not copied.
    shard = _first_shard(source, split.replace(columns=Columns(("",), False), holds_conversations=False), cache)
    if not shard or not shard.layout:
        return {}
    types = format_for(source.format).open(shard.layout).column_types(shard.span)
    return types | {each.column: "token ids" for each in source.raw_ids}


def _with_shapes(split: Split, cache: Cache) -> Split:
    def shape(source: Source) -> str:
        shard = _first_shard(source, split, cache)
        found = OpenShard(shard, Reading.of(source, split)).shapes() if shard else []
        return max(found, key=len, default="")  # the one with the most columns

    return split.replace(shapes=tuple(dict.fromkeys(filter(None, map(shape, split.sources)))))


def with_labels(split: Split, cache: Cache) -> Split:
    """A column of ids gets a second one if the data tells which of them are targets."""
    if not split.columns.token_ids or len(split.columns.names) > 1 or split.rules < LATEST_RULES:
        return split
    labels = [label_names(_column_types(source, split, cache)) for source in split.sources]
    if not any(labels) or split.columns.names[0] in labels[0]:
        return split
    shapes = dict.fromkeys(f"token ids from {', '.join([*split.columns.names, *names])}" for names in labels)
    return split.replace(shapes=tuple(shapes), columns=Columns((split.columns.names[0], TARGET_MASK), token_ids=True))


def _as_pairs(split: Split, cache: Cache) -> Split:
    names = in_pair_order(without_side_columns(split.columns.names))
    if names == UNNAMED:
        names, split = PAIR, split.replace(named_columns=())
    elif len(names) == 2 and not split.columns.token_ids and split.rules == LATEST_RULES:
        seen = {MEANINGS.get(name) for source in split.sources for name in _column_types(source, split, cache)}
        if seen & {*QUESTIONS}:
            names, split = (PAIR[0], *names), split.replace(named_columns=names)
    split = split.replace(columns=split.columns._replace(names=names))
    return split if split.columns.token_ids else _with_shapes(split, cache)


def _as_conversations(split: Split, cache: Cache) -> Split:
    def read_as(*columns: str, named: tuple[str, ...] | None = None) -> Split:
        changes = {"columns": Columns(columns, token_ids=False), "named_columns": named, "holds_conversations": True}
        return _with_shapes(split.replace(**changes), cache)

    names, parts = split.columns.names, without_side_columns(split.columns.names)
    if names == UNNAMED:
        return read_as("messages", named=())
    if len(names) == 2 and names[0] == parts[0] and MEANINGS.get(names[1]) in ("tools", None):
        with_tools = read_as(*names)
        if len(parts) == 1 or with_tools.shapes:
            return with_tools
    return read_as("+".join(parts), named=parts)


def as_tuning_data(split: Split, cache: Cache, of_pairs: bool, may_be_text: bool) -> Split:
    """`split` has the columns of the settings. With `may_be_text`, one column that holds plain text stays that."""
    if of_pairs:
        return _as_pairs(split, cache)
    names, types = split.columns.names, [_column_types(source, split, cache) for source in split.sources]
    column = _IDS if names == UNNAMED else names[0]
    has_ids = all(each.get(column) == "token ids" for each in types) and split.rules == LATEST_RULES
    if has_ids or split.columns.token_ids:
        column = column if has_ids else names[0]
        return split.replace(columns=Columns((column,), token_ids=True), shapes=(f"token ids from {column}",))
    found = _as_conversations(split, cache)
    is_text = len(names) == 1 and all(each.get(names[0]) == "text" for each in types)
    return split if may_be_text and is_text and {*found.shapes} <= {TEXT} else found
